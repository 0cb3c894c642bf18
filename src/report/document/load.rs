//! Throughput and latency as the load grows.

use super::readings::{self, Levels, median, of_estimate, of_percentile};
use super::{Block, Section, Source};
use crate::findings::{Distribution, LevelResult};
use crate::report::chart::{Axis, Chart, Lines, Point, Reading};
use crate::text::figure;

pub fn section(source: Source) -> Section {
    let levels = Levels { source, results: source.findings.results.iter().collect() };
    let title = if levels.is_sweep() { "What happens as the load grows?" } else { "How fast is each engine?" };
    Section { id: "speed", topic: "Speed", title, blocks: Vec::from_iter(Block::charts(charts(&levels))) }
}

fn total(result: &LevelResult) -> Option<Reading> {
    result.output_tokens_per_s.as_ref().map(of_estimate)
}

fn p90(distribution: Option<&Distribution>) -> Option<Reading> {
    distribution.map(|distribution| of_percentile(distribution, distribution.p90))
}

fn charts(levels: &Levels) -> Vec<Chart> {
    let chart = |name: &str, title: &str, caption: &str, drawing| Some(Chart::new(name, title, caption, drawing?));
    let charts = [
        chart(
            "throughput",
            "Total throughput",
            "Higher is better. Tokens of failed requests do not count.",
            levels.draw("Output", "tokens/s", total),
        ),
        trade_off(levels),
        chart(
            "ttft-p50",
            "Time to first token, median",
            "Lower is better. It includes any wait in the engine's queue.",
            levels.draw("TTFT p50", "ms", |result| median(result.ttft_ms.as_ref())),
        ),
        chart(
            "ttft-p90",
            "Time to first token, p90",
            "Lower is better. One request in ten waited longer.",
            levels.draw("TTFT p90", "ms", |result| p90(result.ttft_ms.as_ref())),
        ),
        chart(
            "tpot-p50",
            "Time per output token, median",
            "Lower is better. Each answer's mean, after its first token.",
            levels.draw("TPOT p50", "ms", |result| median(result.tpot_ms.as_ref())),
        ),
    ];
    charts.into_iter().flatten().collect()
}

fn trade_off(levels: &Levels) -> Option<Chart> {
    let series = levels.series(|result| {
        Some(Point {
            x: total(result)?.value,
            y: Reading { failed: result.requests.failed, ..median(result.output_tokens_per_s_per_request.as_ref())? },
            label: result.label.clone(),
            tag: readings::load(result).map(figure),
        })
    });
    let points = || series.iter().flat_map(|series| &series.points);
    let x = Axis::linear("Total", "tokens/s", points().map(|point| point.x));
    let y = Axis::linear("Each user, p50", "tokens/s", points().flat_map(|point| point.y.extent()).map(|y| y * 1.08));
    let load = if levels.results.first()?.users.is_some() { "users" } else { "requests a second" };
    let caption = format!("Up and to the right is better. The numbers are {load}.");
    (levels.is_sweep() && !series.is_empty()).then(|| {
        Chart::new(
            "per-user-speed",
            "Each user's speed against the total",
            caption,
            Lines { x, y, series, mark: None }.draw(),
        )
    })
}
