//! Whether the engines ran on equal terms. Each difference is named, and so is whatever could not be checked.

mod check;
mod handicaps;

use std::collections::{BTreeSet, HashMap};

pub use self::check::{CheckKind, CheckResult, CheckStatus, DeviceSharing, FairnessCheck};
pub use self::handicaps::{EngineBuild, Handicap, HandicapKind, NotChecked, Sharing, Unseen};
use super::occupancy::{guaranteed_requests, in_flight};
use super::precision::{parameters, precision};
use super::reuse::UnplannedHits;
use crate::model::{Attention, EngineRecord, LevelRole, Mode, PassRow, RequestRow, Run, Tokens};

/// One format may store the embeddings twice where another ties them, so one model's counts can differ this much.
const MAX_PARAMETER_RATIO: f64 = 1.3;

type RequestPair<'a> = (&'a RequestRow, &'a RequestRow);

/// `unplanned_hits` are those of each engine, in the lineup's order.
pub fn check(run: &Run, unplanned_hits: &[UnplannedHits]) -> Vec<FairnessCheck> {
    let mut results = Vec::new();
    if run.manifest.engines.len() > 1 {
        let pairs = request_pairs(run);
        results.extend([
            (CheckKind::Prompts, prompts(&pairs)),
            (CheckKind::PromptTokens, lengths(&pairs, |request| request.input_tokens)),
            (CheckKind::OutputTokens, lengths(&pairs, |request| output_length(run, request))),
        ]);
        // The settings of a matrix differ on purpose, and may do so in these.
        if !run.manifest.is_one_matrix() {
            results.extend([(CheckKind::KvSize, kv_size(run)), (CheckKind::Precision, weights(&run.manifest.engines))]);
        }
        results.push((CheckKind::Device, device(run)));
    }
    results.push((CheckKind::CacheHits, cache_hits(run, unplanned_hits)));
    results.push((CheckKind::Build, CheckResult::Builds(handicaps::find(&run.manifest))));
    results.into_iter().map(|(kind, result)| FairnessCheck { kind, result }).collect()
}

/// Each measured request with the first other engine's that has its index.
fn request_pairs(run: &Run) -> Vec<RequestPair<'_>> {
    let mut pairs = Vec::new();
    for requests in run.requests.chunk_by(|a, b| (a.level, a.repeat) == (b.level, b.repeat)) {
        let mut firsts = HashMap::new();
        for request in requests.iter().filter(|request| request.is_measured()) {
            let first = *firsts.entry(request.index).or_insert(request);
            if first.engine != request.engine {
                pairs.push((first, request));
            }
        }
    }
    pairs
}

fn prompts(pairs: &[RequestPair]) -> CheckResult {
    let quotes_live_answer = |request: &RequestRow| request.answer_id.is_some() && request.turn > Some(0);
    let planned = |request: &RequestRow| (request.planned_input_tokens, request.planned_output_tokens);
    let differing = pairs.iter().filter(|(a, b)| quotes_live_answer(a) || planned(a) != planned(b)).count();
    CheckResult::Prompts { pairs: pairs.len(), differing }
}

/// None for a length that the engine was free to choose, or that overload cut: that is a result and not a condition.
fn output_length(run: &Run, request: &RequestRow) -> Option<Tokens> {
    let level = run.manifest.level(request.level)?;
    let is_planned = (level.fixed_length || !level.unsalted) && run.manifest.role(request.level) != LevelRole::Overload;
    request.output_tokens.filter(|_| request.is_ok() && is_planned)
}

fn lengths(requests: &[RequestPair], length: impl Fn(&RequestRow) -> Option<Tokens>) -> CheckResult {
    let mut pairs = 0;
    let mut differing = 0;
    let mut example = None;
    for (a, b) in requests {
        let Some((of_a, of_b)) = length(a).zip(length(b)) else { continue };
        pairs += 1;
        if of_a != of_b {
            differing += 1;
            example.get_or_insert_with(|| [(a.engine.clone(), of_a), (b.engine.clone(), of_b)]);
        }
    }
    CheckResult::Lengths { pairs, differing, example }
}

fn kv_size(run: &Run) -> CheckResult {
    let mut equal_sizes = BTreeSet::new();
    let mut unknown = BTreeSet::new();
    for passes in run.passes.chunk_by(|a, b| (a.level, a.repeat) == (b.level, b.repeat)) {
        let sizes: Vec<_> = passes.iter().filter_map(|pass| Some((pass.engine.clone(), pass.kv_tokens?))).collect();
        // A cache is a whole number of blocks, and an engine may choose a block size that no size is a multiple of.
        let block = passes.iter().filter_map(|pass| pass.block_tokens).max().unwrap_or(1).max(1);
        if sizes.iter().any(|(_, size)| size.abs_diff(sizes[0].1) >= block.into()) {
            let holds_everywhere = run
                .passes
                .iter()
                .all(|pass| pass.kv_tokens.is_none_or(|size| sizes.contains(&(pass.engine.clone(), size))));
            return CheckResult::DifferentKvSizes { sizes, level: (!holds_everywhere).then_some(passes[0].level) };
        }
        equal_sizes.extend(sizes.iter().map(|(_, size)| *size).min());
        unknown.extend(passes.iter().filter(|pass| pass.kv_tokens.is_none()).map(|pass| pass.engine.clone()));
    }
    let may_not_have_fitted = |pass: &PassRow| {
        let exceeds = |requests: u64| in_flight(run.requests_of(pass).1).any(|(_, now)| u64::from(now) > requests);
        guaranteed_requests(run, pass).is_some_and(exceeds)
    };
    if !unknown.is_empty() || equal_sizes.is_empty() {
        CheckResult::UnknownKvSize { engines: unknown.into_iter().collect() }
    } else if run.passes.iter().any(may_not_have_fitted) {
        CheckResult::SameKvSizeForLongest(equal_sizes.into_iter().collect())
    } else {
        CheckResult::SameKvSize(equal_sizes.into_iter().collect())
    }
}

fn weights(engines: &[EngineRecord]) -> CheckResult {
    let sizes = || engines.iter().filter_map(parameters);
    if sizes().any(|a| sizes().any(|b| a > MAX_PARAMETER_RATIO * b)) {
        return CheckResult::DifferentModels;
    }
    let read =
        engines.iter().filter_map(|engine| Some((Attention::from_facts(&engine.facts)?, engine.fact("experts"))));
    // One model's two formats may disagree about a sliding window, so that is not compared.
    let layers: BTreeSet<_> = read.map(|(attention, experts)| (attention == Attention::Recurrent, experts)).collect();
    if layers.len() > 1 && engines.iter().all(|engine| engine.facts.contains_key("active_parameters")) {
        return CheckResult::DifferentLayers;
    }
    let mut precisions: BTreeSet<String> = engines.iter().filter_map(precision).collect();
    if precisions.len() > 1 {
        return CheckResult::DifferentPrecisions;
    }
    let all_are_known = engines.iter().all(|engine| precision(engine).is_some());
    precisions.pop_first().filter(|_| all_are_known).map_or(CheckResult::UnknownPrecision, CheckResult::SamePrecision)
}

fn cache_hits(run: &Run, hits: &[UnplannedHits]) -> CheckResult {
    let engines_where = |applies: fn(&UnplannedHits) -> bool| -> Vec<String> {
        let chosen = run.manifest.engines.iter().zip(hits).filter(|(_, hits)| applies(hits));
        chosen.map(|(engine, _)| engine.name.clone()).collect()
    };
    let mut with_hits = engines_where(|hits| hits.beyond_plan > 0);
    with_hits.sort();
    let without_counts = engines_where(|hits| hits.reported == 0);
    if !with_hits.is_empty() {
        CheckResult::UnplannedHits { requests: hits.iter().map(|hits| hits.beyond_plan).sum(), engines: with_hits }
    } else if !without_counts.is_empty() {
        CheckResult::UnknownHits { engines: without_counts }
    } else {
        CheckResult::NoUnplannedHits { requests: hits.iter().map(|hits| hits.reported).sum() }
    }
}

fn device(run: &Run) -> CheckResult {
    let engines = &run.manifest.engines;
    let mut pairs = Vec::new();
    for (position, a) in engines.iter().enumerate() {
        pairs.extend(engines[position + 1..].iter().map(|b| (a, b, device_sharing(run, a, b))));
    }
    let with_status = |status| pairs.iter().find(|(.., sharing)| sharing.status() == status);
    let worst = with_status(CheckStatus::Unfair).or(with_status(CheckStatus::Unknown)).or(pairs.first());
    match worst.filter(|_| run.manifest.mode == Mode::Together) {
        Some((a, b, sharing)) => CheckResult::Device { engines: [a.name.clone(), b.name.clone()], sharing: *sharing },
        None => CheckResult::Alternated,
    }
}

fn device_sharing(run: &Run, a: &EngineRecord, b: &EngineRecord) -> DeviceSharing {
    let host = |engine: &EngineRecord| url::Url::parse(&engine.url).ok()?.host_str().map(str::to_owned);
    let (gpus_of_a, gpus_of_b) = (run.metrics.gpus_used_by(&a.name), run.metrics.gpus_used_by(&b.name));
    let cpus = a.cpus.as_ref().zip(b.cpus.as_ref());
    if a.simulated || b.simulated {
        DeviceSharing::Simulated
    } else if !(a.is_local && b.is_local) && host(a) != host(b) {
        DeviceSharing::OwnHosts
    } else if !a.is_local {
        DeviceSharing::SameHostName
    } else if gpus_of_a.iter().any(|gpu| gpus_of_b.contains(gpu)) {
        DeviceSharing::SameGpu
    } else if !gpus_of_a.is_empty() && !gpus_of_b.is_empty() {
        DeviceSharing::OwnGpus
    } else if cpus.is_some_and(|(of_a, of_b)| of_a.iter().all(|cpu| !of_b.contains(cpu))) {
        DeviceSharing::OwnCpus
    } else if a.launches.is_empty() && b.launches.is_empty() {
        DeviceSharing::SameMachine
    } else {
        DeviceSharing::SameCores
    }
}
