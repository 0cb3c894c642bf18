//! The whole distribution of each latency, of which a percentile is one point.

use super::input::ReportInput;
use super::readings::{Levels, of_percentile};
use crate::findings::{Distribution, LevelResult};
use crate::model::load_name;
use crate::report::chart::{Axis, Chart, Line, Lines, PlottedValue, Point};
use crate::report::document::Block;

/// Besides the last, which is always shown.
const MAX_LEVELS: usize = 6;

type LatencyChart = (&'static str, &'static str, &'static str, fn(&LevelResult) -> Option<&Distribution>);

const LATENCIES: [LatencyChart; 4] = [
    ("ttft", "TTFT", "Time to first token", |result| result.ttft_ms.as_ref()),
    ("tpot", "TPOT", "Time per output token", |result| result.tpot_ms.as_ref()),
    ("gap", "ITL", "ITL, between the events of a stream", |result| result.event_gap_ms.as_ref()),
    ("end-to-end", "End to end", "Whole request", |result| result.end_to_end_ms.as_ref()),
];

pub fn blocks(source: ReportInput) -> Vec<Block> {
    let mut results = Levels::of(source, source.speed_levels()).results;
    results.retain(|result| result.ttft_ms.is_some());
    let levels: Vec<&[&LevelResult]> = results.chunk_by(|a, b| a.level == b.level).collect();
    let mut blocks = Vec::new();
    if let Some((last, others)) = levels.split_last() {
        let charts = |level: &[&LevelResult]| {
            Block::Charts(LATENCIES.iter().filter_map(|latency| chart(source, level, latency)).collect())
        };
        blocks.push(Block::Text(
            "Each curve runs from the quickest completed request on the left to the slowest on the right. \
             A flat curve means that all took about as long. A rise at its right end is tail latency."
                .into(),
        ));
        blocks.push(charts(last));
        let others = others.iter().step_by(others.len().div_ceil(MAX_LEVELS).max(1));
        blocks.extend(others.map(|level| {
            Block::folded(format!("The same at {}", load_name(&source.label(level[0].level))), vec![charts(level)])
        }));
    }
    blocks
}

fn chart(source: ReportInput, level: &[&LevelResult], (name, short, title, of): &LatencyChart) -> Option<Chart> {
    let series = |result: &&LevelResult| {
        let distribution = of(result)?;
        let marked = [(50.0, distribution.p50), (90.0, distribution.p90), (99.0, distribution.p99)];
        let points = marked.map(|(x, percentile)| {
            let failed = if x == 99.0 { result.requests.failed } else { 0 };
            Point {
                x,
                y: PlottedValue { failed, ..of_percentile(distribution, percentile) },
                label: format!("p{x}"),
                tag: None,
            }
        });
        let curve = (0..).map(f64::from).zip(distribution.curve.iter().copied()).collect();
        Some(Line { name: result.engine.clone(), colour: source.colour(&result.engine), points: points.into(), curve })
    };
    let series: Vec<Line> = level.iter().filter_map(series).collect();
    // The very quickest gap is often microseconds, and would stretch the axis over decades that hold nothing.
    let y = Axis::fitting(
        short,
        "ms",
        series.iter().flat_map(|series| series.curve.iter().skip(2)).map(|(_, value)| *value),
    );
    let (name, title) = (
        format!("{name}-distribution-{}", level[0].level),
        format!("{title} at {}", load_name(&source.label(level[0].level))),
    );
    (!series.is_empty()).then(|| {
        let lines = Lines { x: Axis::linear("Percentile", "%", [100.0]), y, series, mark: None };
        Chart::new(&name, title, "Lower is better. The marks are p50, p90 and p99.", lines.draw())
    })
}
