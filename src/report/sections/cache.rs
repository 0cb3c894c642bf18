//! The KV cache over time, above the requests that filled it.

use std::collections::HashMap;

use super::input::ReportInput;
use super::readings::{Levels, plain};
use crate::findings::Basis;
use crate::findings::exhaustion::{self, Behaviour, Exhaustion, Incident};
use crate::findings::pass_series::PassSeries;
use crate::findings::sweep::Sweep;
use crate::model::{LevelRole, Metric, MetricReading, PassRow, RequestRow};
use crate::report::chart::{Axis, Chart, StallSpan, Waterfall, WaterfallRow};
use crate::report::document::Block;
use crate::report::wording::explanation::quoted_error;
use crate::report::wording::pools;
use crate::text::{count, counted};
use crate::time::Nanos;

const MAX_CASES: usize = 3;
const MAX_REQUESTS: usize = 80;
const MAX_READINGS: usize = 200;

/// With fewer readings of its own gauge in a pass, an engine's KV use is derived.
const MIN_READINGS: usize = 4;

/// A reader would not notice a shorter one.
const MIN_STALL: Nanos = Nanos::millis(100);

/// For a run in which everything fitted.
pub fn at_heaviest_load(source: ReportInput) -> Vec<Block> {
    let results = Levels::of(source, source.speed_levels()).results;
    let heaviest = results.into_iter().max_by_key(|result| result.peak_in_flight);
    Vec::from_iter(heaviest.and_then(|result| Block::charts(waterfalls(source, result.level))))
}

/// For each sweep that was meant to fill the cache, or else each that did: KV use over time at the heaviest level that
/// ran out, and then the goodput of all its levels.
pub fn exhaustion(source: ReportInput) -> Vec<Block> {
    let at = |level: u32| source.findings.kv_exhaustion().iter().filter(move |found| found.level == level);
    let (mut blocks, mut cliffs) = (Vec::new(), Vec::new());
    let mut sweeps = Sweep::all(source.run, source.findings.results());
    if sweeps.iter().any(|sweep| sweep.role == LevelRole::Overload) {
        sweeps.retain(|sweep| sweep.role == LevelRole::Overload);
    }
    let shown = sweeps.iter().filter_map(|sweep| {
        let weight = |level: &u32| at(*level).map(|found| !found.behaviour.is_empty()).max();
        Some((sweep, sweep.levels.iter().copied().filter(|level| weight(level).is_some()).max_by_key(weight)?))
    });
    for (sweep, level) in shown.take(MAX_CASES) {
        blocks.extend(Block::charts(waterfalls(source, level)));
        let levels = Levels::of(source, sweep.levels.iter().copied());
        let goodput = levels.draw("Whole answers", "tokens/s", |result| {
            found(source, &result.engine, result.level)?.goodput_tokens_per_s.map(plain)
        });
        let title = format!("The cliff: {}", source.sweep_name(&sweep.name(), &sweep.levels));
        let caption = "Only the tokens of complete answers count.";
        let goodput = goodput.filter(|_| sweep.role == LevelRole::Overload && sweep.levels.len() > 2);
        cliffs.extend(goodput.map(|drawing| Chart::new(&format!("kv-goodput-{level}"), title, caption, drawing)));
    }
    blocks.extend(Block::charts(cliffs));
    blocks
}

fn found<'a>(source: ReportInput<'a>, engine: &str, level: u32) -> Option<&'a Exhaustion> {
    source.findings.kv_exhaustion().iter().find(|found| found.engine == engine && found.level == level)
}

/// One for each engine, all of the same repeat and on the same time axis: the first in which any ran out.
fn waterfalls(source: ReportInput, level: u32) -> Vec<Chart> {
    let here = source.findings.kv_exhaustion().iter().filter(|found| found.level == level);
    let repeat = here.flat_map(|found| &found.events).map(|event| event.repeat).min().unwrap_or(0);
    let pass = |engine: &str| {
        let passes = source.run.passes.iter().zip(&source.findings.measurements.tokens.passes);
        passes
            .filter(|(pass, _)| pass.level == level && *pass.engine == *engine)
            .min_by_key(|(pass, _)| pass.repeat.abs_diff(repeat))
    };
    let passes: Vec<_> = source.run.manifest.engines.iter().filter_map(|engine| pass(&engine.name)).collect();
    let longest = passes.iter().map(|(pass, _)| (pass.end_ns - pass.start_ns).as_secs()).fold(0.0, f64::max);
    passes.into_iter().filter_map(|(pass, series)| waterfall(source, pass, series, longest)).collect()
}

fn waterfall(source: ReportInput, pass: &PassRow, series: &PassSeries, seconds: f64) -> Option<Chart> {
    let (first, rows) = source.run.requests_of(pass);
    let mut incidents: HashMap<usize, Vec<&Incident>> = HashMap::new();
    let of_level = found(source, &pass.engine, pass.level).into_iter().flat_map(|found| &found.incidents);
    for incident in of_level.filter(|incident| (first..first + rows.len()).contains(&incident.position)) {
        incidents.entry(incident.position).or_default().push(incident);
    }
    let row_at =
        |index: usize| request(source, pass, first + index, incidents.get(&(first + index)).map_or(&[], Vec::as_slice));
    let mut requests = chosen(rows.len(), row_at);
    let errors = add_errors(&mut requests, rows);
    let (gauge, readings, capacity, basis) = gauge(source, pass, series);
    let mut caption = format!("{basis} Each bar below it is a request.");
    if pools::label_on(source.run, &pass.engine, pass.level).is_some() {
        caption += " The cases ask for different ways to share the cache, and this engine kept its own.";
    }
    if let Some(first) = errors.first() {
        let others = if errors.len() > 1 { " The values list the other errors." } else { "" };
        caption += &format!(" Requests failed with {first}.{others}");
    }
    if capacity.is_some_and(|full| readings.iter().any(|(_, value)| *value > full)) {
        caption += " Shared prefixes and preempted requests count in full, so it can pass 100%.";
    }
    if incidents
        .values()
        .flatten()
        .any(|incident| incident.behaviour == Behaviour::Preempted && incident.basis == Basis::Estimated)
    {
        caption += " The engine counts its preemptions; they are attributed to the longest stalls.";
    }
    let heading = match requests.len() {
        shown if shown < rows.len() => {
            caption += " Requests that failed or stalled are the likelier to be shown.";
            format!("{shown} of {} requests", count(rows.len()))
        }
        shown => counted(shown, "request"),
    };
    let time = Axis::until("Time", "s", seconds);
    let drawing =
        Waterfall { colour: source.colour(&pass.engine), time, gauge, readings, capacity, heading, requests }.draw();
    let name = format!("kv-{}-{}", pass.level, source.run.manifest.engine_index(&pass.engine)?);
    Some(Chart::new(&name, format!("{}: {}", pass.engine, source.label_on(&pass.engine, pass.level)), caption, drawing))
}

/// Adds its error to each shown request that has one, and returns each error once.
fn add_errors(shown: &mut [WaterfallRow], rows: &[RequestRow]) -> Vec<String> {
    let mut failed: HashMap<String, &mut WaterfallRow> =
        shown.iter_mut().filter(|request| request.failed).map(|request| (request.id.clone(), request)).collect();
    let mut errors = Vec::new();
    for row in rows {
        let Some(request) = failed.get_mut(row.request_id.as_str()) else { continue };
        let Some(error) = quoted_error(row) else { continue };
        request.ending += &format!(": {error}");
        if !errors.contains(&error) {
            errors.push(error);
        }
    }
    errors
}

/// The engine's own gauge where it has one, and otherwise what its open requests must hold.
fn gauge(
    source: ReportInput,
    pass: &PassRow,
    series: &PassSeries,
) -> (Axis, Vec<(f64, f64)>, Option<f64>, &'static str) {
    let percent = |name: &str, readings: &[(f64, f64)]| {
        Axis::until(name, "%", readings.iter().map(|(_, share)| *share).fold(100.0, f64::max))
    };
    let scraped = source.run.metrics.series(&pass.engine, Metric::KvUsage, pass.start_ns..=pass.end_ns);
    if scraped.len() >= MIN_READINGS {
        let highest = |points: &[MetricReading]| {
            (
                (points[0].time - pass.start_ns).as_secs(),
                points.iter().map(|point| 100.0 * point.value).fold(0.0, f64::max),
            )
        };
        let readings: Vec<_> = scraped.chunks(scraped.len().div_ceil(MAX_READINGS)).map(highest).collect();
        return (percent("KV use", &readings), readings, Some(100.0), "KV use is the engine's own gauge.");
    }
    let held =
        (0..).zip(&series.held_tokens).map(|(point, held)| (series.step.as_secs() * f64::from(point), held.max(0.0)));
    let basis = "KV use is derived from the tokens of the running requests.";
    match pass.kv_tokens.filter(|capacity| *capacity > 0) {
        Some(capacity) => {
            let readings: Vec<_> = held.map(|(time, held)| (time, 100.0 * held / capacity as f64)).collect();
            (percent("KV use, derived", &readings), readings, Some(100.0), basis)
        }
        None => {
            (Axis::linear("KV use, derived", "tokens", held.clone().map(|(_, held)| held)), held.collect(), None, basis)
        }
    }
}

fn request(source: ReportInput, pass: &PassRow, position: usize, incidents: &[&Incident]) -> WaterfallRow {
    let (row, since) = (&source.run.requests[position], |time: Nanos| (time - pass.start_ns).as_secs());
    let span = |incident: &Incident, is_preemption| StallSpan {
        from: since(incident.from),
        to: since(incident.until),
        is_preemption,
    };
    let preemption = incidents
        .iter()
        .find(|incident| incident.behaviour == Behaviour::Preempted)
        .map(|incident| span(incident, true));
    let stall = exhaustion::stall(position, row, &source.findings.measurements.tokens.requests[position]);
    let was_cut = incidents.iter().any(|incident| incident.behaviour == Behaviour::Cut);
    let outcome = (!was_cut).then(|| row.outcome.name().replace('_', " "));
    WaterfallRow {
        id: row.request_id.to_string(),
        start: since(row.start()),
        first_token: row.first_token_ns.map(since),
        end: since(row.last_seen()),
        stall: preemption.or(stall
            .filter(|incident| incident.until - incident.from > MIN_STALL)
            .map(|incident| span(&incident, false))),
        failed: row.outcome.is_failure() || was_cut,
        ending: incidents
            .iter()
            .map(|incident| incident.behaviour.name().to_owned())
            .chain(outcome)
            .collect::<Vec<_>>()
            .join(", "),
    }
}

/// Up to half of the rows go to requests that failed or stalled, or more if few went well. Each kind is taken at
/// even steps. A pass may have millions, so only the chosen rows are kept.
fn chosen(count: usize, row_at: impl Fn(usize) -> WaterfallRow) -> Vec<WaterfallRow> {
    let is_troubled = |request: WaterfallRow| request.failed || request.stall.is_some();
    let (troubled, fine): (Vec<usize>, Vec<usize>) = (0..count).partition(|index| is_troubled(row_at(*index)));
    let room = troubled.len().min(MAX_REQUESTS - fine.len().min(MAX_REQUESTS / 2));
    let evenly = |indexes: Vec<usize>, most: usize| {
        let all = indexes.len();
        let is_taken = move |position: usize| position * most % all < most;
        indexes.into_iter().enumerate().filter_map(move |(position, index)| is_taken(position).then_some(index))
    };
    let mut shown: Vec<WaterfallRow> =
        evenly(troubled, room).chain(evenly(fine, MAX_REQUESTS - room)).map(row_at).collect();
    shown.sort_by(|a, b| a.start.total_cmp(&b.start));
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waterfall_keeps_rare_failures_and_spans_the_whole_pass() {
        for (every, failures) in [(500, 2), (2, 40), (1, 80)] {
            let request = |position: u32| WaterfallRow {
                id: String::new(),
                start: position.into(),
                first_token: None,
                end: position.into(),
                stall: None,
                failed: position % every == every - 1,
                ending: String::new(),
            };
            let shown = chosen(1000, |index| request(index as u32));
            assert_eq!((shown.len(), shown.iter().filter(|request| request.failed).count()), (80, failures));
            assert!(shown[0].start < 25.0 && shown[79].start > 975.0);
        }
    }
}
