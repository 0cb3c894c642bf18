//! Sessions whose later rows hold only the new turn, as aiperf's and AIBrix's do: each gets its history put before it.

use std::collections::HashMap;

use super::assumptions::Assumption;
use super::row::{KnownPrompt, Row};
use super::settings::Turns;
use crate::model::{ContentId, Tokens, mix};
use crate::workload::{MAX_TOKENS, Prompt, Role, Segment, TextSource, total_tokens};

const UNKNOWN_TEXT: u64 = 8;
const ANSWER: u64 = 9;

/// Each turn repeats all earlier ones, so the work grows with the square of this.
const MAX_TURNS: u32 = 1000;

pub struct TurnJoiner {
    /// From the settings. It overrides all that the rows show.
    given: Option<Turns>,
    /// For rows that do not show which they are.
    usual: Turns,
    sessions: HashMap<u64, Session>,
    /// Numbers the generated text, which is different for each row.
    rows: u64,
}

#[derive(Default)]
struct Session {
    last: Option<Opening>,
    /// One of its rows repeated its history, so one that does not has been compacted.
    has_repeated: bool,
    turns: u32,
    /// The last prompt and its answer. Not kept where no row will need it.
    history: Vec<Segment>,
    /// A later list of messages inherits these.
    tools: Vec<Segment>,
}

/// As much of a row as shows whether the next one repeats it.
#[derive(Clone, Copy)]
struct Opening {
    input: Tokens,
    start: Start,
}

#[derive(Clone, Copy)]
enum Start {
    Unknown,
    FullBlock(u64),
    Text { bytes: usize, content: ContentId },
}

fn first_text(row: &Row) -> Option<&str> {
    let KnownPrompt::Segments(segments) = &row.detail.as_ref()?.prompt else { return None };
    if let TextSource::Text(text) = &segments.first()?.source { Some(text) } else { None }
}

fn first_block(row: &Row) -> Option<u64> {
    let KnownPrompt::Hashes { ids, block_tokens, .. } = &row.detail.as_ref()?.prompt else { return None };
    ids.first().copied().filter(|_| row.input >= *block_tokens)
}

impl Opening {
    fn of(row: &Row) -> Opening {
        let start = match (first_block(row), first_text(row)) {
            (Some(id), _) => Start::FullBlock(id),
            (_, Some(text)) => Start::Text { bytes: text.len(), content: ContentId::of_text(text) },
            _ => Start::Unknown,
        };
        Opening { input: row.input, start }
    }

    /// None where only lengths are known.
    fn is_repeated_by(self, row: &Row) -> Option<bool> {
        match self.start {
            Start::Unknown => None,
            Start::FullBlock(id) => Some(first_block(row) == Some(id)),
            Start::Text { bytes, content } => {
                let start = first_text(row).filter(|text| text.len() > bytes).and_then(|text| text.get(..bytes));
                Some(start.is_some_and(|start| ContentId::of_text(start) == content))
            }
        }
    }
}

impl TurnJoiner {
    /// Rows usually hold whole prompts if four in five of the sample's later turns repeat or outgrow the turn before.
    pub fn new(given: Option<Turns>, sample: &[Row]) -> TurnJoiner {
        let mut last = HashMap::new();
        let mut later_turns = 0;
        let mut repeating = 0;
        for row in sample {
            let Some(session) = row.detail.as_ref().and_then(|detail| detail.session) else { continue };
            if let Some(before) = last.insert(session, Opening::of(row)) {
                later_turns += 1;
                repeating += u32::from(before.is_repeated_by(row).unwrap_or(row.input > before.input));
            }
        }
        let usual = if later_turns > 0 && repeating * 5 >= later_turns * 4 { Turns::Whole } else { Turns::Delta };
        TurnJoiner { given, usual, sessions: HashMap::new(), rows: 0 }
    }

    /// `stated` is what the row says of itself.
    pub fn join(&mut self, row: &mut Row, stated: Option<Turns>) -> Result<(), String> {
        let Some(id) = row.detail.as_ref().and_then(|detail| detail.session) else { return Ok(()) };
        self.rows += 1;
        let session = self.sessions.entry(id).or_default();
        let before = session.last.replace(Opening::of(row));
        session.has_repeated |= before.and_then(|before| before.is_repeated_by(row)) == Some(true);
        let shown = if session.has_repeated { Turns::Whole } else { self.usual };
        let known = self.given.or(stated);
        let turns = known.unwrap_or(shown);
        if let Some(detail) = row.detail.as_mut().filter(|_| before.is_some() && known.is_none()) {
            detail.assumed.push(if turns == Turns::Delta { Assumption::DeltaTurn } else { Assumption::WholeTurn });
        }
        if turns == Turns::Whole {
            session.history = Vec::new();
            return Ok(());
        }
        session.append(row, self.rows)
    }
}

impl Session {
    fn append(&mut self, row: &mut Row, number: u64) -> Result<(), String> {
        if self.turns >= MAX_TURNS {
            return Err("its session is past the limit of 1,000 turns".into());
        }
        if total_tokens(&self.history).saturating_add(row.input) > MAX_TOKENS {
            return Err("with its history, it is past the limit of 10,000,000 tokens".into());
        }
        self.turns += 1;
        let known = row.segments();
        let unknown_tokens = row.input.saturating_sub(total_tokens(&known));
        let (tools, mut turn): (Vec<Segment>, Vec<Segment>) =
            known.into_vec().into_iter().partition(|segment| segment.role == Role::Tools);
        if !tools.is_empty() {
            self.tools = tools;
        }
        if unknown_tokens > 0 {
            turn.push(Segment::words(ContentId::new(UNKNOWN_TEXT, number), unknown_tokens, Role::User));
        }
        self.history.extend(turn);
        let system = self.history.iter().take_while(|segment| segment.role == Role::System).count();
        let prompt: Prompt = [&self.history[..system], &self.tools, &self.history[system..]].concat().into();
        row.input = total_tokens(&prompt);
        row.detail.get_or_insert_default().prompt = KnownPrompt::Segments(prompt);
        if row.output > 0 {
            self.history.push(Segment::words(ContentId(mix(ANSWER, number)), row.output, Role::Assistant));
        }
        Ok(())
    }
}
