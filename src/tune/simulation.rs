//! An engine's settings in the simulator, with step costs that are fitted to its first trials.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::time::Instant;

use super::configured::Configured;
use super::space::{Choice, Space};
use super::timing::TrialWindow;
use super::tuner::Tuner;
use crate::error::{Error, Exit, Result};
use crate::model::{SchedulerKind, ServerSettings, Setting, TrialFigures, TuningTrial};
use crate::predict::EngineModel;
use crate::runner::LevelPlan;
use crate::time::Period;

/// Of the budget, for all engines together.
const SIMULATION_SHARE: f64 = 0.04;

/// A setting is judged by a simulation of up to this many times a trial's window.
const MAX_LENGTH_IN_TRIALS: f64 = 20.0;

const MAX_REPEATS: u32 = 8;

/// The settings, with the window of a trial or None for the long level.
type Question = (ServerSettings, Option<TrialWindow>);

pub struct Simulation {
    model: EngineModel,
    /// The tuned level, with a window that is as long as there is time to simulate.
    long: LevelPlan,
    known: RefCell<HashMap<Question, Option<TrialFigures>>>,
    /// By the trial's number.
    refits: RefCell<HashMap<u32, Option<Refit>>>,
}

/// A trial's setting, simulated with the step costs of that trial alone.
#[derive(Clone, Copy)]
pub struct Refit {
    pub as_the_trial: TrialFigures,
    pub in_the_long_run: TrialFigures,
}

impl Simulation {
    /// Simulates every setting of a space. The inner error says why that was not possible.
    pub fn of(tuner: &Tuner, number: usize) -> Result<std::result::Result<Simulation, String>> {
        match Simulation::fit_and_play(tuner, number) {
            Err(error) if error.exit != Exit::Interrupted => Ok(Err(error.to_string())),
            other => other.map(Ok),
        }
    }

    fn fit_and_play(tuner: &Tuner, number: usize) -> Result<Simulation> {
        let space = &tuner.spaces[number];
        let has_own_costs = |trial: &&TuningTrial| {
            trial.space == number && trial.figures.is_some() && (trial.is_own() || trial.is_profile)
        };
        let sources = tuner.state.tuning.trials.iter().filter(has_own_costs);
        let model = EngineModel::fit(&sources.map(|trial| tuner.path_of(trial.number)).collect::<Vec<_>>())?;
        let mut simulation = Simulation {
            model,
            long: tuner.trial_plan(TrialWindow { passes: 1, ..tuner.window() })?,
            known: RefCell::default(),
            refits: RefCell::default(),
        };
        let settings = |choice: Choice| Some(simulation.settings(space, &choice, &space.configure(&choice)?));
        let all: HashSet<ServerSettings> = space.choices().filter_map(settings).collect();
        let allowed = tuner.request.budget.times(SIMULATION_SHARE / tuner.spaces.len() as f64);
        let began = Instant::now();
        simulation.model.play(&simulation.long, simulation.model.settings(), tuner.interrupt)?;
        let length_in_trials = allowed.as_secs() / (began.elapsed().as_secs_f64() * all.len() as f64);
        let duration = tuner.window().duration.times(length_in_trials.clamp(1.0, MAX_LENGTH_IN_TRIALS));
        let level = tuner.level_with(None, |workload| {
            let own = tuner.plan.level.duration().unwrap_or(duration);
            workload.window.duration = Some(Period(own.min(duration)));
            workload.window.warmup = Period(workload.window.warmup.0.min(duration));
            // One short window would rank settings by which requests happened to fall into it.
            let repeats = (duration.as_secs() / own.as_secs()) as u32;
            (workload.window.repeats, workload.window.cooldown) = (repeats.clamp(1, MAX_REPEATS), false);
        });
        simulation.long = LevelPlan::unless_empty(&tuner.plan.experiment, level)?.unwrap_or(simulation.long);
        for settings in all {
            if began.elapsed() > allowed.times(3.0).to_duration() {
                return Err(Error::input("simulating all of its settings would take too much of the budget"));
            }
            simulation.play(tuner, settings, None)?;
        }
        Ok(simulation)
    }

    pub fn count(&self) -> usize {
        self.known.borrow().keys().filter(|(_, window)| window.is_none()).count()
    }

    /// As a trial with this window, or else over the long window. None if no engine would start like that.
    pub fn figures(
        &self,
        tuner: &Tuner,
        space: &Space,
        choice: &[usize],
        window: Option<TrialWindow>,
    ) -> Result<Option<TrialFigures>> {
        let Some(configured) = space.configure(choice) else { return Ok(None) };
        let settings = self.settings(space, choice, &configured);
        let figures = self.play(tuner, settings, window)?;
        let fitted_pool = self.model.settings().kv_pool;
        if settings.kv_pool == fitted_pool {
            return Ok(figures);
        }
        // The fit does not know what a step costs in the other pool, so that may lose in simulation, and never win.
        let slot = u64::from(tuner.plan.longest_request() + 1).next_multiple_of(settings.block_tokens.into());
        let kv_tokens = settings.kv_tokens.max(slot * u64::from(settings.slots)).min(1 << 31);
        let in_fitted_pool =
            self.play(tuner, ServerSettings { kv_pool: fitted_pool, kv_tokens, ..settings }, window)?;
        let is_worse = |other: &TrialFigures| figures.is_some_and(|own| tuner.score(other) < tuner.score(&own));
        Ok(in_fitted_pool.filter(is_worse).or(figures))
    }

    /// None if the trial cannot be fitted, as with speculation or too few tokens.
    pub fn refit(&self, tuner: &Tuner, trial: &TuningTrial) -> Result<Option<Refit>> {
        if let Some(known) = self.refits.borrow().get(&trial.number) {
            return Ok(*known);
        }
        let mut refit = None;
        if let Ok(model) = EngineModel::fit(&[tuner.path_of(trial.number)]) {
            let play = |plan: &LevelPlan| model.play(plan, model.settings(), tuner.interrupt);
            let both = play(&tuner.trial_plan(tuner.window_of(trial))?)?.zip(play(&self.long)?);
            refit = both.map(|(as_the_trial, in_the_long_run)| Refit { as_the_trial, in_the_long_run });
        }
        self.refits.borrow_mut().insert(trial.number, refit);
        Ok(refit)
    }

    fn play(
        &self,
        tuner: &Tuner,
        settings: ServerSettings,
        window: Option<TrialWindow>,
    ) -> Result<Option<TrialFigures>> {
        if let Some(known) = self.known.borrow().get(&(settings, window)) {
            return Ok(*known);
        }
        let trial = window.map(|window| tuner.trial_plan(window)).transpose()?;
        let figures = self.model.play(trial.as_ref().unwrap_or(&self.long), settings, tuner.interrupt)?;
        self.known.borrow_mut().insert((settings, window), figures);
        Ok(figures)
    }

    fn settings(&self, space: &Space, choice: &[usize], configured: &Configured) -> ServerSettings {
        let mut settings = self.model.settings();
        for (flag, position) in space.flags.iter().zip(choice) {
            if flag.simulates() == Some(Setting::PrefixCaching) && *position != flag.own {
                settings.prefix_caching = flag.is_left_out(*position);
            }
            let Some((setting, number)) = flag.simulates().zip(flag.number(*position)) else { continue };
            let tokens = (number as u32).clamp(1, 1 << 24);
            match (setting, settings.scheduler) {
                (Setting::BatchTokens, _) => settings.batch_tokens = tokens,
                (Setting::MicroBatchTokens, SchedulerKind::Slots) => settings.micro_batch_tokens = Some(tokens),
                (Setting::BlockTokens, SchedulerKind::TokenBudget) => settings.block_tokens = tokens,
                (Setting::HostCacheTokens, _) => settings.host_cache_tokens = self.model.host_cache_tokens(number),
                _ => {}
            }
        }
        let default_slots = space.kind.simulation.as_ref().map_or(1, |defaults| defaults.slots).max(settings.slots);
        settings.slots = configured.slots.unwrap_or(default_slots.min(settings.batch_tokens)).clamp(1, 65_536);
        settings.kv_tokens = configured.pool_tokens.map_or(settings.kv_tokens, u64::from).min(1 << 31);
        if settings.scheduler == SchedulerKind::Slots {
            settings.kv_pool = configured.kv_pool;
        }
        settings
    }
}
