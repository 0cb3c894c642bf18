//! Recordings: other people's traffic, or one's own, read into rows in order of arrival.

mod bodies;
mod bytes;
mod cells;
mod columns;
mod dates;
mod delimited;
mod json;
mod order;
mod parquet;
mod weka;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Prompt, Role, Segment, TextSource};
use crate::error::{Error, Result};
use crate::model::{ContentId, Format, Reading, Skipped, TimeUnit, Tokens};
use crate::time::{Nanos, Period};

/// Rows up to this many bytes are held in memory and sorted whole; a larger file is streamed.
const HELD_BYTES: usize = 48 << 20;

/// A larger file that is far from sorted, as a folder of sessions is, is held too, up to this.
const MAX_UNSORTED_BYTES: usize = 2 << 30;

/// The `[recording]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Recording")]
pub struct Settings {
    /// A file, plain or gzipped; a folder of WEKA traces; or an earlier run.
    pub path: PathBuf,
    /// By default it is detected.
    pub format: Option<Format>,
    /// The unit of times that are plain numbers.
    pub time_unit: Option<TimeUnit>,
    /// Whether 03/04/2024 is in April.
    pub day_first: Option<bool>,
    /// The tokens that each of `hash_ids` stands for.
    pub block_tokens: Option<Tokens>,
    #[serde(default)]
    pub columns: ColumnNames,
    /// 2 replays twice as fast.
    pub speed: Option<f64>,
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
}

/// The names of the columns, in a file of no known format.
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
}

/// One recorded request.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub line: u64,
    pub time: Nanos,
    pub input: Tokens,
    pub output: Tokens,
    /// Boxed, because the largest files have none.
    pub detail: Option<Box<Detail>>,
}

#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub prompt: KnownPrompt,
    pub session: Option<u64>,
    /// Rows with an id wait for their `parent`; those without, for the row before them in their session.
    pub id: Option<u64>,
    pub parent: Option<u64>,
    /// From the end of the request that this one waits for.
    pub pause: Option<Nanos>,
}

/// What is known of a prompt, from its start. The rest of its row's `input` is shared with nothing.
#[derive(Clone, Debug, Default)]
pub enum KnownPrompt {
    #[default]
    Nothing,
    Segments(Prompt),
    /// Ids mean the same only within a `scope`. They stay ids until they are sent, in a quarter of the memory.
    Hashes {
        scope: u64,
        ids: Arc<[u64]>,
        block_tokens: Tokens,
    },
}

/// A line that is no request, and why.
#[derive(Clone, Debug)]
pub struct Flaw {
    pub line: u64,
    pub reason: String,
}

pub enum Entry {
    Row(Row),
    Flaw(Flaw),
    /// Nothing more can be read.
    Broken(Error),
}

pub type Entries = Box<dyn Iterator<Item = Entry> + Send>;

impl Skipped {
    pub fn add(&mut self, flaw: Flaw) {
        let reason =
            if self.0.len() < 20 || self.0.contains_key(&flaw.reason) { flaw.reason } else { "other flaws".into() };
        let lines = self.0.entry(reason).or_default();
        lines.rows += 1;
        if lines.first_lines.len() < 10 {
            lines.first_lines.push(flaw.line);
        }
    }
}

impl Row {
    /// Why it counts as a request and yet cannot be sent.
    pub fn unsendable(&self) -> Option<Flaw> {
        let reason = match (self.input, self.output) {
            (_, 0) => "it has no output tokens, as a failed request has",
            (0, _) => "it has no input tokens",
            _ => return None,
        };
        Some(Flaw { line: self.line, reason: reason.into() })
    }

    /// What is known of its prompt. An id may hash only its own block, so a segment is named by the path up to it.
    pub fn segments(&self) -> Prompt {
        match self.detail.as_ref().map_or(&KnownPrompt::Nothing, |detail| &detail.prompt) {
            KnownPrompt::Nothing => Prompt::default(),
            KnownPrompt::Segments(segments) => segments.clone(),
            KnownPrompt::Hashes { scope, ids, block_tokens } => {
                let mut content = ContentId(*scope);
                let segment = |(id, start): (&u64, Tokens)| {
                    content = ContentId::new(content.0, *id);
                    let tokens = (self.input - start).min(*block_tokens);
                    Segment { content, tokens, role: Role::User, source: TextSource::Block }
                };
                ids.iter().zip((0..self.input).step_by((*block_tokens).max(1) as usize)).map(segment).collect()
            }
        }
    }

    fn bytes(&self) -> usize {
        let segment = |segment: &Segment| match &segment.source {
            TextSource::Text(text) => size_of::<Segment>() + text.len() / Arc::strong_count(text),
            _ => size_of::<Segment>(),
        };
        let prompt = |detail: &Detail| match &detail.prompt {
            KnownPrompt::Nothing => 0,
            KnownPrompt::Segments(segments) => match segments.shared_history() {
                Some(history) => history.iter().map(segment).sum::<usize>() / Arc::strong_count(history),
                None => segments.iter().map(segment).sum(),
            },
            KnownPrompt::Hashes { ids, .. } => size_of_val(&**ids),
        };
        size_of::<Row>() + self.detail.as_deref().map_or(0, |detail| size_of::<Detail>() + prompt(detail))
    }
}

pub struct Recording {
    pub reading: Reading,
    settings: Settings,
    held: Option<Arc<Held>>,
}

#[derive(Default)]
struct Held {
    rows: Vec<Row>,
    flaws: Vec<Flaw>,
    bytes: usize,
}

impl Held {
    /// Takes entries up to `limit` bytes, and says whether those were all.
    fn fill(&mut self, entries: &mut Entries, limit: usize) -> Result<bool> {
        while self.bytes <= limit {
            match entries.next() {
                Some(Entry::Row(row)) => {
                    self.bytes += row.bytes();
                    self.rows.push(row);
                }
                Some(Entry::Flaw(flaw)) => {
                    self.bytes += size_of::<Flaw>() + flaw.reason.len();
                    self.flaws.push(flaw);
                }
                Some(Entry::Broken(error)) => return Err(error),
                None => return Ok(true),
            }
        }
        Ok(false)
    }

    fn sorted(mut self) -> Option<Arc<Held>> {
        self.rows.sort_by_key(|row| row.time);
        Some(Arc::new(self))
    }
}

impl Recording {
    pub fn open(settings: &Settings) -> Result<Recording> {
        let ((reading, mut entries), mut held) = (read(settings)?, Held::default());
        let is_whole = held.fill(&mut entries, HELD_BYTES)?;
        refuse_if_mostly_flawed(&settings.path, held.rows.len(), &held.flaws)?;
        if !is_whole && order::is_nearly_sorted(&held.rows) {
            return Ok(Recording { reading, settings: settings.clone(), held: None });
        }
        if !is_whole && !held.fill(&mut entries, MAX_UNSORTED_BYTES)? {
            let cause = "it is not in order of time, and past the limit of 2 GiB of rows that are sorted in memory";
            return Err(Error::file("read", &settings.path, cause).help("sort it by time, or take a part of it"));
        }
        Ok(Recording { reading, settings: settings.clone(), held: held.sorted() })
    }

    /// For rows that were read some other way, such as an earlier run's.
    pub fn from_rows(settings: &Settings, reading: Reading, rows: Vec<Row>) -> Result<Recording> {
        refuse_if_mostly_flawed(&settings.path, rows.len(), &[])?;
        Ok(Recording { reading, settings: settings.clone(), held: Held { rows, ..Held::default() }.sorted() })
    }

    pub fn is_streamed(&self) -> bool {
        self.held.is_none()
    }

    /// Every row in order of arrival; ties keep the file's order.
    pub fn entries(&self) -> Entries {
        let Some(held) = self.held.clone() else {
            return match read(&self.settings) {
                Ok((_, entries)) => Box::new(order::InOrder::new(entries)),
                Err(error) => Box::new(std::iter::once(Entry::Broken(error))),
            };
        };
        let flaws = held.flaws.clone().into_iter().map(Entry::Flaw);
        Box::new(flaws.chain((0..held.rows.len()).map(move |position| Entry::Row(held.rows[position].clone()))))
    }
}

fn refuse_if_mostly_flawed(path: &Path, rows: usize, flaws: &[Flaw]) -> Result<()> {
    match flaws.first() {
        Some(first) if flaws.len() > rows => {
            let error = Error::input(format!("{}:{}: {}", path.display(), first.line, first.reason));
            Err(error.help("most rows cannot be read; check the file, or name its columns with recording.columns"))
        }
        _ if rows == 0 => Err(Error::input(format!("{} holds no requests", path.display()))),
        _ => Ok(()),
    }
}

/// Picks a reader by what the file holds, since names say little.
fn read(settings: &Settings) -> Result<(Reading, Entries)> {
    if settings.path.is_dir() {
        return weka::read_folder(settings);
    }
    let head = bytes::head(&settings.path)?;
    if head.starts_with(b"PAR1") {
        return parquet::read(settings);
    }
    match json::find_start(&head) {
        Some(start) => json::read(settings, start),
        None => delimited::read(settings, &head),
    }
}

#[cfg(test)]
mod tests;
