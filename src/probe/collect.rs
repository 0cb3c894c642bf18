//! Turns what an engine recorded in its folder into spans.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use super::attribute::{ProbeCall, attribute};
use super::drafting::fold_into_drafts;
use super::files::notes_files;
use super::manifest::ProbeManifest;
use super::notes::Notes;
use super::ring::{self, IdInterner, Ring};
use super::table::{ProbePoint, Probes};
use crate::error::{Error, Result};
use crate::model::{Coverage, Mark, Span, Work};
use crate::time::Nanos;

/// The wait before reading. A call is recorded when it returns, and the outermost ones return just after the client has
/// its last byte.
const LAST_CALLS_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct ProbeResults {
    /// By start, on CLOCK_MONOTONIC. Calls that served no request are left out.
    pub spans: Vec<Span>,
    pub coverage: Coverage,
}

/// The calls that ended after `since`, on CLOCK_MONOTONIC. The engine may be running or dead.
pub fn collect(folder: &Path, since: Nanos) -> Result<ProbeResults> {
    let manifest = ProbeManifest::read(folder)?;
    let files = notes_files(folder).map_err(|error| Error::file("read", folder, error))?;
    std::thread::sleep(LAST_CALLS_DELAY);
    let notes: Vec<Notes> = files.iter().map(|path| Notes::parse(&fs::read(path).unwrap_or_default())).collect();
    let mut coverage = Coverage::of(&manifest, &notes);
    let mut names = IdInterner::default();
    let mut pids = Vec::new();
    let mut calls = Vec::new();
    for (process, (path, notes)) in files.iter().zip(&notes).enumerate() {
        let ring = read_ring(&path.with_extension("ring"), since, &mut names, &mut coverage);
        pids.push(ring.pid);
        calls.extend(ring.events.into_iter().filter(|event| event.end > since).filter_map(|event| {
            let site = notes.sites.get(&event.site)?;
            Some(ProbeCall {
                event,
                process,
                site,
                point: manifest.probes.points.get(site.point)?,
                requests: Vec::new(),
            })
        }));
    }
    coverage.count(&calls);
    fold_into_drafts(&mut calls);
    attribute(&mut calls, &mut names);
    let labels = Labels::of(&manifest.probes, &calls);
    calls.retain(|call| !call.requests.is_empty());
    let mut spans: Vec<Span> = calls.into_iter().map(|call| labels.span(&call, pids[call.process], &names)).collect();
    let batches = spans.iter_mut().filter(|span| span.mark == Some(Mark::Batch));
    batches.zip(0..).for_each(|(batch, step)| batch.step = Some(step));
    Ok(ProbeResults { spans, coverage })
}

fn read_ring(path: &Path, since: Nanos, names: &mut IdInterner, coverage: &mut Coverage) -> Ring {
    let ring = ring::read(path, names).unwrap_or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            coverage.notes.push(format!("the events of one process cannot be read: {error}"));
        }
        Ring::default()
    });
    let covers_whole_period = ring.events.first().is_some_and(|oldest| oldest.end <= since);
    coverage.events_lost = coverage.events_lost.saturating_add(ring.skipped);
    if !covers_whole_period {
        coverage.events_lost = coverage.events_lost.saturating_add(ring.overwritten);
    }
    ring
}

/// What spans share: their points' texts, and the roles of their processes and threads.
struct Labels {
    points: Vec<PointLabels>,
    processes: HashMap<usize, Arc<str>>,
    threads: HashMap<(usize, u32), Arc<str>>,
}

struct PointLabels {
    stage: Work,
    sends: Option<Arc<str>>,
    receives: Option<Arc<str>>,
}

impl Labels {
    fn of(probes: &Probes, calls: &[ProbeCall]) -> Labels {
        let fired: HashSet<&str> = calls.iter().map(|call| call.point.name.as_str()).collect();
        let points = probes.points.iter().map(|point| PointLabels {
            stage: if point.waits_in.as_deref().is_none_or(|name| fired.contains(name)) {
                point.stage
            } else {
                Work::Wait
            },
            sends: point.sends.as_deref().or(point.then_sends.as_deref()).map(Arc::from),
            receives: point.receives.as_deref().map(Arc::from),
        });
        Labels {
            points: points.collect(),
            processes: roles(calls, |call| call.process, |point| &point.process),
            threads: roles(calls, |call| call.thread(), |point| &point.thread),
        }
    }

    fn span(&self, call: &ProbeCall, pid: u32, names: &IdInterner) -> Span {
        let ProbeCall { event, site, point, .. } = call;
        let labels = &self.points[site.point];
        let mark = point.mark_for(event.value);
        let batch_keys = || event.keys.iter().filter_map(|key| Some((key, key.tokens?)));
        Span {
            name: site.name.clone(),
            file: site.file.clone(),
            line: site.line,
            pid,
            tid: event.tid,
            process: self.processes.get(&call.process).cloned(),
            thread: self.threads.get(&call.thread()).cloned(),
            start_ns: event.start,
            end_ns: event.end,
            resumed: event.resumed,
            request_ids: call.requests.iter().map(|name| names.text(*name).to_owned()).collect(),
            stage: labels.stage,
            mark,
            value: if mark == Some(Mark::Slot) { call.slot().map(i64::from) } else { event.value },
            sends: labels.sends.clone(),
            sends_after: point.then_sends.is_some(),
            receives: labels.receives.clone(),
            tokens: batch_keys().map(|(_, tokens)| tokens).collect(),
            prefill_tokens: batch_keys()
                .map(|(key, tokens)| if key.prefill.unwrap_or(tokens > 1) { tokens } else { 0 })
                .collect(),
            positions: batch_keys().map(|(key, _)| key.position).collect::<Option<_>>().unwrap_or_default(),
            ..Span::default()
        }
    }
}

/// For each process or thread, the role given by the table's first point that ran on it and gives one.
fn roles<K: Eq + Hash>(
    calls: &[ProbeCall],
    key: fn(&ProbeCall) -> K,
    role: fn(&ProbePoint) -> &Option<String>,
) -> HashMap<K, Arc<str>> {
    let mut first: HashMap<K, (usize, &str)> = HashMap::new();
    for call in calls {
        if let Some(role) = role(call.point) {
            let candidate = (call.site.point, role.as_str());
            first.entry(key(call)).and_modify(|best| *best = candidate.min(*best)).or_insert(candidate);
        }
    }
    first.into_iter().map(|(key, (_, role))| (key, role.into())).collect()
}
