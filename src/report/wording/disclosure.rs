//! The disclosure row: what a reader needs in order to judge or repeat a measurement. What is not known is null.
//!
//! A fact from the lineup's `[engine.disclosure]` takes the place of the item with its name.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::launches::{describe_facts, describe_words};
use crate::findings::precision::{kv_precision, values_precision};
use crate::findings::{LevelResult, launches};
use crate::model::{EngineRecord, Hardware, LevelRecord, LevelRole, Manifest, Metric, Reuse, Run};
use crate::text::{count, counted, figure, listed, percent, shell_line};
use crate::time::Nanos;

#[derive(Clone, Debug, Serialize)]
pub struct Disclosure {
    pub engine: String,
    /// In the order in which they are shown, each a string or null.
    #[serde(flatten)]
    pub items: Map<String, Value>,
}

type DisclosureItem = (&'static str, Option<String>);

pub fn describe(run: &Run, results: &[LevelResult]) -> Vec<Disclosure> {
    let disclose = |engine: &EngineRecord| {
        let results: Vec<&LevelResult> = results.iter().filter(|result| result.engine == engine.name).collect();
        let here = engine.is_local.then_some(&run.manifest.hardware);
        let items =
            [software(&run.manifest, engine), hardware(here, engine), load(run, engine, &results), used(&results)];
        let items = items.into_iter().flatten();
        let stated = |(item, found): DisclosureItem| {
            let fact = describe_facts(&run.manifest, engine, |facts| match item {
                "kv_precision" => kv_precision_as_stated(facts),
                _ => facts.get(item).cloned(),
            });
            (item.to_owned(), fact.or(found).into())
        };
        Disclosure { engine: engine.name.clone(), items: items.map(stated).collect() }
    };
    run.manifest.engines.iter().map(disclose).collect()
}

fn kv_precision_as_stated(facts: &BTreeMap<String, String>) -> Option<String> {
    if values_precision(facts).is_some() { kv_precision(facts) } else { facts.get("kv_precision").cloned() }
}

fn software(manifest: &Manifest, engine: &EngineRecord) -> Vec<DisclosureItem> {
    let flags = match launches::measured(manifest, engine)[..] {
        [only] => Some(shell_line(&only.command)),
        _ => describe_words(manifest, engine, launches::flags),
    };
    vec![
        ("checkpoint", Some(engine.model.clone())),
        ("revision", None),
        ("precision", None),
        ("attention", None),
        ("experts", None),
        ("tokenizer", None),
        ("kind", Some(engine.kind.clone())),
        ("version", None),
        ("flags", flags),
        ("environment", describe_words(manifest, engine, launches::variables)),
    ]
}

/// What abreast sees is the engine's own hardware only if the engine is on this machine.
fn hardware(here: Option<&Hardware>, engine: &EngineRecord) -> Vec<DisclosureItem> {
    let is_own = |index: u32| engine.gpus.as_ref().is_none_or(|own| own.contains(&index));
    let of_machine = here.into_iter().flat_map(|hardware| &hardware.gpus).zip(0..);
    let own: Vec<_> = of_machine.filter(|(_, index)| is_own(*index)).map(|(gpu, _)| gpu).collect();
    let gpus = Some(&own).filter(|gpus| !gpus.is_empty());
    let each = |of: fn(&crate::model::Gpu) -> Option<String>| distinct(gpus?.iter().copied().filter_map(of));
    vec![
        ("system", here.map(|hardware| hardware.system.clone())),
        ("container", here.and_then(|hardware| hardware.container.clone())),
        (
            "cpu",
            here.and_then(|hardware| {
                Some(format!("{}, {}", hardware.cpu.as_ref()?, counted(hardware.cpu_count?, "CPU")))
            }),
        ),
        ("cpu_governor", here.and_then(|hardware| hardware.cpu_governor.clone())),
        ("host_memory", here.and_then(|hardware| Some(gibibytes(hardware.memory_bytes? as f64)))),
        ("gpu", each(|gpu| gpu.model.clone())),
        ("gpu_count", gpus.map(|gpus| count(gpus.len()))),
        ("gpu_topology", each(|gpu| gpu.topology.clone())),
        (
            "gpu_power_state",
            each(|gpu| {
                let limit = gpu.power_limit_watts.map(|watts| format!(" at the start, limited to {} W", figure(watts)));
                Some(format!("{}{}", gpu.power_state.as_ref()?, limit.unwrap_or_default()))
            }),
        ),
        ("driver", here.and_then(|hardware| hardware.gpu_driver.clone())),
        ("cuda", here.and_then(|hardware| hardware.cuda.clone())),
    ]
}

fn load(run: &Run, engine: &EngineRecord, results: &[&LevelResult]) -> Vec<DisclosureItem> {
    let levels = || {
        let played = results.iter().filter(|result| run.manifest.role(result.level) != LevelRole::Calibration);
        played.filter_map(|result| run.manifest.level(result.level))
    };
    let by_experiment = |of: fn(&LevelRecord) -> Option<String>| {
        let levels: Vec<&LevelRecord> = levels().collect();
        let groups: Vec<_> = levels.chunk_by(|a, b| a.experiment == b.experiment).collect();
        let named = groups.iter().filter_map(|group| {
            let values = distinct(group.iter().copied().filter_map(of))?;
            Some(if groups.len() > 1 { format!("{}: {values}", group[0].experiment) } else { values })
        });
        Some(named.collect::<Vec<_>>().join("\n")).filter(|text| !text.is_empty())
    };
    let passes =
        || run.passes.iter().filter(|pass| *pass.engine == engine.name && is_experiment(&run.manifest, pass.level));
    let slots = distinct(passes().filter_map(|pass| pass.slots.map(count))).map(|slots| format!("slots: {slots}"));
    let batch = distinct(facts_by_launch(&run.manifest, engine).filter_map(|facts| facts.get("batch_tokens").cloned()));
    let scope = if launches::lacks_later_facts(engine) { " at the first launch" } else { "" };
    let batch = batch.map(|tokens| format!("tokens a step: {tokens}{scope}"));
    let block_tokens = distinct(passes().filter_map(|pass| pass.block_tokens.map(count)));
    let restarts = if run.manifest.restarts && !engine.launches.is_empty() { ", after a restart" } else { "" };
    let longest_warmup = levels().map(|level| level.warmup_ns).max();
    vec![
        (
            "pinned_cpus",
            engine.cpus.as_ref().map(|cpus| cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
        ),
        ("lengths", by_experiment(|level| Some(level.lengths.clone()))),
        ("shards", Some(shards(run))),
        (
            "rate",
            by_experiment(|level| level.rate.map(|rate| format!("{} req/s", figure(rate)))).or(Some("none set".into())),
        ),
        ("concurrency", by_experiment(|level| level.users.map(count)).or_else(|| peak_in_flight(results))),
        ("batch_size", Some(listed(slots.into_iter().chain(batch))).filter(|text| !text.is_empty())),
        ("warm_up", longest_warmup.map(|warmup| warm_up(warmup) + restarts)),
        (
            "kv_cache",
            distinct(passes().filter_map(|pass| pass.kv_tokens.map(count))).map(|sizes| format!("{sizes} tokens")),
        ),
        ("kv_precision", None),
        ("caching", caching(engine, block_tokens)),
        ("speculation", None),
    ]
}

/// A study's calibration only sizes its experiments, unless it is all that the run has.
fn is_experiment(manifest: &Manifest, level: u32) -> bool {
    manifest.role(level) != LevelRole::Calibration
        || (0..manifest.levels.len() as u32).all(|level| manifest.role(level) == LevelRole::Calibration)
}

fn facts_by_launch<'a>(
    manifest: &Manifest,
    engine: &'a EngineRecord,
) -> impl Iterator<Item = &'a BTreeMap<String, String>> + use<'a> {
    let of_launches = launches::measured(manifest, engine).into_iter().map(|launch| launches::facts(engine, launch));
    of_launches.chain(engine.launches.is_empty().then_some(&engine.facts))
}

fn warm_up(longest: Nanos) -> String {
    if longest > Nanos::ZERO { format!("up to {longest}") } else { "none".into() }
}

fn shards(run: &Run) -> String {
    run.manifest.merged.as_ref().map_or("none merged".into(), crate::model::Merged::describe)
}

fn peak_in_flight(results: &[&LevelResult]) -> Option<String> {
    results.iter().map(|result| result.peak_in_flight).max().map(|peak| format!("up to {} in flight", count(peak)))
}

fn caching(engine: &EngineRecord, block_tokens: Option<String>) -> Option<String> {
    let how = match (engine.guide.cache.reuse?, block_tokens) {
        _ if engine.has_prefix_caching_off() => "off".into(),
        (Reuse::Blocks, Some(tokens)) => format!("in shared blocks of {tokens} tokens"),
        (Reuse::Blocks, None) => "in shared blocks".into(),
        (Reuse::Slots, _) => "within each slot".into(),
    };
    Some(
        engine
            .fact("host_cache_mib")
            .map_or(String::clone(&how), |size| format!("{how}, and {size} MiB of host cache")),
    )
}

fn used(results: &[&LevelResult]) -> Vec<DisclosureItem> {
    let gauges = |metric: Metric| results.iter().filter_map(move |result| result.gauges.get(&metric));
    let peak = |metric| gauges(metric).map(|gauge| gauge.max).reduce(f64::max);
    let busiest = |metric| gauges(metric).map(|gauge| gauge.mean).reduce(f64::max);
    let (started, failed): (u64, u64) =
        results.iter().fold((0, 0), |sums, result| (sums.0 + result.requests.started, sums.1 + result.requests.failed));
    vec![
        ("errors", Some(format!("{} of {}", count(failed), counted(started, "request")))),
        (
            "cpu_use",
            busiest(Metric::CpuSeconds).map(|cores| format!("{} of one core, at the busiest level", percent(cores))),
        ),
        ("peak_memory", peak(Metric::MemoryBytes).map(gibibytes)),
        ("peak_gpu_memory", peak(Metric::GpuMemoryBytes).map(gibibytes)),
        ("gpu_power", busiest(Metric::GpuWatts).map(|watts| format!("{} W, at the busiest level", figure(watts)))),
        ("peak_gpu_temperature", peak(Metric::GpuCelsius).map(|celsius| format!("{} °C", figure(celsius)))),
    ]
}

fn gibibytes(bytes: f64) -> String {
    format!("{} GiB", figure(bytes / f64::from(1 << 30)))
}

/// Each value once, in the order in which they first come.
fn distinct(values: impl Iterator<Item = String>) -> Option<String> {
    let mut kept: Vec<String> = Vec::new();
    values.for_each(|value| kept.extend((!kept.contains(&value)).then_some(value)));
    let gap = if kept.iter().any(|value| value.contains([' ', ','])) { " | " } else { ", " };
    (!kept.is_empty()).then(|| kept.join(gap))
}
