//! WEKA's coding-agent traces: one JSON object for each conversation, with its sub-agents nested inside.

use serde_json::Value;

use super::cells::{Cell, Comma};
use super::json::{self, Found, Object, field};
use super::{Detail, Entries, Entry, Flaw, KnownPrompt, Row, Settings, bytes};
use crate::error::{Error, Result};
use crate::model::{Format, Reading, TimeUnit, Tokens, mix};
use crate::time::Nanos;

/// Every trace in the folder, each starting at time 0.
pub fn read_folder(settings: &Settings) -> Result<(Reading, Entries)> {
    let listing = std::fs::read_dir(&settings.path).map_err(|cause| Error::file("read", &settings.path, cause))?;
    let is_trace = |name: &str| !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"));
    let mut files: Vec<_> = listing
        .flatten()
        .filter(|file| is_trace(&file.file_name().to_string_lossy().to_lowercase()))
        .map(|file| file.path())
        .collect();
    files.sort();
    let objects = |path: std::path::PathBuf| -> Box<dyn Iterator<Item = Found> + Send> {
        let start = bytes::head(&path)
            .and_then(|head| json::find_start(&head).ok_or_else(|| Error::file("read", &path, "it is not JSON")));
        match start.and_then(|start| json::objects(&path, start)) {
            Ok(objects) => Box::new(objects),
            Err(error) => Box::new(std::iter::once(Err(Entry::Broken(error)))),
        }
    };
    let is_weka = |(_, object): &(u64, Object)| field(object, "requests").is_some_and(Value::is_array);
    let Some((_, first)) = files.clone().into_iter().flat_map(objects).flatten().find(is_weka) else {
        let error = Error::file("read", &settings.path, "the folder is neither a run nor a set of WEKA traces");
        return Err(error.help("name one file in it"));
    };
    let (reading, settings) = (reading(settings, &first), settings.clone());
    let entries = files.into_iter().zip(0..).flat_map(move |(path, file)| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        entries(&settings, file, objects(path)).map(move |entry| match entry {
            Entry::Flaw(Flaw { line, reason }) => Entry::Flaw(Flaw { line, reason: format!("in {name}, {reason}") }),
            other => other,
        })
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
    let stated = cell(trace, "block_size").and_then(|size| size.tokens(Comma::Unknown).ok());
    given.or(stated.filter(|size| *size > 0)).unwrap_or(64)
}

/// `file` is its position in a folder, which keeps its sessions and ids apart from the others'.
pub fn entries(settings: &Settings, file: u64, found: impl Iterator<Item = Found> + Send + 'static) -> Entries {
    let (given, unit) = (settings.block_tokens, settings.time_unit.unwrap_or(TimeUnit::S));
    Box::new(found.zip(0..).flat_map(move |(found, position)| match found {
        Ok((line, object)) => {
            let (session, block_tokens) = (mix(file, position), block_tokens(given, &object));
            let shared_ids = field(&object, "hash_id_scope").is_some_and(|scope| scope == "global");
            let scope = if shared_ids { 0 } else { session };
            let mut trace = Trace { line, session, scope, unit, block_tokens, entries: Vec::new() };
            trace.agent(&object, Nanos::ZERO, None);
            trace.entries
        }
        Err(entry) => vec![entry],
    }))
}

fn cell<'a>(object: &'a Object, name: &str) -> Option<Cell<'a>> {
    Cell::from_json(field(object, name)?)
}

struct Trace {
    line: u64,
    session: u64,
    scope: u64,
    unit: TimeUnit,
    block_tokens: Tokens,
    entries: Vec<Entry>,
}

/// A request that a later one may wait for.
#[derive(Clone, Copy)]
struct Earlier {
    id: u64,
    end: Nanos,
}

impl Trace {
    fn time(&self, object: &Object, name: &str) -> Option<Nanos> {
        self.unit.read(cell(object, name)?, Comma::Unknown)
    }

    /// Adds one agent's requests, and gives its last. A turn waits for the one before it or, if sub-agents
    /// started since then had finished by its time, for the last of those, which waited for that turn itself.
    fn agent(&mut self, agent: &Object, start: Nanos, mut previous: Option<Earlier>) -> Option<Earlier> {
        let Some(requests) = field(agent, "requests").and_then(Value::as_array) else {
            self.entries.push(Entry::Flaw(Flaw { line: self.line, reason: "it has no list of `requests`".into() }));
            return previous;
        };
        let mut subagents: Vec<Earlier> = Vec::new();
        for request in requests {
            let timed = request.as_object().and_then(|request| Some((request, start + self.time(request, "t")?)));
            let added = timed.ok_or("`t` is not a time".to_owned()).and_then(|(request, time)| {
                if field(request, "requests").is_some() {
                    subagents.extend(self.agent(request, time, previous));
                    return Ok(());
                }
                let finished = subagents.drain(..).filter(|last| last.end <= time).max_by_key(|last| last.end);
                previous = Some(self.request(request, time, finished.or(previous))?);
                Ok(())
            });
            self.entries.extend(added.err().map(|reason| Entry::Flaw(Flaw { line: self.line, reason })));
        }
        previous
    }

    fn request(
        &mut self,
        request: &Object,
        time: Nanos,
        after: Option<Earlier>,
    ) -> std::result::Result<Earlier, String> {
        let tokens = |name| {
            cell(request, name)
                .map_or(Err("is missing"), |cell| cell.tokens(Comma::Unknown))
                .map_err(|why| format!("`{name}` {why}"))
        };
        let (input, output) = (tokens("in")?, tokens("out")?);
        let ids = cell(request, "hash_ids").and_then(Cell::ids).unwrap_or_default();
        let id = mix(self.session, self.entries.len() as u64);
        let think_time = self.time(request, "think_time");
        let detail = Detail {
            prompt: KnownPrompt::Hashes { scope: self.scope, ids: ids.into(), block_tokens: self.block_tokens },
            session: Some(self.session),
            id: Some(id),
            parent: after.map(|after| after.id),
            // The recorded think time may span a sub-agent's work, which is waited for anyway.
            pause: after.zip(think_time).map(|(after, think_time)| think_time.min(time - after.end).max(Nanos::ZERO)),
        };
        self.entries.push(Entry::Row(Row { line: self.line, time, input, output, detail: Some(Box::new(detail)) }));
        Ok(Earlier { id, end: time + self.time(request, "api_time").unwrap_or_default() })
    }
}
