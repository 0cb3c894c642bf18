//! Lineup entries in order of speed, with those that the data cannot tell apart sharing a rank.

use std::collections::BTreeMap;

use serde::Serialize;

use super::results::{LevelResult, Repeat};
use super::stats::Estimate;
use super::sweep::{Sweep, Verdict, ratios, resolution, verdict};
use crate::engines::EngineRecord;
use crate::tables::Run;

#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    pub name: String,
    /// An open loop sets the throughput, so there the end-to-end time decides.
    pub by_latency: bool,
    pub entries: Vec<Ranked>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Ranked {
    pub rank: usize,
    pub engine: String,
    /// What sets it apart from the others of its kind.
    pub settings: Vec<String>,
    /// Its speed over the fastest one's: the geometric mean over the levels.
    pub relative_speed: Option<Estimate>,
    /// Against the fastest.
    pub verdict: Verdict,
}

/// Two engines of different kinds need no ranking beside their ratio.
pub fn find(run: &Run, results: &[LevelResult]) -> Vec<Ranking> {
    let is_wanted = match &run.manifest.engines[..] {
        [a, b] => a.kind == b.kind,
        engines => engines.len() > 2,
    };
    let sweeps = Sweep::of_speed(run, results).into_iter().filter(|_| is_wanted);
    sweeps.filter_map(|sweep| rank(run, &sweep)).collect()
}

fn rank(run: &Run, sweep: &Sweep) -> Option<Ranking> {
    let mut engines = sweep.engines();
    let has_failures = engines.iter().any(|engine| sweep.results_of(engine).any(|result| result.requests.failed > 0));
    let by_latency = sweep.first.users.is_none() && !has_failures;
    let over = |a: &str, b: &str| relative(sweep, a, b, by_latency);
    let yardstick = *engines.iter().find(|engine| over(engine, engine).is_some())?;
    let speed = |engine: &str| over(engine, yardstick).map_or(0.0, |ratio| ratio.value);
    engines.sort_by(|a, b| speed(b).total_cmp(&speed(a)));
    let (mut entries, mut tier) = (Vec::new(), 0);
    for (place, engine) in engines.iter().enumerate() {
        if over(engine, engines[tier]).is_none_or(|ratio| verdict(&ratio) == Verdict::Behind) {
            tier = place;
        }
        let relative_speed = over(engine, engines[0]);
        entries.push(Ranked {
            rank: tier + 1,
            engine: (*engine).to_owned(),
            settings: run.manifest.engine(engine).map(|record| settings(run, record)).unwrap_or_default(),
            verdict: if place == 0 { Verdict::Equal } else { relative_speed.as_ref().map_or(Verdict::Behind, verdict) },
            relative_speed,
        });
    }
    Some(Ranking { name: sweep.name(), by_latency, entries })
}

fn relative(sweep: &Sweep, engine: &str, other: &str, by_latency: bool) -> Option<Estimate> {
    let speed: fn(&Repeat) -> Option<f64> = match by_latency {
        true => |repeat| repeat.end_to_end_p50_ms.map(f64::recip),
        false => |repeat| Some(repeat.output_tokens_per_s),
    };
    let (mut logs, mut coarsest): (BTreeMap<u32, Vec<f64>>, f64) = (BTreeMap::new(), 0.0);
    for (ours, theirs) in sweep.results_of(engine).filter_map(|ours| Some((ours, sweep.result(other, ours.level)?))) {
        ratios(ours, theirs, speed)
            .into_iter()
            .for_each(|(repeat, ratio)| logs.entry(repeat).or_default().push(ratio.ln()));
        coarsest = coarsest.max(resolution(ours).hypot(resolution(theirs)));
    }
    let levels = logs.values().map(Vec::len).max()?;
    let whole = logs.values().filter(|logs| logs.len() == levels);
    let means: Vec<f64> = whole.map(|logs| (logs.iter().sum::<f64>() / levels as f64).exp()).collect();
    Estimate::of_ratios(&means, if engine == other { 0.0 } else { coarsest })
}

fn settings(run: &Run, engine: &EngineRecord) -> Vec<String> {
    let alike = run.manifest.engines.iter().filter(|other| other.kind == engine.kind);
    let all: Vec<Vec<String>> = alike.map(choices).collect();
    choices(engine).into_iter().filter(|choice| all.iter().any(|other| !other.contains(choice))).collect()
}

/// Each flag with its value, each variable, and for an attached engine what it says of itself.
fn choices(engine: &EngineRecord) -> Vec<String> {
    let Some(launch) = engine.launches.first() else {
        let facts = engine.facts.iter().map(|(fact, value)| format!("{fact} {value}"));
        return facts.chain([format!("model {}", engine.model)]).collect();
    };
    let is_flag = |word: &str| word.starts_with('-') && word.parse::<f64>().is_err();
    let port = engine.url.rsplit(':').next().unwrap_or_default().trim_end_matches('/');
    let flags = launch.command.chunk_by(|_, next| !is_flag(next));
    let flags = flags.filter(|flag| flag.last().is_none_or(|value| value != port)).map(|flag| flag.join(" "));
    let cpus = engine.cpus.as_ref().map(|cpus| crate::text::counted(cpus.len(), "CPU"));
    flags.chain(launch.env.iter().map(|(name, value)| format!("{name}={value}"))).chain(cpus).collect()
}
