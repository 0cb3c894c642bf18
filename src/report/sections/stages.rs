//! The table of where the time went, stage by stage, with a group of columns for each engine.

use std::collections::BTreeSet;

use crate::findings::path::{Breakdown, RequestStage, StageTime};
use crate::report::document::{Cell, Table, Tone};
use crate::text::{figure, percent};
use crate::time::Nanos;

const BUSY: &str = "busy: all the ms that a stage ran, including those in which another ran too, as when a token is written during \
     the next decode";

/// A stage with this share of the time is highlighted.
const LARGE_SHARE: f64 = 0.2;

pub struct StageColumn<'a> {
    pub heading: &'a str,
    /// Summed over `requests`.
    pub stages: &'a Breakdown,
    pub requests: u64,
    /// Further rows, with the same names in every column.
    pub figures: Vec<(&'static str, Option<String>)>,
}

impl StageColumn<'_> {
    pub fn mean_ms(&self, time: Nanos) -> String {
        match time.as_millis() / self.requests.max(1) as f64 {
            ..0.0005 => "<0.001".into(),
            mean @ ..0.1 => format!("{mean:.3}"),
            mean => figure(mean),
        }
    }

    fn cells(&self, stage: RequestStage) -> [Cell; 3] {
        let Some(time) = self.stages.stages.iter().find(|time| time.stage == stage) else { return alone(Cell::none()) };
        let share = time.time_ns.as_secs() / self.stages.total_ns.max(Nanos(1)).as_secs();
        let tone = if share >= LARGE_SHARE { Tone::Strong } else { Tone::Plain };
        let busy = if overlaps(time) { self.mean_ms(time.busy_ns) } else { String::new() };
        [tone.cell(self.mean_ms(time.time_ns)), tone.cell(percent(share)), Tone::Faint.cell(busy)]
    }
}

fn alone(cell: Cell) -> [Cell; 3] {
    [cell, Cell::default(), Cell::default()]
}

/// Whether a stage's functions ran for notably longer than the request waited for them.
fn overlaps(time: &StageTime) -> bool {
    time.busy_ns > time.time_ns.times(1.1)
}

pub fn table(columns: &[StageColumn]) -> Table {
    let times = || columns.iter().flat_map(|column| &column.stages.stages);
    let has_overlap = times().any(overlaps);
    let units = if has_overlap { &["ms", "share", "busy"][..] } else { &["ms", "share"] };
    let mut table = Table::new().text(["Stage"]);
    for column in columns {
        table = table.group(column.heading, units.iter().copied());
    }
    let mut row = |label: Cell, cells: &dyn Fn(&StageColumn) -> [Cell; 3]| {
        let cells = columns.iter().flat_map(|column| cells(column).into_iter().take(units.len()));
        table.push([label].into_iter().chain(cells));
    };
    for stage in times().map(|time| time.stage).collect::<BTreeSet<_>>() {
        row(format!("  {stage}").into(), &|column| column.cells(stage));
    }
    row(Tone::Strong.cell("End to end"), &|column| alone(Tone::Strong.cell(column.mean_ms(column.stages.total_ns))));
    for (position, (label, _)) in columns.first().iter().flat_map(|column| &column.figures).enumerate() {
        let figure = |column: &StageColumn| column.figures.get(position).and_then(|(_, figure)| figure.clone());
        row((*label).into(), &|column| alone(figure(column).map_or(Cell::none(), Cell::from)));
    }
    if has_overlap { table.with_note(BUSY) } else { table }
}
