//! The first trials: each engine with the user's own settings, and with the widest batches for the simulator's fit.
//! They also show how long a trial must be.

use super::load;
use super::space::{Choice, Space};
use super::timing::{TrialWindow, WindowNeeds};
use super::trial::{self, TrialRequest};
use super::tuner::Tuner;
use crate::error::Result;
use crate::model::Setting;
use crate::plan::Load;
use crate::runner::LevelPlan;
use crate::time::{Nanos, Period};
use crate::workload::{Arrival, Sweep};

const MAX_DOUBLINGS: u32 = 10;

/// Of the budget. After that, the load is doubled no more.
const DOUBLING_SHARE: f64 = 0.25;

/// A trial of an open loop gets about this many requests in a pass.
const ENOUGH_ARRIVALS: f64 = 30.0;

/// The users of the profile of an open loop.
const PROFILE_USERS: [u32; 3] = [1, 8, 64];

pub fn play(tuner: &mut Tuner) -> Result<()> {
    if tuner.state.window.is_none() {
        play_first_trials(tuner)?;
    }
    settle_window(tuner)?;
    play_own_settings(tuner).map(drop)
}

fn play_first_trials(tuner: &mut Tuner) -> Result<()> {
    while play_own_settings(tuner)? && is_load_too_light(tuner) && tuner.use_twice_the_load()? {
        supersede(tuner, |_| true);
        tuner.state.doublings += 1;
        tuner.state.tuning.load = tuner.plan.level.label();
        tuner.state.tuning.spaces = tuner.spaces.iter().map(Space::record).collect();
        tuner.say(&format!("Your own settings meet the SLO there, so the load is now {}.", tuner.state.tuning.load));
    }
    for space in 0..tuner.spaces.len() {
        let Some(choice) = profile_choice(&tuner.spaces[space]) else { continue };
        if !has_trial(tuner, space, &choice) {
            play_one(tuner, space, choice)?;
        }
    }
    Ok(())
}

fn has_trial(tuner: &Tuner, space: usize, choice: &Choice) -> bool {
    tuner.state.tuning.current_trials().any(|trial| trial.space == space && trial.choice == *choice)
}

/// False if the time ran out.
fn play_own_settings(tuner: &mut Tuner) -> Result<bool> {
    for space in 0..tuner.spaces.len() {
        let choice = tuner.spaces[space].own_choice();
        if !has_trial(tuner, space, &choice) && !play_one(tuner, space, choice)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn play_one(tuner: &mut Tuner, space: usize, choice: Choice) -> Result<bool> {
    let is_profile = tuner.state.window.is_none() && profile_choice(&tuner.spaces[space]).as_ref() == Some(&choice);
    let profile = if is_profile { profile_plans(tuner)? } else { Vec::new() };
    trial::play(tuner, TrialRequest { space, choice, profile, time_limit: tuner.time_left() })
}

fn is_load_too_light(tuner: &Tuner) -> bool {
    let attainment = tuner.plan.level.workload.slo.attainment;
    let meets_slo = tuner.best_trial().is_some_and(|(_, figures)| {
        figures.completed > 0 && figures.objective() >= attainment * figures.output_tokens_per_s
    });
    let has_time = tuner.spent() < tuner.request.budget.times(DOUBLING_SHARE);
    tuner.seeks_capacity && meets_slo && has_time && tuner.state.doublings < MAX_DOUBLINGS
}

fn supersede(tuner: &mut Tuner, applies: impl Fn(&crate::model::TuningTrial) -> bool) {
    tuner.state.tuning.trials.iter_mut().for_each(|trial| trial.is_superseded |= applies(trial));
}

/// The user's own settings with as many slots and as large a batch as fit. None where nothing is simulated.
fn profile_choice(space: &Space) -> Option<Choice> {
    let mut choice = space.can_be_simulated().then(|| space.own_choice())?;
    for setting in [Setting::BatchTokens, Setting::Slots] {
        let Some(at) = space.flag_for(setting) else { continue };
        let flag = &space.flags[at];
        // Where the engine chooses, or the batch has the usual size, it is wide enough.
        let is_wide = |number: f64| setting == Setting::BatchTokens && number >= 2048.0;
        let Some(own) = flag.number(flag.own).filter(|own| !is_wide(*own)) else { continue };
        let fits = |position: usize| {
            let mut wider = choice.clone();
            wider[at] = position;
            space.configure(&wider).is_some()
        };
        let wider = (0..flag.listed).filter(|position| flag.number(*position) > Some(own) && fits(*position));
        let widest = wider.max_by(|a, b| flag.number(*a).unwrap_or(0.0).total_cmp(&flag.number(*b).unwrap_or(0.0)));
        choice[at] = widest.unwrap_or(flag.own);
    }
    Some(choice)
}

/// Closed loops that show what smaller batches cost.
fn profile_plans(tuner: &Tuner) -> Result<Vec<LevelPlan>> {
    let mut loads = tuner.plan.users().map_or(PROFILE_USERS.to_vec(), |users| vec![1, users.div_ceil(4)]);
    loads.dedup();
    let duration = Period(tuner.window().duration.times(0.5));
    let plan = |users: u32| {
        let level = tuner.level_with(Some(Load::Users(users)), |workload| {
            workload.name = Some("profile".into());
            workload.arrival = Some(Arrival { users: Some(Sweep::One(users)), ..Arrival::default() });
            workload.slo = Default::default();
            workload.window = Default::default();
            (workload.window.duration, workload.window.drain) = (Some(duration), Some(duration));
        });
        LevelPlan::new(&tuner.plan.experiment, level)
    };
    loads.into_iter().map(plan).collect()
}

/// A trial that was shorter than a request or a conversation is no measure, if the budget allows much longer ones. It
/// may do so only after a resume.
fn settle_window(tuner: &mut Tuner) -> Result<()> {
    let Some(pace) = tuner.pace(None) else { return Ok(()) };
    let plan = &tuner.plan;
    let between_arrivals = plan.demand.last_release.times((plan.demand.requests.max(1) as f64).recip());
    let enough_arrivals = if plan.users().is_some() { Nanos::ZERO } else { between_arrivals.times(ENOUGH_ARRIVALS) };
    let session = load::session_time(plan, pace.request);
    let workload = &plan.level.workload;
    let needs = WindowNeeds {
        enough_arrivals,
        session,
        own_duration: plan.level.duration(),
        own_warmup: workload.window.warmup.0,
        needs_last_answers: workload.slo.is_set(),
    };
    let (earlier, window) = (tuner.window(), TrialWindow::of(tuner.request.budget, pace, needs));
    let is_first = tuner.state.window.is_none();
    if is_first {
        tuner.state.opening = tuner.state.tuning.trials.last().map(|last| (earlier, last.number));
    }
    // An open loop's first requests are another sample of its lengths and arrivals than a longer window's.
    let is_no_measure = earlier.duration < session || (is_first && plan.users().is_none());
    if is_no_measure && window.duration > earlier.duration.times(1.5) {
        tuner.say(&format!("Trials need a window of {}, so those so far do not count.", window.duration));
        supersede(tuner, |trial| trial.figures.is_some());
        tuner.state.window = Some(window);
    }
    let window = *tuner.state.window.get_or_insert(window);
    let has_conversations = tuner.plan.demand.has_conversations;
    tuner.state.tuning.uncovered_session_ns =
        Some(session).filter(|it| has_conversations && *it > window.duration.times(1.1));
    tuner.store()
}
