//! One request's way through one engine: its functions thread by thread, and then its hand-offs.

use std::io::IsTerminal;

use anstyle::Style;

use crate::findings::explanation::Evidence;
use crate::findings::path::{Boundary, Call, End, HandOff, RequestPath};
use crate::model::{Coverage, EngineRecord, Means, Work};
use crate::report::grid::{BOLD, DIM, Grid, paragraph, styled};
use crate::text::{count, counted, figure};
use crate::time::Nanos;

/// The four columns of figures, and the gaps between all six.
const FIGURES_WIDTH: usize = 44;

pub fn render(engine: &EngineRecord, path: Option<&RequestPath>, evidence: Evidence) -> String {
    let version = engine.facts.get("version").map_or(String::new(), |version| format!(" {version}"));
    let mut screen = styled(BOLD, &engine.name) + &styled(DIM, &version) + "\n";
    let Some((path, coverage)) = path.zip(engine.probes.as_ref()) else {
        let known = if evidence == Evidence::Reported { "the phases that it reports" } else { "the client's times" };
        return screen
            + &paragraph("", DIM, &format!("No probe saw the request, so only {known} are shown below."))
            + "\n";
    };
    screen += &paragraph("", DIM, &summary(coverage, &path.calls));
    screen += &format!("\n{}\n", calls(&path.calls));
    if !path.hand_offs.first_token.is_empty() {
        screen += &(hand_offs(&path.hand_offs.first_token, &path.hand_offs.steady) + "\n");
    }
    screen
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

fn calls(calls: &[Call]) -> String {
    let name = |call: &Call| {
        format!("{:1$}{2}{3}", "", 2 + 2 * call.depth, call.name, if call.blocks { " returns" } else { "" })
    };
    let names = calls.iter().map(|call| name(call).chars().count()).max().unwrap_or(0);
    let room = terminal_columns().map_or(usize::MAX, |columns| columns.saturating_sub(names + FIGURES_WIDTH));
    let mut grid = Grid::new(2);
    grid.styled_row(
        ["Thread and function", "Defined at", "at ms", "first ms", "calls", "all ms"].map(|text| (DIM, text)),
    );
    for run in calls.chunk_by(|a, b| (a.pid, a.tid) == (b.pid, b.tid)) {
        let Call { pid, tid, process, thread, .. } = &run[0];
        grid.styled_row([(BOLD, role(process, thread)), (DIM, format!("pid {pid}, tid {tid}"))]);
        for call in run {
            let style = if call.stage == Work::Wait { DIM } else { Style::new() };
            let repeats = if call.calls > 1 { [count(call.calls), millis(call.total_ns)] } else { Default::default() };
            let figures = [format!("{:.2}", call.at_ns.as_millis()), millis(call.first_ns)].into_iter().chain(repeats);
            let texts = [(style, name(call)), (DIM, place(call, room))];
            grid.styled_row(texts.into_iter().chain(figures.map(|figure| (style, figure))));
        }
    }
    grid.render()
}

fn millis(time: Nanos) -> String {
    format!("{:.3}", time.as_millis())
}

/// `None` for a file or a pipe, which gets every path in full.
fn terminal_columns() -> Option<usize> {
    crate::report::grid::terminal_size().filter(|_| std::io::stdout().is_terminal()).map(|(columns, _)| columns.into())
}

/// `file:line`, without as many leading folders as it must lose to fit in `room`.
fn place(call: &Call, room: usize) -> String {
    let file = call.file.as_deref().unwrap_or_default();
    let whole = call.line.map_or(file.to_owned(), |line| format!("{file}:{line}"));
    let shorter = whole.match_indices('/').map(|(at, _)| format!("…{}", &whole[at..]));
    let mut choices: Vec<String> = std::iter::once(whole.clone()).chain(shorter).collect();
    let fitting = choices.iter().position(|choice| choice.chars().count() <= room);
    choices.swap_remove(fitting.unwrap_or(choices.len() - 1))
}

fn role(process: &Option<String>, thread: &Option<String>) -> String {
    format!("{}: {}", process.as_deref().unwrap_or("process"), thread.as_deref().unwrap_or("thread"))
}

fn hand_offs(first_token: &[HandOff], steady: &[HandOff]) -> String {
    let end = |end: &End| role(&end.process, &end.thread);
    let micros = |time: Nanos| figure(time.as_micros());
    let route = |hand_off: &HandOff| {
        let (crosses, to) = match hand_off.crosses {
            Boundary::Process => ("process", end(&hand_off.to)),
            Boundary::Thread => ("thread", hand_off.to.thread.clone().unwrap_or("thread".into())),
        };
        let taker = hand_off.to.function.rsplit(['.', ':']).next().unwrap_or_default();
        [
            format!("  {}", end(&hand_off.from)),
            format!("→ {to}"),
            crosses.into(),
            hand_off.through.clone(),
            taker.into(),
        ]
    };
    let mut grid = Grid::new(5);
    let heading = |title: &'static str, figures: &'static [&'static str]| {
        [(BOLD, title)]
            .into_iter()
            .chain(["", "crosses", "through", "taken by"].iter().chain(figures).map(|text| (DIM, *text)))
    };
    grid.styled_row(heading("Hand-offs, first token", &["µs"]));
    first_token.iter().for_each(|hand_off| grid.row(route(hand_off).into_iter().chain([micros(hand_off.median_ns)])));
    if !steady.is_empty() {
        grid.styled_row(heading("Hand-offs, later tokens", &["median µs", "min", "max", "times"]));
    }
    for hand_off in steady {
        let times = [hand_off.median_ns, hand_off.min_ns, hand_off.max_ns].map(micros);
        grid.row(route(hand_off).into_iter().chain(times).chain([count(hand_off.count)]));
    }
    grid.render()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_path_loses_folders_and_never_its_file_or_line() {
        let json = r#"{"name": "f", "file": "vllm/v1/engine/core.py", "line": 508, "pid": 1, "tid": 1, "stage": "http",
            "blocks": false, "depth": 0, "at_ns": 0, "first_ns": 0, "calls": 1, "total_ns": 0}"#;
        let call: Call = serde_json::from_str(json).unwrap();
        let shown = [26, 20, 3].map(|room| place(&call, room));
        assert_eq!(shown, ["vllm/v1/engine/core.py:508", "…/engine/core.py:508", "…/core.py:508"]);
    }
}
