//! `timeline.json`: a run as a Chrome trace for Perfetto.
//!
//! tracing-chrome takes no explicit times, counters, token_stats or second process, so the events are written here.

mod counters;
mod lanes;
mod pids;
mod probed;
mod selection;
mod spans;
mod trace;

use std::io::{self, Write};

use serde_json::json;

use self::pids::FIRST_PID;
pub use self::selection::Selection;
use self::trace::{Trace, Track};
use crate::findings::pass_series::{self, PassSeries};
use crate::model::Run;

pub const FILE: &str = "timeline.json";

/// The timeline of the request at `position`, with its neighbours.
pub fn write_around(run: &Run, position: usize, out: &mut dyn Write) -> io::Result<()> {
    let selection = Selection::around(run, position);
    let series = pass_series::within(run, selection.span.0..=selection.span.1);
    write(run, &series.map_err(|error| io::Error::other(error.to_string()))?, &selection, out)
}

/// `series` are those of the run's passes.
pub fn write(run: &Run, series: &[PassSeries], selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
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
        counters::write(run, series, selection.span, &engine.name, pid, &mut trace)?;
    }
    let tracks = lanes::write(run, selection, &mut trace)?;
    probed::write(run, selection, &tracks, &mut trace)?;
    trace.end()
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
