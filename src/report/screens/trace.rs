//! Requests inside the engines: the paths of a trace, and the stages at each level of a probed run.

use super::path;
use crate::findings::Findings;
use crate::findings::explanation::Explanation;
use crate::findings::probes::ProbedLevel;
use crate::report::document::{Block, Section};
use crate::report::sections::forward_time;
use crate::report::sections::stages::{self, StageColumn};
use crate::report::wording::operators;
use crate::text::{count, figure, percent};

/// Each engine's path, and then the engines side by side.
pub fn sections(findings: &Findings) -> Vec<Section> {
    let mut sections = Vec::new();
    let mut columns = Vec::new();
    for engine in &findings.run.manifest.engines {
        let Some(explanation) = findings.probes.slowest.iter().find(|found| found.engine == engine.name) else {
            continue;
        };
        let traced = findings.probes.paths.iter().find(|traced| traced.engine == engine.name);
        sections.push(path::section(engine, traced.map(|traced| &traced.path), explanation.evidence));
        let figures = request_figures(explanation);
        columns.push(StageColumn { heading: &engine.name, stages: &explanation.stages, requests: 1, figures });
    }
    sections.push(Section::new("Side by side", tables(findings, 0, &columns)));
    sections
}

/// The stages, and where operators were timed, the model's part by class and what sampling cost.
fn tables(findings: &Findings, level: u32, columns: &[StageColumn]) -> Vec<Block> {
    let mut blocks = vec![Block::Table(stages::table(columns))];
    blocks.extend(forward_time::table(columns).map(Block::Table));
    let mut sampled: Vec<_> = findings.probes.sampling.iter().filter(|sampling| sampling.level == level).collect();
    sampled.sort_by_key(|sampling| findings.run.manifest.engine_index(&sampling.engine));
    blocks.extend(sampled.into_iter().filter_map(operators::sampling).map(Block::Aside));
    blocks
}

fn request_figures(explanation: &Explanation) -> Vec<(&'static str, Option<String>)> {
    let request = &explanation.request;
    let cached = explanation.facts.as_ref().and_then(|facts| facts.cached_tokens).or(request.cached_tokens);
    vec![
        ("First token (ms)", request.ttft().map(|ttft| figure(ttft.as_millis()))),
        ("Later tokens (ms each)", request.tpot().map(|tpot| figure(tpot.as_millis()))),
        ("Prompt tokens", request.input_tokens.map(count)),
        ("  cached", cached.map(count)),
        ("Output tokens", request.output_tokens.map(count)),
    ]
}

/// What probes saw at each level of a run. Empty for a run without them.
pub fn probed_levels(findings: &Findings) -> Vec<Section> {
    let manifest = &findings.run.manifest;
    let mut levels: Vec<&ProbedLevel> = findings.probes.levels.iter().filter(|level| level.requests > 0).collect();
    let place = manifest.order_by_load();
    levels.sort_by_key(|level| (place(level.level), manifest.engine_index(&level.engine)));
    let section = |engines: &[&ProbedLevel]| {
        let columns = engines.iter().map(|level| StageColumn {
            heading: &level.engine,
            stages: &level.stages,
            requests: level.requests,
            figures: level_figures(level),
        });
        let title = format!("Inside the engines ({}), for the mean request", manifest.label(engines[0].level));
        Section::new(title, tables(findings, engines[0].level, &columns.collect::<Vec<_>>()))
    };
    levels.chunk_by(|a, b| a.level == b.level).map(section).collect()
}

fn level_figures(level: &ProbedLevel) -> Vec<(&'static str, Option<String>)> {
    let prompts = level.prompt_tokens;
    vec![
        ("Requests followed", Some(count(level.requests))),
        ("  deferred for a slot", Some(count(level.deferred_requests))),
        ("  refused KV room", Some(count(level.kv_failed_requests))),
        ("Preemptions", Some(count(level.preemptions))),
        ("Requests in its batch", level.mean_batch().map(figure)),
        ("  at most", Some(count(level.largest_batch))),
        ("Cached at lookup", (prompts > 0).then(|| percent(level.cached_tokens as f64 / prompts as f64))),
    ]
}
