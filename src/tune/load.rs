//! The one load that is tuned for, and how long a window must be to stand for it.

use std::collections::HashSet;
use std::sync::Arc;

use crate::engines::Lineup;
use crate::error::{Error, Result};
use crate::plan::{self, Level, Load};
use crate::runner::{LevelPlan, fit_recordings};
use crate::time::{Nanos, Period};
use crate::workload::{Suite, Sweep, Workload};

/// A recording's busiest part is sought in stretches of this length.
const STRETCH: Nanos = Nanos::secs(10);

/// In that search, a token of output counts as much as this many of a prompt.
const PROMPT_TOKENS_PER_OUTPUT_TOKEN: u64 = 10;

const SAMPLED_REQUESTS: usize = 1000;

/// The heaviest load of the first case.
pub fn heaviest(plans: &[LevelPlan]) -> Result<&LevelPlan> {
    let first = plans.first().ok_or_else(|| Error::input("the workload has no level"))?;
    if !first.level.workload.prompts.texts.is_empty() {
        let error = Error::input("`prompts.texts` repeats the same prompts, which an engine then has cached");
        return Err(error.help("tune with `prompts.corpus`, which cuts fresh prompts from a text file"));
    }
    let of_case = plans.iter().filter(|plan| Arc::ptr_eq(&plan.level.workload, &first.level.workload));
    let load = |plan: &&LevelPlan| plan.record(0).load().unwrap_or(0.0);
    Ok(of_case.max_by(|a, b| load(a).total_cmp(&load(b))).unwrap_or(first))
}

/// The level as every trial gets it: without its first `skipped`, and without a search of its own.
pub fn prepared(whole: &LevelPlan, skipped: Nanos, lineup: &Lineup) -> Result<LevelPlan> {
    let mut plans = [if skipped > Nanos::ZERO { without_start(whole, skipped)? } else { whole.clone() }];
    // A setting must hold the longest request of the whole workload.
    plans[0].demand.longest = whole.demand.longest;
    // Each setting must get the same requests, so a recording is fitted once and not to each launch.
    let kv_tokens = whole.level.workload.cache.kv_tokens.or(lineup.kv_tokens);
    let context = whole.longest_request().saturating_add(1).min(kv_tokens.unwrap_or(u32::MAX));
    fit_recordings(&mut plans, Some(context));
    let [mut plan] = plans;
    let workload = Arc::make_mut(&mut plan.level.workload);
    workload.recording.iter_mut().for_each(|recording| recording.fit = false);
    workload.slo.search = false;
    Ok(plan)
}

/// When the busiest part of a recording or of a rate in stages begins. Zero for any other load.
pub fn busiest_start(plan: &LevelPlan) -> Nanos {
    let workload = &plan.level.workload;
    match plan.level.load {
        // With shortened pauses, a played time does not say where it lies in the recording.
        Load::Recorded { .. } if workload.recording.as_ref().is_some_and(|it| it.max_idle.is_none()) => {
            busiest_stretch(&plan.level)
        }
        Load::Stages => {
            let stages = workload.arrival.as_ref().map_or(&[][..], |arrival| &arrival.stages);
            let peak = |at: &usize| stages[*at].rate.max(stages[*at].to.unwrap_or(0.0));
            let busiest = (0..stages.len()).rev().max_by(|a, b| peak(a).total_cmp(&peak(b))).unwrap_or(0);
            let rises = stages.get(busiest).is_some_and(|stage| stage.to > Some(stage.rate));
            let before = stages[..busiest].iter().fold(Nanos::ZERO, |time, stage| time + stage.duration.0);
            if rises { before + (stages[busiest].duration.0 - STRETCH).max(Nanos::ZERO) } else { before }
        }
        _ => Nanos::ZERO,
    }
}

fn busiest_stretch(level: &Level) -> Nanos {
    let mut arrivals: Vec<(Nanos, u64)> = Vec::new();
    plan::scan(level, plan::MAX_SCANNED_REQUESTS, |request| {
        let work =
            u64::from(request.input_tokens()) + PROMPT_TOKENS_PER_OUTPUT_TOKEN * u64::from(request.output_tokens);
        arrivals.push((request.at, work));
    });
    arrivals.sort_unstable();
    let (mut busiest, mut work, mut end) = ((0, Nanos::ZERO), 0, 0);
    for (start, own_work) in &arrivals {
        while let Some((_, more)) = arrivals.get(end).filter(|(time, _)| *time < *start + STRETCH) {
            (work, end) = (work + more, end + 1);
        }
        // A later stretch must be clearly busier, so that a steady recording is played from its start.
        if work > busiest.0 + busiest.0 / 20 {
            busiest = (work, *start);
        }
        work -= own_work;
    }
    busiest.1
}

fn without_start(whole: &LevelPlan, skipped: Nanos) -> Result<LevelPlan> {
    let mut workload = Workload::clone(&whole.level.workload);
    if let Some((settings, recorded)) = workload.recording.as_mut().zip(whole.level.recorded.as_ref()) {
        let speed = whole.level.load.speed().unwrap_or(recorded.speed());
        // Just before the request, whatever the rounding.
        settings.from = Period(settings.from.0 + (skipped.times(speed) - Nanos(1000)).max(Nanos::ZERO));
        (settings.speed, settings.rate) = (Some(Sweep::One(speed)), None);
    }
    let mut left = skipped;
    for arrival in workload.arrival.iter_mut() {
        arrival.stages.retain_mut(|stage| {
            let dropped = left.min(stage.duration.0);
            let share = dropped.as_secs() / stage.duration.0.as_secs();
            stage.rate += share * (stage.to.unwrap_or(stage.rate) - stage.rate);
            (left, stage.duration) = (left - dropped, Period(stage.duration.0 - dropped));
            stage.duration.0 > Nanos::ZERO
        });
    }
    let suite = Suite { name: whole.experiment.clone(), cases: vec![workload] };
    LevelPlan::all(&suite)?.pop().ok_or_else(|| Error::input("the workload has no level"))
}

/// The mean time of a conversation whose requests each take `request`.
pub fn session_time(plan: &LevelPlan, request: Nanos) -> Nanos {
    let (mut sessions, mut requests, mut pauses) = (HashSet::new(), 0.0, Nanos::ZERO);
    for planned in plan.level.measured_requests().take(SAMPLED_REQUESTS) {
        sessions.insert(planned.turn.map_or((false, planned.index as u64), |(session, _)| (true, session)));
        pauses = pauses + planned.after.map_or(Nanos::ZERO, |after| after.pause);
        requests += 1.0;
    }
    (request.times(requests) + pauses).times((sessions.len().max(1) as f64).recip())
}
