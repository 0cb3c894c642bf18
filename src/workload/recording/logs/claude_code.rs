//! Claude Code's session logs. Each content block of an answer is a line, and all of them repeat the call's usage.
//!
//! The system prompt and the tools are not logged, so only lengths are taken.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::call::LoggedCall;
use super::messages::estimated_tokens;
use super::reader::{LogFormat, RecordReader, one_record};
use super::values::{self, LogClock};
use crate::model::{Format, Tokens};
use crate::time::Nanos;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::json::Object;
use crate::workload::recording::row::{CallContext, History, ReadResult};

pub const FORMAT: LogFormat = LogFormat {
    format: Format::ClaudeCode,
    recognizes: |line| ["sessionId", "uuid", "parentUuid", "type"].iter().all(|key| values::has_key(line, key)),
    records: one_record,
    reader: || Box::<Transcript>::default(),
    is_transcript: true,
};

/// The folder in which the sub-agents of the session in this file are logged.
pub fn subagent_folder(session_file: &Path) -> PathBuf {
    session_file.with_extension("").join("subagents")
}

/// A session, and the sub-agent in it.
type Thread = (Option<u64>, Option<u64>);

#[derive(Default)]
struct Transcript {
    /// The message ids of all files. A resumed session repeats its earlier lines.
    finished: HashSet<u64>,
    /// By `uuid`, for this file.
    lines: HashMap<u64, EarlierLine>,
    threads: BTreeMap<Thread, ThreadState>,
}

#[derive(Clone, Copy)]
struct EarlierLine {
    time: Option<Nanos>,
    agent: Option<u64>,
    /// The message id and input tokens of the latest call that leads to it.
    call: Option<(u64, Tokens)>,
}

#[derive(Default)]
struct ThreadState {
    open: Option<OpenCall>,
    last_user_line: Option<Nanos>,
    is_compacted: bool,
}

struct OpenCall {
    line: u64,
    message: Option<u64>,
    call: LoggedCall,
    text_tokens: Tokens,
    has_stop_reason: bool,
}

impl RecordReader for Transcript {
    fn read(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
        match self.add_line(line, record, clock) {
            Ok(closed) => closed.into_iter().map(OpenCall::into_row).collect(),
            Err(reason) => vec![ReadResult::of(line, Err(reason))],
        }
    }

    fn end_file(&mut self) -> Vec<ReadResult> {
        self.lines.clear();
        let open: Vec<OpenCall> =
            std::mem::take(&mut self.threads).into_values().flat_map(|state| state.open).collect();
        self.finished.extend(open.iter().filter_map(|open| open.message));
        open.into_iter().map(OpenCall::into_row).collect()
    }
}

impl Transcript {
    /// Gives the call that this line shows to be over.
    fn add_line(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Result<Option<OpenCall>, String> {
        let uuid = values::id(record, &["uuid"]);
        let parent = values::id(record, &["parentUuid"]).and_then(|parent| self.lines.get(&parent)).copied();
        // Older versions log sub-agents in their session's file, each as a chain of lines without an `agentId`.
        let agent = values::id(record, &["agentId"]).or(parent.and_then(|parent| parent.agent)).or(uuid);
        let agent = agent.filter(|_| values::is_true(record, "isSidechain"));
        let time = clock.required(record, &["timestamp"]);
        let earlier_call = parent.and_then(|parent| parent.call);
        self.lines.extend(uuid.map(|uuid| (uuid, EarlierLine { time: time.clone().ok(), agent, call: earlier_call })));
        let session = values::id(record, &["sessionId"]);
        let thread = self.threads.entry((session, agent)).or_default();
        thread.is_compacted |= values::text(record, &["subtype"]) == Some("compact_boundary");
        thread.is_compacted |= values::is_true(record, "isCompactSummary");
        match values::text(record, &["type"]) {
            Some("assistant") => {}
            Some("user") => {
                thread.last_user_line = time.ok();
                return Ok(None);
            }
            _ => return Ok(None),
        }
        let message = values::inner(record, &["message"]);
        let id = values::id(&message, &["id"]).or_else(|| values::id(record, &["requestId"]));
        // The client writes its own errors and notices under this model's name.
        let is_from_client = values::text(&message, &["model"]) == Some("<synthetic>");
        if is_from_client {
            return Ok(None);
        }
        let usage = Usage::of(&message);
        if let Some(own) = uuid.and_then(|uuid| self.lines.get_mut(&uuid)) {
            own.call = id.zip(usage.as_ref().ok().map(Usage::input));
        }
        if id.is_some_and(|id| self.finished.contains(&id)) {
            return Ok(None);
        }
        let time = time?;
        let usage = usage?;
        let closed = thread.open.take_if(|open| id.is_none() || open.message != id);
        self.finished.extend(closed.as_ref().and_then(|closed| closed.message));
        let open = thread.open.get_or_insert_with(|| {
            // A message that was typed during the previous call is sent only after it.
            let asked = parent.and_then(|parent| parent.time).or(thread.last_user_line);
            let start =
                asked.map(|asked| asked.max(closed.as_ref().and_then(|closed| closed.call.end).unwrap_or(asked)));
            let history = match earlier_call.zip(closed.as_ref().and_then(|closed| closed.message)) {
                _ if std::mem::take(&mut thread.is_compacted) => History::Compacted,
                Some(((continued, tokens), latest)) if continued != latest => History::Rewound(tokens),
                _ => History::Appended,
            };
            let call = LoggedCall {
                start: start.map_or(time, |start| start.min(time)),
                session,
                context: CallContext { agent, history, model: values::id(&message, &["model"]), ..Default::default() },
                assumed: vec![start.map_or(Assumption::ArrivalFromAnswer, |_| Assumption::ArrivalFromPreviousLine)],
                ..LoggedCall::default()
            };
            OpenCall { line, message: id, call, text_tokens: 0, has_stop_reason: false }
        });
        open.add(&message, usage, time);
        Ok(closed)
    }
}

struct Usage {
    uncached: Tokens,
    read: Tokens,
    written: Tokens,
    output: Option<Tokens>,
}

impl Usage {
    fn input(&self) -> Tokens {
        self.uncached + self.read + self.written
    }

    fn of(message: &Object) -> Result<Usage, String> {
        let usage = values::inner(message, &["usage"]);
        Ok(Usage {
            uncached: values::tokens(&usage, &["input_tokens"])?.ok_or("an answer has no `usage.input_tokens`")?,
            read: values::tokens(&usage, &["cache_read_input_tokens"])?.unwrap_or(0),
            written: values::tokens(&usage, &["cache_creation_input_tokens"])?.unwrap_or(0),
            output: values::tokens(&usage, &["output_tokens"])?,
        })
    }
}

impl OpenCall {
    /// The lines of one call may have the usage so far, so the largest counts.
    fn add(&mut self, message: &Object, usage: Usage, time: Nanos) {
        let call = &mut self.call;
        call.input = call.input.max(Some(usage.input()));
        call.output = call.output.max(usage.output);
        call.end = call.end.max(Some(time));
        call.context.cached = call.context.cached.max(usage.read);
        call.context.cached_after = call.context.cached_after.max(usage.read + usage.written);
        let text_tokens = values::get(message, &["content"]).and_then(estimated_tokens);
        self.text_tokens = self.text_tokens.saturating_add(text_tokens.unwrap_or(0));
        self.has_stop_reason |= values::get(message, &["stop_reason"]).is_some();
    }

    fn into_row(self) -> ReadResult {
        let mut call = self.call;
        call.estimated_output = Some(self.text_tokens).filter(|tokens| *tokens > 0);
        // Some versions log only the count from the start of the stream, which is a few tokens.
        if !self.has_stop_reason && call.output < Some(self.text_tokens / 3) {
            call.output = None;
        }
        call.assumed.extend((call.context.cached_after > 0).then_some(Assumption::CachedAddedToInput));
        ReadResult::of(self.line, call.into_row(self.line))
    }
}
