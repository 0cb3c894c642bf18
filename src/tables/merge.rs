//! Joins the shards of one run into one folder, from their raw rows.

use std::collections::BTreeMap;

use super::origin::check_one_run;
use super::{Folder, TokenRow, Writer, build, ideal, read_all, read_batches};
use crate::error::{Error, Result};
use crate::model::{Label, Manifest, Merged, MetricRow, PassRow, RequestRow, Shard, Status, WallClock};
use crate::text::listed;
use crate::time::Nanos;

/// The folders with their manifests, in the order of their shards.
pub struct Shards(Vec<(Folder, Manifest)>);

impl Shards {
    pub fn open(sources: &[Folder]) -> Result<Shards> {
        let mut shards =
            sources.iter().map(|source| Ok((source.clone(), source.read_manifest()?))).collect::<Result<Vec<_>>>()?;
        shards.sort_by_key(|(_, manifest)| manifest.shard.map(|shard| shard.index));
        for (position, (folder, manifest)) in shards.iter().enumerate() {
            let (first, earlier) = (&shards[0], &shards[..position]);
            let names =
                |manifest: &Manifest| manifest.engines.iter().map(|engine| engine.name.clone()).collect::<Vec<_>>();
            let why = match manifest.shard {
                None => "it is a whole run, and no shard",
                _ if earlier.iter().any(|(_, other)| other.shard == manifest.shard) => "that shard is named twice",
                Some(shard) if first.1.shard.is_some_and(|other| other.count != shard.count) => {
                    "it is one of another number of shards"
                }
                _ if (manifest.salt, manifest.start_unix_ns) != (first.1.salt, first.1.start_unix_ns) => {
                    "it had another start or salt"
                }
                _ if manifest.plan_digest != first.1.plan_digest => "it had another plan",
                _ if names(manifest) != names(&first.1) => "it had other engines",
                _ => continue,
            };
            let error = Error::input(format!("{} cannot be merged: {why}", folder.path.display()));
            return Err(
                error.help("name the shards of one run, each once; `abreast compare` sets two runs side by side")
            );
        }
        Ok(Shards(shards))
    }

    pub fn title(&self) -> &str {
        self.0.first().map_or("run", |(_, manifest)| &manifest.title)
    }

    /// Every shard scraped the same engines, so the metrics are the first one's.
    pub fn merge(&self, out: &Folder) -> Result<()> {
        let Some(manifest) = self.manifest() else { return Ok(()) };
        let (mut requests, mut passes) = (Vec::new(), BTreeMap::new());
        let mut tokens = Writer::<TokenRow>::of_run(out, &manifest)?;
        let mut metrics = Writer::<MetricRow>::of_run(out, &manifest)?;
        for (position, (source, own)) in self.0.iter().enumerate() {
            let rebuilt = source.has_journal().then(|| out.inner("rebuilt")).transpose()?;
            rebuilt.iter().try_for_each(|rebuilt| build(source, rebuilt, own).map(drop))?;
            let (tables, by) = (rebuilt.as_ref().unwrap_or(source), own.epoch.unix_ns - manifest.epoch.unix_ns);
            check_one_run(tables)?;
            requests.extend(read_all(tables)?.into_iter().map(|request| shifted(request, by)));
            read_all(tables)?.into_iter().for_each(|pass| add_pass(&mut passes, pass, by));
            copy(tables, &mut tokens, |row| row.time_ns = row.time_ns + by)?;
            if position == 0 {
                copy(tables, &mut metrics, |row| row.time_ns = row.time_ns + by)?;
            }
            rebuilt.iter().for_each(|rebuilt| _ = std::fs::remove_dir_all(&rebuilt.path));
        }
        let whole =
            |(pass, shards): (PassRow, usize)| PassRow { complete: pass.complete && shards == self.0.len(), ..pass };
        let mut passes: Vec<PassRow> = passes.into_values().map(whole).collect();
        passes.sort_by_key(|pass| {
            (pass.level, pass.repeat, manifest.engines.iter().position(|engine| *engine.name == *pass.engine))
        });
        ideal::sort_and_fill(&mut requests, &passes);
        tokens.finish()?;
        metrics.finish()?;
        Writer::of_run(out, &manifest)?.finish_with(passes)?;
        Writer::of_run(out, &manifest)?.finish_with(requests)?;
        out.write_manifest(&manifest)
    }

    fn manifest(&self) -> Option<Manifest> {
        let manifests = || self.0.iter().map(|(_, manifest)| manifest);
        let mut merged = manifests().next()?.clone();
        let count = merged.shard.take()?.count;
        let is_missing =
            |index: &u32| manifests().all(|manifest| manifest.shard != Some(Shard { index: *index, count }));
        let missing: Vec<u32> = (0..count).filter(is_missing).collect();
        let cut_short =
            manifests().filter(|manifest| manifest.status == Status::Partial).filter_map(|manifest| manifest.shard);
        let cut_short = listed(cut_short.map(|shard| shard.index));
        merged.notes =
            Vec::from_iter((!cut_short.is_empty()).then(|| format!("these shards stopped early: {cut_short}")));
        merged.notes.extend((!missing.is_empty()).then(|| "not every shard is here".into()));
        merged.status = if merged.notes.is_empty() { Status::Complete } else { Status::Partial };
        merged.epoch = manifests().map(|manifest| manifest.epoch).min_by_key(|epoch| epoch.unix_ns)?;
        merged.engines.iter_mut().for_each(|engine| engine.probes = None);
        let clocks: Vec<WallClock> =
            manifests().map(|manifest| manifest.wall_clock.clone().unwrap_or_default()).collect();
        merged.merged = Some(Merged { shards: count, missing, clock_uncertainty_ns: uncertainty(&clocks) });
        Some(merged)
    }
}

/// Two clocks may be off in opposite directions. Shards on one machine have one clock.
fn uncertainty(clocks: &[WallClock]) -> Option<Nanos> {
    let pairs = clocks.iter().enumerate().flat_map(|(position, a)| clocks[position + 1..].iter().map(move |b| (a, b)));
    let apart = |(a, b): (&WallClock, &WallClock)| match a.machine.is_some() && a.machine == b.machine {
        true => Some(Nanos::ZERO),
        false => Some(a.error_ns? + b.error_ns?),
    };
    pairs.map(apart).try_fold(Nanos::ZERO, |most, apart| Some(most.max(apart?)))
}

fn copy<T: super::StoredRow>(source: &Folder, out: &mut Writer<T>, change: impl Fn(&mut T)) -> Result<()> {
    read_batches(source, |rows: &mut Vec<T>| {
        rows.iter_mut().for_each(&change);
        out.add(rows.drain(..))
    })
}

fn shifted(mut row: RequestRow, by: Nanos) -> RequestRow {
    row.due_ns = row.due_ns + by;
    row.times_after_due().for_each(|time| *time = *time + by);
    row
}

/// Each pass with the number of shards that played it.
fn add_pass(passes: &mut BTreeMap<(u32, u32, Label), (PassRow, usize)>, mut pass: PassRow, by: Nanos) {
    for time in [&mut pass.start_ns, &mut pass.window_start_ns, &mut pass.window_end_ns, &mut pass.end_ns] {
        *time = *time + by;
    }
    let key = (pass.level, pass.repeat, pass.engine.clone());
    let Some((all, shards)) = passes.get_mut(&key) else { return drop(passes.insert(key, (pass, 1))) };
    *shards += 1;
    all.window_end_ns = all.window_end_ns.max(pass.window_end_ns);
    all.end_ns = all.end_ns.max(pass.end_ns);
    all.complete &= pass.complete;
    all.lost_events = all.lost_events.saturating_add(pass.lost_events);
    all.clock_steps = all.clock_steps.saturating_add(pass.clock_steps);
    all.unstamped_reads = all.unstamped_reads.saturating_add(pass.unstamped_reads);
    all.peak_backlog = all.peak_backlog.max(pass.peak_backlog);
    all.longest_read_delay_ns = all.longest_read_delay_ns.max(pass.longest_read_delay_ns);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_are_as_far_apart_as_the_worst_two_machines() {
        let clock =
            |machine: &str, error: Option<i64>| WallClock { machine: Some(machine.into()), error_ns: error.map(Nanos) };
        assert_eq!(uncertainty(&[clock("a", None), clock("a", None)]), Some(Nanos::ZERO));
        assert_eq!(uncertainty(&[clock("a", Some(9)), clock("a", Some(9)), clock("b", Some(2))]), Some(Nanos(11)));
        assert_eq!(uncertainty(&[clock("a", Some(9)), clock("b", None)]), None);
    }
}
