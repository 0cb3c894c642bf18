//! `timeline.json`: a run as a Chrome trace for Perfetto.
//!
//! tracing-chrome takes no explicit times, counters, flows or second process, so the events are written here.

mod counters;
mod lanes;
mod probed;
mod spans;
mod trace;

use std::io::{self, Write};

use serde_json::json;

use self::trace::{Trace, Track};
use crate::findings::Findings;
use crate::findings::traced::is_trace;
use crate::model::{RequestRow, Run};
use crate::text::count;
use crate::time::Nanos;

pub const FILE: &str = "timeline.json";

/// Perfetto takes about a minute to open half a million slices.
const MAX_TOKEN_SLICES: usize = 150_000;
const MAX_REQUESTS: usize = 20_000;
/// A token takes up to 25 calls.
const MAX_PROBED_TOKENS: usize = 6_000;
const MAX_NEIGHBOURS: usize = 64;

/// Linux process ids end below this, so ours never clash with those of probed processes.
const FIRST_PID: u32 = 5_000_000;

/// What a timeline shows, by places in the run's requests.
pub struct Selection {
    pub requests: Vec<usize>,
    /// Those that show each token.
    pub detailed: Vec<usize>,
    /// Those that show their calls inside the engine.
    pub probed: Vec<usize>,
    pub span: (Nanos, Nanos),
    /// What was left out.
    pub note: Option<String>,
}

impl Selection {
    /// Everything if it fits; otherwise failures first, and then each level's first requests.
    pub fn within_budget(run: &Run) -> Selection {
        let mut order: Vec<(bool, bool, usize, usize)> = Vec::new();
        for pass in &run.passes {
            let (first, requests) = run.requests_of(pass);
            let warmups = requests.iter().take_while(|request| request.due_ns < pass.window_start_ns).count();
            let rank = |(position, request): (usize, &RequestRow)| {
                (!request.outcome.is_failure(), !request.is_measured(), position.abs_diff(warmups), first + position)
            };
            order.extend(requests.iter().enumerate().map(rank));
        }
        order.sort_unstable();
        // A flood of failures must leave room for the requests that went well.
        let failures = order.partition_point(|(is_fine, ..)| !is_fine);
        let first_failures = failures.min(MAX_REQUESTS / 4);
        order[first_failures..].rotate_left(failures - first_failures);
        let order: Vec<usize> = order.into_iter().map(|(.., position)| position).collect();
        // A trace lasts a second or so, and would be lost among the gauges of an engine's start.
        let first = run.passes.iter().map(|pass| pass.start_ns).min().filter(|_| is_trace(run));
        let whole_run = (first.map_or(Nanos(i64::MIN), |first| first - Nanos::millis(100)), Nanos::NEVER);
        Selection::first_of(run, &order, MAX_REQUESTS, whole_run, "failures first, then each level's first requests")
    }

    /// The time of the request at `place`, with the requests that were in its engine meanwhile.
    pub fn around(run: &Run, position: usize) -> Selection {
        let request = &run.requests[position];
        let (start, end) = (request.start(), request.last_seen());
        let shared = |peer: &RequestRow| peer.last_seen().min(end) - peer.start().max(start);
        let mut peers: Vec<&RequestRow> = run.peers_of(request).iter().collect();
        peers.retain(|peer| peer.request_id != request.request_id && shared(peer) > Nanos::ZERO);
        // A prefill holds others up the most.
        let prefills = |peer: &RequestRow| peer.first_token_ns.is_some_and(|first| (start..=end).contains(&first));
        peers.sort_by_key(|peer| std::cmp::Reverse((prefills(peer), shared(peer))));
        let peers = peers.into_iter().filter_map(|peer| run.position_of(&peer.request_id));
        let order: Vec<usize> = std::iter::once(position).chain(peers).collect();
        let mut selection =
            Selection::first_of(run, &order, 1 + MAX_NEIGHBOURS, (start, end), "its closest neighbours");
        let left_out = selection.note.map_or(String::new(), |note| format!("; {note}"));
        selection.note = Some(format!("request {} and its neighbours{left_out}", request.request_id));
        selection
    }

    /// The first `most` of `order`, in as much detail as there is room for.
    fn first_of(run: &Run, order: &[usize], most: usize, span: (Nanos, Nanos), rule: &str) -> Selection {
        let requests = &order[..order.len().min(most)];
        let within = |mut room: usize| {
            let fits = |position: &&usize| {
                let had_room = room > 0;
                room = room.saturating_sub(run.requests[**position].output_tokens.unwrap_or(0).max(1) as usize);
                had_room
            };
            &requests[..requests.iter().take_while(fits).count()]
        };
        let has_probes = run.manifest.engines.iter().any(|engine| engine.probes.is_some());
        let (detailed, probed) = (within(MAX_TOKEN_SLICES), within(MAX_PROBED_TOKENS));
        let note = (if has_probes { probed } else { detailed }.len() < order.len()).then(|| {
            let (shown, all, each) = (count(requests.len()), count(order.len()), count(detailed.len()));
            let calls = if has_probes { format!(" and {} call by call", count(probed.len())) } else { String::new() };
            format!("{shown} of {all} requests, {each} of them token by token{calls}: {rule}")
        });
        let [requests, detailed, probed] = [requests, detailed, probed].map(|positions| {
            let mut positions = positions.to_vec();
            positions.sort_unstable();
            positions
        });
        Selection { requests, detailed, probed, span, note }
    }
}

pub fn write(run: &Run, findings: &Findings, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let _span = tracing::info_span!("write timeline").entered();
    let mut trace = Trace::begin(
        out,
        &json!({"title": run.manifest.title, "selection": selection.note.as_deref().unwrap_or("everything")}),
    )?;
    for (engine, pid) in run.manifest.engines.iter().zip(FIRST_PID..) {
        let simulated = if engine.simulated { " (simulated)" } else { "" };
        trace.name_process(pid, &format!("{}{simulated}", engine.name))?;
        // Perfetto puts the thread with its process's own id first.
        write_levels(run, selection, &engine.name, Track { pid, tid: pid }, &mut trace)?;
        counters::write(run, findings, selection.span, &engine.name, pid, &mut trace)?;
    }
    let tracks = lanes::write(run, selection, &mut trace)?;
    probed::write(run, selection, &tracks, &mut trace)?;
    trace.end()
}

fn pid_of(run: &Run, engine: &str) -> u32 {
    FIRST_PID
        + run.manifest.engines.iter().position(|known| known.name == engine).unwrap_or(run.manifest.engines.len())
            as u32
}

fn write_levels(run: &Run, selection: &Selection, engine: &str, track: Track, trace: &mut Trace) -> io::Result<()> {
    trace.name_thread(track, "levels")?;
    let (from, until) = selection.span;
    for pass in run.passes.iter().filter(|pass| *pass.engine == *engine && pass.end_ns > from && pass.start_ns < until)
    {
        let Some(level) = run.manifest.level(pass.level) else { continue };
        let name = if level.repeats > 1 {
            format!("{}, repeat {}", level.label, pass.repeat + 1)
        } else {
            level.label.clone()
        };
        let args = json!({
            "level": pass.level, "repeat": pass.repeat, "experiment": level.experiment, "shown": selection.note,
        });
        let edges = [pass.start_ns, pass.window_start_ns, pass.window_end_ns, pass.end_ns]
            .map(|time| time.min(pass.end_ns).max(from).min(until));
        trace.slice(track, &name, "level", (edges[0], edges[3]), Some(&args))?;
        for (part, span) in
            ["warm-up", "window", "drain"].iter().zip(edges.windows(2)).filter(|(_, span)| span[1] > span[0])
        {
            trace.slice(track, part, "level", (span[0], span[1]), None)?;
        }
    }
    Ok(())
}
