//! A tuning in progress: its load, its spaces, its clock and its state.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde_json::json;

use super::belief::Point;
use super::configured::Configured;
use super::load;
use super::space::Space;
use super::state::State;
use super::timing::{Pace, TrialWindow};
use crate::engines::{Lineup, Vary};
use crate::error::{Error, Result};
use crate::findings::stats::median;
use crate::findings::tuning::breaks_more;
use crate::interrupt::Interrupt;
use crate::model::{Objective, TrialFigures, TuningTrial};
use crate::plan::{Level, Load};
use crate::runner::{LevelPlan, Progress, entry_record, next_load};
use crate::tables::Folder;
use crate::time::{Nanos, Period};
use crate::workload::Workload;

pub const TRIALS: &str = "trials";

/// Of the budget. Stopping the last engine and writing the report take the rest.
const WORKING_SHARE: f64 = 0.98;
const TIME_TO_FINISH: Nanos = Nanos::secs(1);

/// Where no setting has any goodput yet, throughput with this weight shows the search the way.
const THROUGHPUT_WEIGHT: f64 = 0.02;

pub struct Request {
    pub lineup: Lineup,
    /// For each of the lineup's entries.
    pub varies: Vec<Vary>,
    /// All of the workload's levels.
    pub plans: Vec<LevelPlan>,
    pub budget: Nanos,
    pub allows_changed_answers: bool,
    pub began: Instant,
}

pub struct Tuner {
    pub(super) request: Request,
    pub(super) folder: Folder,
    pub(super) state: State,
    /// The level that is tuned for, with the workload's own window.
    pub(super) plan: LevelPlan,
    pub(super) spaces: Vec<Space>,
    pub(super) interrupt: Interrupt,
    /// The workload asks for the highest load that meets the SLO.
    pub(super) seeks_capacity: bool,
    spent_before: Nanos,
    progress: Progress,
}

impl Tuner {
    /// `open_folder` is called once nothing in the request can be wrong any more.
    pub fn new(request: Request, is_resumed: bool, open_folder: impl FnOnce() -> Result<Folder>) -> Result<Tuner> {
        let whole = load::heaviest(&request.plans)?.clone();
        let seeks_capacity = whole.level.workload.slo.search;
        let plan = load::prepared(&whole, Nanos::ZERO, &request.lineup)?;
        let spaces = spaces(&request, &plan)?;
        let records: Vec<_> = spaces.iter().map(Space::record).collect();
        let mut state = State::new(json!({
            "workload": [json!(*plan.level.workload), json!(seeks_capacity), json!(plan.record(0).digest)],
            "lineup": [
                json!(request.lineup.entries.iter().map(entry_record).collect::<Vec<_>>()),
                json!([request.lineup.kv_tokens]),
                json!(request.lineup.kv_pool),
            ],
            "list of flags to try": records.iter().map(|record| &record.flags).collect::<Vec<_>>(),
        }));
        state.tuning.objective =
            if plan.level.workload.slo.is_set() { Objective::Goodput } else { Objective::Throughput };
        state.tuning.load = plan.level.label();
        state.tuning.spaces = records;
        if whole.pass_duration() > Some(TrialWindow::longest(request.budget)) {
            state.tuning.skipped_ns = load::busiest_start(&whole);
        }
        check_has_choices(&state, &spaces)?;
        let folder = open_folder()?;
        let state = if is_resumed { state.resumed(&folder)? } else { state };
        let skipped = state.tuning.skipped_ns;
        let plan = if skipped > Nanos::ZERO { load::prepared(&whole, skipped, &request.lineup)? } else { plan };
        let (spent_before, doublings) = (state.tuning.spent_ns, state.doublings);
        let (interrupt, progress) = (Interrupt::install(), Progress::default());
        let mut tuner =
            Tuner { request, folder, state, plan, spaces, interrupt, seeks_capacity, spent_before, progress };
        for _ in 0..doublings.min(64) {
            tuner.use_twice_the_load()?;
        }
        tuner.check_state()?;
        tuner.state.tuning.budget_ns = tuner.request.budget;
        tuner.state.tuning.needed_budget_ns = None;
        Ok(tuner)
    }

    /// A stored state may have been edited.
    fn check_state(&self) -> Result<()> {
        let tuning = &self.state.tuning;
        let fits = |trial: &TuningTrial| {
            self.spaces.get(trial.space).is_some_and(|space| {
                let mut values = space.flags.iter().zip(&trial.choice);
                space.flags.len() == trial.choice.len() && values.all(|(flag, position)| *position < flag.values.len())
            })
        };
        let mut entrants = tuning.final_round.iter().flat_map(|round| &round.entrants);
        let has_entrants = entrants.all(|entrant| tuning.trial(entrant.trial).is_some_and(fits));
        if tuning.spaces.len() == self.spaces.len() && tuning.current_trials().all(fits) && has_entrants {
            return Ok(());
        }
        let error = Error::input(format!("the stored state in {} is damaged", self.folder.path.display()));
        Err(error.help("leave out --resume, and choose another --out"))
    }

    /// False if the load cannot be doubled.
    pub(super) fn use_twice_the_load(&mut self) -> Result<bool> {
        let level = &self.plan.level;
        let Some(load) = next_load(level.load, self.plan.record(0).load(), None) else { return Ok(false) };
        let longest = self.plan.demand.longest;
        self.plan = LevelPlan::new(&self.plan.experiment, Level { load, ..level.clone() })?;
        self.plan.demand.longest = longest;
        self.spaces = spaces(&self.request, &self.plan)?;
        Ok(true)
    }

    pub(super) fn say(&self, text: &str) {
        self.progress.say(text);
    }

    pub(super) fn spent(&self) -> Nanos {
        self.spent_before + Nanos::from_secs(self.request.began.elapsed().as_secs_f64())
    }

    pub(super) fn time_left(&self) -> Nanos {
        (self.request.budget.times(WORKING_SHARE) - TIME_TO_FINISH - self.spent()).max(Nanos::ZERO)
    }

    pub(super) fn whole_seconds_left(&self) -> Nanos {
        Nanos::secs(self.time_left().as_secs() as i64)
    }

    pub(super) fn store(&mut self) -> Result<()> {
        self.state.tuning.spent_ns = self.spent();
        self.state.store(&self.folder)
    }

    pub(super) fn path_of(&self, run: impl ToString) -> PathBuf {
        self.folder.path.join(TRIALS).join(run.to_string())
    }

    /// An engine that chooses its block size is launched a second time to get its KV cache. That is saved where an
    /// earlier trial differs only in scheduling.
    pub(super) fn configure(&self, (space, choice): Point) -> Option<Configured> {
        let mut configured = self.spaces[space].configure(choice)?;
        let is_alike = |trial: &&TuningTrial| {
            let mut flags = self.spaces[space].flags.iter().zip(trial.choice.iter().zip(choice));
            trial.space == space && flags.all(|(flag, (its, own))| its == own || flag.is_scheduling())
        };
        let alike = self.state.tuning.measured().map(|(trial, _)| trial).filter(is_alike);
        let closest = alike.max_by_key(|trial| trial.choice == choice);
        let manifest = closest.and_then(|trial| Folder::open(&self.path_of(trial.number)).ok()?.read_manifest().ok());
        if let Some(engine) = manifest.as_ref().and_then(|manifest| manifest.engines.first()) {
            configured.sizing = configured.sizing.with_blocks_of(&engine.facts);
        }
        Some(configured)
    }

    pub(super) fn window(&self) -> TrialWindow {
        self.state.window.unwrap_or(TrialWindow::opening(self.request.budget))
    }

    /// With the passes that it played.
    pub(super) fn window_of(&self, trial: &TuningTrial) -> TrialWindow {
        let opening = self.state.opening.filter(|(_, last)| trial.number <= *last);
        TrialWindow { passes: trial.passes, ..opening.map_or(self.window(), |(window, _)| window) }
    }

    /// The tuned level with a changed workload, at another load if one is given.
    pub(super) fn level_with(&self, load: Option<Load>, change: impl FnOnce(&mut Workload)) -> Level {
        let mut workload = Workload::clone(&self.plan.level.workload);
        change(&mut workload);
        Level { workload: Arc::new(workload), load: load.unwrap_or(self.plan.level.load), ..self.plan.level.clone() }
    }

    /// The level of a trial. Its window grows until a request falls inside it.
    pub(super) fn trial_plan(&self, window: TrialWindow) -> Result<LevelPlan> {
        let TrialWindow { warmup, mut duration, drain, passes } = window;
        loop {
            let level = self.level_with(None, |workload| {
                let window = &mut workload.window;
                window.duration = Some(Period(self.plan.level.duration().map_or(duration, |own| own.min(duration))));
                (window.warmup, window.drain) = (Period(warmup), Some(Period(drain)));
                (window.repeats, window.cooldown) = (passes, false);
            });
            match LevelPlan::unless_empty(&self.plan.experiment, level)? {
                Some(plan) => return Ok(plan),
                None if duration < self.request.budget => duration = duration.times(2.0),
                None => {
                    return Err(Error::input("no request arrives within the budget").help("raise --budget or the rate"));
                }
            }
        }
    }

    /// What the search makes as large as it can.
    pub(super) fn score(&self, figures: &TrialFigures) -> f64 {
        let least_broken = |only_own: bool| {
            let trials = self.state.tuning.measured().filter(|(trial, _)| trial.is_own() || !only_own);
            trials.map(|(_, figures)| figures.broken_share).reduce(f64::min)
        };
        let own = least_broken(true).or_else(|| least_broken(false)).unwrap_or(1.0);
        match figures.goodput_tokens_per_s {
            _ if breaks_more(figures.broken_share, own, Some(&self.plan.level.workload.slo)) => 0.0,
            Some(goodput) => goodput + THROUGHPUT_WEIGHT * figures.output_tokens_per_s,
            None => figures.output_tokens_per_s,
        }
    }

    /// The trial with the highest score, with its figures.
    pub(super) fn best_trial(&self) -> Option<(&TuningTrial, &TrialFigures)> {
        self.state.tuning.measured().max_by(|a, b| self.score(a.1).total_cmp(&self.score(b.1)))
    }

    /// Of the engine in this space, or else of the best trial's.
    pub(super) fn pace(&self, space: Option<usize>) -> Option<Pace> {
        let (best, figures) = self.best_trial()?;
        let launch_of = |space: usize| {
            let started = self.state.tuning.trials.iter().filter(|it| it.space == space && it.figures.is_some());
            median(started.map(|trial| trial.launch_ns.as_secs())).map(Nanos::from_secs)
        };
        Some(Pace { launch: space.and_then(launch_of).or(launch_of(best.space))?, request: figures.mean_request_ns })
    }
}

fn spaces(request: &Request, plan: &LevelPlan) -> Result<Vec<Space>> {
    let space = |(entry, vary): (&crate::engines::LineupEntry, &Vary)| {
        Space::new(&request.lineup, entry, vary, plan, request.allows_changed_answers)
            .map_err(|error| error.about(entry.name.as_deref().unwrap_or_default()))
    };
    request.lineup.entries.iter().zip(&request.varies).map(space).collect()
}

fn check_has_choices(state: &State, spaces: &[Space]) -> Result<()> {
    let is_other =
        |space: &Space, choice: &Vec<usize>| *choice != space.own_choice() && space.configure(choice).is_some();
    if spaces.iter().any(|space| space.choices().any(|choice| is_other(space, &choice))) {
        return Ok(());
    }
    Err(match state.tuning.spaces.iter().any(|space| space.excluded > 0) {
        true => Error::input(
            "every other setting takes more KV memory than is allowed, or has no room for the longest request",
        )
        .help("raise `kv_tokens` in the lineup, or change `vary`"),
        false => Error::input("there is no other setting to try")
            .help("list some in the lineup, as in vary = { \"--parallel\" = [2, 8] }"),
    })
}
