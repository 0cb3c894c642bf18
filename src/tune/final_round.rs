//! The user's own settings and the finalists in interleaved repeats, each with a new launch and fresh prompts.

use super::configured::Configured;
use super::load;
use super::timing::{TurnCost, USUAL_REPEATS};
use super::tuner::Tuner;
use crate::engines::Lineup;
use crate::error::{Error, Exit, Result};
use crate::findings::stats::mean_and_error;
use crate::findings::tuning::MIN_REPEATS;
use crate::input::Override;
use crate::model::{Entrant, FinalRound, FlagWorth, Mode, SearchEnd, Status, TuningTrial};
use crate::runner::{LevelPlan, RunOptions, Runner};
use crate::tables::Folder;
use crate::text::{clipped, counted, listed};
use crate::time::{Nanos, Period};
use crate::workload::Suite;

pub const FOLDER: &str = "final";

const SPEED_LEVEL: usize = 0;
const GREEDY_LEVEL: usize = 1;

/// The prompts of the built-in workload `greedy`. Their answers are as long as fits into this share of the budget.
const GREEDY_PROMPTS: u32 = 6;
const GREEDY_SHARE: f64 = 0.02;
const MIN_GREEDY_TOKENS: u32 = 8;
const MAX_GREEDY_TOKENS: u32 = 64;

/// A shortened window is noisier, so what is left of the budget goes to further repeats.
const MAX_BRIEF_REPEATS: u32 = 10;

/// A window begins with nothing cached, which costs most where each of many slots must compute a shared prefix.
const REQUESTS_IN_A_STEADY_WINDOW: f64 = 6.0;

/// Leaves room in an engine's name for what is added to it.
const MAX_NAME_CHARS: usize = 48;

pub struct Finalist {
    pub trial: TuningTrial,
    pub worth: Vec<FlagWorth>,
}

/// The mean over these trials, or else of the best so far and the user's own. None until a trial has worked.
pub fn turn_cost(tuner: &Tuner, trials: Option<&[&TuningTrial]>) -> Option<TurnCost> {
    let own = tuner.state.tuning.measured().filter(|(trial, _)| trial.is_own());
    let best_own = own.max_by(|a, b| tuner.score(a.1).total_cmp(&tuner.score(b.1)));
    let expected: Vec<&TuningTrial> = best_own.into_iter().chain(tuner.best_trial()).map(|(trial, _)| trial).collect();
    let trials = trials.unwrap_or(&expected);
    let figures = || trials.iter().filter_map(|trial| trial.figures.as_ref());
    let of_trial = |trial: &&TuningTrial| {
        let last_answers = trial.figures?.mean_request_ns.times(1.25);
        Some((tuner.pace(Some(trial.space))?.launch + last_answers).as_secs())
    };
    let (launch_and_last_answers, _) = mean_and_error(&trials.iter().filter_map(of_trial).collect::<Vec<_>>())?;
    let request = figures().map(|figures| figures.mean_request_ns).min()?;
    let plan = &tuner.plan;
    let by_count = figures().map(|it| plan.demand.output_tokens as f64 / it.output_tokens_per_s).fold(0.0, f64::max);
    let by_plan = plan.pass_duration().map(|pass| pass - plan.level.workload.window.warmup.0);
    Some(TurnCost {
        fixed: Nanos::from_secs(launch_and_last_answers) + warmup(tuner, true),
        greedy_check: time_for_a_greedy_token(tuner).times(greedy_tokens(tuner).into()),
        least_window: tuner.window().duration.max(load::session_time(plan, request)),
        steady_window: request.times(REQUESTS_IN_A_STEADY_WINDOW),
        full_window: by_plan.unwrap_or(Nanos::from_secs(by_count.min(1e6))),
    })
}

/// In each of the answers, at the speed of the user's own settings under load.
fn time_for_a_greedy_token(tuner: &Tuner) -> Nanos {
    let mut tpots = tuner.state.tuning.measured().filter_map(|(_, figures)| figures.tpot_p50_ms);
    Nanos::from_secs(tpots.next().unwrap_or(0.0) / 1e3).times(GREEDY_PROMPTS.into())
}

fn greedy_tokens(tuner: &Tuner) -> u32 {
    let fitting = tuner.request.budget.times(GREEDY_SHARE).as_secs() / time_for_a_greedy_token(tuner).as_secs();
    (fitting as u32).clamp(MIN_GREEDY_TOKENS, MAX_GREEDY_TOKENS)
}

/// The workload's own, unless that is longer than the window of a trial. A shortened window always has one, since
/// the first requests, which meet an idle engine, would weigh too much in it.
fn warmup(tuner: &Tuner, is_shortened: bool) -> Nanos {
    let least = if is_shortened { tuner.window().warmup } else { Nanos::ZERO };
    tuner.plan.level.workload.window.warmup.0.min(tuner.window().duration).max(least)
}

/// Stores the round that fits into the rest of the budget, or else the budget that one would need.
pub fn plan(tuner: &mut Tuner, finalists: Vec<Finalist>) -> Result<()> {
    let entrant = |Finalist { trial, worth }: &Finalist| {
        let engine = clipped(tuner.spaces[trial.space].name(), MAX_NAME_CHARS);
        let name = if trial.is_own() { format!("your {engine}") } else { format!("{engine} #{}", trial.number) };
        Entrant { name, trial: trial.number, is_own: trial.is_own(), worth: worth.clone() }
    };
    let mut entrants: Vec<Entrant> = finalists.iter().map(entrant).collect();
    let trials: Vec<&TuningTrial> = finalists.iter().map(|finalist| &finalist.trial).collect();
    let Some(cost) = turn_cost(tuner, Some(&trials)) else { return Ok(()) };
    let has_rival = entrants.iter().any(|entrant| !entrant.is_own);
    let asked_repeats = tuner.plan.level.workload.window.repeats;
    match cost.round_within(tuner.time_left(), entrants.len() as u32, asked_repeats).filter(|_| has_rival) {
        Some(size) => {
            entrants.truncate(size.entrants as usize);
            let shortened_window_ns = Some(size.window).filter(|window| *window < cost.full_window);
            // Time alone decides how many of these are played, and never their results.
            let repeats =
                asked_repeats.max(if shortened_window_ns.is_some() { MAX_BRIEF_REPEATS } else { USUAL_REPEATS });
            tuner.state.tuning.final_round =
                Some(FinalRound { entrants, repeats, shortened_window_ns, greedy_tokens: greedy_tokens(tuner) });
        }
        None if !has_rival && tuner.state.tuning.search_end != Some(SearchEnd::OutOfTime) => {
            tuner.state.tuning.final_round = Some(FinalRound { entrants, ..FinalRound::default() });
        }
        None => ask_for_more(tuner, cost),
    }
    tuner.store()
}

/// In whole minutes, with room for a few more trials.
fn ask_for_more(tuner: &mut Tuner, cost: TurnCost) {
    let needed = tuner.spent() + cost.least_time().times(2.0);
    tuner.state.tuning.needed_budget_ns = Some(Nanos::secs(60 * (needed.as_secs() / 60.0).ceil() as i64));
}

pub fn play(tuner: &mut Tuner) -> Result<()> {
    let Some(round) = tuner.state.tuning.final_round.clone().filter(|round| round.repeats > 0) else { return Ok(()) };
    let configured = configure(tuner, &round);
    let options = |folder: Folder| RunOptions {
        mode: Some(Mode::Alternate),
        can_resume: true,
        ..RunOptions::new(&tuner.plan.experiment, lineup(tuner, &round, &configured), folder)
    };
    let path = tuner.path_of(FOLDER);
    let limited = tuner.interrupt.or_after(tuner.time_left().to_duration());
    let mut runner = match Folder::open(&path) {
        Ok(folder) if folder.read_manifest()?.status == Status::Complete => return Ok(()),
        Ok(folder) => Runner::resume(options(folder), limited)?,
        Err(_) => Runner::new(options(Folder::create(&path)?), limited),
    };
    let names = listed(round.entrants.iter().map(|entrant| &entrant.name));
    tuner.say(&format!("Final round: {names}, in up to {}.", counted(round.repeats, "repeat")));
    let sizings: Vec<_> = configured.iter().map(|configured| configured.sizing).collect();
    let begun = plans(tuner, &round).and_then(|plans| runner.begin_turns(plans, &sizings));
    let repeats = begun.and_then(|()| play_repeats(tuner, &round, &mut runner));
    let is_too_short = repeats.as_ref().is_ok_and(|repeats| *repeats < MIN_REPEATS);
    let asked = tuner.plan.level.workload.window.repeats;
    if let Some(played) = repeats.as_ref().ok().filter(|played| (MIN_REPEATS..asked).contains(played)) {
        tuner.say(&format!("The budget had room for {played} of the {asked} repeats that you asked for."));
    }
    // An error keeps the journal, from which a resume goes on.
    let played = if is_too_short { Err(Error::engine("the budget ran out")) } else { repeats.map(drop) };
    let error = runner.finish(played).map_or_else(Some, |finished| finished.error);
    if let Some(cost) = turn_cost(tuner, None).filter(|_| is_too_short) {
        ask_for_more(tuner, cost);
    }
    tuner.store()?;
    error.filter(|error| !(is_too_short && error.exit == Exit::Engine)).map_or(Ok(()), Err)
}

/// Returns how many are complete. Every other repeat runs backwards, so that a drift favours no entrant.
fn play_repeats(tuner: &mut Tuner, round: &FinalRound, runner: &mut Runner) -> Result<u32> {
    let mut needs_greedy_check = !runner.is_done(GREEDY_LEVEL, 0);
    let mut shortest_repeat = None;
    for repeat in 0..round.repeats {
        if runner.is_done(SPEED_LEVEL, repeat) {
            continue;
        }
        let began = tuner.spent();
        if shortest_repeat.unwrap_or(Nanos::ZERO).times(1.05) >= tuner.time_left() {
            return Ok(repeat);
        }
        tuner.say(&format!("Repeat {}, {} left", repeat + 1, tuner.whole_seconds_left()));
        let mut order: Vec<usize> = (0..round.entrants.len()).collect();
        if repeat % 2 == 1 {
            order.reverse();
        }
        for engine in order {
            match play_turn(runner, engine, repeat, needs_greedy_check) {
                Err(error) if error.exit == Exit::Interrupted && !tuner.interrupt.is_requested() => return Ok(repeat),
                played => played?,
            }
            tuner.store()?;
        }
        needs_greedy_check = false;
        let took = tuner.spent() - began;
        shortest_repeat = Some(shortest_repeat.map_or(took, |shortest: Nanos| shortest.min(took)));
    }
    Ok(round.repeats)
}

fn play_turn(runner: &mut Runner, engine: usize, repeat: u32, with_greedy_check: bool) -> Result<()> {
    match runner.check_turn(engine, SPEED_LEVEL) {
        Err(error) if error.exit == Exit::Engine => runner.drop_out(engine, error),
        checked => checked?,
    }
    if runner.play_turn(engine, SPEED_LEVEL, repeat)? && with_greedy_check {
        // An engine that refuses these prompts still has its speed measured, and the check is said to be missing.
        match runner.check_turn(engine, GREEDY_LEVEL) {
            Ok(()) => drop(runner.play_turn(engine, GREEDY_LEVEL, 0)?),
            Err(error) if error.exit == Exit::Interrupted => return Err(error),
            Err(_) => {}
        }
    }
    runner.end_turn(engine);
    Ok(())
}

fn trials<'a>(tuner: &'a Tuner, round: &'a FinalRound) -> impl Iterator<Item = &'a TuningTrial> {
    round.entrants.iter().filter_map(|entrant| tuner.state.tuning.trial(entrant.trial))
}

fn configure(tuner: &Tuner, round: &FinalRound) -> Vec<Configured> {
    let mut all: Vec<Configured> =
        trials(tuner, round).filter_map(|trial| tuner.configure((trial.space, &trial.choice))).collect();
    for (configured, entrant) in all.iter_mut().zip(&round.entrants) {
        configured.lineup.entries[0].name = Some(entrant.name.clone());
    }
    all
}

/// The entrants of one engine are a matrix, since they differ on purpose.
fn lineup(tuner: &Tuner, round: &FinalRound, configured: &[Configured]) -> Lineup {
    let of_space = |space: usize| {
        let entrants = round.entrants.iter().zip(trials(tuner, round)).filter(|(_, trial)| trial.space == space);
        entrants.map(|(entrant, _)| entrant.name.clone()).collect::<Vec<_>>()
    };
    Lineup {
        entries: configured.iter().flat_map(|configured| configured.lineup.entries.clone()).collect(),
        matrices: (0..tuner.spaces.len()).map(of_space).filter(|names| !names.is_empty()).collect(),
        exclusive: Some(true),
        ..tuner.request.lineup.clone()
    }
}

fn plans(tuner: &Tuner, round: &FinalRound) -> Result<Vec<LevelPlan>> {
    let request =
        trials(tuner, round).filter_map(|trial| Some(trial.figures?.mean_request_ns)).max().unwrap_or_default();
    let speed = tuner.level_with(None, |workload| {
        // The trials had the workload's own lengths and arrivals, which may have favoured the finalists.
        workload.seed = workload.seed.wrapping_add(1);
        let window = &mut workload.window;
        window.repeats = round.repeats;
        window.warmup = Period(warmup(tuner, round.shortened_window_ns.is_some()));
        window.duration = round.shortened_window_ns.map(Period).or(window.duration);
        // An overloaded engine's queue could take any time to empty.
        if tuner.plan.users().is_none() {
            window.drain.get_or_insert(Period(request.times(10.0).max(tuner.window().duration)));
        }
    });
    let settings = ["arrival.users=1".to_owned(), format!("lengths.output={}", round.greedy_tokens)];
    let mut greedy = Suite::built_in("greedy", &Override::all(&settings))?;
    for case in &mut greedy.cases {
        case.endpoint = speed.workload.endpoint;
        case.request.headers = speed.workload.request.headers.clone();
    }
    Ok([vec![LevelPlan::new(&tuner.plan.experiment, speed)?], LevelPlan::all(&greedy)?].concat())
}
