//! Where the time went, stage by stage, with a group of columns for each engine.

use std::collections::BTreeSet;

use anstyle::Style;

use crate::findings::path::{Breakdown, RequestStage, StageTime};
use crate::report::grid::{BOLD, DIM, Grid, styled};
use crate::text::{figure, percent};
use crate::time::Nanos;

const NONE: &str = "–";

pub struct Column<'a> {
    pub heading: &'a str,
    /// Summed over `requests`.
    pub stages: &'a Breakdown,
    pub requests: u64,
    /// Further rows, the same for every column.
    pub figures: Vec<(&'static str, Option<String>)>,
}

type Cells = [(Style, String); 3];

impl Column<'_> {
    fn millis(&self, time: Nanos) -> String {
        match time.as_millis() / self.requests.max(1) as f64 {
            ..0.0005 => "<0.001".into(),
            mean @ ..0.1 => format!("{mean:.3}"),
            mean => figure(mean),
        }
    }

    fn cells(&self, stage: RequestStage) -> Cells {
        let Some(time) = self.stages.stages.iter().find(|time| time.stage == stage) else { return alone(DIM, NONE) };
        let share = time.time_ns.as_secs() / self.stages.total_ns.max(Nanos(1)).as_secs();
        let style = if share >= 0.2 { BOLD } else { Style::new() };
        let busy = if overlaps(time) { self.millis(time.busy_ns) } else { String::new() };
        [(style, self.millis(time.time_ns)), (style, percent(share)), (DIM, busy)]
    }
}

fn alone(style: Style, text: &str) -> Cells {
    [text, "", ""].map(|text| (style, text.to_owned()))
}

/// Whether a stage's functions ran for notably longer than the request waited for them.
fn overlaps(time: &StageTime) -> bool {
    time.busy_ns > time.time_ns.times(1.1)
}

fn any_overlap(columns: &[Column]) -> bool {
    columns.iter().flat_map(|column| &column.stages.stages).any(overlaps)
}

pub fn table(columns: &[Column]) -> String {
    let mut grid = Grid::new(1);
    let width = if any_overlap(columns) { 3 } else { 2 };
    let mut row = |label: (Style, &str), cells: &dyn Fn(&Column) -> Cells| {
        let cells = columns.iter().flat_map(|column| cells(column).into_iter().take(width));
        grid.styled_row([(label.0, label.1.to_owned())].into_iter().chain(cells));
    };
    let plain = Style::new();
    if columns.iter().any(|column| !column.heading.is_empty()) {
        row((plain, ""), &|column| alone(BOLD, column.heading));
    }
    row((DIM, "Stage"), &|_| ["ms", "share", "busy"].map(|unit| (DIM, unit.to_owned())));
    let met: BTreeSet<RequestStage> =
        columns.iter().flat_map(|column| &column.stages.stages).map(|time| time.stage).collect();
    for stage in met {
        row((plain, &format!("  {stage}")), &|column| column.cells(stage));
    }
    row((BOLD, "End to end"), &|column| alone(BOLD, &column.millis(column.stages.total_ns)));
    for (position, (label, _)) in columns.first().iter().flat_map(|column| &column.figures).enumerate() {
        let figure = |column: &Column| column.figures.get(position).and_then(|(_, figure)| figure.clone());
        row((plain, label), &|column| figure(column).map_or(alone(DIM, NONE), |figure| alone(plain, &figure)));
    }
    grid.render()
}

pub fn legend(columns: &[Column]) -> String {
    let busy =
        "busy: all the ms that a stage ran, where that overlapped another, as writing a token does the next decode";
    if any_overlap(columns) { styled(DIM, busy) + "\n" } else { String::new() }
}
