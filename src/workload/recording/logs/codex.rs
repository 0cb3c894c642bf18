//! Codex's session logs. A `token_count` event follows each call, and the items before it give the call's times.
//!
//! The tools are not logged and the reasoning is encrypted, so only lengths are taken.

use std::collections::{HashMap, HashSet};

use super::call::LoggedCall;
use super::reader::{LogFormat, RecordReader, one_record};
use super::values::{self, LogClock};
use crate::model::{Format, mix};
use crate::time::Nanos;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::json::Object;
use crate::workload::recording::row::{CallContext, History, ReadResult, Row};

/// A fork or a sub-agent starts with a copy of its parent's lines, which some versions give the time of the copy.
const COPY_TIME: Nanos = Nanos::millis(200);

pub const FORMAT: LogFormat = LogFormat {
    format: Format::Codex,
    recognizes: |line| {
        let kind = values::text(line, &["type"]);
        values::has_key(line, "payload") && matches!(kind, Some("session_meta" | "response_item" | "event_msg"))
    },
    records: one_record,
    reader: || Box::<Rollouts>::default(),
    is_transcript: true,
};

#[derive(Default)]
struct Rollouts {
    /// By the id of each thread that was read.
    threads: HashMap<u64, Lineage>,
    /// A hash of each call's family and running totals, by which a repeated or copied event is known.
    counted: HashSet<u64>,
    files: u64,
    rollout: Rollout,
}

#[derive(Clone, Copy)]
struct Lineage {
    /// The thread that it is a sub-agent of, at any depth; or else itself.
    session: u64,
    /// The thread that it was forked or spawned from, at any depth; or else itself.
    family: u64,
    agent: Option<u64>,
}

#[derive(Default)]
struct Rollout {
    lineage: Option<Lineage>,
    /// Events up to this time are its parent's.
    copied_until: Option<Nanos>,
    model: Option<u64>,
    last_input: Option<Nanos>,
    /// The start of the call whose usage has not come yet, and the time of its last item.
    open: Option<(Nanos, Nanos)>,
    is_compacted: bool,
}

impl RecordReader for Rollouts {
    fn read(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
        self.add_line(line, record, clock).transpose().map(|row| ReadResult::of(line, row)).into_iter().collect()
    }

    fn end_file(&mut self) -> Vec<ReadResult> {
        self.files += 1;
        self.rollout = Rollout::default();
        Vec::new()
    }
}

impl Rollouts {
    fn add_line(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Result<Option<Row>, String> {
        let payload = values::inner(record, &["payload"]);
        let time = clock.required(record, &["timestamp"]);
        let item = values::text(&payload, &["type"]).unwrap_or_default();
        let role = values::text(&payload, &["role"]);
        let rollout = &mut self.rollout;
        match (values::text(record, &["type"]).unwrap_or_default(), item) {
            ("session_meta", _) => self.begin(&payload, time.ok()),
            ("turn_context", _) => rollout.model = values::id(&payload, &["model"]),
            ("compacted", _) => rollout.is_compacted = true,
            ("event_msg", "token_count") => return self.call(line, &values::inner(&payload, &["info"]), time?),
            ("event_msg", "task_started" | "turn_aborted") => rollout.open = None,
            ("event_msg", "user_message") => rollout.last_input = time.ok(),
            ("response_item", _) if item == "reasoning" || item.ends_with("_call") || role == Some("assistant") => {
                let time = time?;
                let start = rollout.open.map(|(start, _)| start).or(rollout.last_input.take());
                rollout.open = Some((start.unwrap_or(time), time));
            }
            ("response_item", _) if item == "message" || item.ends_with("_output") => rollout.last_input = time.ok(),
            _ => {}
        }
        Ok(None)
    }

    fn begin(&mut self, meta: &Object, time: Option<Nanos>) {
        let Some(id) = values::id(meta, &["id"]) else { return };
        // A copy of the parent's `session_meta` follows the thread's own.
        if self.rollout.copied_until.is_some() {
            return;
        }
        let spawn = meta.get("source").and_then(|source| source.pointer("/subagent/thread_spawn")?.as_object());
        let parent = values::id(spawn.unwrap_or(meta), &["parent_thread_id"]);
        let origin = parent.or_else(|| values::id(meta, &["forked_from_id"]));
        let of_origin = origin.and_then(|origin| self.threads.get(&origin));
        let lineage = Lineage {
            session: parent.map_or(id, |parent| of_origin.map_or(parent, |lineage| lineage.session)),
            family: of_origin.map(|lineage| lineage.family).or(origin).unwrap_or(id),
            agent: parent.map(|_| id),
        };
        self.threads.insert(id, lineage);
        let copied_until = origin.and(time).map(|time| time + COPY_TIME);
        self.rollout = Rollout { lineage: Some(lineage), copied_until, ..Rollout::default() };
    }

    fn call(&mut self, line: u64, info: &Object, time: Nanos) -> Result<Option<Row>, String> {
        // An event without usage only reports rate limits.
        let usage = values::inner(info, &["last_token_usage"]);
        let Some(input) = values::tokens(&usage, &["input_tokens"])?.filter(|tokens| *tokens > 0) else {
            return Ok(None);
        };
        let rollout = &mut self.rollout;
        let lineage = rollout.lineage.unwrap_or(Lineage { session: self.files, family: self.files, agent: None });
        let totals = values::id(info, &["total_token_usage"]).unwrap_or(line);
        let is_new = self.counted.insert(mix(lineage.family, totals));
        if rollout.copied_until.is_some_and(|until| time <= until) {
            rollout.open = None;
            return Ok(None);
        }
        if !is_new {
            return Ok(None);
        }
        let (start, end) = rollout.open.take().unwrap_or((rollout.last_input.unwrap_or(time), time));
        let context = CallContext {
            agent: lineage.agent,
            model: rollout.model,
            cached: values::tokens(&usage, &["cached_input_tokens"])?.unwrap_or(0),
            history: if std::mem::take(&mut rollout.is_compacted) { History::Compacted } else { History::Appended },
            ..CallContext::default()
        };
        rollout.last_input = rollout.last_input.max(Some(end));
        let call = LoggedCall {
            start,
            end: Some(end),
            input: Some(input),
            output: values::tokens(&usage, &["output_tokens"])?,
            session: Some(lineage.session),
            context,
            assumed: vec![Assumption::ArrivalFromPreviousLine],
            ..LoggedCall::default()
        };
        call.into_row(line).map(Some)
    }
}
