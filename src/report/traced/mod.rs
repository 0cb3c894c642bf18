//! Requests inside the engines, for a terminal: a trace's paths, a probed run's levels, and one request explained.

mod path;
mod stages;

use anstyle::Style;

use self::stages::Column;
use super::grid::{BOLD, DIM, paragraph, styled};
use super::screen;
use crate::findings::Findings;
use crate::findings::explanation::{Evidence, Explanation};
use crate::findings::traced::ProbedLevel;
use crate::model::{RequestRow, Run};
use crate::text::{count, figure, percent};

/// Each engine's path, and then the engines side by side.
pub fn trace(run: &Run, findings: &Findings) -> String {
    let mut screen = screen::heading(run);
    let mut columns = Vec::new();
    for engine in &run.manifest.engines {
        let Some(explanation) = findings.slowest.iter().find(|explanation| explanation.engine == engine.name) else {
            continue;
        };
        let Some(request) = run.position_of(&explanation.request_id).map(|position| &run.requests[position]) else {
            continue;
        };
        let traced = findings.paths.iter().find(|traced| traced.engine == engine.name);
        screen += &path::render(engine, traced.map(|traced| &traced.path), explanation.evidence);
        columns.push(Column {
            heading: &engine.name,
            stages: &explanation.stages,
            requests: 1,
            figures: about(request, explanation),
        });
    }
    screen
        + &styled(BOLD, "Side by side")
        + "\n"
        + &stages::table(&columns)
        + &stages::legend(&columns)
        + &screen::warnings(run, &findings.warnings)
}

fn about(request: &RequestRow, explanation: &Explanation) -> Vec<(&'static str, Option<String>)> {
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
pub fn levels(run: &Run, findings: &Findings) -> String {
    let mut levels: Vec<&ProbedLevel> = findings.probed.iter().filter(|level| level.requests > 0).collect();
    levels
        .sort_by_key(|level| (level.level, run.manifest.engines.iter().position(|engine| engine.name == level.engine)));
    let columns: Vec<Column> = levels
        .iter()
        .map(|level| Column {
            heading: &level.engine,
            stages: &level.stages,
            requests: level.requests,
            figures: seen(level),
        })
        .collect();
    let (mut screen, mut rest) = (String::new(), &columns[..]);
    for engines in levels.chunk_by(|a, b| a.level == b.level) {
        let label = run.manifest.level(engines[0].level).map_or("", |level| &level.label);
        screen += &format!("\n{}\n", styled(BOLD, &format!("Inside the engines ({label}), for the mean request")));
        screen += &stages::table(rest.split_off(..engines.len()).unwrap_or_default());
    }
    screen + &stages::legend(&columns)
}

fn seen(level: &ProbedLevel) -> Vec<(&'static str, Option<String>)> {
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

pub fn explanation(run: &Run, explanation: &Explanation) -> String {
    let Explanation { engine, request_id, level, stages, sentences, evidence, .. } = explanation;
    let label = run.manifest.level(*level).map_or(String::new(), |level| format!(" ({})", level.label));
    let mut screen = format!("{}\n\n", styled(BOLD, &format!("Request {request_id}, on {engine}{label}")));
    screen.extend(sentences.iter().map(|sentence| paragraph("  ", Style::new(), sentence)));
    let column = [Column { heading: "", stages, requests: 1, figures: Vec::new() }];
    if !stages.stages.is_empty() {
        screen += &format!("\n{}{}", stages::table(&column), stages::legend(&column));
    }
    let source = match evidence {
        Evidence::Probes => "Observed by probes inside the engine.",
        Evidence::Reported => {
            "From the phases that the engine reports, and causes are inferred; `run --probe` observes them."
        }
        Evidence::Client => "From the client's times alone, and causes are inferred; `run --probe` observes them.",
    };
    screen + "\n" + &styled(DIM, source) + "\n"
}
