//! The KV cache over time, above the requests that filled it.

use super::{Block, Section, Source};
use crate::engines::kind::Metric;
use crate::findings::{PassFlow, RequestFlow, gauges, outcome_name};
use crate::report::chart::{Axis, Chart, Request, Waterfall};
use crate::tables::{PassRow, RequestRow};
use crate::text::{count, counted};
use crate::time::Nanos;

const MOST_REQUESTS: usize = 80;
const MOST_READINGS: usize = 200;

/// A pause is marked when it is this many times the level's usual gap, and long enough for a reader to notice.
const STALL_GAPS: f64 = 10.0;
const SHORTEST_STALL: Nanos = Nanos::millis(100);

pub fn section(source: Source) -> Section {
    let level = source.findings.results.iter().max_by_key(|result| result.peak_in_flight).map(|result| result.level);
    let blocks = level.and_then(|level| Block::charts(waterfalls(source, level)));
    Section { id: "kv", topic: "KV cache", title: "How full was the KV cache?", blocks: Vec::from_iter(blocks) }
}

/// One for each engine, of its first repeat, all on the same time axis.
fn waterfalls(source: Source, level: u32) -> Vec<Chart> {
    let first_pass = |engine: &str| {
        let passes = source.run.passes.iter().zip(&source.findings.pass_flows);
        passes.filter(|(pass, _)| pass.level == level && *pass.engine == *engine).min_by_key(|(pass, _)| pass.repeat)
    };
    let passes: Vec<_> = source.run.manifest.engines.iter().filter_map(|engine| first_pass(&engine.name)).collect();
    let longest = passes.iter().map(|(pass, _)| (pass.end_ns - pass.start_ns).as_secs()).fold(0.0, f64::max);
    passes.into_iter().filter_map(|(pass, flow)| waterfall(source, pass, flow, longest)).collect()
}

fn waterfall(source: Source, pass: &PassRow, flow: &PassFlow, seconds: f64) -> Option<Chart> {
    let result = source.findings.result(&pass.engine, pass.level)?;
    let (first, rows) = source.run.requests_of(pass);
    let usual_gap = result.event_gap_ms.as_ref().map_or(0.0, |gaps| gaps.p50.value);
    let stall = Nanos::from_secs(usual_gap * STALL_GAPS / 1e3).max(SHORTEST_STALL);
    let all =
        rows.iter().zip(&source.findings.request_flows[first..]).map(|(row, flow)| request(pass, row, flow, stall));
    let requests = chosen(all.collect());
    let heading = match requests.len() {
        shown if shown < rows.len() => format!("{shown} of {} requests, troubled ones first", count(rows.len())),
        shown => counted(shown, "request"),
    };
    let (gauge, readings, capacity, basis) = gauge(source, pass, flow);
    let caption = format!("{basis} A stall is a request's longest pause, if over {stall}; it does not show the cause.");
    let time = Axis::until("Time", "s", seconds);
    let drawing =
        Waterfall { ink: source.ink(&pass.engine), time, gauge, readings, capacity, heading, requests }.draw();
    let name = format!("kv-{}-{}", pass.level, source.place(&pass.engine)?);
    Some(Chart::new(&name, format!("{} at {}", pass.engine, result.label), caption, drawing))
}

/// The engine's own gauge where it has one, and otherwise what its open requests must hold.
fn gauge(source: Source, pass: &PassRow, flow: &PassFlow) -> (Axis, Vec<(f64, f64)>, Option<f64>, &'static str) {
    let percent = |name: &str, readings: &[(f64, f64)]| {
        Axis::until(name, "%", readings.iter().map(|(_, share)| *share).fold(100.0, f64::max))
    };
    let scraped = gauges::series(source.run, &pass.engine, Metric::KvUsage, pass.start_ns..=pass.end_ns);
    if scraped.len() > 1 {
        let highest = |points: &[gauges::Point]| {
            (
                (points[0].time - pass.start_ns).as_secs(),
                points.iter().map(|point| 100.0 * point.value).fold(0.0, f64::max),
            )
        };
        let readings: Vec<_> = scraped.chunks(scraped.len().div_ceil(MOST_READINGS)).map(highest).collect();
        return (percent("KV use", &readings), readings, Some(100.0), "KV use is the engine's own gauge.");
    }
    let held =
        (0..).zip(&flow.held_tokens).map(|(point, held)| (flow.step.as_secs() * f64::from(point), held.max(0.0)));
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

fn request(pass: &PassRow, row: &RequestRow, flow: &RequestFlow, stall: Nanos) -> Request {
    let since = |time: Nanos| (time - pass.start_ns).as_secs();
    let (paused_at, pause) = flow.longest_gap;
    let was_cut = row.is_short() && row.finish_reason.as_deref() == Some("length");
    Request {
        id: row.request_id.to_string(),
        start: since(row.start()),
        first_token: row.first_token_ns.map(since),
        end: since(row.last_seen()),
        stall: (pause > stall).then(|| (since(paused_at), since(paused_at + pause))),
        failed: row.outcome.is_failure() || was_cut,
        ending: if was_cut { "cut short".into() } else { outcome_name(row.outcome).replace('_', " ") },
    }
}

/// Up to half of the rows go to requests that failed or stalled, or more if few went well. Each kind is taken at
/// even steps.
fn chosen(all: Vec<Request>) -> Vec<Request> {
    let (troubled, fine): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|request| request.failed || request.stall.is_some());
    let room = troubled.len().min(MOST_REQUESTS - fine.len().min(MOST_REQUESTS / 2));
    let evenly = |requests: Vec<Request>, most: usize| {
        let all = requests.len();
        let is_taken = move |place: usize| place * most % all < most;
        requests.into_iter().enumerate().filter_map(move |(place, request)| is_taken(place).then_some(request))
    };
    let mut shown: Vec<Request> = evenly(troubled, room).chain(evenly(fine, MOST_REQUESTS - room)).collect();
    shown.sort_by(|a, b| a.start.total_cmp(&b.start));
    shown
}
