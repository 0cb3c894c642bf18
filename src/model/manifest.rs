//! `manifest.json`: what was run, on what, and how. It holds no secrets, and nothing in it is ever executed.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    CacheBreaks, EngineRecord, FirstRows, Hardware, KvPool, Prediction, Published, Reading, Shard, Skipped, Slo,
    Tokens, Tuning, Unsent, WallClock,
};
use crate::text::counted;
use crate::time::{Epoch, Nanos};

/// The layout of a run folder. Keys and columns may be added without a new one.
pub const FORMAT: u32 = 1;

/// The name under which a study stores the levels that size its other experiments.
pub const CALIBRATION: &str = "calibration";

/// The name under which `abreast trace` and a study store their one traced request.
pub const TRACE: &str = "trace";

/// The name under which a study stores the passes in which it times operators.
pub const OPERATORS: &str = "operators";

/// What a level was run for. Analyses choose their levels by this, and never by a level's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LevelRole {
    /// Throughput and latency at a load.
    Speed,
    /// A study ran it only to size its other levels.
    Calibration,
    /// One request alone, followed by probes.
    Trace,
    /// It is meant to overfill the KV cache, so its failures are results.
    Overload,
    /// Speed behind a context that is already cached.
    Depth,
    /// A study ran it only to say why the engines differ.
    Operators,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub status: Status,
    pub epoch: Epoch,
    #[serde(flatten)]
    pub about: About,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    pub title: String,
    pub abreast_version: String,
    pub command: Vec<String>,
    pub seed: u64,
    pub salt: u64,
    /// The same for two runs that planned the same requests, whatever their salts.
    pub plan_digest: String,
    pub mode: Mode,
    /// Launched engines were restarted before each repeat of each level.
    pub restarts: bool,
    /// The lineup's `exclusive`, or what was chosen for engines that would share a GPU. None if neither applied.
    pub exclusive: Option<bool>,
    /// `kernel` where tokens carry the kernel's receive time; `read` where they were timed when read.
    pub clock: String,
    pub hardware: Hardware,
    pub engines: Vec<EngineRecord>,
    pub levels: Vec<LevelRecord>,
    /// As resolved, with every default and `--set` value.
    pub workloads: Vec<Value>,
    /// The lineup's KV cache, which a workload may override. Older runs lack both.
    pub kv_tokens: Option<Tokens>,
    pub kv_pool: KvPool,
    pub memory_bandwidth_gb_s: Option<f64>,
    pub peak_tflop_s: Option<f64>,
    pub price_per_hour: Option<f64>,
    pub published: Vec<Published>,
    /// For each `[[engine]]` with `vary`, the names of the engines that it expanded to.
    pub matrices: Vec<Vec<String>>,
    /// The percentiles that were asked for, besides the usual ones.
    pub percentiles: Vec<f64>,
    pub shard: Option<Shard>,
    /// The start that shards agreed on, and this machine's clock then.
    pub start_unix_ns: Option<Nanos>,
    pub wall_clock: Option<WallClock>,
    pub merged: Option<Merged>,
    /// Set where the run was simulated by `abreast predict`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    /// Set where the run was made by `abreast tune`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tuning: Option<Tuning>,
    pub resumes: Vec<Resume>,
    /// What a study could not control, or left out.
    pub caveats: Vec<Caveat>,
    /// What else the reader should know, such as why the run stopped early.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Complete,
    Partial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// All engines at the same time
    #[default]
    Together,
    /// One after another, in swapped order from one repeat to the next
    Alternate,
}

/// A level is numbered by its position in this list.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LevelRecord {
    /// The workload's name.
    pub experiment: String,
    pub case: Option<String>,
    pub label: String,
    pub users: Option<u32>,
    pub rate: Option<f64>,
    /// Of a recording at its own times, where a sweep or a search varies that.
    pub speed: Option<f64>,
    /// Its position in `workloads`.
    pub workload: usize,
    pub repeats: u32,
    /// Each repeat drew its own arrivals. False for a recording at its own times, and in runs of earlier releases.
    pub independent_repeats: bool,
    pub warmup_ns: Nanos,
    pub duration_ns: Option<Nanos>,
    pub lengths: String,
    pub fixed_length: bool,
    pub greedy: bool,
    pub overload: bool,
    /// Its prompts are given texts, which an engine may have seen before.
    pub unsalted: bool,
    /// Its prompts hold no real text. False in runs of earlier releases.
    pub random_words: bool,
    /// The tokens of each prompt that were sent ahead, so that they started cached.
    pub primed_tokens: Option<Tokens>,
    pub slo: Option<Slo>,
    pub recording: Option<RecordingRecord>,
    /// Where operators were timed, the share of each pass's time that this was allowed to take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_budget: Option<f64>,
    pub digest: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordingRecord {
    #[serde(flatten)]
    pub reading: Reading,
    pub changes: Vec<String>,
    pub skipped: Skipped,
    /// What the file left open, in sentences.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assumed: Vec<String>,
    #[serde(default, skip_serializing_if = "Unsent::is_empty")]
    pub unsent: Unsent,
    /// Stored at the end of a run, for a level whose window ended before the slice did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_rows: Option<FirstRows>,
    /// In the requests that the level planned. None where no turn was compared with an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_breaks: Option<CacheBreaks>,
    /// The breaks that could be mended were, and `cache_breaks` has the others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_mended: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caveat {
    pub message: String,
    pub remedy: String,
}

/// What a run was merged from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merged {
    pub shards: u32,
    pub missing: Vec<u32>,
    /// How far any two shards' clocks may have been apart. None if one of them was not synchronized.
    pub clock_uncertainty_ns: Option<Nanos>,
}

/// Where an interrupted study went on. What it had begun of that repeat stays in the tables, as abandoned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume {
    pub at_ns: Nanos,
    /// Each as its level and repeat.
    pub abandoned: Vec<(u32, u32)>,
}

impl std::ops::Deref for Manifest {
    type Target = About;
    fn deref(&self) -> &About {
        &self.about
    }
}

impl std::ops::DerefMut for Manifest {
    fn deref_mut(&mut self) -> &mut About {
        &mut self.about
    }
}

impl Manifest {
    /// Says, once, that the tables hold less than was written.
    pub fn note_damage(&mut self, unread_bytes: u64) {
        let note = format!("the last {} of its journal are damaged or unfinished", counted(unread_bytes, "byte"));
        self.status = Status::Partial;
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Merged {
    pub fn describe(&self) -> String {
        let clocks = match self.clock_uncertainty_ns {
            Some(Nanos::ZERO) => "on one clock".into(),
            Some(apart) => format!("on clocks within {apart} of each other"),
            None => "on clocks that were not all synchronized".into(),
        };
        format!("{} of {} shards, {clocks}", (self.shards as usize).saturating_sub(self.missing.len()), self.shards)
    }
}

impl LevelRecord {
    /// Its users, its requests a second, or its recording's speed.
    pub fn load(&self) -> Option<f64> {
        self.users.map(f64::from).or(self.rate).or(self.speed)
    }

    /// Its label without its case.
    pub fn load_label(&self) -> &str {
        let rest = self.case.as_ref().and_then(|case| self.label.strip_prefix(case)?.strip_prefix(", "));
        rest.unwrap_or(&self.label)
    }
}

impl About {
    pub fn engine(&self, name: &str) -> Option<&EngineRecord> {
        self.engines.iter().find(|engine| engine.name == name)
    }

    /// A level's label, or its number if the manifest lacks it.
    pub fn label(&self, level: u32) -> String {
        self.level(level).map_or_else(|| format!("level {level}"), |record| record.label.clone())
    }

    /// A level's label, without its load if it is the only level of its case.
    pub fn short_label(&self, level: u32) -> Option<&str> {
        let record = self.level(level)?;
        let alike =
            self.levels.iter().filter(|other| (&other.experiment, &other.case) == (&record.experiment, &record.case));
        Some(record.case.as_ref().filter(|_| alike.count() == 1).unwrap_or(&record.label))
    }

    /// The role follows from what format 1 stores. A level that the manifest lacks counts as one for speed.
    pub fn role(&self, level: u32) -> LevelRole {
        let Some(level) = self.level(level) else { return LevelRole::Speed };
        // A user's workload named `calibration` gives that name to the run's title too, and a study does not.
        if level.experiment == CALIBRATION && self.title != CALIBRATION {
            LevelRole::Calibration
        } else if level.experiment == OPERATORS && self.title != OPERATORS {
            LevelRole::Operators
        } else if level.overload {
            LevelRole::Overload
        } else if level.primed_tokens.is_some() {
            LevelRole::Depth
        } else if level.experiment == TRACE && level.recording.is_none() {
            LevelRole::Trace
        } else {
            LevelRole::Speed
        }
    }

    pub fn is_in_a_matrix(&self, engine: &str) -> bool {
        self.matrices.iter().flatten().any(|name| name == engine)
    }

    /// Whether all engines are settings of one `[[engine]]`, so that they differ on purpose.
    pub fn is_one_matrix(&self) -> bool {
        matches!(&self.matrices[..], [names] if self.engines.iter().all(|engine| names.contains(&engine.name)))
    }

    /// Each level's place when the levels of each case are in order of load. A search plays them in another order.
    pub fn order_by_load(&self) -> impl Fn(u32) -> usize + use<> {
        let mut first_of_case = HashMap::new();
        let mut levels = Vec::new();
        for (position, level) in self.levels.iter().enumerate() {
            let case = *first_of_case.entry((&level.experiment, &level.case)).or_insert(position);
            levels.push((case, level.load().unwrap_or(0.0), position));
        }
        levels.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let places: HashMap<usize, usize> =
            levels.iter().zip(0..).map(|((.., level), place)| (*level, place)).collect();
        move |level| places.get(&(level as usize)).copied().unwrap_or(level as usize)
    }

    /// What a simulated engine's figures are called.
    pub fn simulated_word(&self) -> &'static str {
        if self.prediction.is_some() { "predicted" } else { "simulated" }
    }

    pub fn has_simulated_engine(&self) -> bool {
        self.engines.iter().any(|engine| engine.simulated)
    }

    /// An engine's position in the lineup.
    pub fn engine_index(&self, name: &str) -> Option<usize> {
        self.engines.iter().position(|engine| engine.name == name)
    }

    pub fn level(&self, level: u32) -> Option<&LevelRecord> {
        self.levels.get(level as usize)
    }
}
