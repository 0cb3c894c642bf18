//! One engine's probes during a run. They are added at its launch or by `abreast probe`, and read after each pass.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use super::context::RunContext;
use crate::engines::container::Container;
use crate::engines::{Deployment, Identity, LaunchCommand, LineupEntry};
use crate::error::Result;
use crate::findings::path::Index;
use crate::model::{Coverage, EngineRecord, Operator, Span};
use crate::plan::Pass;
use crate::probe::{self, ProbeResults, SampledStep, TempProbeFolder};
use crate::tables;
use crate::time::Nanos;

#[derive(Default)]
pub enum Probing {
    /// The level has no probes.
    #[default]
    Off,
    /// The engine was launched with them.
    Launched(TempProbeFolder),
    /// `abreast probe` wraps the engine, and writes here.
    Wrapped(PathBuf),
    /// Why the engine has none.
    Absent(&'static str),
}

impl Probing {
    /// Adds the probes to a command that is about to be started.
    pub fn add_to(
        entry: &LineupEntry,
        command: &mut LaunchCommand,
        container: Option<&mut Container>,
    ) -> Result<Probing> {
        let probes = entry.kind.as_ref().and_then(|kind| kind.probes.as_ref());
        let Some(probes) = probes.filter(|_| entry.probe_dir.is_none()) else { return Ok(Probing::Off) };
        let folder = TempProbeFolder::create()?;
        let source = entry.source.as_deref();
        let env = match container {
            None => probe::prepare(probes, &command.program, &command.env, folder.path(), source)?.env,
            Some(container) => {
                let can_run = |program: &Path| container.can_run(program);
                let needed = probe::prepare_for_container(probes, command.whole_env(), folder.path(), source, can_run)?;
                needed.writable.iter().for_each(|path| container.mount_writable(path));
                needed.read_only.iter().for_each(|path| container.mount_read_only(path));
                needed.env
            }
        };
        command.env.extend(env);
        Ok(Probing::Launched(folder))
    }

    /// Whether a launched engine can stay as it is for a level that does, or does not, want probes.
    pub fn suits(&self, entry: &LineupEntry, is_wanted: bool) -> bool {
        let can_have_them = entry.probe_dir.is_none() && entry.kind.as_ref().is_some_and(|kind| kind.probes.is_some());
        matches!(self, Probing::Launched(_)) == (is_wanted && can_have_them)
    }

    /// Looks for the probes of an engine that is up, unless this run launched it with them.
    pub fn find(&mut self, entry: &LineupEntry, identity: &Identity) -> Result<()> {
        *self = match (&entry.probe_dir, &entry.deployment) {
            _ if matches!(self, Probing::Launched(_)) => return Ok(()),
            (Some(folder), _) => probe::check_folder(folder).map(|()| Probing::Wrapped(folder.clone()))?,
            (None, Deployment::Attached(address)) if address.is_loopback() => {
                let folder = probe::folder_of_engine_at(address.host(), address.port())?;
                folder.map_or_else(|| Probing::absent(identity), Probing::Wrapped)
            }
            _ => Probing::absent(identity),
        };
        Ok(())
    }

    fn absent(identity: &Identity) -> Probing {
        Probing::Absent(match identity.kind.probes {
            Some(_) => "it was not started under `abreast probe` on this machine",
            None => "its engine file has no [probes] table",
        })
    }

    fn folder(&self) -> Option<&Path> {
        match self {
            Probing::Launched(folder) => Some(folder.path()),
            Probing::Wrapped(folder) => Some(folder),
            Probing::Off | Probing::Absent(_) => None,
        }
    }

    /// Tells the engine whether to time operators in the pass that is about to begin.
    pub fn begin_pass(&self, record: &mut EngineRecord, operator_budget: Option<f64>) {
        if let Some(Err(why)) = self.folder().map(|folder| probe::start_sampling(folder, operator_budget)) {
            record.probes.get_or_insert_default().note(&why);
        }
    }

    /// Stores the calls since `since`, on the run's clock, as those of `pass`. Probes that fail never fail a run.
    pub fn store_spans(
        &self,
        record: &mut EngineRecord,
        pass: &Pass,
        since: Nanos,
        context: &RunContext,
    ) -> Result<()> {
        let epoch = context.epoch.monotonic_ns;
        let collect = |folder| probe::collect(folder, epoch + since).map_err(|error| error.to_string());
        let observed = match self {
            Probing::Off => return Ok(()),
            Probing::Launched(folder) => collect(folder.path()),
            Probing::Wrapped(folder) => collect(folder),
            Probing::Absent(why) => Err((*why).to_owned()),
        };
        let ProbeResults { mut spans, mut coverage } = observed.unwrap_or_else(|why| ProbeResults {
            spans: Vec::new(),
            coverage: Coverage { notes: vec![why], ..Coverage::default() },
        });
        let samples = self.samples(&spans).unwrap_or_else(|error| {
            coverage.note(&error.to_string());
            Vec::new()
        });
        record.probes.get_or_insert_default().add(coverage);
        let engine: std::sync::Arc<str> = record.name.as_str().into();
        let mut operators = Vec::new();
        for sample in samples {
            let batch = &mut spans[sample.batch];
            let Some(step) = batch.step else { continue };
            batch.sampling_start_ns = Some(sample.start - epoch);
            batch.sampling_end_ns = Some(sample.end - epoch);
            operators.extend(sample.operators.into_iter().map(|operator| Operator {
                engine: engine.clone(),
                level: pass.ordinal,
                repeat: pass.repeat,
                step,
                start_ns: operator.start_ns - epoch,
                end_ns: operator.end_ns - epoch,
                ..operator
            }));
        }
        let in_this_pass = |span: Span| Span {
            engine: engine.clone(),
            level: pass.ordinal,
            repeat: pass.repeat,
            start_ns: span.start_ns - epoch,
            end_ns: span.end_ns - epoch,
            ..span
        };
        tables::keep_probed(&context.folder, spans.into_iter().map(in_this_pass).collect(), operators)
    }

    fn samples(&self, spans: &[Span]) -> Result<Vec<SampledStep>> {
        let Some(folder) = self.folder() else { return Ok(Vec::new()) };
        let index = LazyCell::new(|| Index::new(spans));
        probe::collect_samples(folder, spans, |pid, time| index.batch_running(pid, time))
    }
}
