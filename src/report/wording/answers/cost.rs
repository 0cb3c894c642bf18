//! The answer about what a token costs, in energy and in money.

use super::writer::AnswerWriter;
use crate::findings::Basis;
use crate::findings::cost::LevelCost;
use crate::findings::energy::{EnergySource, NoEnergy};
use crate::text::figure;

pub fn write(writer: &mut AnswerWriter) {
    let costs = writer.findings.costs();
    let cases: Vec<&[LevelCost]> = costs.levels.chunk_by(|a, b| a.name == b.name).collect();
    for case in &cases {
        writer.begin_case(&case[0].name, cases.len());
        for engine in writer.engines() {
            let own: Vec<&LevelCost> = case.iter().filter(|cost| cost.engine == engine).collect();
            writer.say_all(cheapest(writer, &own));
            let at_slo = costs.at_slo.iter().find(|cost| cost.engine == engine && cost.name == case[0].name);
            if let Some(cost) = at_slo
                && let Some(figures) = figures(cost.joules_per_good_token, cost.cost_per_million_good_tokens, "good")
            {
                let load = writer.named_load(cost.level);
                writer.say(format!("At {load}, the heaviest load that met the SLO, {engine} {figures}."));
            }
        }
    }
    let has_figure = |cost: &LevelCost| cost.joules_per_output_token.or(cost.cost_per_million_output_tokens).is_some();
    if costs.levels.iter().any(|cost| cost.is_part_of_load) {
        writer.say("This run has only a part of the load. Merge all shards for figures per token.".into());
    } else if !costs.levels.is_empty() && !costs.levels.iter().any(has_figure) {
        writer.end_cases();
        writer.say("No level has a figure per token.".into());
    }
    for cost in &costs.levels {
        caveats(cost).into_iter().for_each(|caveat| writer.caveat(caveat));
    }
}

/// Of one engine's levels: the lowest cost, or without a price the least energy.
fn cheapest(writer: &AnswerWriter, own: &[&LevelCost]) -> Option<String> {
    let amount = |cost: &LevelCost| cost.cost_per_million_output_tokens.or(cost.joules_per_output_token);
    let known: Vec<(&LevelCost, f64)> = own.iter().filter_map(|cost| Some((*cost, amount(cost)?))).collect();
    let (cost, _) = known.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let figures = figures(cost.joules_per_output_token, cost.cost_per_million_output_tokens, "output")?;
    let which = if known.len() > 1 { ", its lowest at any load that was tried" } else { "" };
    let is_limited = writer.findings.result(&cost.engine, cost.level).is_some_and(|result| result.is_rate_limited());
    let which = if is_limited { ", while its host's rate limit held it back" } else { which };
    Some(format!("At {}, {} {figures}{which}.", writer.named_load(cost.level), cost.engine))
}

fn figures(joules: Option<f64>, cost_per_million: Option<f64>, kind: &str) -> Option<String> {
    let energy = joules.map(|joules| format!("used {} J per {kind} token", figure(joules)));
    let money = cost_per_million.map(|cost| format!("cost {} per million {kind} tokens", figure(cost)));
    energy.into_iter().chain(money).reduce(|energy, money| format!("{energy} and {money}"))
}

fn caveats(cost: &LevelCost) -> Vec<String> {
    let engine = &cost.engine;
    let mut caveats = Vec::new();
    if let Some(power) = cost.power {
        caveats.push(match power.source {
            EnergySource::Gpus => {
                format!("{engine}'s energy is all that its GPUs drew, without the rest of the machine.")
            }
            EnergySource::CpuPackages => {
                format!("{engine}'s energy is all that the CPU packages drew, also for abreast and other programs.")
            }
        });
        if power.basis == Basis::Estimated {
            caveats.push(format!(
                "{engine}'s energy is estimated where it is marked ~: its GPU has no energy counter, or \
                 `scrape_interval` is long beside the window."
            ));
        }
    }
    caveats.extend(cost.no_energy.and_then(why_unknown).map(|why| format!("{engine}'s energy is unknown {why}.")));
    if cost.shares_machine && cost.price_per_hour.is_some() {
        caveats.push(
            "Engines ran on one machine at the same time, and each is charged its whole price. With --mode alternate \
             each has the machine to itself."
                .into(),
        );
    }
    caveats
}

/// None where a reader expects no figure.
fn why_unknown(reason: NoEnergy) -> Option<&'static str> {
    match reason {
        NoEnergy::Simulated => None,
        NoEnergy::Remote => Some("because it runs on another machine"),
        NoEnergy::UnknownDevice => {
            Some("because it was not seen to compute on an NVIDIA GPU or on this machine's CPUs")
        }
        NoEnergy::SharedDevice => {
            Some("because another engine may have used its device at the same time; try --mode alternate")
        }
        NoEnergy::NoReadings => Some("where NVML or RAPL gave no readings; by default only root may read RAPL"),
        NoEnergy::ShortWindow => Some("where a window was shorter than 1 s"),
    }
}
