//! WEKA's coding-agent traces: one JSON object for each conversation, with its sub-agents nested inside.

use serde_json::Value;

use super::assumptions::Assumption;
use super::cells::{CellValue, CommaMeaning};
use super::json::{self, Object, ParsedObject, field};
use super::named::NamedColumns;
use super::{Detail, InvalidRow, KnownPrompt, ReadResult, ReadResults, Row, Settings};
use crate::error::{Error, Result};
use crate::model::{Format, Reading, TimeUnit, Tokens, mix};
use crate::time::Nanos;

/// By how much a sub-agent's first request may seem to come before its start.
const ROUNDING: Nanos = Nanos::millis(1);

/// Every trace in the folder, each starting at time 0.
pub fn read_folder(settings: &Settings) -> Result<(Reading, ReadResults)> {
    let listing = std::fs::read_dir(&settings.path).map_err(|cause| Error::file("read", &settings.path, cause))?;
    let is_trace = |name: &str| !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"));
    let mut files: Vec<_> = listing
        .flatten()
        .filter(|file| is_trace(&file.file_name().to_string_lossy().to_lowercase()))
        .map(|file| file.path())
        .collect();
    files.sort();
    let is_weka = |(_, object): &(u64, Object)| field(object, "requests").is_some_and(Value::is_array);
    let Some((_, first)) = files.iter().flat_map(|path| json::objects_of_file(path)).flatten().find(is_weka) else {
        let error =
            Error::file("read", &settings.path, "the folder is not a run, and holds neither logs nor WEKA traces");
        return Err(error.help("name one file in it"));
    };
    NamedColumns::refuse(settings, Format::Weka)?;
    let reading = reading(settings, &first);
    let settings = settings.clone();
    let entries = files.into_iter().zip(0..).flat_map(move |(path, file)| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        entries(&settings, file, json::objects_of_file(&path)).map(move |entry| entry.in_file(Some(&name)))
    });
    Ok((reading, Box::new(entries)))
}

pub fn reading(settings: &Settings, first: &Object) -> Reading {
    Reading {
        format: Format::Weka,
        time_unit: Some(settings.time_unit.unwrap_or(TimeUnit::S)),
        block_tokens: Some(block_tokens(settings.block_tokens, first)),
        has_times: true,
        has_messages: false,
    }
}

fn block_tokens(given: Option<Tokens>, trace: &Object) -> Tokens {
    let stated = cell(trace, "block_size").and_then(|size| size.tokens(CommaMeaning::Unknown).ok());
    given.or(stated.filter(|size| *size > 0)).unwrap_or(64)
}

/// `file` is its position in a folder, which keeps its sessions and ids apart from the others'.
pub fn entries(
    settings: &Settings,
    file: u64,
    parsed: impl Iterator<Item = ParsedObject> + Send + 'static,
) -> ReadResults {
    let given = settings.block_tokens;
    let unit = settings.time_unit.unwrap_or(TimeUnit::S);
    Box::new(parsed.zip(0..).flat_map(move |(parsed, position)| match parsed {
        Ok((line, object)) => {
            let session = mix(file, position);
            let block_tokens = block_tokens(given, &object);
            let shared_ids = field(&object, "hash_id_scope").is_some_and(|scope| scope == "global");
            let scope = if shared_ids { 0 } else { session };
            let mut trace = TraceReader { line, session, scope, unit, block_tokens, entries: Vec::new() };
            trace.agent(&object, None, None);
            trace.entries
        }
        Err(entry) => vec![entry],
    }))
}

fn cell<'a>(object: &'a Object, name: &str) -> Option<CellValue<'a>> {
    CellValue::from_json(field(object, name)?)
}

struct TraceReader {
    line: u64,
    session: u64,
    scope: u64,
    unit: TimeUnit,
    block_tokens: Tokens,
    entries: Vec<ReadResult>,
}

/// A request that a later one may wait for.
#[derive(Clone, Copy)]
struct EarlierRequest {
    id: u64,
    end: Nanos,
}

impl TraceReader {
    fn skip(&mut self, reason: String) {
        self.entries.push(ReadResult::Invalid(InvalidRow { line: self.line, reason }));
    }

    fn time(&self, object: &Object, name: &str) -> Option<Nanos> {
        self.unit.read(cell(object, name)?, CommaMeaning::Unknown)
    }

    /// Adds one agent's requests, and returns its last. A turn waits for the previous turn. If sub-agents started after
    /// that turn and ended before this one, it waits for the last of them instead.
    fn agent(
        &mut self,
        agent: &Object,
        spawned: Option<Nanos>,
        mut previous: Option<EarlierRequest>,
    ) -> Option<EarlierRequest> {
        let Some(requests) = field(agent, "requests").and_then(Value::as_array) else {
            self.skip("it has no list of `requests`".into());
            return previous;
        };
        // Older captures count a sub-agent's times from its own start, so its first is before the time of that start.
        let first = requests.iter().find_map(|request| self.time(request.as_object()?, "t"));
        let (start, assumed) = match spawned {
            Some(spawned) if first.is_some_and(|first| first + ROUNDING < spawned) => {
                (spawned, Some(Assumption::SubagentTimesFromSpawn))
            }
            Some(_) => (Nanos::ZERO, Some(Assumption::SubagentTimesFromTrace)),
            None => (Nanos::ZERO, None),
        };
        let mut subagents: Vec<EarlierRequest> = Vec::new();
        for request in requests {
            let timed = request.as_object().and_then(|request| Some((request, start + self.time(request, "t")?)));
            let Some((request, time)) = timed else {
                self.skip("`t` is not a time".into());
                continue;
            };
            if field(request, "requests").is_some() {
                subagents.extend(self.agent(request, Some(time), previous));
                continue;
            }
            let finished = subagents.drain(..).filter(|last| last.end <= time).max_by_key(|last| last.end);
            match self.request(request, time, finished.or(previous), assumed) {
                Ok(added) => previous = Some(added),
                Err(reason) => self.skip(reason),
            }
        }
        previous
    }

    fn request(
        &mut self,
        request: &Object,
        time: Nanos,
        after: Option<EarlierRequest>,
        assumed: Option<Assumption>,
    ) -> std::result::Result<EarlierRequest, String> {
        let tokens = |name| {
            cell(request, name)
                .map_or(Err("is missing"), |cell| cell.tokens(CommaMeaning::Unknown))
                .map_err(|why| format!("`{name}` {why}"))
        };
        let input = tokens("in")?;
        let output = tokens("out")?;
        let ids = cell(request, "hash_ids").and_then(CellValue::ids).unwrap_or_default();
        let id = mix(self.session, self.entries.len() as u64);
        let think_time = self.time(request, "think_time");
        let mut detail = Detail {
            prompt: KnownPrompt::Hashes { scope: self.scope, ids: ids.into(), block_tokens: self.block_tokens },
            session: Some(self.session),
            id: Some(id),
            parent: after.map(|after| after.id),
            // The recorded think time may span a sub-agent's work, which is waited for anyway.
            pause: after.zip(think_time).map(|(after, think_time)| think_time.min(time - after.end).max(Nanos::ZERO)),
            assumed: Vec::from_iter(assumed),
            ..Detail::default()
        };
        let duration = self.time(request, "api_time");
        detail.set_timing(self.time(request, "ttft"), duration);
        self.entries.push(ReadResult::Row(Row {
            line: self.line,
            time,
            input,
            output,
            detail: Some(Box::new(detail)),
        }));
        Ok(EarlierRequest { id, end: time + duration.unwrap_or_default() })
    }
}
