//! The fairness checks in words.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::findings::fairness::{
    CheckKind, CheckResult, CheckStatus, DeviceSharing, EngineBuild, FairnessCheck, Handicap, HandicapKind, NotChecked,
    Sharing, Unseen,
};
use crate::findings::precision::{kv_precision, parameters, precision};
use crate::model::{Attention, EngineRecord, Manifest, load_name};
use crate::text::{count, counted, listed};

/// A check as `summary.json` has it.
#[derive(Serialize)]
pub struct CheckText {
    pub check: CheckKind,
    pub status: CheckStatus,
    pub detail: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    handicaps: Vec<HandicapText>,
}

#[derive(Serialize)]
struct HandicapText {
    engine: String,
    name: String,
    summary: String,
    seen_in: String,
    remedy: String,
    shared: bool,
    may_be_shared: bool,
}

pub fn describe(checks: &[FairnessCheck], manifest: &Manifest) -> Vec<CheckText> {
    let handicap_text = |handicap: &Handicap| HandicapText {
        engine: handicap.engine.clone(),
        name: name(&handicap.kind).to_owned(),
        summary: summary(handicap),
        seen_in: handicap.seen_in.clone(),
        remedy: handicap.remedy.clone(),
        shared: handicap.sharing == Sharing::Shared,
        may_be_shared: handicap.sharing == Sharing::MaybeShared,
    };
    let text = |check: &FairnessCheck| CheckText {
        check: check.kind,
        status: check.status(),
        detail: detail(check, manifest),
        handicaps: handicaps(check).map(handicap_text).collect(),
    };
    checks.iter().map(text).collect()
}

/// What made the contest unfair, for the head of a report. None if nothing did, or there was only one engine.
pub fn unfairness(checks: &[FairnessCheck], manifest: &Manifest) -> Option<String> {
    let mut reasons = Vec::new();
    for check in checks.iter().filter(|check| check.status() == CheckStatus::Unfair) {
        match check.kind {
            CheckKind::Build => {
                reasons.extend(handicaps(check).filter(|handicap| handicap.sharing == Sharing::NotShared).map(summary));
            }
            _ => reasons.push(detail(check, manifest)),
        }
    }
    (manifest.engines.len() > 1 && !manifest.is_one_matrix() && !reasons.is_empty())
        .then(|| format!("This contest is unfair: {}.", reasons.join("; ")))
}

pub fn title(kind: CheckKind) -> &'static str {
    match kind {
        CheckKind::Prompts => "Same prompts",
        CheckKind::PromptTokens => "Same token counts",
        CheckKind::OutputTokens => "Same output lengths",
        CheckKind::KvSize => "Same KV size",
        CheckKind::Precision => "Same weights",
        CheckKind::CacheHits => "No unplanned cache hits",
        CheckKind::Device => "No shared device",
        CheckKind::Build => "Comparable builds",
    }
}

pub fn remedy(kind: CheckKind) -> &'static str {
    match kind {
        CheckKind::Prompts => "use scripted history, so that each engine gets the same bytes",
        CheckKind::PromptTokens => "their templates or tokenizers differ; endpoint = \"completions\" sends token ids",
        CheckKind::OutputTokens => "compare by TPOT, or make every engine write to the planned length",
        CheckKind::KvSize => "launch them from a lineup with `kv_tokens`, and leave the cache's flags to abreast",
        CheckKind::Precision => "give each the same checkpoint at the same precision, unless that is the comparison",
        CheckKind::CacheHits => "leave out --salt, or restart the engine first",
        CheckKind::Device => "use --mode alternate, or give each engine its own `cpus` or GPU",
        CheckKind::Build => "build and start each engine as its makers advise",
    }
}

pub fn detail(check: &FairnessCheck, manifest: &Manifest) -> String {
    let engines = &manifest.engines;
    let noun = if check.kind == CheckKind::OutputTokens { "answer" } else { "prompt" };
    let mut detail = match &check.result {
        CheckResult::Prompts { pairs: 0, .. } => "no request went to more than one engine".into(),
        CheckResult::Prompts { pairs, differing: 0 } => format!("{} matched by index", counted(*pairs, "request")),
        CheckResult::Prompts { pairs, differing } => {
            format!("{} of {} differed between the engines", count(*differing), counted(*pairs, "prompt"))
        }
        CheckResult::Lengths { pairs: 0, .. } if check.kind == CheckKind::OutputTokens => {
            "no answer of a planned length was counted by two engines, outside levels that overload them".into()
        }
        CheckResult::Lengths { pairs: 0, .. } => format!("no {noun} was counted by two engines"),
        CheckResult::Lengths { pairs, example: None, .. } => format!("equal in {}", counted(*pairs, noun)),
        CheckResult::Lengths { pairs, differing, example: Some([(a, of_a), (b, of_b)]) } => format!(
            "{} of {} differed in length, such as {} tokens on {a} and {} on {b}",
            count(*differing),
            counted(*pairs, noun),
            count(*of_a),
            count(*of_b)
        ),
        CheckResult::SameKvSize(sizes) => format!("{} tokens each", listed(sizes.iter().copied().map(count))),
        CheckResult::SameKvSizeForLongest(sizes) => format!(
            "{} tokens each, but more requests ran at once than are sure to fit",
            listed(sizes.iter().copied().map(count))
        ),
        CheckResult::DifferentKvSizes { sizes, level } => {
            let example =
                level.map_or(String::new(), |level| format!(", such as at {}", load_name(&manifest.label(level))));
            let sizes = listed(sizes.iter().map(|(engine, size)| format!("{} on {engine}", count(*size))));
            format!("the KV caches differ{example}, in tokens: {sizes}")
        }
        CheckResult::UnknownKvSize { engines } => format!("not known for {}", listed(engines)),
        CheckResult::SamePrecision(precision) => format!("{precision} on each"),
        CheckResult::DifferentPrecisions => format!("the weights' precision differs: {}", on_each(engines, precision)),
        CheckResult::DifferentModels => {
            let sizes = on_each(engines, |engine| parameters(engine).map(|size| count(size as u64)));
            format!("the models differ, in parameters: {sizes}")
        }
        CheckResult::DifferentLayers => format!("the models differ, in their layers: {}", on_each(engines, layers)),
        CheckResult::UnknownPrecision => format!("precision {}", on_each(engines, precision)),
        CheckResult::NoUnplannedHits { requests } => format!("none in {}", counted(*requests, "request")),
        CheckResult::UnplannedHits { requests, engines } => format!(
            "{} on {} found more in the cache than the plan had put there",
            counted(*requests, "request"),
            listed(engines)
        ),
        CheckResult::UnknownHits { engines } => format!("no count of cached tokens from {}", listed(engines)),
        CheckResult::Alternated => "they ran in turn".into(),
        CheckResult::Device { engines, sharing } => device(&listed(engines), *sharing),
        CheckResult::Builds(builds) => of_builds(check, builds, engines),
    };
    // The engines' defaults differ in these two, so they are disclosed and fail no check.
    if check.kind == CheckKind::KvSize {
        for engine in engines {
            if let Some(note) = kv_size_note(engine) {
                detail += &format!("; {note}");
            }
            if let Some(size) = engine.fact("host_cache_mib").filter(|size| *size != "0") {
                detail += &format!("; {} also keeps up to {size} MiB of prompts in host memory", engine.name);
            }
        }
    }
    let of_cache = |engine: &EngineRecord| kv_precision(&engine.facts);
    if check.kind == CheckKind::Precision && engines.iter().filter_map(of_cache).collect::<BTreeSet<_>>().len() > 1 {
        detail += &format!("; the KV cache's precision differs: {}", on_each(engines, of_cache));
    }
    detail
}

/// None unless the tokens that its KV cache holds depend on the requests' lengths.
pub fn kv_size_note(engine: &EngineRecord) -> Option<String> {
    let effect = match Attention::from_facts(&engine.facts) {
        Some(Attention::SlidingWindow) => "it holds more as its sliding-window layers drop old tokens",
        Some(Attention::Recurrent) => "it holds fewer tokens in shorter ones, since each has a state of a fixed size",
        _ => "it may hold more or fewer tokens in others",
    };
    let note = format!("{}'s KV size is what it is sure to hold in its longest requests, and {effect}", engine.name);
    engine.kv_size_depends_on_length().then_some(note)
}

fn layers(engine: &EngineRecord) -> Option<String> {
    let experts = engine.fact("experts").map_or("no experts".into(), |experts| format!("{experts} experts"));
    Some(match Attention::from_facts(&engine.facts)? {
        Attention::Full => format!("full attention with {experts}"),
        Attention::SlidingWindow => format!("a sliding window with {experts}"),
        Attention::Recurrent => format!("recurrent layers with {experts}"),
    })
}

fn on_each(engines: &[EngineRecord], value: impl Fn(&EngineRecord) -> Option<String>) -> String {
    listed(engines.iter().map(|engine| format!("{} on {}", value(engine).unwrap_or("unknown".into()), engine.name)))
}

fn device(both: &str, sharing: DeviceSharing) -> String {
    match sharing {
        DeviceSharing::Simulated => "a simulated engine uses no device".into(),
        DeviceSharing::OwnHosts => "they have different hosts".into(),
        DeviceSharing::OwnGpus => "each had its own GPU".into(),
        DeviceSharing::OwnCpus => "each was pinned to its own CPUs, though memory bandwidth is shared".into(),
        DeviceSharing::SameHostName => format!("{both} ran at once behind one host name"),
        DeviceSharing::SameGpu => format!("{both} ran at once on the same GPU"),
        DeviceSharing::SameMachine => format!("{both} ran at once on this machine, and may have shared its cores"),
        DeviceSharing::SameCores => format!("{both} ran at once on the same cores"),
    }
}

fn handicaps(check: &FairnessCheck) -> impl Iterator<Item = &Handicap> {
    let builds = if let CheckResult::Builds(builds) = &check.result { &builds[..] } else { &[] };
    builds.iter().flat_map(|build| &build.handicaps)
}

fn of_builds(check: &FairnessCheck, builds: &[EngineBuild], engines: &[EngineRecord]) -> String {
    let mut parts: Vec<String> = handicaps(check).map(with_evidence).collect();
    if handicaps(check).any(|handicap| handicap.sharing == Sharing::Shared) && check.status() != CheckStatus::Unfair {
        parts.push("the engines have these handicaps alike".into());
    }
    for (engine, build) in engines.iter().zip(builds) {
        parts.extend(apart_from_handicaps(engine, build));
    }
    parts.join("; ")
}

fn apart_from_handicaps(engine: &EngineRecord, build: &EngineBuild) -> Vec<String> {
    let engine_name = &engine.name;
    let mut parts = Vec::new();
    if engine.simulated {
        parts.push(format!("{engine_name} is simulated"));
    }
    if !build.ruled_out.is_empty() {
        parts.push(format!("{engine_name} has none of these handicaps: {}", listed(build.ruled_out.iter().map(name))));
    }
    for (unseen, kinds) in &build.not_seen {
        let reason = match unseen {
            Unseen::Recorded(reason) => reason,
            Unseen::Device => "its device was not seen",
        };
        parts.push(format!("not known for {engine_name}: {} ({reason})", listed(kinds.iter().map(name))));
    }
    if let Some(not_checked) = build.not_checked {
        let reason = match not_checked {
            NotChecked::NotRecorded => "this run did not record its build",
            NotChecked::NoneListed => "its engine file lists no handicaps",
        };
        parts.push(format!("not known for {engine_name}: {reason}"));
    }
    if parts.is_empty() && build.handicaps.is_empty() {
        parts.push(format!("no known handicap applies to {engine_name}"));
    }
    parts
}

fn name(kind: &HandicapKind) -> &str {
    match kind {
        HandicapKind::Listed(name) => name,
        HandicapKind::UnusedGpu => "an unused GPU",
    }
}

/// Such as "runs in eager mode".
fn phrase(handicap: &Handicap) -> String {
    let phrase = handicap.phrase.as_deref().unwrap_or("runs on the CPU although the machine has a GPU");
    if handicap.levels.is_some() { format!("{phrase} at some levels") } else { phrase.to_owned() }
}

fn summary(handicap: &Handicap) -> String {
    format!("{} {}", handicap.engine, phrase(handicap))
}

fn with_evidence(handicap: &Handicap) -> String {
    format!("{} (seen in {})", summary(handicap), handicap.seen_in)
}

pub fn handicap_warning(handicap: &Handicap) -> String {
    match handicap.sharing {
        Sharing::Shared => {
            format!("every engine {}, so all figures may be lower than the machine allows", phrase(handicap))
        }
        Sharing::MaybeShared => {
            format!("{}, and it is not known whether every other engine is alike in that", with_evidence(handicap))
        }
        Sharing::NotShared => with_evidence(handicap),
    }
}
