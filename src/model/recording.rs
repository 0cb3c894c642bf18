//! How a recording was read, and which of its rows were skipped.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Tokens;

/// How a file was understood, for the user to check.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub format: Format,
    /// None where times are dates, or absent.
    pub time_unit: Option<TimeUnit>,
    pub block_tokens: Option<Tokens>,
    pub has_times: bool,
    /// Its prompts are messages with their text.
    #[serde(default)]
    pub has_messages: bool,
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Format::Mooncake => "Mooncake",
            Format::Azure => "Azure",
            Format::Burstgpt => "BurstGPT",
            Format::Bailian => "Bailian",
            Format::Weka => "WEKA",
            Format::Vidur => "Vidur",
            Format::Sharegpt => "ShareGPT",
            Format::Openai => "OpenAI requests",
            Format::Abreast => "abreast's own",
            Format::Columns => "named columns",
            Format::Timed => "timed requests",
            Format::ClaudeCode => "Claude Code sessions",
            Format::Codex => "Codex sessions",
            Format::Otel => "OpenTelemetry spans",
            Format::Langfuse => "Langfuse observations",
            Format::Litellm => "LiteLLM logs",
            Format::VllmBench => "vllm bench results",
            Format::Aibrix => "AIBrix",
            Format::Wildchat => "WildChat conversations",
            Format::Mtbench => "MT-bench",
        })
    }
}

impl std::fmt::Display for Reading {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", self.format)?;
        f.write_str(match self.time_unit {
            _ if !self.has_times => ", without times",
            Some(TimeUnit::S) => ", times in seconds",
            Some(TimeUnit::Ms) => ", times in milliseconds",
            Some(TimeUnit::Us) => ", times in microseconds",
            Some(TimeUnit::Ns) => ", times in nanoseconds",
            None => ", times as dates",
        })?;
        self.block_tokens.iter().try_for_each(|tokens| write!(f, ", hashes of {tokens}-token blocks"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Mooncake,
    Azure,
    Burstgpt,
    Bailian,
    Weka,
    Vidur,
    Sharegpt,
    Openai,
    /// An earlier run, or what `abreast record` wrote.
    Abreast,
    /// Any CSV, JSONL or Parquet, with `columns` named.
    Columns,
    /// Arrivals and lengths, with the times of each first and last token.
    Timed,
    ClaudeCode,
    Codex,
    /// OpenTelemetry spans with the GenAI attributes.
    Otel,
    Langfuse,
    Litellm,
    VllmBench,
    Aibrix,
    Wildchat,
    Mtbench,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TimeUnit {
    #[serde(alias = "seconds")]
    S,
    #[serde(alias = "milliseconds")]
    Ms,
    Us,
    Ns,
}

/// The first rows of a recording, which were all that a level sent, beside the whole slice.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FirstRows {
    pub sent: MeanLengths,
    pub slice: MeanLengths,
    /// False if the slice goes on after the requests that `slice` is of.
    pub is_slice_whole: bool,
}

/// As planned, so that the length of a text is an estimate.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MeanLengths {
    pub requests: u64,
    pub input_tokens: f64,
    pub output_tokens: f64,
}

/// Rows that cannot be sent, by reason.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Skipped(pub BTreeMap<String, SkippedLines>);

impl Skipped {
    pub fn rows(&self) -> u64 {
        self.0.values().map(|lines| lines.rows).sum()
    }

    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(reason, SkippedLines { rows, first_lines })| {
            let lines: Vec<String> = first_lines.iter().map(u64::to_string).collect();
            let more = if *rows > lines.len() as u64 { ", …" } else { "" };
            let noun = if *rows == 1 { "line" } else { "lines" };
            format!("{} skipped ({noun} {}{more}): {reason}", crate::text::counted(*rows, "row"), lines.join(", "))
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SkippedLines {
    pub rows: u64,
    pub first_lines: Vec<u64>,
}
