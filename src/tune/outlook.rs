//! What the simulator and the trials so far say together of any setting.

use super::belief::{Belief, FlagPrior, Observation, Point, Posterior};
use super::flag::Flag;
use super::simulation::Simulation;
use super::space::{Choice, Space};
use super::timing::TrialWindow;
use super::tuner::Tuner;
use crate::error::Result;
use crate::findings::stats::Z_95;
use crate::model::{FlagWorth, Setting, TrialFigures, TuningTrial, WorthBasis};

/// This share of the best score is added to each before its logarithm is taken. Otherwise a few hopeless settings
/// would outweigh the differences between the good ones.
const FLOOR: f64 = 0.15;

/// Of two settings that are equally good, the one that changes fewer flags is better by this logarithm for each.
const COST_OF_A_CHANGE: f64 = 0.004;

/// The standard deviation of a flag's effect: of one that is only measured, and of the simulator's error in the slots
/// and in another flag.
const MEASURED_SPREAD: f64 = 0.12;
const SIMULATED_SLOTS_SPREAD: f64 = 0.07;
const SIMULATED_SPREAD: f64 = 0.035;

/// By this logarithm a brief trial can differ from the simulation of its own step costs, only by which requests ran
/// together and fell into its window.
const UNEXPLAINED_BY_CHANCE: f64 = 0.08;

/// A few brief trials can agree by chance, so a smaller worth than this logarithm always counts as noise.
const MIN_MARGIN: f64 = 0.04;

/// What is known before the trials, for each space.
pub struct Priors {
    pub simulations: Vec<Option<Simulation>>,
    flags: Vec<Vec<FlagPrior>>,
}

pub struct Outlook<'a> {
    tuner: &'a Tuner,
    priors: &'a Priors,
    belief: Belief<'a>,
    best_score: f64,
}

/// One setting, on the logarithmic scale.
pub struct Rating<'a> {
    posterior: Posterior<'a>,
    value: f64,
    changes: usize,
}

impl Priors {
    pub fn new(spaces: &[Space], simulations: Vec<Option<Simulation>>) -> Priors {
        let of_space = |(space, simulation): (&Space, &Option<Simulation>)| {
            let prior = |flag: &Flag| FlagPrior {
                spread: match simulation.is_some() && flag.is_scheduling() {
                    false => MEASURED_SPREAD,
                    true if flag.simulates() == Some(Setting::Slots) => SIMULATED_SLOTS_SPREAD,
                    true => SIMULATED_SPREAD,
                },
                numbers: (0..flag.values.len()).map(|position| flag.number(position)).collect(),
            };
            space.flags.iter().map(prior).collect()
        };
        Priors { flags: spaces.iter().zip(&simulations).map(of_space).collect(), simulations }
    }

    /// Whether the simulator says what a flag of this space is worth.
    pub fn simulates(&self, space: usize, flag: &Flag) -> bool {
        self.simulations[space].is_some() && flag.is_scheduling()
    }

    /// How much better than simulated a trial shows its setting to be, as a logarithm. Its short window is simulated
    /// too, so that what the window's length does to a figure is no part of this. That depends on the setting's own step
    /// costs, such as those of the prefills into empty caches, so they are used where they can be fitted.
    fn residual(&self, tuner: &Tuner, trial: &TuningTrial, figures: &TrialFigures, best_score: f64) -> Result<f64> {
        let of_figures = |figures: &TrialFigures| logarithm(tuner.score(figures), best_score);
        let simulated = |window: Option<TrialWindow>| -> Result<f64> {
            let score = self.simulated_score(tuner, point_of(trial), window)?;
            Ok(score.map_or(0.0, |score| logarithm(score, best_score)))
        };
        let refit = self.simulations[trial.space].as_ref().map(|simulation| simulation.refit(tuner, trial));
        let Some(refit) = refit.transpose()?.flatten() else {
            return Ok(of_figures(figures) - simulated(Some(tuner.window_of(trial)))?);
        };
        let unexplained = of_figures(figures) - of_figures(&refit.as_the_trial);
        let beyond_chance = unexplained - unexplained.clamp(-UNEXPLAINED_BY_CHANCE, UNEXPLAINED_BY_CHANCE);
        Ok(of_figures(&refit.in_the_long_run) + beyond_chance - simulated(None)?)
    }

    /// As a trial with this window, or else in the long run. None where it is not simulated.
    pub fn simulated_score(
        &self,
        tuner: &Tuner,
        (space, choice): Point,
        window: Option<TrialWindow>,
    ) -> Result<Option<f64>> {
        let Some(simulation) = &self.simulations[space] else { return Ok(None) };
        Ok(simulation.figures(tuner, &tuner.spaces[space], choice, window)?.map(|figures| tuner.score(&figures)))
    }
}

impl Rating<'_> {
    /// What the search prefers.
    pub fn merit(&self) -> f64 {
        self.value - COST_OF_A_CHANGE * self.changes as f64
    }
}

impl<'a> Outlook<'a> {
    /// None until a trial has figures.
    pub fn new(tuner: &'a Tuner, priors: &'a Priors) -> Result<Option<Outlook<'a>>> {
        let Some((_, best)) = tuner.best_trial() else { return Ok(None) };
        let best_score = tuner.score(best).max(f64::MIN_POSITIVE);
        let mut observations = Vec::new();
        for (trial, figures) in tuner.state.tuning.measured() {
            let value = priors.residual(tuner, trial, figures, best_score)?;
            observations.push(Observation { point: point_of(trial), value, at_s: trial.began_ns.as_secs() });
        }
        Ok(Some(Outlook { tuner, priors, belief: Belief::new(&priors.flags, observations), best_score }))
    }

    pub fn rate<'p>(&self, point: Point<'p>) -> Result<Rating<'p>> {
        Ok(self.rate_with(point, self.priors.simulated_score(self.tuner, point, None)?))
    }

    pub fn rate_with<'p>(&self, point: Point<'p>, simulated_score: Option<f64>) -> Rating<'p> {
        let posterior = self.belief.at(point);
        let value = posterior.mean + simulated_score.map_or(0.0, |score| logarithm(score, self.best_score));
        Rating { posterior, value, changes: self.tuner.spaces[point.0].changed(point.1).count() }
    }

    pub fn doubt(&self, a: &Rating, b: &Rating) -> f64 {
        self.belief.doubt(&a.posterior, &b.posterior)
    }

    /// One trial of each setting that works and may be recommended, the best first.
    pub fn ranking(&self) -> Result<Vec<(&'a TuningTrial, Rating<'a>)>> {
        let tuner = self.tuner;
        let mut ranking: Vec<(&TuningTrial, Rating)> = Vec::new();
        for (trial, figures) in tuner.state.tuning.measured() {
            let may_win = tuner.score(figures) > 0.0;
            let is_new = ranking.iter().all(|(earlier, _)| point_of(earlier) != point_of(trial));
            if is_new && (trial.is_own() || (may_win && !has_failed(tuner, point_of(trial)))) {
                ranking.push((trial, self.rate(point_of(trial))?));
            }
        }
        ranking.sort_by(|a, b| b.1.merit().total_cmp(&a.1.merit()));
        Ok(ranking)
    }

    pub fn worth(&self, trial: &TuningTrial) -> Result<Vec<FlagWorth>> {
        let space = &self.tuner.spaces[trial.space];
        let mut worth = Vec::new();
        for (at, flag, position) in space.changed(&trial.choice) {
            let choice = put_back(space, &trial.choice, at);
            let point = (trial.space, &choice[..]);
            let basis = match trials_of(self.tuner, point).next() {
                _ if space.configure(&choice).is_none() || has_failed(self.tuner, point) => WorthBasis::Required,
                Some(_) => WorthBasis::Measured,
                None if self.priors.simulates(trial.space, flag) => WorthBasis::Simulated,
                None => WorthBasis::Estimated,
            };
            // Two trials that differ in this flag alone show its worth better than a setting that nobody tried.
            let pair = pair_for(self.tuner, trial, at).filter(|_| basis == WorthBasis::Estimated);
            let compared = pair.unwrap_or(trial);
            let put_back = put_back(space, &compared.choice, at);
            let (with, without) = (self.rate(point_of(compared))?, self.rate((trial.space, &put_back))?);
            let share = |value: f64| (value.exp() - FLOOR).max(f64::MIN_POSITIVE);
            let ratio = (share(with.value) / share(without.value)).min(FlagWorth::MAX_RATIO);
            let margin = (Z_95 * self.doubt(&with, &without)).max(MIN_MARGIN);
            let is_beyond_noise = basis == WorthBasis::Required || (with.value - without.value).abs() > margin;
            let is_known = match basis {
                WorthBasis::Required => false,
                WorthBasis::Estimated => pair.is_some() || is_beyond_noise,
                WorthBasis::Measured | WorthBasis::Simulated => true,
            };
            worth.push(FlagWorth {
                change: flag.text(position),
                own: flag.text(flag.own),
                ratio: is_known.then_some(ratio),
                is_beyond_noise,
                basis,
            });
        }
        let rank =
            |flag: &FlagWorth| flag.ratio.unwrap_or(if flag.is_beyond_noise { FlagWorth::MAX_RATIO } else { 0.0 });
        worth.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
        Ok(worth)
    }
}

fn logarithm(score: f64, best_score: f64) -> f64 {
    (score / best_score + FLOOR).min(f64::MAX).ln()
}

pub fn point_of(trial: &TuningTrial) -> Point<'_> {
    (trial.space, &trial.choice)
}

pub fn trials_of<'a>(tuner: &'a Tuner, point: Point<'a>) -> impl Iterator<Item = &'a TuningTrial> {
    tuner.state.tuning.current_trials().filter(move |trial| point_of(trial) == point)
}

/// The trial most like `trial` that has its value of this flag, and was also measured with the flag put back.
pub fn pair_for<'a>(tuner: &'a Tuner, trial: &TuningTrial, at: usize) -> Option<&'a TuningTrial> {
    let measured = || tuner.state.tuning.measured().map(|(it, _)| it).filter(|it| it.space == trial.space);
    let has_pair = |it: &&TuningTrial| {
        let without = put_back(&tuner.spaces[trial.space], &it.choice, at);
        it.choice[at] == trial.choice[at] && measured().any(|other| other.choice == without)
    };
    measured().filter(has_pair).min_by_key(|it| it.choice.iter().zip(&trial.choice).filter(|(a, b)| a != b).count())
}

fn has_failed(tuner: &Tuner, point: Point) -> bool {
    trials_of(tuner, point).any(|trial| trial.figures.is_none())
}

/// With the flag at this position as the user has it.
pub fn put_back(space: &Space, choice: &[usize], at: usize) -> Choice {
    let mut choice = choice.to_vec();
    choice[at] = space.flags[at].own;
    choice
}
