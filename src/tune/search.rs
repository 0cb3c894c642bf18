//! The search: the next trial is always that of the setting which is expected to improve most on the best so far.

use std::collections::HashMap;

use super::belief::{Point, expected_improvement};
use super::failures::Suspects;
use super::final_round::{Finalist, turn_cost};
use super::outlook::{Outlook, Priors, Rating, pair_for, point_of, put_back, trials_of};
use super::simulation::Simulation;
use super::space::Choice;
use super::trial::{self, TrialRequest};
use super::tuner::Tuner;
use crate::error::{Error, Result};
use crate::findings::stats::Z_95;
use crate::model::{SearchEnd, Setting, TuningTrial};
use crate::text::counted;
use crate::time::Nanos;

const MAX_TRIALS: usize = 150;
const MAX_TRIALS_OF_A_SETTING: usize = 3;

/// The search goes on while it has tried fewer other settings than this, and a final round is not planned without.
const MIN_RIVALS: usize = 2;

/// It has converged when no trial is expected to gain this much, as a logarithm.
const MIN_IMPROVEMENT: f64 = 0.001;

/// For each engine. If that many trials fail and none works, the fault is not in the flags.
const MAX_FAILURES_WITHOUT_SUCCESS: usize = 4;

/// After this many trials in a row with one number of slots, the most promising setting with another gets the next. The
/// simulator's error in the slots is otherwise judged from a single brief trial.
const MAX_TRIALS_WITH_SAME_SLOTS: usize = 2;

const MAX_FINALISTS: usize = 2;

struct Candidate {
    space: usize,
    choice: Choice,
    simulated_score: Option<f64>,
}

/// Returns the user's best own settings if they work, and then the best others.
pub fn play(tuner: &mut Tuner) -> Result<Vec<Finalist>> {
    let priors = simulate(tuner)?;
    let candidates = candidates(tuner, &priors)?;
    let mut has_final_round = has_room_for_final_round(tuner);
    if !has_final_round && tuner.best_trial().is_some() {
        tuner.say("The budget seems too small for a final round, so no time is kept for one.");
    }
    tuner.state.tuning.search_end = None;
    let mut lead = 0.0;
    let end = loop {
        check_something_works(tuner)?;
        let cost = turn_cost(tuner, None);
        has_final_round &= cost.is_none_or(|cost| cost.may_fit(tuner.time_left()));
        let cost = cost.filter(|_| has_final_round);
        let reserve = cost.map(|cost| cost.reserve(tuner.request.budget, lead));
        let time = tuner.time_left() - reserve.unwrap_or_default();
        let Some((space, choice)) = next_trial(tuner, &priors, &candidates, time)? else { break SearchEnd::Converged };
        if tuner.state.tuning.trials.len() >= MAX_TRIALS {
            break SearchEnd::TrialLimit;
        }
        // The first other settings may take from the final round's reserve, but not from the least that it needs.
        let least = cost.map(|cost| cost.least_time());
        let time_limit = tuner.time_left() - least.unwrap_or_default();
        let time = if rivals(tuner) < MIN_RIVALS { time_limit } else { time };
        if time < trial_time(tuner, Some(space)) {
            break SearchEnd::OutOfTime;
        }
        if !trial::play(tuner, TrialRequest { space, choice, profile: Vec::new(), time_limit })? {
            break SearchEnd::OutOfTime;
        }
        lead = update_leader(tuner, &priors)?;
    };
    tuner.state.tuning.search_end = Some(end);
    update_leader(tuner, &priors)?;
    finalists(tuner, &priors)
}

fn simulate(tuner: &mut Tuner) -> Result<Priors> {
    let mut simulations = Vec::new();
    for number in 0..tuner.spaces.len() {
        let space = &tuner.spaces[number];
        let began = tuner.spent();
        let simulation = space.can_be_simulated().then(|| Simulation::of(tuner, number)).transpose()?;
        let mut record = tuner.state.tuning.spaces[number].clone();
        record.flags = space.flags.iter().map(|flag| flag.record(matches!(simulation, Some(Ok(_))))).collect();
        (record.simulated, record.not_simulated) = (0, None);
        match &simulation {
            Some(Ok(simulation)) => {
                record.simulated = simulation.count() as u64;
                let ways = counted(record.simulated, "way");
                tuner.say(&format!("Simulated {ways} for {} to schedule, in {}.", space.name(), tuner.spent() - began));
            }
            Some(Err(cause)) => {
                tuner.say(&format!("{} is not simulated, so all of its flags are measured: {cause}.", space.name()));
                record.not_simulated = Some(cause.clone());
            }
            None => {}
        }
        tuner.state.tuning.spaces[number] = record;
        simulations.push(simulation.and_then(std::result::Result::ok));
    }
    Ok(Priors::new(&tuner.spaces, simulations))
}

/// Of settings that differ only in scheduling and are simulated exactly alike, the one with the fewest changes.
fn candidates(tuner: &Tuner, priors: &Priors) -> Result<Vec<Candidate>> {
    let mut candidates: Vec<Candidate> = Vec::new();
    for (number, space) in tuner.spaces.iter().enumerate() {
        let mut alike: HashMap<(Choice, u64), usize> = HashMap::new();
        for choice in space.choices().filter(|choice| space.configure(choice).is_some()) {
            let simulated_score = priors.simulated_score(tuner, (number, &choice), None)?;
            let candidate = Candidate { space: number, choice, simulated_score };
            let Some(score) = simulated_score else {
                candidates.extend(priors.simulations[number].is_none().then_some(candidate));
                continue;
            };
            let measured = space.flags.iter().zip(&candidate.choice).filter(|(flag, _)| !flag.is_scheduling());
            let key = (measured.map(|(_, position)| *position).collect(), score.to_bits());
            let at = *alike.entry(key).or_insert(candidates.len());
            match candidates.get_mut(at) {
                None => candidates.push(candidate),
                Some(kept) if space.changed(&candidate.choice).count() < space.changed(&kept.choice).count() => {
                    *kept = candidate;
                }
                Some(_) => {}
            }
        }
    }
    Ok(candidates)
}

fn rivals(tuner: &Tuner) -> usize {
    tuner.state.tuning.measured().filter(|(trial, _)| !trial.is_own()).count()
}

/// Zero until a trial has worked.
fn trial_time(tuner: &Tuner, space: Option<usize>) -> Nanos {
    tuner.pace(space).map_or(Nanos::ZERO, |pace| tuner.window().trial_time(pace))
}

fn has_room_for_final_round(tuner: &Tuner) -> bool {
    let trials = trial_time(tuner, None).times(MIN_RIVALS.saturating_sub(rivals(tuner)) as f64);
    turn_cost(tuner, None).is_none_or(|cost| cost.least_time() + trials <= tuner.time_left())
}

fn check_something_works(tuner: &Tuner) -> Result<()> {
    let trials = tuner.state.tuning.current_trials().count();
    let is_hopeless = trials >= MAX_FAILURES_WITHOUT_SUCCESS * tuner.spaces.len() && tuner.best_trial().is_none();
    if is_hopeless { Err(nothing_works(tuner)) } else { Ok(()) }
}

pub fn nothing_works(tuner: &Tuner) -> Error {
    let tuning = &tuner.state.tuning;
    // A trial that worked and was set aside for a longer one shows that only time was lacking.
    let has_worked = |trial: &TuningTrial| trial.figures.is_some();
    let lacked_time = tuning.trials.iter().any(has_worked) && tuning.current_trials().all(|trial| !trial.is_own());
    match tuning.current_trials().filter(|_| !lacked_time).find_map(|trial| Some((trial, trial.failure.as_ref()?))) {
        Some((trial, failure)) => {
            let (trials, engine) = (counted(tuning.current_trials().count(), "trial"), tuning.engine_of(trial));
            let error = Error::engine(format!("nothing worked in {trials}. In the first, {engine}: {failure}"));
            error.help(format!("its log is in {}", tuner.path_of(trial.number).join("logs").display()))
        }
        None => Error::input(format!("the budget ran out before a trial {} had a result", tuning.at_load()))
            .help("add --resume with a larger --budget"),
    }
}

/// Returns how far it is ahead of the user's own settings, as a logarithm.
fn update_leader(tuner: &mut Tuner, priors: &Priors) -> Result<f64> {
    let ranking = Outlook::new(tuner, priors)?.map(|outlook| outlook.ranking()).transpose()?.unwrap_or_default();
    let own = ranking.iter().find(|(trial, _)| trial.is_own());
    let lead = ranking.first().zip(own).map_or(0.0, |((_, leader), (_, own))| leader.merit() - own.merit());
    tuner.state.tuning.leader = ranking.first().map(|(trial, _)| trial.number);
    tuner.store().map(|()| lead)
}

/// None if no trial is worth its time. `time` is what the search has left.
fn next_trial(
    tuner: &Tuner,
    priors: &Priors,
    candidates: &[Candidate],
    time: Nanos,
) -> Result<Option<(usize, Choice)>> {
    let suspects = Suspects::of(&tuner.state.tuning);
    let trials = |candidate: &Candidate| trials_of(tuner, (candidate.space, &candidate.choice)).count();
    let chance = |candidate: &Candidate| suspects.chance_to_start((candidate.space, &candidate.choice));
    let chosen = |candidate: &Candidate| (candidate.space, candidate.choice.clone());
    let outlook = Outlook::new(tuner, priors)?;
    let ranking = outlook.as_ref().map(Outlook::ranking).transpose()?.unwrap_or_default();
    let Some((outlook, (leader, lead))) = outlook.as_ref().zip(ranking.first()) else {
        let untried = candidates.iter().filter(|candidate| trials(candidate) == 0);
        return Ok(untried.max_by(|a, b| chance(a).total_cmp(&chance(b))).map(chosen));
    };
    let needs_rivals = rivals(tuner) < MIN_RIVALS;
    let max_trials = if needs_rivals { 1 } else { MAX_TRIALS_OF_A_SETTING };
    let improvement =
        |rating: Rating| expected_improvement(rating.merit() - lead.merit(), outlook.doubt(&rating, lead));
    let promise = |candidate: &Candidate| {
        let rating = outlook.rate_with((candidate.space, &candidate.choice), candidate.simulated_score);
        chance(candidate) * improvement(rating)
    };
    let open = candidates.iter().filter(|candidate| trials(candidate) < max_trials && chance(candidate) > 0.0);
    let promising = open.map(|candidate| (promise(candidate), candidate));
    let promising = promising.filter(|(promise, _)| needs_rivals || *promise >= MIN_IMPROVEMENT);
    let promising = promising.map(|(promise, candidate)| (!repeats_slots(tuner, candidate), promise, candidate));
    let best = promising.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(.., best)| best);
    // Where every other setting loses requests, a part of the fastest may still be good.
    let others = tuner.state.tuning.measured().filter(|(trial, _)| !trial.is_own());
    let fastest = others.max_by(|a, b| a.1.output_tokens_per_s.total_cmp(&b.1.output_tokens_per_s));
    let has_rival = ranking.iter().any(|(trial, _)| !trial.is_own());
    let examined = fastest.filter(|_| !has_rival).map_or(*leader, |(trial, _)| trial);
    let unknown_worth = with_flags_put_back(tuner, priors, examined);
    let is_last_chance = time < trial_time(tuner, None).times(unknown_worth.len().min(2) as f64 + 1.0) && !needs_rivals;
    let mut neighbours = Vec::new();
    for choice in untried_neighbours(tuner, priors, leader, &suspects) {
        neighbours.push((improvement(outlook.rate((leader.space, &choice))?), choice));
    }
    let neighbour = neighbours.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| (leader.space, choice));
    Ok(match (best, unknown_worth.into_iter().next()) {
        (best, Some(choice)) if best.is_none() || is_last_chance => Some((examined.space, choice)),
        _ if neighbour.is_some() && last_trial_had_known_costs(tuner, priors) => neighbour,
        // The doubt between two settings that were both tried is in the one that was tried less.
        (Some(best), _) if trials(best) > trials_of(tuner, point_of(leader)).count() => {
            Some((leader.space, leader.choice.clone()))
        }
        (Some(best), _) => Some(chosen(best)),
        (None, _) => neighbour,
    })
}

fn repeats_slots(tuner: &Tuner, candidate: &Candidate) -> bool {
    let Some(at) = tuner.spaces[candidate.space].flag_for(Setting::Slots) else { return false };
    let has_same =
        |trial: &&TuningTrial| trial.space == candidate.space && trial.choice.get(at) == candidate.choice.get(at);
    tuner.state.tuning.trials.iter().rev().take_while(has_same).nth(MAX_TRIALS_WITH_SAME_SLOTS - 1).is_some()
}

/// The trials with the same measured flags, and so the same step costs.
fn trials_with_costs_of(tuner: &Tuner, priors: &Priors, (space, choice): Point) -> usize {
    let has_same = |trial: &&TuningTrial| {
        let mut flags = tuner.spaces[space].flags.iter().zip(trial.choice.iter().zip(choice));
        trial.space == space && flags.all(|(flag, (its, own))| its == own || priors.simulates(space, flag))
    };
    tuner.state.tuning.current_trials().filter(has_same).count()
}

fn last_trial_had_known_costs(tuner: &Tuner, priors: &Priors) -> bool {
    let last = tuner.state.tuning.current_trials().last().filter(|last| !last.is_profile);
    last.is_some_and(|last| trials_with_costs_of(tuner, priors, point_of(last)) > 1)
}

/// The leader with one measured flag at another value, or for a number at the next. A value may have been blamed for
/// a trial in which it was bad only together with another. So these take turns with trials that repeat measured flags,
/// and the search does not end before them.
fn untried_neighbours(tuner: &Tuner, priors: &Priors, leader: &TuningTrial, suspects: &Suspects) -> Vec<Choice> {
    let space = &tuner.spaces[leader.space];
    let measured = space.flags.iter().enumerate().filter(|(_, flag)| !priors.simulates(leader.space, flag));
    let neighbours = measured.flat_map(|(at, flag)| {
        flag.next_to(leader.choice[at]).map(move |position| {
            let mut choice = leader.choice.clone();
            choice[at] = position;
            choice
        })
    });
    let is_untried = |choice: &Choice| {
        let point = (leader.space, &choice[..]);
        let may_start = space.configure(choice).is_some() && suspects.chance_to_start(point) >= 0.5;
        may_start && trials_with_costs_of(tuner, priors, point) == 0
    };
    neighbours.filter(is_untried).collect()
}

/// The leader with measured flags put back, where that has had no trial. First come all those together that no two
/// trials show the worth of, since a flag that does nothing would otherwise be recommended. Then comes each alone.
fn with_flags_put_back(tuner: &Tuner, priors: &Priors, leader: &TuningTrial) -> Vec<Choice> {
    let space = &tuner.spaces[leader.space];
    let measured = space.changed(&leader.choice).filter(|(_, flag, _)| !priors.simulates(leader.space, flag));
    let (shown, doubtful): (Vec<usize>, Vec<usize>) =
        measured.map(|(at, ..)| at).partition(|at| pair_for(tuner, leader, *at).is_some());
    let together = doubtful.iter().fold(leader.choice.clone(), |choice, at| put_back(space, &choice, *at));
    let alone = doubtful.iter().chain(&shown).map(|at| put_back(space, &leader.choice, *at));
    let is_unknown = |choice: &Choice| {
        trials_of(tuner, (leader.space, choice)).next().is_none() && space.configure(choice).is_some()
    };
    (doubtful.len() > 1).then_some(together).into_iter().chain(alone).filter(is_unknown).collect()
}

/// A second finalist takes part only if it may be better than the first.
fn finalists(tuner: &Tuner, priors: &Priors) -> Result<Vec<Finalist>> {
    let outlook = Outlook::new(tuner, priors)?.ok_or_else(|| nothing_works(tuner))?;
    let (own, mut others): (Vec<_>, Vec<_>) = outlook.ranking()?.into_iter().partition(|(trial, _)| trial.is_own());
    others.truncate(MAX_FINALISTS);
    if let [(_, first), (_, second)] = &others[..]
        && first.merit() - second.merit() > Z_95 * outlook.doubt(first, second)
    {
        others.pop();
    }
    let trials = own.first().into_iter().chain(&others).map(|(trial, _)| *trial);
    trials.map(|trial| Ok(Finalist { trial: trial.clone(), worth: outlook.worth(trial)? })).collect()
}
