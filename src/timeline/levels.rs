//! The track that says which level an engine was playing, and whether that was its warm-up, window or drain.

use std::io;

use serde_json::json;

use super::layout::EngineTracks;
use super::selection::Selection;
use super::trace::Trace;
use crate::findings::path::Interval;
use crate::model::Run;

pub fn write(run: &Run, selection: &Selection, engine: &EngineTracks, trace: &mut Trace) -> io::Result<()> {
    let mut passes: Vec<_> = run.passes.iter().filter(|pass| *pass.engine == *engine.name).collect();
    passes.sort_by_key(|pass| pass.start_ns);
    for pass in passes {
        let Some(level) = run.manifest.level(pass.level) else { continue };
        let name = if level.repeats > 1 {
            format!("{}, repeat {}", level.label, u64::from(pass.repeat) + 1)
        } else {
            level.label.clone()
        };
        let args = json!({
            "level": pass.level, "repeat": pass.repeat, "experiment": level.experiment, "shown": selection.note,
        });
        trace.slice(engine.levels, &name, "level", Interval { start: pass.start_ns, end: pass.end_ns }, Some(&args))?;
        let edges =
            [pass.start_ns, pass.window_start_ns, pass.window_end_ns, pass.end_ns].map(|time| time.min(pass.end_ns));
        for (part, edges) in ["warm-up", "window", "drain"].iter().zip(edges.windows(2)) {
            if edges[1] > edges[0] {
                trace.slice(engine.levels, part, "level", Interval { start: edges[0], end: edges[1] }, None)?;
            }
        }
    }
    Ok(())
}
