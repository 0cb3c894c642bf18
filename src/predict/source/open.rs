//! Opens a source, and says which of its engines cannot be simulated.

use std::path::{Path, PathBuf};

use super::observed::SourceEngine;
use super::{from_recording, from_run};
use crate::engines::kind::Kind;
use crate::error::{Error, Result};
use crate::findings::steps::without_sampling;
use crate::model::{Attention, Caveat, EngineRecord, Manifest, Simulation};
use crate::predict::settings::{self, Assignment};
use crate::tables::{self, Folder};
use crate::text::listed;
use crate::workload::recording::Settings;

pub struct Source {
    pub path: PathBuf,
    /// None for a recording.
    pub manifest: Option<Manifest>,
    pub engines: Vec<SourceEngine>,
    /// What is left out, or not modelled.
    pub caveats: Vec<Caveat>,
}

impl Source {
    /// `recording` says how to read the file, if it is one.
    pub fn open(recording: &Settings, kind: Option<&Kind>, was: &[Assignment]) -> Result<Source> {
        let _span = tracing::info_span!("read source").entered();
        let path = &recording.path;
        let source = if Folder::is_run(path) {
            Source::of_run(path, kind, was)?
        } else {
            let missing =
                || Error::input(format!("{} does not say which engine served it", path.display())).help(kinds());
            let kind = kind.ok_or_else(missing)?;
            let simulation =
                kind.simulation.as_ref().ok_or_else(|| Error::input(unknown_scheduler(&kind.name)).help(kinds()))?;
            let engines = vec![from_recording::read(recording, kind, simulation, was)?];
            Source { path: path.clone(), manifest: None, engines, caveats: Vec::new() }
        };
        for engine in &source.engines {
            let all = engine.passes.iter().map(|pass| &pass.settings).chain([&engine.settings]);
            all.into_iter()
                .try_for_each(settings::check)
                .map_err(|error| error.about(&format!("the source's {}", engine.record.name)))?;
        }
        Ok(source)
    }

    fn of_run(path: &Path, kind: Option<&Kind>, was: &[Assignment]) -> Result<Source> {
        let run = without_sampling(tables::open_path(path)?)?;
        if let Some(prediction) = &run.manifest.prediction {
            let error = Error::input(format!("{} is a prediction, and nothing in it was measured", path.display()));
            return Err(error.help(format!("predict from its source, {}", prediction.source)));
        }
        if run.manifest.shard.is_some() || run.manifest.merged.as_ref().is_some_and(|merged| !merged.missing.is_empty())
        {
            let error = Error::input(format!("{} holds only a part of the load that its engines had", path.display()));
            return Err(error.help("merge all shards with `abreast report`"));
        }
        let mut engines = Vec::new();
        let mut refusals = Vec::new();
        let mut caveats = Vec::new();
        for record in
            run.manifest.engines.iter().filter(|engine| run.passes.iter().any(|pass| *pass.engine == engine.name))
        {
            let has_drafts = run.requests.iter().any(|row| *row.engine == record.name && row.draft_tokens > Some(0));
            match simulation_of(record, kind) {
                _ if record.speculates() || has_drafts => refusals.push(Caveat {
                    message: format!("{} decodes speculatively, which is not simulated", record.name),
                    remedy: "measure it with `abreast run`, or predict from a run without speculation".into(),
                }),
                None => refusals.push(Caveat { message: unknown_scheduler(&record.name), remedy: kinds() }),
                Some(simulation) => {
                    engines.push(from_run::read(&run, record, &simulation, was)?);
                    caveats.extend(not_modelled(record, kind));
                }
            }
        }
        if engines.is_empty() {
            let nothing = || {
                Error::input(format!("{} holds no pass", path.display())).help("make one with `abreast run profile`")
            };
            return Err(refusals
                .into_iter()
                .next()
                .map_or_else(nothing, |refusal| Error::input(refusal.message).help(refusal.remedy)));
        }
        caveats.extend(
            refusals.into_iter().map(|refusal| Caveat { message: refusal.message + ", so it is left out", ..refusal }),
        );
        Ok(Source { path: path.to_owned(), manifest: Some(run.manifest), engines, caveats })
    }
}

/// An engine's own scheduler comes first. A run of an earlier release does not store it.
fn simulation_of(record: &EngineRecord, given: Option<&Kind>) -> Option<Simulation> {
    let built_in = || Kind::built_in(&record.kind)?.ok()?.simulation.clone();
    record.guide.simulation.clone().or_else(built_in).or_else(|| given?.simulation.clone())
}

fn unknown_scheduler(engine: &str) -> String {
    format!("the scheduler of {engine} is not known")
}

fn kinds() -> String {
    let is_simulated =
        |name: &&str| Kind::built_in(name).and_then(Result::ok).is_some_and(|kind| kind.simulation.is_some());
    let names = listed(Kind::built_in_names().filter(is_simulated));
    format!("--kind names an engine that schedules as it does; those of {names} are simulated")
}

fn not_modelled(record: &EngineRecord, given: Option<&Kind>) -> Vec<Caveat> {
    let name = &record.name;
    let mut caveats = Vec::new();
    if let Some(kind) = given.filter(|_| simulation_of(record, None).is_none()) {
        caveats.push(Caveat {
            message: format!("{name} is simulated with the scheduler of {}, which may not be its own", kind.name),
            remedy: "trust it only as far as the fit reproduces its source".into(),
        });
    }
    if let Some(kind) = given.filter(|kind| kind.name != record.kind && simulation_of(record, None).is_some()) {
        caveats.push(Caveat {
            message: format!("--kind {} is not used for {name}, whose own scheduler is known", kind.name),
            remedy: "to predict another engine, give a source that it served".into(),
        });
    }
    if Attention::from_facts(&record.facts).is_some_and(|attention| attention != Attention::Full) {
        caveats.push(Caveat {
            message: format!(
                "{name}'s model has sliding-window or recurrent layers, and its KV cache is simulated as if it had none"
            ),
            remedy: "measure its reuse and its KV cliff with `abreast run`".into(),
        });
    }
    if record.fact("kv_ranks").is_some_and(|ranks| ranks != "1") {
        caveats.push(Caveat {
            message: format!("{name} is data parallel, and is simulated as one scheduler unless --was says otherwise"),
            remedy:
                "the ranks of a mixture of experts step together, so give --was slots and batch_tokens their sums; \
                     for any other model give --was replicas=N, and --was kv_tokens with the size of one"
                    .into(),
        });
    }
    caveats
}
