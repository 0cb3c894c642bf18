//! The charts of what only some runs measure: depth, cold start, settings and capacity.

use super::input::ReportInput;
use super::readings::{Levels, of_estimate, plain};
use crate::findings::Findings;
use crate::findings::cold_start::{ColdStart, TtftSplit};
use crate::findings::depth::{Depth, MeanAndSd};
use crate::findings::ranking::Ranking;
use crate::findings::sweep::Sweep;
use crate::findings::{Basis, LevelResult};
use crate::report::chart::{Axis, Bar, Bars, Chart, Group, Key, Lines, Part, PlottedValue, Point, Swatch};
use crate::report::document::Block;
use crate::report::wording::answers::winning_commands;
use crate::text::{count, counted, figure};

/// Of the first prompt length, answer length and number of users. The table has the others.
pub fn depth(source: ReportInput) -> Vec<Block> {
    let Some(first) = source.findings.depth().first() else { return Vec::new() };
    let shape = |depth: &Depth| (depth.users, depth.prompt_tokens, depth.output_tokens);
    let mut depths: Vec<&Depth> = source.findings.depth().iter().filter(|depth| shape(depth) == shape(first)).collect();
    depths.sort_by_key(|depth| (depth.depth_tokens, depth.level));
    let levels = Levels::of(source, depths.chunk_by(|a, b| a.level == b.level).map(|level| level[0].level));
    let chart = |name: &str, title: String, of: fn(&Depth) -> Option<MeanAndSd>| {
        let series = levels.series(|result| {
            let depth = depths.iter().find(|depth| depth.engine == result.engine && depth.level == result.level)?;
            let MeanAndSd { mean, sd, n } = of(depth)?;
            let basis = counted(n, "request") + &sd.map_or(String::new(), |sd| format!(", sd {}", figure(sd)));
            let y = PlottedValue { basis, failed: result.requests.failed, ..plain(mean) };
            Some(Point {
                x: depth.depth_tokens.into(),
                y,
                label: format!("depth {}", count(depth.depth_tokens)),
                tag: None,
            })
        });
        let points = || series.iter().flat_map(|series| &series.points);
        let x = Axis::of_steps("Context already cached", "tokens", points().map(|point| point.x));
        let y = Axis::linear("Speed", "tokens/s", points().map(|point| point.y.value));
        let has_line = series.iter().any(|series| series.points.len() > 1);
        has_line.then(|| Chart::new(name, title, "Higher is better.", Lines { x, y, series, mark: None }.draw()))
    };
    let charts = [
        chart("depth-prompt", format!("Reading {} more prompt tokens", count(first.prompt_tokens)), |depth| {
            depth.prompt_tokens_per_s
        }),
        chart("depth-output", format!("Writing {}", counted(first.output_tokens, "token")), |depth| {
            depth.output_tokens_per_s
        }),
    ];
    Vec::from_iter(Block::charts(charts.into_iter().flatten()))
}

fn bars(name: &str, unit: &str, mut groups: Vec<Group>) -> Option<Bars> {
    groups.retain(|group| !group.bars.is_empty());
    let axis =
        Axis::linear(name, unit, groups.iter().flat_map(|group| &group.bars).flat_map(|bar| bar.reading.extent()));
    (!groups.is_empty()).then_some(Bars { axis, groups })
}

pub fn cold_start(source: ReportInput) -> Vec<Block> {
    let starts = source.findings.cold_start();
    let group = |name: &str, bar: &dyn Fn(&ColdStart) -> Option<Bar>| Group {
        name: name.into(),
        bars: starts.iter().filter_map(bar).collect(),
    };
    let whole = |start: &ColdStart, value: Option<f64>| {
        Some(Bar::new(&start.engine, source.colour(&start.engine), plain(value?)))
    };
    let split = |start: &ColdStart, split: TtftSplit| {
        let part = |swatch, label: &str, value: Option<f64>| {
            Some(Part { key: Key::new(source.colour(&start.engine), swatch, label), value: value? })
        };
        let parts = part(Swatch::Striped, "loading and waiting", split.load_ms).zip(part(
            Swatch::Solid,
            "prefill",
            split.prefill_ms,
        ));
        Some(Bar {
            parts: parts.map_or(Vec::new(), |(load, prefill)| vec![load, prefill]),
            ..whole(start, split.ttft_ms)?
        })
    };
    let launches = vec![
        group("First launch", &|start| whole(start, start.ready_s)),
        group("Later launches", &|start| whole(start, start.ready_again_s)),
    ];
    let requests = vec![
        group("First request", &|start| split(start, start.first_request)),
        group("Next requests", &|start| split(start, start.next_requests)),
    ];
    let caption = match starts.iter().all(|start| start.split_basis == Basis::Measured) {
        true => "Lower is better.",
        false => "Lower is better. The split is estimated where an engine does not report its prefill.",
    };
    let charts = [
        bars("Time", "s", launches)
            .map(|bars| Chart::new("launch", "From launch to ready", "Lower is better.", bars.draw())),
        bars("TTFT", "ms", requests)
            .map(|bars| Chart::new("first-request", "The first request against the next", caption, bars.draw())),
    ];
    Vec::from_iter(Block::charts(charts.into_iter().flatten()))
}

pub fn ranking(source: ReportInput) -> Vec<Block> {
    let group = |ranking: &Ranking| {
        let bars = ranking.entries.iter().enumerate().filter_map(|(position, entry)| {
            let reading = if position == 0 { plain(1.0) } else { of_estimate(entry.relative_speed.as_ref()?) };
            let label = format!("{}×, rank {}", figure(reading.value), entry.rank);
            Some(Bar { label, ..Bar::new(&entry.engine, source.colour(&entry.engine), reading) })
        });
        Group { name: ranking.name.clone(), bars: bars.collect() }
    };
    let bars = bars("Speed", "×", source.findings.ranking().iter().map(group).collect());
    let caption = "Over all levels. Those that the data cannot tell apart share a rank.";
    let chart = bars.map(|bars| Chart::new("ranking", "Speed relative to the first in rank", caption, bars.draw()));
    winners(source.findings).into_iter().chain(Block::charts(chart)).collect()
}

/// The command line of each ranking's first entry.
pub fn winners(findings: &Findings) -> Vec<Block> {
    let blocks = |(introduction, command)| [Block::Text(introduction), Block::Verbatim(command)];
    winning_commands(findings).into_iter().flat_map(blocks).collect()
}

pub fn capacity(source: ReportInput) -> Vec<Block> {
    let sweeps = Sweep::all(source.run, source.findings.results());
    let charts = sweeps.iter().filter(|sweep| sweep.first.slo.is_some()).flat_map(|sweep| {
        let levels = Levels::of(source, sweep.levels.iter().copied());
        let good = |result: &LevelResult| Some(plain(100.0 * result.slo.as_ref()?.good_share?));
        let goodput = |result: &LevelResult| result.slo.as_ref()?.goodput_requests_per_s.map(plain);
        let charts = [
            ("slo-share", "Requests within every limit", levels.draw("Good requests", "%", good)),
            ("slo-goodput", "Goodput", levels.draw("Good requests", "requests/s", goodput)),
        ];
        charts.into_iter().filter_map(move |(name, title, drawing)| {
            let name = format!("{name}-{}", sweep.levels.first()?);
            Some(Chart::new(
                &name,
                format!("{title}: {}", source.sweep_name(&sweep.name(), &sweep.levels)),
                "Higher is better. A failed request meets no limit.",
                drawing?,
            ))
        })
    });
    Vec::from_iter(Block::charts(charts))
}
