//! Reads a log from one file, or from all files below a folder.

use std::path::{Path, PathBuf};

use super::corrections::{Corrections, has_text};
use super::nested::InnermostCalls;
use super::reader::{LogFormat, ObjectFile, RecordRows};
use super::values::LogClock;
use super::{claude_code, codex, langfuse, litellm, otel, values};
use crate::error::{Error, Result};
use crate::model::{Format, Reading};
use crate::workload::recording::json::{self, Object, Objects};
use crate::workload::recording::named::NamedColumns;
use crate::workload::recording::row::{Detail, InvalidRow, ReadResult, ReadResults};
use crate::workload::recording::settings::Settings;

static FORMATS: [LogFormat; 5] = [claude_code::FORMAT, codex::FORMAT, litellm::FORMAT, langfuse::FORMAT, otel::FORMAT];

/// How many objects at the start of a file in a folder are looked at for its format.
const DETECTION_OBJECTS: usize = 1000;
const MAX_FOLDER_DEPTH: usize = 16;

/// The format that the settings give, or else the one that the objects show.
pub fn detect(settings: &Settings, sample: &[Object]) -> Option<&'static LogFormat> {
    match settings.format {
        Some(format) => FORMATS.iter().find(|log| log.format == format),
        None => sample.iter().find_map(format_of),
    }
}

fn format_of(object: &Object) -> Option<&'static LogFormat> {
    FORMATS.iter().find(|log| (log.recognizes)(object))
}

/// A session of Claude Code is read with its sub-agents, which are in files of their own.
pub fn read_file(
    settings: &Settings,
    log: &'static LogFormat,
    sample: Vec<Object>,
    objects: Objects,
) -> Result<(Reading, ReadResults)> {
    let others = if log.format == Format::ClaudeCode { subagent_files(&settings.path, &sample)? } else { Vec::new() };
    let folder = settings.path.parent().unwrap_or(Path::new("")).to_owned();
    let others = others.into_iter().map(move |path| file_in_folder(&folder, &path, log));
    read(settings, log, sample, Box::new(std::iter::once(ObjectFile { name: None, objects }).chain(others)))
}

/// None if no file in it is a log.
pub fn read_folder(settings: &Settings) -> Result<Option<(Reading, ReadResults)>> {
    let mut paths = Vec::new();
    add_json_files(&settings.path, 0, &mut paths)?;
    let is_wanted = |found: &&LogFormat| settings.format.is_none_or(|given| given == found.format);
    let Some(log) = paths.iter().find_map(|path| format_of(&first_log_object(path)?).filter(is_wanted)) else {
        return Ok(None);
    };
    let objects = paths.iter().flat_map(|path| file_in_folder(&settings.path, path, log).objects);
    let sample = json::sample(&settings.path, Box::new(objects.filter(|parsed| parsed.is_ok())))?;
    let folder = settings.path.clone();
    let files = paths.into_iter().map(move |path| file_in_folder(&folder, &path, log));
    read(settings, log, sample, Box::new(files)).map(Some)
}

fn read(
    settings: &Settings,
    log: &'static LogFormat,
    sample: Vec<Object>,
    files: Box<dyn Iterator<Item = ObjectFile> + Send>,
) -> Result<(Reading, ReadResults)> {
    let records: Vec<Object> = sample.into_iter().flat_map(log.records).take(json::SAMPLE_ROWS).collect();
    let mut clock = LogClock::new(settings);
    let mut sample_reader = (log.reader)();
    let entries = records.iter().flat_map(|record| sample_reader.read(0, record, &mut clock));
    let details: Vec<Detail> = entries
        .filter_map(|entry| if let ReadResult::Row(row) = entry { row.detail.map(|detail| *detail) } else { None })
        .collect();
    let has_messages = details.iter().any(has_text);
    let mut reading =
        Reading { format: log.format, time_unit: clock.unit, block_tokens: None, has_times: true, has_messages };
    if log.is_transcript {
        NamedColumns::refuse(settings, log.format)?;
    }
    let named = NamedColumns::find(settings, &records, &mut reading)?;
    let rows = RecordRows::new(files, log.records, (log.reader)(), clock, named);
    let corrections = Corrections::of(&details, settings);
    Ok((reading, Box::new(InnermostCalls::new(rows).map(move |entry| corrections.applied(entry)))))
}

fn first_log_object(path: &Path) -> Option<Object> {
    let objects = json::objects_of_file(path).take(DETECTION_OBJECTS).flatten();
    objects.map(|(_, object)| object).find(|object| format_of(object).is_some())
}

/// A file that is no log at all, such as an agent's settings, gives nothing. A log of another format is named,
/// and so is a file that is too damaged to tell.
fn file_in_folder(folder: &Path, path: &Path, log: &LogFormat) -> ObjectFile {
    let left_out = |cause: String| {
        let reason = format!("the whole file is left out: {cause}");
        Err(ReadResult::Invalid(InvalidRow { line: 1, reason }))
    };
    let objects: Objects = match first_log_object(path).as_ref().and_then(format_of) {
        Some(found) if found.format == log.format => json::objects_of_file(path),
        Some(found) => Box::new([left_out(format!("it is of {}, not {}", found.format, log.format))].into_iter()),
        None => Box::new(damage(path).map(left_out).into_iter()),
    };
    ObjectFile { name: Some(path.strip_prefix(folder).unwrap_or(path).display().to_string()), objects }
}

/// Why not even the first object of a file can be read. An empty file is not damaged.
fn damage(path: &Path) -> Option<String> {
    if path.metadata().is_ok_and(|file| file.len() == 0) {
        return None;
    }
    match json::objects_of_file(path).next()?.err()? {
        ReadResult::Invalid(invalid) => Some(invalid.reason),
        ReadResult::Fatal(error) => Some(error.to_string()),
        ReadResult::Row(_) => None,
    }
}

/// Newer versions have a folder for them. Older ones put `agent-….jsonl` beside the session's file.
fn subagent_files(session_file: &Path, sample: &[Object]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let folder = claude_code::subagent_folder(session_file);
    if folder.is_dir() {
        add_json_files(&folder, 0, &mut files)?;
    }
    let is_agent_file = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("agent-"));
    let session = |objects: &[Object]| objects.iter().find_map(|line| values::id(line, &["sessionId"]));
    if !is_agent_file(session_file) {
        let beside = std::fs::read_dir(Path::new(".").join(session_file).with_file_name("")).into_iter().flatten();
        let mut agents: Vec<PathBuf> = beside.flatten().map(|entry| entry.path()).collect();
        agents.retain(|path| is_agent_file(path) && session(first_log_object(path).as_slice()) == session(sample));
        agents.sort();
        files.extend(agents);
    }
    Ok(files)
}

/// In order of their names. Links to folders are not followed, since they may form a loop.
fn add_json_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let listing = std::fs::read_dir(folder).map_err(|cause| Error::file("read", folder, cause))?;
    let mut entries: Vec<_> = listing.flatten().collect();
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_json = [".json", ".jsonl", ".ndjson"].iter().any(|end| name.trim_end_matches(".gz").ends_with(end));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && depth < MAX_FOLDER_DEPTH {
            add_json_files(&entry.path(), depth + 1, files)?;
        } else if is_json && !name.starts_with('.') {
            files.push(entry.path());
        }
    }
    Ok(())
}
