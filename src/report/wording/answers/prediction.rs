//! The answers of a predicted run.

use super::writer::AnswerWriter;
use crate::model::{
    Cliff, Figure, FleetSize, FleetSizes, Forecast, MAX_REPLICAS, PredictedLevel, Setting, Variation, WhatIfs,
};
use crate::report::wording::prediction::{self as words, outcome, then};
use crate::text::{count, counted, figure, listed, percent};

/// With more, the table says it better.
const MAX_ENGINES: usize = 4;

/// A change of less is not worth a sentence.
const NOTABLE_CHANGE: f64 = 0.05;

/// Of an engine's time, in batches unlike the source's.
const MOSTLY_UNSEEN: f64 = 0.5;

pub fn figures(writer: &mut AnswerWriter) {
    let Some(prediction) = &writer.run.manifest.prediction else { return };
    let place = writer.run.manifest.order_by_load();
    let case = |level: &PredictedLevel| writer.run.manifest.level(level.level).map(|record| &record.case);
    for engine in writer.engines().take(MAX_ENGINES) {
        let own = prediction
            .levels
            .iter()
            .filter(|level| level.engine == engine && case(level) == prediction.levels.first().and_then(case));
        let Some(heaviest) = own.max_by_key(|level| place(level.level)) else { continue };
        let forecast = &heaviest.forecast;
        writer.say(format!(
            "{}, {engine} is predicted to {}.{} It has {}.",
            writer.at(heaviest.level),
            outcome(forecast),
            then(forecast),
            words::settings(&forecast.settings)
        ));
    }
    let recording = writer.run.manifest.levels.first().and_then(|level| level.recording.as_ref());
    let changes = recording.map(|recording| listed(&recording.changes)).filter(|changes| !changes.is_empty());
    writer.say_all(changes.map(|changes| format!("The recording is changed: {changes}.")));
    prediction.fits.iter().for_each(|fit| writer.caveat(words::fit(fit)));
    if prediction.has_skipped_questions {
        writer.caveat("--ask what-if,cliff,replicas answers more, each with some dozens of simulations.".into());
    }
}

pub fn what_if(writer: &mut AnswerWriter) {
    let Some(prediction) = &writer.run.manifest.prediction else { return };
    for WhatIfs { engine, level, changes } in &prediction.what_ifs {
        let Some(base) = prediction.forecast(engine, *level) else { continue };
        writer.begin_case(engine, prediction.what_ifs.len());
        let mut without_effect = Vec::new();
        for (variation, forecast) in changes {
            let name = words::variation(variation, forecast);
            let difference = difference(base, forecast);
            match variation {
                Variation::Load(2.0, label) => {
                    writer.say(format!(
                        "At twice the load ({label}), {engine} would {}.{}",
                        outcome(forecast),
                        then(forecast)
                    ));
                }
                Variation::Load(..) => {}
                Variation::Setting(Setting::KvTokens, 0.5) if !difference.is_empty() => {
                    writer.say(format!("With half the cache, {name}, {difference}.{}", then(forecast)));
                }
                _ if difference.is_empty() => without_effect.push(name),
                _ => writer.say(format!("With {name}, {difference}.{}", then(forecast))),
            }
        }
        if !without_effect.is_empty() {
            let settings = without_effect.join(", or ");
            writer.say(format!("No figure changes by {} with {settings}.", percent(NOTABLE_CHANGE)));
        }
    }
}

/// "throughput falls by 12% and mean TTFT rises by 40%". Empty if nothing notable changes.
fn difference(base: &Forecast, changed: &Forecast) -> String {
    let named = [
        (Figure::OutputTokensPerS, "throughput"),
        (Figure::TtftMeanMs, "mean TTFT"),
        (Figure::TtftP99Ms, "p99 TTFT"),
        (Figure::TpotMeanMs, "mean TPOT"),
    ];
    let change = |(which, name): (Figure, &str)| {
        let ratio = changed.figures.get(&which)?.value / base.figures.get(&which)?.value;
        match ratio {
            _ if !ratio.is_finite() || (ratio - 1.0).abs() < NOTABLE_CHANGE => None,
            ..1.0 => Some(format!("{name} falls by {}", percent(1.0 - ratio))),
            ..2.0 => Some(format!("{name} rises by {}", percent(ratio - 1.0))),
            _ => Some(format!("{name} is {} times as high", figure(ratio))),
        }
    };
    let [before, after] = [base, changed].map(|it| percent(it.lost_share()));
    let losses =
        (before != after).then(|| format!("the share of failed or cut requests goes from {before} to {after}"));
    let changes = listed(named.into_iter().filter_map(change).chain(losses));
    let is_extrapolated = !changes.is_empty() && changed.unseen_share > MOSTLY_UNSEEN;
    if is_extrapolated { format!("{changes}, by extrapolation from other batches") } else { changes }
}

pub fn cliff(writer: &mut AnswerWriter) {
    let Some(prediction) = &writer.run.manifest.prediction else { return };
    for Cliff { engine, level, least_kv_tokens, fitting_load, filling_load, curve } in &prediction.cliffs {
        let Some(base) = prediction.forecast(engine, *level) else { continue };
        let each = if base.settings.replicas > 1 { " in each replica" } else { "" };
        let mut sentence = match least_kv_tokens {
            Some(least) => {
                let [value, low, high] =
                    [least.value, least.interval.0, least.interval.1].map(|tokens| count(tokens as u64));
                let interval = if low == high { String::new() } else { format!(" ({low} to {high})") };
                format!("{}, {engine} needs a KV cache of about {value} tokens{interval}{each}.", writer.at(*level))
            }
            None => format!("{}, no size of KV cache was found that {engine} does not fill.", writer.at(*level)),
        };
        if let Some(smaller) = curve
            .iter()
            .filter(|point| point.fills_kv_cache)
            .nth_back(1)
            .or(curve.first().filter(|point| point.fills_kv_cache))
        {
            let setbacks = Forecast { meets_slo: None, is_overloaded: false, ..smaller.clone() };
            sentence +=
                &format!(" With {}, {}.", count(smaller.settings.pool_tokens()), listed(words::setbacks(&setbacks)));
        }
        let cache = format!("Its cache of {}", count(base.settings.pool_tokens()));
        sentence += &match (fitting_load, filling_load) {
            (Some(fitting), Some(filling)) => format!(" {cache} holds {fitting}, and fills at {filling}."),
            (Some(fitting), None) => format!(" {cache} does not fill up to {fitting}, the most that was tried."),
            (None, Some(filling)) => format!(" {cache} fills even at {filling}."),
            (None, None) => String::new(),
        };
        writer.say(sentence);
    }
    if !prediction.cliffs.is_empty() {
        writer.caveat("That is room for the running requests. Reusing earlier prompts may take more.".into());
    }
}

pub fn replicas(writer: &mut AnswerWriter) {
    let Some(prediction) = &writer.run.manifest.prediction else { return };
    for FleetSizes { engine, level, price_per_hour, routings } in &prediction.fleets {
        let at = writer.at(*level);
        let sufficient = || routings.iter().filter(|size| size.replicas.is_some());
        let Some(best) = sufficient().min_by_key(|size| (size.replicas, size.interval.1.unwrap_or(u32::MAX))) else {
            let is_at_limit = routings.iter().flat_map(|size| &size.curve).any(|(tried, _)| *tried == MAX_REPLICAS);
            let extent = if is_at_limit {
                format!(", up to the {} that can be simulated", count(MAX_REPLICAS))
            } else {
                ": requests miss it even on a replica of their own".into()
            };
            writer.say(format!("{at}, no number of replicas of {engine} meets the SLO{extent}."));
            let if_faster = routings.iter().filter_map(|size| size.interval.0).min();
            writer.say_all(if_faster.map(|replicas| {
                format!("At the fast end of the interval, it meets the SLO with {}.", counted(replicas, "replica"))
            }));
            continue;
        };
        let (alike, others): (Vec<&FleetSize>, Vec<&FleetSize>) =
            routings.iter().partition(|size| size.replicas == best.replicas);
        let routing = if others.is_empty() {
            "any".into()
        } else {
            alike.iter().map(|size| size.routing.name()).collect::<Vec<_>>().join(" or ")
        };
        let cost = best
            .cost_per_million_output_tokens
            .map_or(String::new(), |cost| format!(", at a cost of {} for a million output tokens", figure(cost)));
        let other = |size: &&FleetSize| match size.replicas {
            Some(replicas) => format!(" With {} routing it needs {}.", size.routing.name(), count(replicas)),
            None => format!(" With {} routing no number is enough.", size.routing.name()),
        };
        writer.say(format!(
            "{at}, {engine} meets the SLO with {}{} and {routing} routing{cost}.{}",
            counted(best.replicas.unwrap_or(0), "replica"),
            replica_interval(best).map_or(String::new(), |interval| format!(" ({interval})")),
            others.iter().map(other).collect::<String>()
        ));
        if price_per_hour.is_none() {
            writer.caveat("--price-per-hour gives the cost of a million tokens.".into());
        }
    }
}

/// None where both of its ends are the number itself.
pub fn replica_interval(size: &FleetSize) -> Option<String> {
    match size.interval {
        (Some(low), Some(high)) if low == high => None,
        (Some(low), Some(high)) => Some(format!("{} to {}", count(low), count(high))),
        (Some(low), None) => Some(format!("from {}; at the slow end of the interval, no number is enough", count(low))),
        (None, _) => None,
    }
}
