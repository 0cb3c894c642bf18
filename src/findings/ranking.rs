//! Lineup entries in order of speed, with those that the data cannot tell apart sharing a rank.

use serde::Serialize;

use super::launches::{self, LaunchOption};
use super::results::LevelResult;
use super::stats::Estimate;
use super::sweep::Sweep;
use super::verdict::{Contest, Criterion, Verdict};
use crate::model::{EngineRecord, Run};

#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    pub name: String,
    /// All kept up with an open loop, so that their speed is their end-to-end time and not their throughput.
    pub by_latency: bool,
    /// How many loads its ratios are the mean of.
    #[serde(skip)]
    pub levels: usize,
    pub entries: Vec<Ranked>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Ranked {
    pub rank: usize,
    pub engine: String,
    /// What sets it apart from the others of its kind.
    pub settings: Vec<Setting>,
    /// The heaviest level at which it met the SLO, or else the heaviest that it played.
    pub level: u32,
    /// The line that launched it for that level. None for an attached engine.
    pub command: Option<String>,
    /// Its speed over the first entry's: the geometric mean over the levels.
    pub relative_speed: Option<Estimate>,
    /// Against the first entry.
    pub verdict: Verdict,
    pub decided_by: Criterion,
    /// All ratios against the first entry. None for that entry itself.
    pub against_first: Option<Contest>,
}

/// One way in which an engine was set up.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    Launch(LaunchOption),
    /// What an attached engine says of itself.
    Fact {
        name: String,
        value: String,
    },
    Model(String),
    /// How many CPUs it was pinned to.
    Cpus(usize),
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
    let engines = sweep.engines();
    let results: Vec<Vec<&LevelResult>> = engines.iter().map(|engine| sweep.results_of(engine).collect()).collect();
    let contests: Vec<Vec<Contest>> =
        results.iter().map(|ours| results.iter().map(|theirs| Contest::of(ours, theirs)).collect()).collect();
    let by_latency = contests.iter().flatten().all(|contest| contest.by_latency);
    let speed = |ours: usize, theirs: usize| {
        let contest = &contests[ours][theirs];
        if by_latency { contest.speed_ratio() } else { contest.throughput_ratio.clone() }
    };
    let reference = (0..engines.len()).find(|engine| speed(*engine, *engine).is_some())?;
    let count = |engine: usize, verdict| contests[engine].iter().filter(|contest| contest.verdict == verdict).count();
    // An engine that dropped out after the light loads must not rank above one that met the SLO at all of them.
    let meets_slo = |engine: usize| {
        results[engine].len() == sweep.levels.len()
            && results[engine].iter().all(|result| result.slo.as_ref().is_some_and(|slo| slo.passed))
    };
    let mut order: Vec<usize> = (0..engines.len()).collect();
    order.sort_by(|a, b| {
        let value = |engine: usize| speed(engine, reference).map_or(0.0, |ratio| ratio.value);
        let by_slo = meets_slo(*b).cmp(&meets_slo(*a));
        let by_defeats = count(*a, Verdict::Behind).cmp(&count(*b, Verdict::Behind));
        let by_wins = count(*b, Verdict::Ahead).cmp(&count(*a, Verdict::Ahead));
        by_slo.then(by_defeats).then(by_wins).then(value(*b).total_cmp(&value(*a)))
    });
    let first = order[0];
    let mut entries = Vec::new();
    let mut rank_start = 0;
    for (position, engine) in order.iter().copied().enumerate() {
        let is_beaten_by = |other: &usize| contests[engine][*other].verdict == Verdict::Behind;
        if order[rank_start..position].iter().any(is_beaten_by) {
            rank_start = position;
        }
        let contest = &contests[engine][first];
        let relative_speed = match speed(engine, first) {
            Some(own) if engine == first => Some(Estimate { interval: own.interval.map(|_| (1.0, 1.0)), ..own }),
            other => other,
        };
        let passed = results[engine].iter().take_while(|result| result.slo.as_ref().is_none_or(|slo| slo.passed));
        let level = passed.last().or(results[engine].last())?.level;
        let record = run.manifest.engine(engines[engine]);
        let launch = record.and_then(|record| launches::at_level(record, level).pop());
        entries.push(Ranked {
            level,
            command: launch.map(launches::command_line),
            rank: rank_start + 1,
            engine: engines[engine].to_owned(),
            settings: record.map(|record| settings(run, record)).unwrap_or_default(),
            relative_speed,
            verdict: if engine == first { Verdict::Equal } else { contest.verdict },
            decided_by: contest.decided_by,
            against_first: (engine != first).then(|| contest.clone()),
        });
    }
    Some(Ranking { name: sweep.name(), by_latency, levels: sweep.levels.len(), entries })
}

/// The settings that some other engine of its kind lacks.
fn settings(run: &Run, engine: &EngineRecord) -> Vec<Setting> {
    let same_kind = run.manifest.engines.iter().filter(|other| other.kind == engine.kind);
    let of_each: Vec<Vec<Setting>> = same_kind.map(|other| all_settings(run, other)).collect();
    let mut settings = all_settings(run, engine);
    settings.retain(|setting| of_each.iter().any(|others| !others.contains(setting)));
    settings
}

fn all_settings(run: &Run, engine: &EngineRecord) -> Vec<Setting> {
    let launches = launches::measured(&run.manifest, engine);
    if launches.is_empty() {
        let facts = engine.facts.clone().into_iter().map(|(name, value)| Setting::Fact { name, value });
        return facts.chain([Setting::Model(engine.model.clone())]).collect();
    }
    let flags = launches::options(&launches, launches::flags);
    let variables = launches::options(&launches, launches::variables);
    let mut settings: Vec<Setting> = flags.into_iter().chain(variables).map(Setting::Launch).collect();
    settings.extend(engine.cpus.as_ref().map(|cpus| Setting::Cpus(cpus.len())));
    settings
}
