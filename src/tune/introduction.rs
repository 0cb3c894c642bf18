//! What a tuning says before it launches anything.

use super::tuner::Tuner;
use crate::model::{FlagRecord, Objective, SpaceRecord};
use crate::text::{count, counted, listed};
use crate::time::Nanos;

pub fn lines(tuner: &Tuner) -> Vec<String> {
    let tuning = &tuner.state.tuning;
    let objective = match tuning.objective {
        Objective::Goodput => "goodput, which is the output tokens a second of requests within the SLO,",
        Objective::Throughput => "throughput",
    };
    let (name, budget) = (&tuner.plan.experiment, tuner.request.budget);
    let mut lines =
        vec![format!("Tuning for the highest {objective} on {name} {}, within {budget}.", tuning.at_load())];
    if tuner.request.plans.len() > 1 {
        lines.push(
            "That is the heaviest load of the workload's first case. --concurrency or --rate chooses another.".into(),
        );
    }
    if tuning.skipped_ns > Nanos::ZERO {
        lines.push(format!(
            "Trials are too short for all of it, so they begin at its busiest part, {} in.",
            tuning.skipped_ns
        ));
    }
    if tuner.seeks_capacity {
        lines.push("The load is doubled until your own settings miss the SLO.".into());
    } else if tuning.objective == Objective::Throughput && tuner.plan.users().is_none() {
        lines.push(
            "At a given rate, all settings that keep up have the same throughput. To tell those apart, give an SLO, as \
             in --set slo.ttft=1s, or --concurrency."
                .into(),
        );
    }
    lines.extend(tuning.spaces.iter().map(space));
    lines.push(match tuning.trials.len() {
        0 => "Your own settings go first, and then brief trials of the most promising. The best are then measured \
              against yours in interleaved repeats. Ctrl-C keeps the best so far."
            .into(),
        trials => format!("Going on after {}, which took {}.", counted(trials, "trial"), tuning.spent_ns),
    });
    lines
}

fn space(space: &SpaceRecord) -> String {
    let names = |is_simulated: bool| {
        let name = |flag: &FlagRecord| format!("{} ({})", flag.flag, flag.values.join(", "));
        listed(space.flags.iter().filter(|flag| flag.is_simulated == is_simulated).map(name))
    };
    let mut text = format!("{}: {}.", space.engine, counted(space.settings, "setting"));
    let parts = [
        ("Simulated first", names(true), ""),
        ("Measured", names(false), ""),
        ("Left out", listed(&space.not_allowed), ", which can change answers; --allow-changed-answers tries them"),
    ];
    for (label, names, rest) in parts.into_iter().filter(|(_, names, _)| !names.is_empty()) {
        text += &format!(" {label}: {names}{rest}.");
    }
    if space.excluded > 0 {
        text += &format!(" Over the KV memory, or too small for the longest request: {} more.", count(space.excluded));
    }
    text
}
