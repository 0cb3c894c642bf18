//! What `abreast tune` keeps in a manifest: the space, each trial, and which settings were measured against each other.

use serde::{Deserialize, Serialize};

use super::load_name::load_name;
use crate::time::Nanos;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tuning {
    pub budget_ns: Nanos,
    /// Before a resume too.
    pub spent_ns: Nanos,
    pub objective: Objective,
    /// The label of the level that is tuned for.
    pub load: String,
    /// How much of the start of a recording or of a rate in stages was left out, to begin at its busiest part.
    pub skipped_ns: Nanos,
    /// The time of a conversation, where the trials were shorter.
    pub uncovered_session_ns: Option<Nanos>,
    /// By the engines' positions in the lineup.
    pub spaces: Vec<SpaceRecord>,
    pub trials: Vec<TuningTrial>,
    /// The number of the trial whose settings are the best by the search's estimate.
    pub leader: Option<u32>,
    /// None while the search goes on.
    pub search_end: Option<SearchEnd>,
    /// None until it has been planned.
    pub final_round: Option<FinalRound>,
    /// Set where the budget had no room for a final round: one that has.
    pub needed_budget_ns: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    #[default]
    Throughput,
    Goodput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SearchEnd {
    /// No setting was likely to be better than the leader.
    Converged,
    OutOfTime,
    TrialLimit,
}

/// The settings that one engine of the lineup may have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SpaceRecord {
    pub engine: String,
    pub flags: Vec<FlagRecord>,
    /// Those that are within the KV memory and hold the longest request.
    pub settings: u64,
    pub excluded: u64,
    /// How many different ways of scheduling were simulated.
    pub simulated: u64,
    /// Why none was, although the engine has a scheduler that is known.
    pub not_simulated: Option<String>,
    /// Flags that can change answers, and were not allowed.
    pub not_allowed: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FlagRecord {
    pub flag: String,
    pub values: Vec<String>,
    pub own: String,
    pub is_simulated: bool,
    pub changes_answers: bool,
}

/// One launch of one setting, with a brief load.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TuningTrial {
    /// Its run is in `trials/<number>`.
    pub number: u32,
    /// Its position in `spaces`.
    pub space: usize,
    /// For each flag of its space, the position of its value.
    pub choice: Vec<usize>,
    /// How it differs from the user's own settings, as in `--parallel 8`. Empty for those themselves.
    pub changes: Vec<String>,
    pub command: Option<String>,
    /// Since the tuning began.
    pub began_ns: Nanos,
    pub took_ns: Nanos,
    /// The part of that time in which no load was sent, which is mostly the launch.
    pub launch_ns: Nanos,
    pub passes: u32,
    /// It was a clear loser after its first pass, and got no second.
    pub is_dropped_early: bool,
    /// It also played lighter loads, to which the simulator's costs are fitted.
    pub is_profile: bool,
    /// It had a lighter load or too short a window, so it is not compared with the others.
    pub is_superseded: bool,
    pub figures: Option<TrialFigures>,
    /// Why it has no figures.
    pub failure: Option<String>,
}

/// Rates have each request spread over the time in which it ran, so that they do not depend on where a short window cuts it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrialFigures {
    pub output_tokens_per_s: f64,
    /// None without an SLO.
    pub goodput_tokens_per_s: Option<f64>,
    /// The share of requests that failed or were cut short.
    pub broken_share: f64,
    pub ttft_p50_ms: Option<f64>,
    pub tpot_p50_ms: Option<f64>,
    /// Of a request that was not answered in the end, the time until it was given up.
    pub mean_request_ns: Nanos,
    pub completed: u64,
}

/// The user's own settings and the finalists, in interleaved repeats.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FinalRound {
    /// The user's own settings come first, if they work.
    pub entrants: Vec<Entrant>,
    /// The most that are played. The budget may end the round sooner.
    pub repeats: u32,
    /// Set where the budget had no room for the workload's own window.
    pub shortened_window_ns: Option<Nanos>,
    /// The longest answer of the greedy check.
    pub greedy_tokens: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entrant {
    /// The name of its engine in the run.
    pub name: String,
    /// The number of a trial with its settings.
    pub trial: u32,
    pub is_own: bool,
    pub worth: Vec<FlagWorth>,
}

/// What a setting gains over the same with one flag put back to the user's value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlagWorth {
    pub change: String,
    /// The flag as the user has it.
    pub own: String,
    /// None where the other flags do not work without it, or the trials do not show it.
    pub ratio: Option<f64>,
    /// Whether the trials tell it from no gain at all.
    pub is_beyond_noise: bool,
    pub basis: WorthBasis,
}

impl FlagWorth {
    /// A flag that is worth more has this ratio.
    pub const MAX_RATIO: f64 = 10.0;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorthBasis {
    /// The setting with the flag put back had a trial.
    Measured,
    Simulated,
    /// From trials that differ in other flags too.
    Estimated,
    /// With the flag put back, the setting does not start or does not fit.
    Required,
}

impl Tuning {
    pub fn trial(&self, number: u32) -> Option<&TuningTrial> {
        self.trials.iter().find(|trial| trial.number == number)
    }

    /// Those that are compared with each other.
    pub fn current_trials(&self) -> impl Iterator<Item = &TuningTrial> + Clone {
        self.trials.iter().filter(|trial| !trial.is_superseded)
    }

    /// The trials that have figures, with those.
    pub fn measured(&self) -> impl Iterator<Item = (&TuningTrial, &TrialFigures)> + Clone {
        self.current_trials().filter_map(|trial| Some((trial, trial.figures.as_ref()?)))
    }

    /// As in "at 16 users".
    pub fn at_load(&self) -> String {
        format!("at {}", load_name(&self.load))
    }

    pub fn engine_of(&self, trial: &TuningTrial) -> &str {
        self.spaces.get(trial.space).map_or("", |space| &space.engine)
    }
}

impl TuningTrial {
    pub fn is_own(&self) -> bool {
        self.changes.is_empty()
    }
}

impl TrialFigures {
    /// Goodput where there is an SLO, and else throughput.
    pub fn objective(&self) -> f64 {
        self.goodput_tokens_per_s.unwrap_or(self.output_tokens_per_s)
    }
}

impl Objective {
    pub fn name(self) -> &'static str {
        match self {
            Objective::Throughput => "throughput",
            Objective::Goodput => "goodput",
        }
    }
}
