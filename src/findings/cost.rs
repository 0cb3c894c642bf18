//! What a token costs in energy and in money, at each level and at the heaviest load that meets the SLO.

use serde::Serialize;

use super::capacity::SloCapacity;
use super::energy::{self, NoEnergy, Power};
use super::engine_level::EngineLevel;
use super::results::{LevelResult, result_of};
use super::sweep::Sweep;
use crate::model::{EngineRecord, LevelRole, Manifest, Mode, Run};

const SECONDS_PER_HOUR: f64 = 3600.0;

/// Empty if the run has neither a price nor readings of energy.
#[derive(Debug, Default)]
pub struct Costs {
    /// By workload, by load, and then in the lineup's order.
    pub levels: Vec<LevelCost>,
    pub at_slo: Vec<SloCost>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LevelCost {
    /// The workload or its case.
    pub name: String,
    pub engine: String,
    pub level: u32,
    pub power: Option<Power>,
    pub no_energy: Option<NoEnergy>,
    pub price_per_hour: Option<f64>,
    /// Another engine had load on the same machine at the same time, and the whole price is charged to each.
    pub shares_machine: bool,
    /// The run holds only some of the shards that sent the load, so it has no figure per token.
    pub is_part_of_load: bool,
    pub joules_per_output_token: Option<f64>,
    /// Of prompt and output tokens together.
    pub joules_per_total_token: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    pub cost_per_million_total_tokens: Option<f64>,
}

/// Only the output tokens of requests that met the SLO count.
#[derive(Clone, Debug, Serialize)]
pub struct SloCost {
    pub name: String,
    pub engine: String,
    pub level: u32,
    pub joules_per_good_token: Option<f64>,
    pub cost_per_million_good_tokens: Option<f64>,
}

pub fn find(run: &Run, results: &[LevelResult], capacities: &[SloCapacity]) -> Costs {
    let manifest = &run.manifest;
    if !energy::has_readings(run) && manifest.engines.iter().all(|engine| price_of(manifest, engine).is_none()) {
        return Costs::default();
    }
    let engine_levels = EngineLevel::all(run);
    let mut levels = Vec::new();
    for sweep in Sweep::all(run, results).iter().filter(|sweep| sweep.role != LevelRole::Trace) {
        for level in &sweep.levels {
            let of_level = engine_levels.iter().filter(|engine_level| engine_level.level == *level);
            levels.extend(of_level.filter_map(|engine_level| at_level(sweep.name(), engine_level, results)));
        }
    }
    let at_slo = capacities.iter().filter_map(|capacity| at_slo(capacity, &levels)).collect();
    Costs { levels, at_slo }
}

fn price_of(manifest: &Manifest, engine: &EngineRecord) -> Option<f64> {
    engine.entry.as_ref().and_then(|entry| entry.price_per_hour).or(manifest.price_per_hour)
}

/// None for a level whose events were lost.
fn at_level(name: String, engine_level: &EngineLevel, results: &[LevelResult]) -> Option<LevelCost> {
    let manifest = &engine_level.run.manifest;
    let engine = manifest.engine(engine_level.engine)?;
    let result = result_of(results, &engine.name, engine_level.level).filter(|result| result.valid)?;
    let power = energy::power(engine_level, engine);
    let is_part_of_load = match &manifest.merged {
        Some(merged) => !merged.missing.is_empty(),
        None => manifest.shard.is_some_and(|shard| shard.count > 1),
    };
    let output = result.throughput().filter(|_| !is_part_of_load);
    let total = output.zip(result.input_tokens_per_s.as_ref()).map(|(output, input)| output + input.value);
    let watts = power.ok().map(|power| power.watts);
    let price_per_hour = price_of(manifest, engine);
    Some(LevelCost {
        name,
        engine: engine.name.clone(),
        level: result.level,
        power: power.ok(),
        no_energy: power.err(),
        price_per_hour,
        shares_machine: shares_machine(manifest, engine),
        is_part_of_load,
        joules_per_output_token: per_token(watts, output),
        joules_per_total_token: per_token(watts, total),
        cost_per_million_output_tokens: per_million_tokens(price_per_hour, output),
        cost_per_million_total_tokens: per_million_tokens(price_per_hour, total),
    })
}

fn at_slo(capacity: &SloCapacity, levels: &[LevelCost]) -> Option<SloCost> {
    let passing = |cost: &&LevelCost| cost.engine == capacity.engine && Some(cost.level) == capacity.passing_level;
    let cost = levels.iter().find(passing).filter(|cost| !cost.is_part_of_load)?;
    Some(SloCost {
        name: cost.name.clone(),
        engine: cost.engine.clone(),
        level: cost.level,
        joules_per_good_token: per_token(cost.power.map(|power| power.watts), capacity.goodput_tokens_per_s),
        cost_per_million_good_tokens: per_million_tokens(cost.price_per_hour, capacity.goodput_tokens_per_s),
    })
}

fn shares_machine(manifest: &Manifest, engine: &EngineRecord) -> bool {
    let host = |engine: &EngineRecord| url::Url::parse(&engine.url).ok()?.host_str().map(str::to_owned);
    let is_beside = |other: &EngineRecord| {
        let has_same_host = host(other).is_some() && host(other) == host(engine);
        other.name != engine.name && ((other.is_local && engine.is_local) || has_same_host)
    };
    manifest.mode == Mode::Together && manifest.engines.iter().any(is_beside)
}

fn per_token(per_second: Option<f64>, tokens_per_s: Option<f64>) -> Option<f64> {
    Some(per_second? / tokens_per_s.filter(|tokens| *tokens > 0.0)?)
}

fn per_million_tokens(price_per_hour: Option<f64>, tokens_per_s: Option<f64>) -> Option<f64> {
    per_token(price_per_hour.map(|price| 1e6 * price / SECONDS_PER_HOUR), tokens_per_s)
}
