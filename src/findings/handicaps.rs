//! The fairness check `build`: which engines had a known handicap, by what the manifest recorded of each.

use std::collections::BTreeSet;

use serde::Serialize;

use super::fairness::Standing;
use super::launches;
use super::warnings::{Warning, WarningKind};
use crate::model::{BuildRecord, EngineRecord, HandicapRecord, Manifest, Presence};
use crate::text::listed;

const UNUSED_GPU: &str = "an unused GPU";

#[derive(Clone, Debug, Serialize)]
pub struct Handicap {
    pub engine: String,
    /// What was looked for, such as "eager mode".
    pub name: String,
    /// A short clause, such as "vllm runs in eager mode".
    pub summary: String,
    pub seen_in: String,
    pub remedy: String,
    /// Every engine has it alike, so it lowers the figures without favouring one.
    pub shared: bool,
    /// Every other engine either has it alike or could not be checked for it, so it may favour none.
    pub may_be_shared: bool,
    /// The summary without the engine's name.
    #[serde(skip)]
    phrase: String,
    /// Where it had it, if not in every launch.
    #[serde(skip)]
    levels: BTreeSet<u32>,
}

pub struct BuildCheck {
    pub status: Standing,
    pub detail: String,
    pub handicaps: Vec<Handicap>,
}

/// What is known of one engine, over all of its launches.
#[derive(Default)]
struct EngineBuild {
    handicaps: Vec<Handicap>,
    ruled_out: Vec<String>,
    /// Each reason, with the names of what it kept from being seen.
    not_seen: Vec<(String, Vec<String>)>,
    /// Why nothing at all was looked for.
    not_checked: Option<&'static str>,
}

pub fn check(manifest: &Manifest) -> BuildCheck {
    let engines: Vec<EngineBuild> = manifest.engines.iter().map(|engine| of_engine(manifest, engine)).collect();
    let mut handicaps: Vec<Handicap> = engines.iter().flat_map(|engine| engine.handicaps.clone()).collect();
    // The same handicap can cost two kinds of engine different amounts. A contest on the CPU alone is even.
    let is_one_kind = manifest.engines.windows(2).all(|pair| pair[0].kind == pair[1].kind);
    for handicap in &mut handicaps {
        let is_same = |other: &Handicap| other.phrase == handicap.phrase && other.levels == handicap.levels;
        let has_it = |engine: &EngineBuild| engine.handicaps.iter().any(is_same);
        let is_unknown = |engine: &EngineBuild| {
            engine.not_checked.is_some() || engine.not_seen.iter().any(|(_, names)| names.contains(&handicap.name))
        };
        let costs_alike = engines.len() > 1 && (is_one_kind || handicap.name == UNUSED_GPU);
        let shared = costs_alike && engines.iter().all(has_it);
        let may_be_shared = costs_alike && !shared && engines.iter().all(|engine| has_it(engine) || is_unknown(engine));
        handicap.shared = shared;
        handicap.may_be_shared = may_be_shared;
    }
    let status = if handicaps.iter().any(Handicap::is_unfair) {
        Standing::Unfair
    } else if engines.iter().any(|engine| engine.not_checked.is_some() || !engine.not_seen.is_empty()) {
        Standing::Unknown
    } else {
        Standing::Fair
    };
    let mut parts: Vec<String> = handicaps.iter().map(Handicap::with_evidence).collect();
    if handicaps.iter().any(|handicap| handicap.shared) && status != Standing::Unfair {
        parts.push("the engines have these handicaps alike".into());
    }
    for (record, engine) in manifest.engines.iter().zip(&engines) {
        parts.extend(engine.describe(record));
    }
    BuildCheck { status, detail: parts.join("; "), handicaps }
}

fn of_engine(manifest: &Manifest, engine: &EngineRecord) -> EngineBuild {
    let mut build = EngineBuild::default();
    if engine.simulated {
        return build;
    }
    let launches = launches::measured(manifest, engine);
    let records: Vec<Option<&BuildRecord>> = match &launches[..] {
        [] => vec![engine.build.as_ref()],
        launches => launches.iter().map(|launch| launch.build.as_ref()).collect(),
    };
    let has_gpu = machine_has_gpu(manifest);
    let each: Vec<Vec<HandicapRecord>> = records.iter().flatten().map(|record| with_gpu_use(record, has_gpu)).collect();
    if each.len() < records.len() {
        build.not_checked = Some("this run did not record its build");
    } else if records.iter().flatten().any(|record| record.gpu.is_none() && record.handicaps.is_empty()) {
        build.not_checked = Some("its engine file lists no handicaps");
    }
    for (index, HandicapRecord { name, presence }) in each.iter().flatten().enumerate() {
        let same_name = || each.iter().flatten().filter(|other| other.name == *name);
        if each.iter().flatten().take(index).any(|other| other.name == *name && is_alike(&other.presence, presence)) {
            continue;
        }
        match presence {
            Presence::Present { phrase, seen_in, remedy } => {
                let launches_with_it = same_name().filter(|other| is_alike(&other.presence, presence)).count();
                let phrase =
                    if launches_with_it < each.len() { format!("{phrase} at some levels") } else { phrase.clone() };
                let mut levels = BTreeSet::new();
                for (launch, found) in launches.iter().zip(&each).filter(|_| launches_with_it < each.len()) {
                    if found.iter().any(|other| other.name == *name && is_alike(&other.presence, presence)) {
                        levels.extend(launch.levels.iter().flatten());
                    }
                }
                build.handicaps.push(Handicap {
                    engine: engine.name.clone(),
                    name: name.clone(),
                    summary: format!("{} {phrase}", engine.name),
                    seen_in: seen_in.clone(),
                    remedy: remedy.clone(),
                    shared: false,
                    may_be_shared: false,
                    levels,
                    phrase,
                });
            }
            Presence::Absent if same_name().all(|other| other.presence == Presence::Absent) => {
                build.ruled_out.push(name.clone());
            }
            Presence::Absent => {}
            Presence::Unknown { reason } => match build.not_seen.iter_mut().find(|(known, _)| known == reason) {
                Some((_, names)) => names.push(name.clone()),
                None => build.not_seen.push((reason.clone(), vec![name.clone()])),
            },
        }
    }
    build
}

/// Two launches may show the same handicap in different places.
fn is_alike(a: &Presence, b: &Presence) -> bool {
    match (a, b) {
        (Presence::Present { phrase: a, .. }, Presence::Present { phrase: b, .. }) => a == b,
        _ => a == b,
    }
}

/// NVML sees only NVIDIA's GPUs. Any other is known by an engine that uses it.
fn machine_has_gpu(manifest: &Manifest) -> bool {
    let mut records = manifest.engines.iter().flat_map(|engine| {
        let of_launches = engine.launches.iter().flat_map(|launch| &launch.build);
        of_launches.chain(&engine.build)
    });
    let uses_gpu_here = |record: &BuildRecord| {
        record.not_seen_here.is_none() && record.gpu.as_ref().is_some_and(|gpu| gpu.is_used == Some(true))
    };
    !manifest.hardware.gpus.is_empty() || records.any(uses_gpu_here)
}

/// The recorded handicaps, and the one that depends on the rest of the run: computing on the CPU beside a GPU.
fn with_gpu_use(record: &BuildRecord, machine_has_gpu: bool) -> Vec<HandicapRecord> {
    let mut handicaps = record.handicaps.clone();
    let Some(gpu) = &record.gpu else { return handicaps };
    let presence = match (gpu.is_used, &record.not_seen_here) {
        (Some(true), _) => Presence::Absent,
        (_, Some(reason)) => Presence::Unknown { reason: reason.clone() },
        _ if !machine_has_gpu => return handicaps,
        (None, None) => Presence::Unknown { reason: "its device was not seen".into() },
        (Some(false), None) => Presence::Present {
            phrase: "runs on the CPU although the machine has a GPU".into(),
            seen_in: gpu.seen_in.clone().unwrap_or_default(),
            remedy: gpu.remedy.clone(),
        },
    };
    handicaps.push(HandicapRecord { name: UNUSED_GPU.into(), presence });
    handicaps
}

impl EngineBuild {
    /// What was and was not seen, apart from the handicaps that it has.
    fn describe(&self, engine: &EngineRecord) -> Vec<String> {
        let name = &engine.name;
        let mut parts = Vec::new();
        if engine.simulated {
            parts.push(format!("{name} is simulated"));
        }
        if !self.ruled_out.is_empty() {
            parts.push(format!("ruled out for {name}: {}", listed(&self.ruled_out)));
        }
        for (reason, names) in &self.not_seen {
            parts.push(format!("not known for {name}: {} ({reason})", listed(names)));
        }
        parts.extend(self.not_checked.map(|reason| format!("not known for {name}: {reason}")));
        if parts.is_empty() && self.handicaps.is_empty() {
            parts.push(format!("no known handicap applies to {name}"));
        }
        parts
    }
}

impl Handicap {
    pub fn is_unfair(&self) -> bool {
        !self.shared && !self.may_be_shared
    }

    fn with_evidence(&self) -> String {
        format!("{} (seen in {})", self.summary, self.seen_in)
    }

    pub fn warning(&self) -> Warning {
        if self.shared {
            let message = format!("every engine {}, so all figures may be lower than the machine allows", self.phrase);
            Warning::new(WarningKind::SharedHandicap, message, &self.remedy)
        } else if self.may_be_shared {
            let message =
                format!("{}, and it is not known whether every other engine is alike in that", self.with_evidence());
            Warning::new(WarningKind::SharedHandicap, message, &self.remedy)
        } else {
            Warning::new(WarningKind::Unfair, self.with_evidence(), &self.remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{About, FORMAT, LaunchRecord, LevelRecord, Status};
    use crate::time::Epoch;

    /// Two engines of one kind, each launched once for each of two levels.
    fn status(presences: [[&Presence; 2]; 2]) -> Standing {
        let launch = |(presence, level): (&Presence, u32)| {
            let handicaps = vec![HandicapRecord { name: "a debug build".into(), presence: presence.clone() }];
            let build = Some(BuildRecord { handicaps, ..BuildRecord::default() });
            LaunchRecord { levels: Some(vec![level]), build, ..LaunchRecord::default() }
        };
        let engine = |by_level: [&Presence; 2]| EngineRecord {
            launches: by_level.into_iter().zip(0..).map(launch).collect(),
            ..EngineRecord::default()
        };
        let about = About {
            engines: presences.map(engine).into(),
            levels: vec![LevelRecord::default(); 2],
            ..About::default()
        };
        check(&Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about }).status
    }

    #[test]
    fn a_handicap_is_shared_only_level_by_level_and_an_unseen_opponent_leaves_it_unknown() {
        let yes =
            &Presence::Present { phrase: "is a debug build".into(), seen_in: String::new(), remedy: String::new() };
        let (no, unseen) = (&Presence::Absent, &Presence::Unknown { reason: "it is remote".into() });
        assert_eq!(status([[yes, no], [yes, no]]), Standing::Fair);
        assert_eq!(status([[yes, no], [no, yes]]), Standing::Unfair);
        assert_eq!(status([[yes, yes], [no, no]]), Standing::Unfair);
        assert_eq!(status([[yes, yes], [unseen, unseen]]), Standing::Unknown);
    }
}
