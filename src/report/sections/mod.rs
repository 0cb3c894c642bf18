//! The sections of a run's report, with their charts and tables. They choose and arrange findings, and find nothing.

mod cache;
mod cost;
pub mod extras;
pub mod forward_time;
pub mod gaps;
mod input;
mod latency;
mod load;
mod local_paths;
pub mod method;
pub mod notes;
mod prediction;
mod readings;
mod repeat;
mod requests;
mod reuse;
mod speculation;
pub mod stages;
pub mod tables;
pub mod tuning;

use self::input::ReportInput;
pub use self::repeat::workload::file as workload_file;
use super::document::{Block, Document, EngineKey, Section};
use super::wording::answers::Question;
use super::wording::terms::TERMS;
use crate::findings::Findings;
use crate::model::{EngineRecord, Mode, Run, Status};
use crate::text::{counted, listed};

/// Past this many, a question's tables are folded away behind the first.
const MAX_OPEN_TABLES: usize = 2;

/// A single request says nothing of speed or of the cache.
const SECTIONS_OF_A_TRACE: [&str; 5] = ["warnings", "path", "slowest", "method", "repeat"];

/// The document that `report.html` and `report.md` show.
pub fn report(findings: &Findings) -> Document {
    let run = &findings.run;
    let source = ReportInput { run, findings };
    let engines = &run.manifest.engines;
    let names = match engines.len() {
        ..=3 => listed(engines.iter().map(|engine| &engine.name)),
        many => counted(many, "engine"),
    };
    Document {
        title: format!("{names}: {}", run.manifest.title),
        byline: byline(run),
        engines: engines.iter().map(|engine| engine_key(source, engine)).collect(),
        conclusion: Question::Choice.answer(findings).filter(|_| !run.is_trace() && run.manifest.prediction.is_none()),
        sections: sections(source),
        terms: TERMS,
    }
}

fn engine_key(source: ReportInput, engine: &EngineRecord) -> EngineKey {
    let version = engine.facts.get("version").map(String::as_str);
    let parts =
        [version, engine.model.rsplit('/').next(), engine.simulated.then_some(source.run.manifest.simulated_word())];
    let parts: Vec<&str> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    EngineKey { name: engine.name.clone(), colour: source.colour(&engine.name), about: parts.join(" · ") }
}

/// Those that the run has data for.
fn sections(source: ReportInput) -> Vec<Section> {
    let findings = source.findings;
    let plain = |id, topic, title: &str, blocks: Vec<Block>| Section { id, topic, ..Section::new(title, blocks) };
    let asked = |id, topic, question: Question, mut blocks: Vec<Block>| {
        let mut tables: Vec<Block> = tables::of(question, findings).into_iter().map(Block::Table).collect();
        let folded = (tables.len() > MAX_OPEN_TABLES).then(|| Block::folded("More tables", tables.split_off(1)));
        blocks.extend(tables.into_iter().chain(folded));
        Section { answer: question.answer(findings), ..plain(id, topic, question.title(findings), blocks) }
    };
    let kv = match findings.kv_exhaustion().is_empty() {
        true => plain("kv", "KV cache", "How full was the KV cache?", cache::at_heaviest_load(source)),
        false => asked("kv", "KV cache", Question::Exhaustion, cache::exhaustion(source)),
    };
    let mut path = asked("path", "One request", Question::Crossings, requests::paths(source));
    path.blocks.extend(requests::not_probed(source));
    let mut sections = vec![
        plain("warnings", "Warnings", "Before you quote these figures", notes::warnings(findings)),
        asked("tuning", "Tuning", Question::Tuning, tuning::blocks(findings)),
        asked("prediction", "Prediction", Question::Prediction, Vec::new()),
        asked("what-if", "What if", Question::WhatIf, prediction::what_if(source)),
        asked("cliff", "KV cliff", Question::Cliff, prediction::cliff(source)),
        asked("replicas", "Replicas", Question::Replicas, prediction::replicas(source)),
        asked("speed", "Speed", Question::Scaling, load::blocks(source)),
        asked("gap", "Why", Question::Gap, gaps::blocks(source)),
        asked("bound", "Roofline", Question::Bound, gaps::rooflines(source)),
        asked("speculation", "Speculation", Question::Speculation, speculation::blocks(source)),
        asked("greedy", "Greedy", Question::Greedy, Vec::new()),
        asked("reuse", "Reuse", Question::Reuse, reuse::blocks(source)),
        kv,
        path,
        asked("depth", "Depth", Question::Depth, extras::depth(source)),
        asked("cold-start", "Cold start", Question::ColdStart, extras::cold_start(source)),
        asked("settings", "Settings", Question::Ranking, extras::ranking(source)),
        asked("capacity", "Capacity", Question::Capacity, extras::capacity(source)),
        asked("cost", "Cost", Question::Cost, Vec::new()),
        plain("latency", "Latency", "How are the latencies distributed?", latency::blocks(source)),
        plain("slowest", "Slowest", "Why were the slowest requests slow?", requests::slowest(source)),
        plain("diagnoses", "What to try", "What held the engines back?", Vec::from_iter(notes::diagnoses(findings))),
    ];
    if source.run.manifest.prediction.is_some() {
        sections.retain(|section| section.id != "path");
        sections.push(plain("method", "Method", "How this was predicted", prediction::method(source)));
    } else {
        sections.push(plain("method", "Method", "How this was measured", method::blocks(findings)));
        sections.push(plain("repeat", "Repeat", "Repeat this run", repeat::blocks(findings)));
    }
    if source.run.manifest.tuning.is_some() {
        sections.retain(|section| !["settings", "path", "reuse", "cold-start", "diagnoses"].contains(&section.id));
    }
    let fits = |section: &Section| !source.run.is_trace() || SECTIONS_OF_A_TRACE.contains(&section.id);
    sections.retain(|section| fits(section) && !section.is_empty());
    sections
}

fn byline(run: &Run) -> Vec<String> {
    let manifest = &run.manifest;
    let date = jiff::Timestamp::from_nanosecond(manifest.epoch.unix_ns.0.into()).ok();
    let hardware = &manifest.hardware;
    let device = hardware.gpus.first().and_then(|gpu| gpu.model.clone()).or(hardware.cpu.clone());
    let mode = match manifest.mode {
        Mode::Together => "engines ran at the same time",
        Mode::Alternate => "engines ran in turn",
    };
    let parts = [
        manifest.has_simulated_engine().then(|| manifest.simulated_word().to_owned()),
        (manifest.status == Status::Partial).then(|| "stopped early".to_owned()),
        date.map(|date| date.strftime("%-d %B %Y").to_string()),
        // This machine says nothing about an engine that runs on another.
        device.filter(|_| manifest.engines.iter().all(|engine| engine.is_local)),
        (manifest.engines.len() > 1 && manifest.prediction.is_none()).then(|| mode.to_owned()),
    ];
    parts.into_iter().flatten().collect()
}
