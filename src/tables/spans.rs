//! `spans.parquet`, which only a run with probes has. Each pass's spans and operators are written beside the journal
//! as it ends, and their tables are joined from those.

use std::collections::HashSet;
use std::fs;
use std::ops::RangeInclusive;

use super::table::{ReadFilter, columns, read_chunks, unreadable};
use super::{Folder, StoredRow, Writer, operators, read_all};
use crate::error::{Error, Result};
use crate::model::{ContentId, Manifest, Operator, PassRow, Run, Span};
use crate::time::Nanos;

columns!("spans.parquet" => Span {
    engine, level, repeat, name, file, line, pid, tid, process, thread, start_ns, end_ns, resumed, request_ids, stage,
    mark, value, sends, sends_after, receives, tokens, prefill_tokens, positions, step, sampling_start_ns,
    sampling_end_ns,
});

pub(super) fn pass_folder(folder: &Folder, engine: &str, level: u32, repeat: u32) -> Folder {
    Folder::unlocked(folder.journal_spans().join(format!("{level}-{repeat}-{:x}", ContentId::of_text(engine).0)))
}

/// Stores the spans and the operators of one engine's pass.
pub fn keep_probed(folder: &Folder, spans: Vec<Span>, operators: Vec<Operator>) -> Result<()> {
    let Some(Span { engine, level, repeat, .. }) = spans.first() else { return Ok(()) };
    let part = pass_folder(folder, engine, *level, *repeat);
    fs::create_dir_all(&part.path).map_err(|cause| Error::file("create", &part.path, cause))?;
    // A resumed study may have left the operators of an earlier attempt here, so even none are written.
    Writer::write_all(&part, operators)?;
    Writer::write_all(&part, spans)
}

/// Leaves out what a resumed study had recorded of a pass that it began again.
pub(super) fn join(source: &Folder, out: &Folder, manifest: &Manifest, passes: &[PassRow]) -> Result<()> {
    if !source.journal_spans().is_dir() {
        return Ok(());
    }
    let mut table = Writer::of_run(out, manifest)?;
    let is_sampled = manifest.levels.iter().any(|level| level.operator_budget.is_some());
    let mut operator_table = is_sampled.then(|| Writer::of_run(out, manifest)).transpose()?;
    for pass in passes {
        let part = pass_folder(source, &pass.engine, pass.level, pass.repeat);
        let spans: Vec<Span> = if has_spans(&part) { read_all(&part)? } else { Vec::new() };
        if spans.iter().any(|span| span.end_ns >= pass.start_ns) {
            table.add(spans)?;
            if let Some(operator_table) = &mut operator_table {
                operator_table.add(operators::read(&part, pass)?)?;
            }
        }
    }
    operator_table.map(Writer::finish).transpose()?;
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
    let overlaps_a_pass = |times: RangeInclusive<Nanos>| run.passes.iter().any(|pass| pass.may_have_probed(&times));
    read_chunks(folder, &ReadFilter::with_times(&overlaps_a_pass), |a, b| pass_of(a) == pass_of(b), visit_pass)
}
