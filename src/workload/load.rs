//! Finds the workload that a command names: a workload file, a recording, or a built-in.

use std::path::Path;

use super::{
    Workload,
    check::{check, check_sources},
    recording::{Breaks, Settings},
};
use crate::error::{Error, Result};
use crate::input::{Document, KeyPairs, Override};
use crate::text::closest;

macro_rules! built_in {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../workloads/", $name, ".toml")))),*]
    };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "random",
    "chat",
    "rag",
    "coding-agent",
    "batch",
    "bursty",
    "scaling",
    "greedy",
    "reuse",
    "exhaustion",
    "depth",
    "capacity",
    "calibration",
    "profile",
    "gpu"
];

/// Other tools' names for keys.
const ALIASES: KeyPairs = &[
    ("arrival.concurrency", "arrival.users"),
    ("arrival.max_concurrency", "arrival.users"),
    ("arrival.request_rate", "arrival.rate"),
    ("concurrency", "arrival.users"),
    ("lengths.input_len", "lengths.input"),
    ("lengths.output_len", "lengths.output"),
    ("window.num_prompts", "window.requests"),
];

/// Setting the first key of a pair removes the second from the file, since they cannot be used together.
const CONFLICTING_KEYS: KeyPairs = &[
    ("window.requests", "window.duration"),
    ("window.duration", "window.requests"),
    ("prefix.tokens", "prefix.ratio"),
    ("prefix.ratio", "prefix.tokens"),
    ("recording.rate", "recording.speed"),
    ("recording.speed", "recording.rate"),
    ("arrival.process", "arrival.cv"),
    ("arrival.rate", "arrival.stages"),
    ("arrival.stages", "arrival.rate"),
    ("arrival.users", "arrival.rate"),
    ("arrival.users", "arrival.stages"),
    ("arrival.users", "arrival.process"),
    ("arrival.users", "arrival.cv"),
    ("arrival.rate", "arrival.users"),
    ("arrival.rate", "arrival.think_time"),
    ("arrival.rate", "arrival.stagger"),
    ("arrival.stages", "arrival.users"),
    ("arrival.stages", "arrival.think_time"),
    ("arrival.stages", "arrival.stagger"),
];

/// A workload file's cases. Most files have just one.
#[derive(Clone, Debug)]
pub struct Suite {
    pub name: String,
    pub cases: Vec<Workload>,
}

pub fn built_in_names() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

impl Suite {
    pub fn load(named: &str, settings: &[Override]) -> Result<Suite> {
        let path = Path::new(named);
        let is_built_in = built_in_names().any(|name| name == named);
        if !path.exists() || (is_built_in && path.is_dir()) {
            return Suite::built_in(named, settings);
        }
        let document = if is_workload_file(path) {
            Document::open(path)?
        } else {
            Document::built_in(named, &format!("[recording]\npath = {}\n", toml::Value::from(named)))?
        };
        let file_name = path.file_name().map_or("recording".into(), |name| name.to_string_lossy());
        let name = file_name.split('.').find(|part| !part.is_empty()).unwrap_or("workload");
        Suite::read(name, document, settings)
    }

    pub fn built_in(name: &str, settings: &[Override]) -> Result<Suite> {
        let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            let error = Error::input(format!("there is no file or built-in workload called `{name}`"));
            return Err(error.help(match closest(name, built_in_names()) {
                Some(guess) => format!("did you mean `{guess}`?"),
                None => format!("the built-in workloads are {}", crate::text::listed(built_in_names())),
            }));
        };
        Suite::read(name, Document::built_in(&format!("built-in {name}"), text)?, settings)
    }

    pub fn parse(text: &str) -> Result<Suite> {
        Suite::from_text("workload", text, &[])
    }

    pub fn from_text(name: &str, text: &str, settings: &[Override]) -> Result<Suite> {
        Suite::read(name, Document::built_in("workload.toml", text)?, settings)
    }

    fn read(name: &str, document: Document, settings: &[Override]) -> Result<Suite> {
        let read_case = |mut document: Document| {
            document.set(settings, CONFLICTING_KEYS)?;
            check_sources(&document)?;
            let mut workload: Workload = document.read()?;
            workload.endpoint_is_given = document.has("endpoint");
            let_rate_open_the_loop(&mut workload, &document);
            check(&workload, &document)?;
            if let Some(recording) = &mut workload.recording {
                recording.path = document.path_at("recording.path", &recording.path);
            }
            if let Some(corpus) = &mut workload.prompts.corpus {
                *corpus = document.path_at("prompts.corpus", corpus);
            }
            Ok(workload)
        };
        let document = document.ignoring_case()?.with_aliases(ALIASES)?;
        let cases = document.variants("case", CONFLICTING_KEYS)?.into_iter().map(read_case);
        let cases: Vec<Workload> = cases.collect::<Result<_>>()?;
        Ok(Suite { name: name.to_owned(), cases: cases.into_iter().flat_map(with_and_without_breaks).collect() })
    }
}

/// `recording.breaks = "compare"` is short for two cases.
fn with_and_without_breaks(workload: Workload) -> Vec<Workload> {
    if workload.recording.as_ref().is_none_or(|recording| recording.breaks != Breaks::Compare) {
        return vec![workload];
    }
    let case = |(name, breaks): (&str, Breaks)| Workload {
        name: Some(workload.name.as_ref().map_or(name.to_owned(), |own| format!("{own} {name}"))),
        recording: workload.recording.clone().map(|recording| Settings { breaks, ..recording }),
        ..workload.clone()
    };
    [("with breaks", Breaks::Keep), ("mended", Breaks::Mend)].map(case).into()
}

/// `--set arrival.rate=2` drops `process = "closed"`, and keeps an open process such as `gamma`.
fn let_rate_open_the_loop(workload: &mut Workload, document: &Document) {
    let is_set = |key: &str| document.is_overridden(key);
    if let Some(arrival) = &mut workload.arrival
        && arrival.process == Some(super::ArrivalProcess::Closed)
        && (is_set("arrival.rate") || is_set("arrival.stages"))
        && !is_set("arrival.process")
    {
        arrival.process = None;
    }
}

/// Decides by the extension, or else by whether a line starts one of the workload tables.
fn is_workload_file(path: &Path) -> bool {
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    match extension.as_deref() {
        Some("toml") => true,
        Some("csv" | "tsv" | "json" | "jsonl" | "gz" | "parquet") => false,
        _ => crate::input::read_text(path, 1 << 20).is_ok_and(|text| {
            let starts_table =
                |line: &str| ["[lengths", "[arrival", "[recording"].iter().any(|table| line.starts_with(table));
            text.to_lowercase().lines().any(starts_table)
        }),
    }
}
