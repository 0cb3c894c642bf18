//! Speculative decoding by level.

use super::input::ReportInput;
use super::readings::{Levels, plain};
use crate::findings::Findings;
use crate::report::chart::Chart;
use crate::report::document::{Block, NONE, Table};
use crate::text::{count, figure, percent};

pub fn blocks(source: ReportInput) -> Vec<Block> {
    let levels = Levels::of(source, source.speed_levels());
    let acceptance =
        levels.draw("Accepted", "%", |result| Some(plain(100.0 * result.speculation.as_ref()?.acceptance_rate?)));
    let step = levels.draw("Tokens a step", "", |result| result.speculation.as_ref()?.tokens_per_step.map(plain));
    let charts = [
        acceptance.map(|drawing| {
            Chart::new("acceptance-rate", "Acceptance rate", "Higher is better. It depends on the text.", drawing)
        }),
        step.map(|drawing| {
            let caption = "Without speculation it is 1. A step that checks a draft also takes longer.";
            Chart::new("tokens-per-step", "Tokens a step, for one request", caption, drawing)
        }),
    ];
    Block::charts(charts.into_iter().flatten()).into_iter().collect()
}

pub fn table(findings: &Findings) -> Table {
    let manifest = &findings.run.manifest;
    let place = manifest.order_by_load();
    let mut results: Vec<_> =
        findings.results().iter().filter_map(|result| Some((result, result.speculation.as_ref()?))).collect();
    results.sort_by_key(|(result, _)| place(result.level));
    let rows = results.into_iter().map(|(result, found)| {
        vec![
            manifest.short_label(result.level).unwrap_or(NONE).to_owned(),
            result.engine.clone(),
            count(found.draft_tokens),
            count(found.accepted_tokens),
            found.acceptance_rate.map_or(NONE.into(), percent),
            found.tokens_per_step.map_or(NONE.into(), figure),
        ]
    });
    Table::titled("Speculation")
        .text(["Level", "Engine"])
        .figures(["Draft tokens", "Accepted", "Acceptance rate", "Tokens a step"])
        .with_rows(rows)
}
