//! The fairness check `build`: which engines had a known handicap, by what the manifest recorded of each.

use std::collections::BTreeSet;

use crate::findings::launches;
use crate::model::{BuildRecord, EngineRecord, Manifest, Presence};

/// What is known of one engine, over all of its launches.
#[derive(Clone, Debug, Default)]
pub struct EngineBuild {
    pub handicaps: Vec<Handicap>,
    pub ruled_out: Vec<HandicapKind>,
    /// Each reason, with what it kept from being seen.
    pub not_seen: Vec<(Unseen, Vec<HandicapKind>)>,
    pub not_checked: Option<NotChecked>,
}

#[derive(Clone, Debug)]
pub struct Handicap {
    pub engine: String,
    pub kind: HandicapKind,
    /// As the engine file words it, such as "runs in eager mode". None for an unused GPU.
    pub phrase: Option<String>,
    pub seen_in: String,
    pub remedy: String,
    /// The levels at which the engine had it. None if it had it in every launch.
    pub levels: Option<BTreeSet<u32>>,
    pub sharing: Sharing,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HandicapKind {
    /// By its name in the engine file, such as "eager mode".
    Listed(String),
    /// The engine computes on the CPU although the machine has a GPU.
    UnusedGpu,
}

/// Whether the other engines have the same handicap. Then it lowers the figures without favouring one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Shared,
    /// Every other engine either has it or could not be checked for it.
    MaybeShared,
    NotShared,
}

/// Why it is not known whether an engine has a handicap.
#[derive(Clone, Debug, PartialEq)]
pub enum Unseen {
    /// The reason that the run recorded.
    Recorded(String),
    Device,
}

/// Why no handicap was looked for.
#[derive(Clone, Copy, Debug)]
pub enum NotChecked {
    NotRecorded,
    NoneListed,
}

/// What one launch showed of one kind of handicap.
#[derive(Clone, PartialEq)]
enum Sighting {
    Present { phrase: Option<String> },
    Absent,
    Unknown(Unseen),
}

struct LaunchCheck {
    kind: HandicapKind,
    sighting: Sighting,
    seen_in: String,
    remedy: String,
}

/// For each engine, in the lineup's order.
pub fn find(manifest: &Manifest) -> Vec<EngineBuild> {
    let unshared: Vec<EngineBuild> = manifest.engines.iter().map(|engine| of_engine(manifest, engine)).collect();
    let is_one_kind = manifest.engines.windows(2).all(|pair| pair[0].kind == pair[1].kind);
    let mut builds = unshared.clone();
    for handicap in builds.iter_mut().flat_map(|build| &mut build.handicaps) {
        // The same handicap can cost two kinds of engine different amounts. A contest on the CPU alone is even.
        if unshared.len() > 1 && (is_one_kind || handicap.kind == HandicapKind::UnusedGpu) {
            handicap.sharing = sharing(handicap, &unshared);
        }
    }
    builds
}

fn sharing(handicap: &Handicap, builds: &[EngineBuild]) -> Sharing {
    let is_same = |other: &Handicap| other.phrase == handicap.phrase && other.levels == handicap.levels;
    let has_it = |build: &EngineBuild| build.handicaps.iter().any(is_same);
    let is_unknown = |build: &EngineBuild| {
        build.not_checked.is_some() || build.not_seen.iter().any(|(_, kinds)| kinds.contains(&handicap.kind))
    };
    if builds.iter().all(has_it) {
        Sharing::Shared
    } else if builds.iter().all(|build| has_it(build) || is_unknown(build)) {
        Sharing::MaybeShared
    } else {
        Sharing::NotShared
    }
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
    let by_launch: Vec<Vec<LaunchCheck>> = records.iter().flatten().map(|record| checks(record, has_gpu)).collect();
    if by_launch.len() < records.len() {
        build.not_checked = Some(NotChecked::NotRecorded);
    } else if records.iter().flatten().any(|record| record.gpu.is_none() && record.handicaps.is_empty()) {
        build.not_checked = Some(NotChecked::NoneListed);
    }
    let all_checks = || by_launch.iter().flatten();
    for (position, check) in all_checks().enumerate() {
        let is_same = |other: &LaunchCheck| other.kind == check.kind && other.sighting == check.sighting;
        if all_checks().take(position).any(is_same) {
            continue;
        }
        match &check.sighting {
            Sighting::Present { phrase } => {
                let with_it = launches.iter().zip(&by_launch).filter(|(_, checks)| checks.iter().any(is_same));
                let levels = with_it.flat_map(|(launch, _)| launch.levels.iter().flatten().copied());
                let is_in_all = by_launch.iter().all(|checks| checks.iter().any(is_same));
                build.handicaps.push(Handicap {
                    engine: engine.name.clone(),
                    kind: check.kind.clone(),
                    phrase: phrase.clone(),
                    seen_in: check.seen_in.clone(),
                    remedy: check.remedy.clone(),
                    levels: (!is_in_all).then(|| levels.collect()),
                    sharing: Sharing::NotShared,
                });
            }
            Sighting::Absent => {
                if all_checks().filter(|other| other.kind == check.kind).all(is_same) {
                    build.ruled_out.push(check.kind.clone());
                }
            }
            Sighting::Unknown(reason) => match build.not_seen.iter_mut().find(|(known, _)| known == reason) {
                Some((_, kinds)) => kinds.push(check.kind.clone()),
                None => build.not_seen.push((reason.clone(), vec![check.kind.clone()])),
            },
        }
    }
    build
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
fn checks(record: &BuildRecord, machine_has_gpu: bool) -> Vec<LaunchCheck> {
    let mut checks = Vec::new();
    for handicap in &record.handicaps {
        let (sighting, seen_in, remedy) = match handicap.presence.clone() {
            Presence::Present { phrase, seen_in, remedy } => {
                (Sighting::Present { phrase: Some(phrase) }, seen_in, remedy)
            }
            Presence::Absent => (Sighting::Absent, String::new(), String::new()),
            Presence::Unknown { reason } => (Sighting::Unknown(Unseen::Recorded(reason)), String::new(), String::new()),
        };
        checks.push(LaunchCheck { kind: HandicapKind::Listed(handicap.name.clone()), sighting, seen_in, remedy });
    }
    let Some(gpu) = &record.gpu else { return checks };
    let sighting = match (gpu.is_used, &record.not_seen_here) {
        (Some(true), _) => Sighting::Absent,
        (_, Some(reason)) => Sighting::Unknown(Unseen::Recorded(reason.clone())),
        _ if !machine_has_gpu => return checks,
        (None, None) => Sighting::Unknown(Unseen::Device),
        (Some(false), None) => Sighting::Present { phrase: None },
    };
    let seen_in = gpu.seen_in.clone().unwrap_or_default();
    checks.push(LaunchCheck { kind: HandicapKind::UnusedGpu, sighting, seen_in, remedy: gpu.remedy.clone() });
    checks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::fairness::{CheckKind, CheckResult, CheckStatus, FairnessCheck};
    use crate::model::{About, FORMAT, HandicapRecord, LaunchRecord, LevelRecord, Status};
    use crate::time::Epoch;

    /// Two engines of one kind, each launched once for each of two levels.
    fn status(presences: [[&Presence; 2]; 2]) -> CheckStatus {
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
        let builds = find(&Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about });
        FairnessCheck { kind: CheckKind::Build, result: CheckResult::Builds(builds) }.status()
    }

    #[test]
    fn a_handicap_is_shared_only_level_by_level_and_an_unseen_opponent_leaves_it_unknown() {
        let yes =
            &Presence::Present { phrase: "is a debug build".into(), seen_in: String::new(), remedy: String::new() };
        let (no, unseen) = (&Presence::Absent, &Presence::Unknown { reason: "it is remote".into() });
        assert_eq!(status([[yes, no], [yes, no]]), CheckStatus::Fair);
        assert_eq!(status([[yes, no], [no, yes]]), CheckStatus::Unfair);
        assert_eq!(status([[yes, yes], [no, no]]), CheckStatus::Unfair);
        assert_eq!(status([[yes, yes], [unseen, unseen]]), CheckStatus::Unknown);
    }
}
