//! The tables and charts of a predicted run.

use super::input::ReportInput;
use crate::findings::Findings;
use crate::model::{Figure, FitRecord, FleetSize, Forecast, Predicted, Prediction, Variation};
use crate::report::chart::{Axis, Bar, Bars, Chart, Colour, Group, Key, Line, Lines, PlottedValue, Point, Swatch};
use crate::report::document::{Block, NONE, Table};
use crate::report::wording::answers::replica_interval;
use crate::report::wording::prediction::{self as words, figure_name};
use crate::text::{count, counted, figure, listed, percent};

const SHOWN: [Figure; 4] = [Figure::OutputTokensPerS, Figure::TtftMeanMs, Figure::TtftP99Ms, Figure::TpotMeanMs];

const INTERVALS: &str = "Predicted, with the further end of each interval.";
const UNSEEN: &str = "Unseen is the share of the engine's time in batches unlike the source's.";

/// A forecast, with what was changed for it.
type Varied<'a> = (Option<&'a Variation>, &'a Forecast);

/// A forecast, with its place on the horizontal axis and its label.
type CurvePoint<'a> = (f64, String, &'a Forecast);

fn prediction(findings: &Findings) -> Option<&Prediction> {
    findings.run.manifest.prediction.as_ref()
}

/// "120 ±9%", by the further end of the interval. One that is wider than the figure is given by its ends.
fn with_margin(predicted: &Predicted) -> String {
    let (low, high) = predicted.interval;
    let further = (high - predicted.value).max(predicted.value - low) / predicted.value;
    match further {
        ..1.0 => format!("{} ±{:.0}%", figure(predicted.value), (100.0 * further).ceil()),
        _ if further.is_finite() => format!("{} to {}", figure(low), figure(high)),
        _ => figure(predicted.value),
    }
}

fn forecast_table(first_columns: [&str; 2], rows: impl Iterator<Item = ([String; 2], Forecast)>) -> Table {
    let table = Table::titled("").text(first_columns).figures(SHOWN.map(figure_name));
    let table = table.figures(["Cached", "Lost", "In SLO", "Unseen"]);
    let row = |(names, forecast): ([String; 2], Forecast)| {
        let figures = SHOWN.map(|which| forecast.figures.get(&which).map(with_margin));
        let lost = forecast.lost_share();
        let notable = |share: Option<f64>| share.filter(|share| *share >= 0.005);
        let shares = [
            notable(forecast.cached_share),
            Some(lost).filter(|lost| *lost > 0.0),
            forecast.good_share,
            notable(Some(forecast.unseen_share)),
        ];
        let cells = figures.into_iter().chain(shares.map(|share| share.map(percent)));
        names.into_iter().chain(cells.map(|cell| cell.unwrap_or_else(|| NONE.into()))).collect()
    };
    let table = table.with_rows(rows.map(row)).without_empty_columns();
    let has_unseen = table.columns.last().is_some_and(|column| column.name == "Unseen");
    table.with_note(if has_unseen { format!("{INTERVALS} {UNSEEN}") } else { INTERVALS.into() })
}

pub fn levels_table(findings: &Findings) -> Table {
    let manifest = &findings.run.manifest;
    let place = manifest.order_by_load();
    let mut levels: Vec<_> = prediction(findings).into_iter().flat_map(|prediction| &prediction.levels).collect();
    levels.sort_by_key(|level| place(level.level));
    let rows =
        levels.into_iter().map(|level| ([manifest.label(level.level), level.engine.clone()], level.forecast.clone()));
    forecast_table(["Load", "Engine"], rows)
}

/// For each engine, the level itself and then its variations.
fn variations(prediction: &Prediction) -> Vec<(&str, Vec<Varied<'_>>)> {
    let mut all = Vec::new();
    for found in &prediction.what_ifs {
        let base = prediction.forecast(&found.engine, found.level).map(|base| (None, base));
        let changes = found.changes.iter().map(|(variation, forecast)| (Some(variation), forecast));
        all.push((&*found.engine, base.into_iter().chain(changes).collect()));
    }
    all
}

fn variation_name((variation, forecast): Varied) -> String {
    variation.map_or("no change".into(), |variation| words::variation(variation, forecast))
}

pub fn what_if_table(findings: &Findings) -> Table {
    let all = prediction(findings).map(variations).unwrap_or_default();
    let rows = all.iter().flat_map(|(engine, rows)| {
        rows.iter().map(|row| ([(*engine).to_owned(), variation_name(*row)], row.1.clone()))
    });
    forecast_table(["Engine", "With"], rows)
}

pub fn replicas_table(findings: &Findings) -> Table {
    let mut table = Table::titled("").text(["Engine", "Routing"]).figures([
        "Replicas",
        "Interval",
        "Cached",
        "Cost of a million output tokens",
    ]);
    for fleet in prediction(findings).into_iter().flat_map(|prediction| &prediction.fleets) {
        for size in &fleet.routings {
            let cells = [
                Some(size.replicas.map_or("none is enough".into(), count)),
                replica_interval(size),
                size.cached_share.map(percent),
                size.cost_per_million_output_tokens.map(figure),
            ];
            let names = [fleet.engine.clone(), size.routing.name().into()];
            table.push(names.into_iter().chain(cells.map(|cell| cell.unwrap_or_else(|| NONE.into()))));
        }
    }
    table.without_empty_columns()
}

fn plotted(predicted: &Predicted, forecast: &Forecast) -> PlottedValue {
    PlottedValue {
        value: predicted.value,
        interval: Some(predicted.interval),
        failed: forecast.failed + forecast.cut,
        ..PlottedValue::default()
    }
}

/// A chart for each figure, with a line for each engine.
fn curves(
    source: ReportInput,
    name: &str,
    x: (&str, &str),
    figures: &[Figure],
    lines: &[(&str, Vec<CurvePoint>)],
) -> Vec<Chart> {
    let chart = |(which, number): (&Figure, usize)| {
        let line = |(engine, points): &(&str, Vec<CurvePoint>)| {
            let point = |(x, label, forecast): &CurvePoint| {
                Some(Point {
                    x: *x,
                    y: plotted(forecast.figures.get(which)?, forecast),
                    label: label.clone(),
                    tag: None,
                })
            };
            Line {
                name: (*engine).into(),
                colour: source.colour(engine),
                points: points.iter().filter_map(point).collect(),
                curve: Vec::new(),
            }
        };
        let series: Vec<Line> = lines.iter().map(line).collect();
        let points = || series.iter().flat_map(|line| &line.points);
        points().nth(1)?;
        let axes = (
            Axis::linear(x.0, x.1, points().map(|point| point.x)),
            Axis::linear(figure_name(*which), "", points().flat_map(|point| point.y.extent())),
        );
        let title = format!("{} against {}", figure_name(*which), x.0.replace("Load", "load"));
        Some(Chart::new(
            &format!("{name}-{number}"),
            title,
            "Predicted, with intervals.",
            Lines { x: axes.0, y: axes.1, series, mark: None }.draw(),
        ))
    };
    figures.iter().zip(1..).filter_map(chart).collect()
}

pub fn what_if(source: ReportInput) -> Vec<Block> {
    let all = prediction(source.findings).map(variations).unwrap_or_default();
    let mut by_load = Vec::new();
    for (engine, rows) in &all {
        let factor = |variation: Option<&Variation>| match variation {
            None => Some(1.0),
            Some(Variation::Load(factor, _)) => Some(*factor),
            Some(_) => None,
        };
        let mut points: Vec<_> =
            rows.iter().filter_map(|row| Some((factor(row.0)?, variation_name(*row), row.1))).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        by_load.push((*engine, points));
    }
    let mut charts =
        curves(source, "what-if-load", ("Load", "×"), &[Figure::OutputTokensPerS, Figure::TtftP99Ms], &by_load);
    for (which, number) in [Figure::OutputTokensPerS, Figure::TtftP99Ms].into_iter().zip(1..) {
        let group = |(engine, rows): &(&str, Vec<Varied>)| {
            let of_settings = rows.iter().filter(|(variation, _)| !matches!(variation, Some(Variation::Load(..))));
            let bars = of_settings.filter_map(|row| {
                Some(Bar::new(&variation_name(*row), source.colour(engine), plotted(row.1.figures.get(&which)?, row.1)))
            });
            Group { name: (*engine).into(), bars: bars.collect() }
        };
        let groups: Vec<Group> = all.iter().map(group).filter(|group| group.bars.len() > 1).collect();
        let axis = Axis::linear(
            figure_name(which),
            "",
            groups.iter().flat_map(|group| &group.bars).flat_map(|bar| bar.reading.extent()),
        );
        let title = format!("{} with other settings", figure_name(which));
        charts.extend((!groups.is_empty()).then(|| {
            Chart::new(
                &format!("what-if-settings-{number}"),
                title,
                "Predicted, with intervals.",
                Bars { axis, groups }.draw(),
            )
        }));
    }
    Vec::from_iter(Block::charts(charts))
}

pub fn cliff(source: ReportInput) -> Vec<Block> {
    let mut lines = Vec::new();
    for cliff in prediction(source.findings).into_iter().flat_map(|prediction| &prediction.cliffs) {
        let points = cliff.curve.iter().map(|forecast| {
            let setbacks = listed(words::setbacks(forecast));
            (
                forecast.settings.pool_tokens() as f64,
                if setbacks.is_empty() { "it does not fill".into() } else { setbacks },
                forecast,
            )
        });
        lines.push((&*cliff.engine, points.collect()));
    }
    let figures = [Figure::OutputTokensPerS, Figure::EndToEndMeanMs];
    Vec::from_iter(Block::charts(curves(source, "kv-cliff", ("KV cache", "tokens"), &figures, &lines)))
}

pub fn replicas(source: ReportInput) -> Vec<Block> {
    let mut charts = Vec::new();
    for (fleet, number) in prediction(source.findings).into_iter().flat_map(|prediction| &prediction.fleets).zip(1..) {
        let line = |(position, size): (usize, &FleetSize)| {
            let point = |(replicas, share): &(u32, f64)| Point {
                x: (*replicas).into(),
                y: PlottedValue { value: 100.0 * share, ..PlottedValue::default() },
                label: counted(*replicas, "replica"),
                tag: None,
            };
            // Here colours tell the ways of routing apart, so they are not those of the engines.
            let colour = Colour::Engine(source.run.manifest.engines.len() + position);
            Line {
                name: size.routing.name().into(),
                colour,
                points: size.curve.iter().map(point).collect(),
                curve: Vec::new(),
            }
        };
        let series: Vec<Line> = fleet.routings.iter().enumerate().map(line).collect();
        let x = Axis::linear("Replicas", "", series.iter().flat_map(|line| &line.points).map(|point| point.x));
        let required = source
            .run
            .manifest
            .level(fleet.level)
            .and_then(|level| level.slo.as_ref())
            .map(|slo| 100.0 * slo.attainment);
        let mark = required.map(|share| (share, Key::new(Colour::Plain, Swatch::Dashed, "required for each limit")));
        let lines = Lines { x, y: Axis::linear("Within every limit", "%", [100.0]), series, mark };
        charts.push(Chart::new(
            &format!("replicas-{number}"),
            format!("Requests within the SLO: {}", fleet.engine),
            "Predicted.",
            lines.draw(),
        ));
    }
    Vec::from_iter(Block::charts(charts))
}

pub fn method(source: ReportInput) -> Vec<Block> {
    let Some(prediction) = prediction(source.findings) else { return Vec::new() };
    let name = prediction.source.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let mut blocks = vec![Block::Text(format!(
        "Nothing here was measured. The workload ran against a simulation of each engine's scheduler, with the cost of a \
         step fitted to {name}. An interval holds the figures of an engine that is faster or slower by what the fit leaves open."
    ))];
    blocks.extend(prediction.fits.iter().map(|fit| Block::Text(words::fit(fit))));
    let line = |(position, fit): (usize, &FitRecord)| {
        let point = |(tokens, ms): &(u32, f64)| Point {
            x: (*tokens).into(),
            y: PlottedValue { value: *ms, ..PlottedValue::default() },
            label: counted(*tokens, "token"),
            tag: None,
        };
        let variant = prediction.levels.iter().find(|level| level.fit == position);
        let colour = variant.map_or(Colour::Plain, |level| source.colour(&level.engine));
        Line { name: fit.engine.clone(), colour, points: fit.pass_ms.iter().map(point).collect(), curve: Vec::new() }
    };
    let series: Vec<Line> = prediction.fits.iter().enumerate().map(line).collect();
    let points = || series.iter().flat_map(|line| &line.points);
    let x = Axis::logarithmic("Tokens in the pass", "", points().map(|point| point.x).chain([1.0, 2.0]));
    let y =
        Axis::logarithmic("Forward pass", "ms", points().flat_map(|point| [point.y.value * 0.8, point.y.value * 1.25]));
    let caption = "As fitted. Attention, sampling and the server's work for each request come on top.";
    blocks.extend(Block::charts([Chart::new(
        "step-cost",
        "The cost of a forward pass",
        caption,
        Lines { x, y, series, mark: None }.draw(),
    )]));
    blocks
}
