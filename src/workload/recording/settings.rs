//! The `[recording]` table of a workload.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Format, TimeUnit, Tokens};
use crate::time::Period;
use crate::workload::sweep::Sweep;

/// The `[recording]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Recording")]
pub struct Settings {
    /// A file, plain or gzipped; a folder of logs or of WEKA traces; or an earlier run.
    pub path: PathBuf,
    /// By default it is detected.
    pub format: Option<Format>,
    /// The unit of times that are plain numbers.
    pub time_unit: Option<TimeUnit>,
    /// Whether 03/04/2024 is in April.
    pub day_first: Option<bool>,
    /// The tokens that each of `hash_ids` stands for.
    pub block_tokens: Option<Tokens>,
    /// What the later rows of a session hold. By default it is detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turns: Option<Turns>,
    #[serde(default)]
    pub columns: ColumnNames,
    /// 2 replays twice as fast. A list is a sweep.
    pub speed: Option<Sweep<f64>>,
    /// The mean requests a second to reach, in place of `speed`.
    pub rate: Option<f64>,
    /// Where the slice starts, in recorded time from the first request.
    #[serde(default)]
    pub from: Period,
    /// Where it ends; a request at exactly this time is left out.
    pub until: Option<Period>,
    /// The share of sessions to keep, each whole.
    pub sample: Option<f64>,
    /// The longest gap between arrivals and between turns, in recorded time.
    pub max_idle: Option<Period>,
    /// Multiplies every length, and keeps what prompts share.
    pub length_scale: Option<f64>,
    /// Multiplies answers' lengths, in place of `length_scale`.
    pub output_scale: Option<f64>,
    /// Scale lengths down until the longest request fits every engine.
    #[serde(default)]
    pub fit: bool,
    /// What to do about the client's cache breaks.
    #[serde(default, skip_serializing_if = "Breaks::are_kept")]
    pub breaks: Breaks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Breaks {
    /// Send the prompts as they were recorded.
    #[default]
    Keep,
    /// Start each turn as the one before it did.
    Mend,
    /// Play the recording both ways, and report the difference.
    Compare,
}

impl Breaks {
    fn are_kept(&self) -> bool {
        *self == Breaks::Keep
    }
}

impl Settings {
    pub fn speeds(&self) -> &[f64] {
        self.speed.as_ref().map_or(&[], Sweep::values)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Turns {
    /// The whole prompt, with its history.
    Whole,
    /// Only what is new in that turn.
    Delta,
}

/// The names of columns, or paths into JSON such as `choices[0].usage.tokens`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ColumnNames {
    pub time: Option<String>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub session: Option<String>,
    pub hash_ids: Option<String>,
    /// The prompt's text, in place of `input`.
    pub text: Option<String>,
    /// When the first token came: on the clock of `time`, or since the request's arrival.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token: Option<String>,
    /// When the last token came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_token: Option<String>,
}
