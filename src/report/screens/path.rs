//! One request's way through one engine: its functions thread by thread, and then its hand-offs.

use std::io::IsTerminal;

use crate::findings::explanation::TimingSource;
use crate::findings::path::{Boundary, Call, HandOff, HandOffEnd, RequestPath};
use crate::model::{Coverage, EngineRecord, Means, Work};
use crate::report::document::{Block, Section, Table, Tone};
use crate::report::render::terminal::terminal_size;
use crate::text::{count, counted, figure};
use crate::time::Nanos;

/// The four columns of figures, and the gaps between all six.
const FIGURES_WIDTH: usize = 44;

pub fn section(engine: &EngineRecord, path: Option<&RequestPath>, evidence: TimingSource) -> Section {
    let version = engine.facts.get("version").map_or(String::new(), |version| format!(" {version}"));
    let title = format!("{}{version}", engine.name);
    let Some((path, coverage)) = path.zip(engine.probes.as_ref()) else {
        let known =
            if evidence == TimingSource::Reported { "the phases that it reports" } else { "the client's times" };
        return Section::new(
            title,
            [Block::Text(format!("No probe saw the request, so only {known} are shown below."))],
        );
    };
    let tables =
        [calls(&path.calls), first_hand_offs(&path.hand_offs.first_token), later_hand_offs(&path.hand_offs.steady)];
    let tables = tables.into_iter().filter(|table| !table.rows.is_empty()).map(Block::Table);
    Section::new(title, [Block::Text(summary(coverage, &path.calls))].into_iter().chain(tables))
}

fn summary(coverage: &Coverage, calls: &[Call]) -> String {
    let means = match coverage.mechanism {
        Some(Means::Monitoring) => "sys.monitoring",
        Some(Means::Hooks) => "inline hooks",
        _ => "interposition",
    };
    let missed = coverage.missed.iter().filter(|missed| !missed.optional).count();
    let missed = if missed == 0 { "none".to_owned() } else { count(missed) };
    let mut text = format!("{} probed by {means}, and {missed} missed.", counted(coverage.found.len(), "function"));
    if calls.iter().all(|call| call.line.is_none()) {
        text += " It has no debug info, so lines need its source folder: `source` in a lineup, or `probe --source`.";
    }
    text + &coverage.upstream.as_ref().map_or(String::new(), |links| format!("\nSource: {}", links.base))
}

fn calls(calls: &[Call]) -> Table {
    let name = |call: &Call| {
        format!("{:1$}{2}{3}", "", 2 + 2 * call.depth, call.name, if call.blocks { " returns" } else { "" })
    };
    let names = calls.iter().map(|call| name(call).chars().count()).max().unwrap_or(0);
    let room = terminal_columns().map_or(usize::MAX, |columns| columns.saturating_sub(names + FIGURES_WIDTH));
    let mut table =
        Table::new().text(["Thread and function", "Defined at"]).figures(["at ms", "first ms", "calls", "all ms"]);
    for on_thread in calls.chunk_by(|a, b| (a.pid, a.tid) == (b.pid, b.tid)) {
        let Call { pid, tid, process, thread, .. } = &on_thread[0];
        table
            .push([Tone::Strong.cell(thread_name(process, thread)), Tone::Faint.cell(format!("pid {pid}, tid {tid}"))]);
        for call in on_thread {
            let tone = if call.stage == Work::Wait { Tone::Faint } else { Tone::Plain };
            let mut cells = vec![
                tone.cell(name(call)),
                Tone::Faint.cell(source_location(call.file.as_deref().unwrap_or_default(), call.line, room)),
            ];
            cells.extend([tone.cell(format!("{:.2}", call.at_ns.as_millis())), tone.cell(millis(call.first_ns))]);
            if call.calls > 1 {
                cells.extend([tone.cell(count(call.calls)), tone.cell(millis(call.total_ns))]);
            }
            table.push(cells);
        }
    }
    table
}

fn millis(time: Nanos) -> String {
    format!("{:.3}", time.as_millis())
}

/// `None` for a file or a pipe, which gets every path in full.
fn terminal_columns() -> Option<usize> {
    terminal_size().filter(|_| std::io::stdout().is_terminal()).map(|(columns, _)| columns.into())
}

/// `file:line`, without as many leading folders as it must lose to fit in `room`.
fn source_location(file: &str, line: Option<u32>, room: usize) -> String {
    let whole = line.map_or(file.to_owned(), |line| format!("{file}:{line}"));
    let shorter = whole.match_indices('/').map(|(at, _)| format!("…{}", &whole[at..]));
    let mut choices: Vec<String> = std::iter::once(whole.clone()).chain(shorter).collect();
    let fitting = choices.iter().position(|choice| choice.chars().count() <= room);
    choices.swap_remove(fitting.unwrap_or(choices.len() - 1))
}

fn thread_name(process: &Option<String>, thread: &Option<String>) -> String {
    format!("{}: {}", process.as_deref().unwrap_or("process"), thread.as_deref().unwrap_or("thread"))
}

fn hand_off_table(title: &str) -> Table {
    Table::new().text([title, "", "crosses", "through", "taken by"])
}

fn route(hand_off: &HandOff) -> Vec<String> {
    let end = |end: &HandOffEnd| thread_name(&end.process, &end.thread);
    let (crosses, to) = match hand_off.crosses {
        Boundary::Process => ("process", end(&hand_off.to)),
        Boundary::Thread => ("thread", hand_off.to.thread.clone().unwrap_or("thread".into())),
    };
    let receiver = hand_off.to.function.rsplit(['.', ':']).next().unwrap_or_default();
    vec![
        format!("  {}", end(&hand_off.from)),
        format!("→ {to}"),
        crosses.into(),
        hand_off.through.clone(),
        receiver.into(),
    ]
}

fn first_hand_offs(hand_offs: &[HandOff]) -> Table {
    let row = |hand_off: &HandOff| [route(hand_off), vec![figure(hand_off.median_ns.as_micros())]].concat();
    hand_off_table("Hand-offs, first token").figures(["µs"]).with_rows(hand_offs.iter().map(row))
}

fn later_hand_offs(hand_offs: &[HandOff]) -> Table {
    let row = |hand_off: &HandOff| {
        let times = [hand_off.median_ns, hand_off.min_ns, hand_off.max_ns].map(|time| figure(time.as_micros()));
        [route(hand_off), times.into(), vec![count(hand_off.count)]].concat()
    };
    let table = hand_off_table("Hand-offs, later tokens").figures(["median µs", "min", "max", "times"]);
    table.with_rows(hand_offs.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_path_loses_folders_and_never_its_file_or_line() {
        let shown = [26, 20, 3].map(|room| source_location("vllm/v1/engine/core.py", Some(508), room));
        assert_eq!(shown, ["vllm/v1/engine/core.py:508", "…/engine/core.py:508", "…/core.py:508"]);
    }
}
