//! `spans.parquet`, which only a run with probes has. Each pass's spans are written beside the journal as it ends,
//! and the table is joined from those.

use std::collections::HashSet;
use std::fs;
use std::ops::RangeInclusive;

use super::table::{ReadFilter, columns, read_chunks, unreadable};
use super::{Folder, StoredRow, Writer, read_all};
use crate::error::{Error, Result};
use crate::model::{ContentId, Manifest, PassRow, Run, Span};
use crate::time::Nanos;

/// How long before or after its pass a span may lie, as that of a connection that was opened ahead does.
const MAX_OVERHANG: Nanos = Nanos::secs(60);

columns!("spans.parquet" => Span {
    engine, level, repeat, name, file, line, pid, tid, process, thread, start_ns, end_ns, resumed, request_ids, stage,
    mark, value, sends, sends_after, receives, tokens, prefill_tokens, positions,
});

fn pass_folder(folder: &Folder, engine: &str, level: u32, repeat: u32) -> Folder {
    Folder::unlocked(folder.journal_spans().join(format!("{level}-{repeat}-{:x}", ContentId::of_text(engine).0)))
}

/// Stores the spans of one engine's pass.
pub fn keep_spans(folder: &Folder, spans: Vec<Span>) -> Result<()> {
    let Some(Span { engine, level, repeat, .. }) = spans.first() else { return Ok(()) };
    let part = pass_folder(folder, engine, *level, *repeat);
    fs::create_dir_all(&part.path).map_err(|cause| Error::file("create", &part.path, cause))?;
    Writer::write_all(&part, spans)
}

/// Leaves out what a resumed study had recorded of a pass that it began again.
pub(super) fn join(source: &Folder, out: &Folder, manifest: &Manifest, passes: &[PassRow]) -> Result<()> {
    if !source.journal_spans().is_dir() {
        return Ok(());
    }
    let mut table = Writer::of_run(out, manifest)?;
    for pass in passes {
        let part = pass_folder(source, &pass.engine, pass.level, pass.repeat);
        let spans: Vec<Span> = if has_spans(&part) { read_all(&part)? } else { Vec::new() };
        if spans.iter().any(|span| span.end_ns >= pass.start_ns) {
            table.add(spans)?;
        }
    }
    table.finish()
}

pub(super) fn has_spans(folder: &Folder) -> bool {
    folder.path.join(Span::FILE).exists()
}

fn pass_of(span: &Span) -> (&str, u32, u32) {
    (&span.engine, span.level, span.repeat)
}

pub(super) fn read(folder: &Folder, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
    if !has_spans(folder) {
        return Ok(());
    }
    let mut visited = HashSet::new();
    let visit_pass = |spans: &mut [Span]| {
        let is_theirs = |pass: &PassRow| (&*pass.engine, pass.level, pass.repeat) == pass_of(&spans[0]);
        let Some(position) = run.passes.iter().position(is_theirs) else { return Ok(()) };
        if !visited.insert(position) {
            let cause = "the rows of one pass do not stand together, as if the file had been sorted";
            return Err(unreadable(folder, Span::FILE, cause));
        }
        visit(&run.passes[position], spans);
        Ok(())
    };
    let overlaps_a_pass = |times: RangeInclusive<Nanos>| {
        let margin = |pass: &PassRow| (pass.start_ns - MAX_OVERHANG, pass.end_ns + MAX_OVERHANG);
        run.passes.iter().map(margin).any(|(start, end)| start <= *times.end() && end >= *times.start())
    };
    read_chunks(folder, &ReadFilter::with_times(&overlaps_a_pass), |a, b| pass_of(a) == pass_of(b), visit_pass)
}
