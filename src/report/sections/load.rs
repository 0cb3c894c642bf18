//! Throughput and latency as the load grows.

use super::input::ReportInput;
use super::readings::{Levels, of_estimate, of_percentile, p50};
use crate::findings::LevelResult;
use crate::findings::scaling::{EnginePair, Scaling};
use crate::report::chart::{Axis, Chart, Key, Lines, PlottedValue, Point, Swatch};
use crate::report::document::Block;
use crate::text::{clipped, count, figure};

/// Each sweep has its charts. Workloads of a single level share theirs.
pub fn blocks(source: ReportInput) -> Vec<Block> {
    let (sweeps, singles): (Vec<&Scaling>, Vec<_>) =
        source.findings.scaling().iter().partition(|scaling| scaling.levels.len() > 1);
    let singles =
        (!singles.is_empty()).then(|| (None, singles.iter().flat_map(|scaling| scaling.levels.clone()).collect()));
    let sets: Vec<(Option<&Scaling>, Vec<u32>)> =
        sweeps.into_iter().map(|sweep| (Some(sweep), sweep.levels.clone())).chain(singles).collect();
    let mut blocks = Vec::new();
    for (position, (sweep, levels)) in sets.iter().enumerate() {
        let mut charts = charts(&Levels::of(source, levels.iter().copied()), sweep.map_or(&[], |sweep| &sweep.pairs));
        if let Some(sweep) = sweep.filter(|_| sets.len() > 1) {
            let name = source.sweep_name(&sweep.name, &sweep.levels);
            charts.iter_mut().for_each(|chart| chart.title += &format!(": {name}"));
            blocks.push(Block::Heading(name));
        }
        charts.iter_mut().filter(|_| position > 0).for_each(|chart| chart.name += &format!("-{}", position + 1));
        blocks.extend(Block::charts(charts));
    }
    blocks.extend(Block::charts(super::gaps::step_times(source)));
    blocks.extend(per_user_and_total(source).map(Block::Text));
    blocks
}

/// Why the two speeds do not multiply out, with the figures of the level that has the most users.
fn per_user_and_total(source: ReportInput) -> Option<String> {
    let results = Levels::of(source, source.speed_levels()).results;
    let speeds = results
        .iter()
        .filter_map(|result| Some((result, result.users?, result.speed_per_request()?, result.throughput()?)));
    let (result, users, each, total) =
        speeds.filter(|(_, users, ..)| *users > 1).max_by_key(|(_, users, ..)| *users)?;
    Some(format!(
        "The speed per user times the users is not the total. For {} at {}, {} × {} is about {} tokens/s, and the total is {}. \
         The speed per user is a median, and counts only the time in which an answer is being written. The total also \
         counts the time in which users wait for a first token, pause, or have finished, and it leaves out failed requests.",
        result.engine,
        source.label_on(&result.engine, result.level),
        count(users),
        figure(each),
        figure(f64::from(users) * each),
        figure(total),
    ))
}

fn total(result: &LevelResult) -> Option<PlottedValue> {
    result.output_tokens_per_s.as_ref().map(of_estimate)
}

fn charts(levels: &Levels, pairs: &[EnginePair]) -> Vec<Chart> {
    let chart = |name: &str, title: &str, caption: &str, drawing| Some(Chart::new(name, title, caption, drawing?));
    let ttft_p90 = |result: &LevelResult| result.ttft_ms.as_ref().map(|all| of_percentile(all, all.p90));
    let whole = || {
        let drawing = levels.draw("End to end p50", "ms", |result| p50(result.end_to_end_ms.as_ref()));
        chart("end-to-end-p50", "Whole request, median", "Lower is better.", drawing.filter(|_| levels.is_sweep()))
    };
    let charts = [
        chart(
            "throughput",
            "Total throughput",
            "Higher is better. Tokens of failed requests do not count.",
            levels.draw("Output", "tokens/s", total),
        ),
        ratio(levels, pairs).or_else(whole),
        trade_off(levels),
        chart(
            "tpot-p50",
            "Time per output token, median",
            "Lower is better. Each answer's mean, after its first token.",
            levels.draw("TPOT p50", "ms", |result| p50(result.tpot_ms.as_ref())),
        ),
        chart(
            "ttft-p50",
            "Time to first token, median",
            "Lower is better. It includes any wait in the engine's queue.",
            levels.draw("TTFT p50", "ms", |result| p50(result.ttft_ms.as_ref())),
        ),
        chart(
            "ttft-p90",
            "Time to first token, p90",
            "Lower is better. One request in ten waited longer.",
            levels.draw("TTFT p90", "ms", ttft_p90),
        ),
    ];
    charts.into_iter().flatten().collect()
}

/// Engines that keep up with an open loop all have its throughput, so there the ratio is of their times.
fn ratio(levels: &Levels, pairs: &[EnginePair]) -> Option<Chart> {
    let baseline = &pairs.first()?.baseline;
    let by_latency = pairs.iter().flat_map(|pair| &pair.points).any(|point| point.contest.by_latency);
    let series = levels.series(|result| {
        let point = pairs
            .iter()
            .find(|pair| pair.engine == result.engine)?
            .points
            .iter()
            .find(|point| point.level == result.level)?;
        let ratio =
            if by_latency { &point.contest.end_to_end_ratio } else { &point.contest.throughput_ratio }.as_ref()?;
        let failed = result.requests.failed + levels.source.findings.result(baseline, result.level)?.requests.failed;
        Some(Point {
            x: result.load()?,
            y: PlottedValue { failed, ..of_estimate(ratio) },
            label: levels.source.label_on(&result.engine, result.level),
            tag: None,
        })
    });
    let (what, side) = if by_latency { ("End-to-end time", "Below") } else { ("Throughput", "Above") };
    let y = Axis::ratio("Ratio", series.iter().flat_map(|series| &series.points).flat_map(|point| point.y.extent()));
    let caption = format!("{side} the dashed line is faster. An interval that crosses it shows no gap.");
    (!series.is_empty()).then(|| {
        let lines = Lines {
            x: levels.load_axis(),
            y,
            series,
            mark: Some((1.0, Key::new(levels.source.colour(baseline), Swatch::Dashed, clipped(baseline, 40)))),
        };
        Chart::new("ratio", format!("{what} relative to {baseline}"), caption, lines.draw())
    })
}

fn trade_off(levels: &Levels) -> Option<Chart> {
    let series = levels.series(|result| {
        Some(Point {
            x: total(result)?.value,
            y: PlottedValue { failed: result.requests.failed, ..p50(result.output_tokens_per_s_per_request.as_ref())? },
            label: levels.source.label_on(&result.engine, result.level),
            tag: result.load().map(figure),
        })
    });
    let points = || series.iter().flat_map(|series| &series.points);
    let x = Axis::linear("Total", "tokens/s", points().map(|point| point.x));
    let y = Axis::linear("Each user, p50", "tokens/s", points().flat_map(|point| point.y.extent()).map(|y| y * 1.08));
    let load = match levels.results.first()? {
        first if first.users.is_some() => "users",
        first if first.speed.is_some() => "replay speeds",
        _ => "requests a second",
    };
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
