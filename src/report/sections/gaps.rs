//! The evidence for a gap: its parts, the mean requests, each engine's step against its batch, and the roofline.

use super::input::ReportInput;
use crate::findings::Findings;
use crate::findings::gaps::{Evidence, Gap, Part, StepTimes, ms_in};
use crate::findings::roofline::Roofline;
use crate::report::chart::{
    self, Axis, Bar, Bars, Chart, Colour, Group, Key, Line, Lines, PlottedValue, Point, Swatch,
};
use crate::report::document::{Block, NONE, Table};
use crate::report::wording::answers::told_gaps;
use crate::report::wording::gaps::part_name;
use crate::report::wording::operators::class_name;
use crate::text::{counted, figure, percent};

const MAX_CHARTS: usize = 4;

/// A part with less of the difference has no row or bar.
pub const MIN_SHARE: f64 = 0.005;

const STAGE_SWATCHES: [(Part, Swatch); 5] = [
    (Part::Waiting, Swatch::Outline),
    (Part::Prefill, Swatch::Solid),
    (Part::OthersPrefill, Swatch::Striped),
    (Part::Decode, Swatch::Medium),
    (Part::Server, Swatch::Dotted),
];

fn plotted(value: f64) -> PlottedValue {
    PlottedValue { value, ..PlottedValue::default() }
}

pub fn blocks(source: ReportInput) -> Vec<Block> {
    let gaps = told_gaps(source.findings);
    let mut charts = Vec::new();
    for (gap, number) in gaps.iter().take(MAX_CHARTS).zip(1..) {
        charts.extend(mean_requests(source, gap, number));
        charts.push(parts(source, gap, number));
    }
    Vec::from_iter(Block::charts(charts))
}

fn mean_requests(source: ReportInput, gap: &Gap, number: usize) -> Option<Chart> {
    let bar = |engine: &str| {
        let times = source.findings.times_of(engine, gap.level)?;
        let split = if gap.evidence >= Evidence::Probes { times.best() } else { &times.by_client };
        let colour = source.colour(engine);
        let part = |(part, swatch)| chart::Part {
            key: Key::new(Colour::Plain, swatch, part_name(part)),
            value: ms_in(&split.stages, part),
        };
        Some(Bar { parts: STAGE_SWATCHES.map(part).into(), ..Bar::new(engine, colour, plotted(split.total_ms)) })
    };
    let groups = vec![Group { name: String::new(), bars: vec![bar(&gap.slower)?, bar(&gap.faster)?] }];
    let bars = Bars { axis: Axis::linear("Mean request", "ms", [gap.slower_ms * 1.1]), groups };
    let title = format!("The mean request: {}", source.label(gap.level));
    Some(Chart::new(&format!("mean-request-{number}"), title, "Shorter is better.", bars.draw()))
}

fn parts(source: ReportInput, gap: &Gap, number: usize) -> Chart {
    let group = |engine: &str, sign: f64| {
        let longer = gap.parts.iter().filter(|part| sign * gap.share_of(part) >= MIN_SHARE);
        let bars = longer.map(|part| Bar::new(part_name(part.name), source.colour(engine), plotted(part.ms.abs())));
        Group { name: format!("Longer on {engine}"), bars: bars.collect() }
    };
    let mut groups = vec![group(&gap.slower, 1.0), group(&gap.faster, -1.0)];
    groups.retain(|group| !group.bars.is_empty());
    let axis = Axis::linear("Difference", "ms", gap.parts.iter().map(|part| part.ms.abs() * 1.1));
    let caption = format!("The parts add up to the {} ms between the mean requests.", figure(gap.difference_ms()));
    let title = format!("The difference: {}", source.label(gap.level));
    Chart::new(&format!("gap-{number}"), title, caption, Bars { axis, groups }.draw())
}

/// A column for each gap that is put into words.
pub fn table(findings: &Findings) -> Table {
    let gaps = told_gaps(findings);
    let gaps = &gaps[..gaps.len().min(MAX_CHARTS)];
    let mut table = Table::titled("How much longer the slower engine's mean request spends").text(["In"]);
    for gap in gaps {
        let label = findings.run.manifest.label(gap.level);
        table = table.group(&format!("{}, {label}", gap.slower), ["ms", "share"]);
    }
    let mut names: Vec<Part> = Vec::new();
    for gap in gaps.iter().rev() {
        let notable = gap.parts.iter().filter(|part| gap.share_of(part).abs() >= MIN_SHARE);
        names.extend(notable.map(|part| part.name).filter(|name| !names.contains(name)).collect::<Vec<_>>());
    }
    for name in names {
        let cells = gaps.iter().flat_map(|gap| match gap.parts.iter().find(|part| part.name == name) {
            Some(part) => signed(part.ms, gap.share_of(part)),
            None => [NONE.into(), String::new()],
        });
        table.push([part_name(name).to_owned()].into_iter().chain(cells));
    }
    table
}

pub fn signed(ms: f64, share: f64) -> [String; 2] {
    let sign = if ms < 0.0 { "−" } else { "" };
    [format!("{sign}{}", figure(ms.abs())), format!("{sign}{}", percent(share.abs()))]
}

/// For the case with the most batch sizes.
pub fn step_times(source: ReportInput) -> Option<Chart> {
    let all = source.findings.step_times();
    let is_of_speed = |found: &StepTimes| source.speed_levels().any(|level| found.levels.contains(&level));
    let widest =
        all.iter().max_by_key(|found| (is_of_speed(found), found.steps.len())).filter(|found| found.steps.len() > 1)?;
    let is_of_case = |found: &&StepTimes| found.levels.iter().any(|level| widest.levels.contains(level));
    let line = |found: &StepTimes| {
        let curve: Vec<(f64, f64)> = found.steps.iter().map(|step| (step.batch as f64, step.ms)).collect();
        let marked = found.steps.iter().step_by(found.steps.len().div_ceil(32));
        let points = marked.map(|step| Point {
            x: step.batch as f64,
            y: plotted(step.ms),
            label: counted(step.batch, "request"),
            tag: None,
        });
        Line { name: found.engine.clone(), colour: source.colour(&found.engine), points: points.collect(), curve }
    };
    let series: Vec<Line> = all.iter().filter(is_of_case).map(line).collect();
    let curves = || series.iter().flat_map(|line| &line.curve);
    let x = Axis::linear("Requests in the step", "", curves().map(|(batch, _)| *batch));
    let y = Axis::linear("Decode step, median", "ms", curves().map(|(_, ms)| *ms));
    let caption = match widest.evidence {
        Evidence::Probes => "The forward pass of steps without prefill. A flat line batches for free.",
        _ => "The time between tokens while no request was in prefill. A flat line batches for free.",
    };
    Some(Chart::new("step-time", "Step time against batch size", caption, Lines { x, y, series, mark: None }.draw()))
}

pub fn rooflines(source: ReportInput) -> Vec<Block> {
    let place = source.run.manifest.order_by_load();
    let heaviest = |engine: &str| {
        source.findings.rooflines().iter().filter(|found| found.engine == engine).max_by_key(|found| place(found.level))
    };
    let found = source.run.manifest.engines.iter().filter_map(|engine| heaviest(&engine.name)).take(MAX_CHARTS);
    Vec::from_iter(Block::charts(found.zip(1..).filter_map(|(found, number)| roofline(source, found, number))))
}

fn roofline(source: ReportInput, found: &Roofline, number: usize) -> Option<Chart> {
    let (peak, bandwidth) = found.peak_gflop_s.zip(found.peak_gb_s)?;
    let points = found.classes.iter().filter_map(|rate| {
        let name = format!("{}, {}", rate.class, kind_name(rate.prefill));
        Some(Point { x: rate.gflop_s? / rate.gb_s?, y: plotted(rate.gflop_s?), label: name.clone(), tag: Some(name) })
    });
    let points: Vec<Point> = points.collect();
    let ridge = peak / bandwidth;
    let left = points.iter().map(|point| point.x).reduce(f64::min)?.min(ridge) / 3.0;
    let right = points.iter().map(|point| point.x).fold(ridge, f64::max) * 3.0;
    let heights = points.iter().map(|point| point.y.value * 0.7).chain([left * bandwidth, peak * 1.5]);
    let y = Axis::logarithmic("Arithmetic", "GFLOP/s", heights);
    let x = Axis::logarithmic("Intensity", "FLOP/byte", [left, right]);
    let curve = vec![(left, left * bandwidth), (ridge, peak), (right, peak)];
    let series = vec![Line { name: found.engine.clone(), colour: source.colour(&found.engine), points, curve }];
    let caption = format!(
        "The line is the device's limit: {} GB/s where it rises, and {} GFLOP/s where it is flat. A point far below \
         it could be faster on this device.",
        figure(bandwidth),
        figure(peak)
    );
    let title = format!("Roofline: {}, {}", found.engine, source.label_on(&found.engine, found.level));
    Some(Chart::new(&format!("roofline-{number}"), title, caption, Lines { x, y, series, mark: None }.draw()))
}

fn kind_name(prefill: bool) -> &'static str {
    if prefill { "prefill" } else { "decode" }
}

pub fn roofline_table(findings: &Findings) -> Table {
    let mut table = Table::titled("Each class against the device's peaks").text(["Engine", "Load", "Steps", "Class"]);
    table = table.figures(["of their time", "GFLOP/s", "of peak", "GB/s", "of peak"]);
    for found in findings.rooflines() {
        for rate in &found.classes {
            let label = findings.run.manifest.label(found.level);
            let names =
                [found.engine.clone(), label, kind_name(rate.prefill).into(), class_name(rate.operator_class).into()];
            let against = |rate: Option<f64>, peak: Option<f64>| {
                [rate.map(figure), rate.zip(peak).map(|(rate, peak)| percent(rate / peak))]
                    .map(|cell| cell.unwrap_or_else(|| NONE.into()))
            };
            let rates = [against(rate.gflop_s, found.peak_gflop_s), against(rate.gb_s, found.peak_gb_s)].concat();
            table.push(names.into_iter().chain([percent(rate.share)]).chain(rates));
        }
    }
    table
}
