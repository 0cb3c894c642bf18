//! What the reader of every format produces: rows, and the reasons why some lines are not rows.

use std::path::Path;
use std::sync::Arc;

use super::assumptions::Assumption;
use crate::error::{Error, Result};
use crate::model::{ContentId, FollowUp, Skipped, Tokens, UnsentPart};
use crate::time::Nanos;
use crate::workload::{Prompt, Role, Segment, TextSource};

const MAX_SKIP_REASONS: usize = 20;
const MAX_LINES_PER_REASON: usize = 10;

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
    /// What a later turn's `follow_up` calls this one.
    pub turn_key: Option<u64>,
    pub follow_up: Option<Arc<FollowUp>>,
    pub timing: Option<Timing>,
    pub assumed: Vec<Assumption>,
    /// What a log says of the call besides. It is taken once the rows are in order, to fill in the other fields.
    pub call: Option<Box<CallContext>>,
    /// One entry for each part of the request that `prompt` leaves out.
    pub unsent: Vec<UnsentPart>,
}

/// When the recorded engine answered, counted from the row's own arrival.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub first_token: Option<Nanos>,
    /// Where a log has only the end of the call, that.
    pub last_token: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CallContext {
    /// The sub-agent that made it.
    pub agent: Option<u64>,
    pub history: History,
    pub model: Option<u64>,
    /// The prompt's tokens that came from the provider's cache.
    pub cached: Tokens,
    /// Those that were in the cache after the call, or 0 if the provider does not say.
    pub cached_after: Tokens,
    pub span: Option<u64>,
    pub parent_span: Option<u64>,
}

/// What became of an agent's history since its previous call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum History {
    #[default]
    Unknown,
    Appended,
    Compacted,
    /// It goes on from an earlier call, whose prompt had this many tokens.
    Rewound(Tokens),
}

/// The leading part of a prompt that the recording describes. The rest of the row's `input` is unique.
#[derive(Clone, Debug, Default)]
pub enum KnownPrompt {
    #[default]
    Nothing,
    Segments(Prompt),
    /// Block hashes, which are comparable only within one `scope`. An id takes a quarter of the memory of a segment.
    Hashes {
        scope: u64,
        ids: Arc<[u64]>,
        block_tokens: Tokens,
    },
}

/// A line that is skipped, with the reason.
#[derive(Clone, Debug)]
pub struct InvalidRow {
    pub line: u64,
    pub reason: String,
}

pub enum ReadResult {
    Row(Row),
    Invalid(InvalidRow),
    /// Nothing more can be read.
    Fatal(Error),
}

pub type ReadResults = Box<dyn Iterator<Item = ReadResult> + Send>;

impl ReadResult {
    pub fn of(line: u64, row: std::result::Result<Row, String>) -> ReadResult {
        row.map_or_else(|reason| ReadResult::Invalid(InvalidRow { line, reason }), ReadResult::Row)
    }

    /// Names the file, for a recording that has several.
    pub fn in_file(self, name: Option<&str>) -> ReadResult {
        match (self, name) {
            (ReadResult::Invalid(InvalidRow { line, reason }), Some(name)) => {
                ReadResult::Invalid(InvalidRow { line, reason: format!("in {name}, {reason}") })
            }
            (other, _) => other,
        }
    }
}

impl Timing {
    /// None for a single token, and for an answer that came in one piece.
    pub fn tpot(self, output: Tokens) -> Option<Nanos> {
        let span = self.last_token? - self.first_token?;
        (span > Nanos::ZERO && output > 1).then(|| span.times(1.0 / f64::from(output - 1)))
    }
}

impl Detail {
    /// Times that are out of order are dropped, and named.
    pub fn set_timing(&mut self, first_token: Option<Nanos>, last_token: Option<Nanos>) {
        let is_in_order = [Some(Nanos::ZERO), first_token, last_token].into_iter().flatten().is_sorted();
        self.assumed.extend((!is_in_order).then_some(Assumption::TokenTimesOutOfOrder));
        self.timing = first_token.or(last_token).filter(|_| is_in_order).map(|_| Timing { first_token, last_token });
    }
}

/// The first `tokens` of a prompt of generated words.
pub fn leading(words: &[Segment], mut tokens: Tokens) -> Vec<Segment> {
    let cut = words.iter().map_while(|segment| {
        let taken = segment.tokens.min(tokens);
        let part = (tokens > 0).then(|| Segment { tokens: taken, ..segment.clone() });
        tokens -= taken;
        part
    });
    cut.collect()
}

impl Skipped {
    pub fn add(&mut self, invalid_row: InvalidRow) {
        let reason = if self.0.len() < MAX_SKIP_REASONS || self.0.contains_key(&invalid_row.reason) {
            invalid_row.reason
        } else {
            "other flaws".into()
        };
        let lines = self.0.entry(reason).or_default();
        lines.rows += 1;
        if lines.first_lines.len() < MAX_LINES_PER_REASON {
            lines.first_lines.push(invalid_row.line);
        }
    }
}

impl Row {
    /// Why it cannot be sent, if it cannot. It still counts as a recorded request.
    pub fn unsendable(&self) -> Option<InvalidRow> {
        let is_not_generated =
            || self.detail.as_ref().is_some_and(|detail| detail.assumed.contains(&Assumption::NotGenerated));
        let reason = match (self.input, self.output) {
            (_, 0) if is_not_generated() => "it is no call that generates text, or a gateway's cache answered it",
            (_, 0) => "it has no output tokens, as a failed request has",
            (0, _) => "it has no input tokens",
            _ => return None,
        };
        Some(InvalidRow { line: self.line, reason: reason.into() })
    }

    /// The known part of its prompt. A recorded id may hash only its own block, so a segment's id also covers all
    /// blocks before it.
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

    /// The memory that it takes. What it shares with other rows is divided among them.
    pub(super) fn bytes(&self) -> usize {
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
        let notes = |detail: &Detail| {
            detail.assumed.capacity() * size_of::<Assumption>() + detail.call.as_deref().map_or(0, size_of_val)
        };
        size_of::<Row>()
            + self.detail.as_deref().map_or(0, |detail| size_of::<Detail>() + prompt(detail) + notes(detail))
    }
}

pub fn refuse_if_mostly_invalid(path: &Path, rows: usize, invalid_rows: &[InvalidRow]) -> Result<()> {
    match invalid_rows.first() {
        Some(first) if invalid_rows.len() > rows => {
            let error = Error::input(format!("{}:{}: {}", path.display(), first.line, first.reason));
            Err(error.help("most rows cannot be read; check the file, or name its columns with recording.columns"))
        }
        _ if rows == 0 => Err(Error::input(format!("{} holds no requests", path.display()))),
        _ => Ok(()),
    }
}
