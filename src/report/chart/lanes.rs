//! Swim lanes: a column for each thread, grouped by process, and a row for each step in the order that they happened.
//!
//! Steps range from microseconds to seconds, so rows are equally high and the times are written beside them.

use maud::{Markup, html};

use super::marks::{tenth, text_width};
use super::{Colour, Drawing, RowNames};
use crate::report::document::table::Table;
use crate::text::clipped;

const HEAD: f64 = 50.0;
const ROW: f64 = 20.0;
const TIMES: f64 = 72.0;
const INDENT: f64 = 9.0;
const MAX_NAME_CHARS: usize = 52;

pub struct Lanes {
    pub colour: Colour,
    /// Those of one process stand together.
    pub lanes: Vec<Lane>,
    pub steps: Vec<LaneStep>,
}

pub struct Lane {
    pub pid: u32,
    pub process: String,
    pub thread: String,
}

pub enum LaneStep {
    Call {
        lane: usize,
        depth: usize,
        at: String,
        name: String,
        source: String,
        link: Option<String>,
        took: String,
        waits: bool,
    },
    HandOff {
        from: usize,
        to: usize,
        through: String,
        took: String,
    },
}

impl Lane {
    pub fn name(&self) -> String {
        format!("{}: {}", self.process, self.thread)
    }
}

impl Lanes {
    pub fn draw(self) -> Drawing {
        let widest_source = self.steps.iter().map(|step| text_width(&step.source())).fold(60.0, f64::max);
        let widest_time = self.steps.iter().map(|step| text_width(step.took())).fold(40.0, f64::max);
        let labels_end =
            self.steps.iter().map(|step| self.label_end(step)).fold(self.left_of(self.lanes.len()), f64::max);
        let took_end = labels_end + 12.0 + widest_time;
        let foot = HEAD + ROW * self.steps.len() as f64 + 8.0;
        let body = html! {
            g.row { (self.heads(foot, labels_end)) }
            text.end x=(TIMES - 12.0) y="38" { "Starts at" }
            text.end x=(took_end) y="38" { "Took" }
            text x=(took_end + 16.0) y="38" { "Source" }
            @for (row, step) in self.steps.iter().enumerate() {
                g transform={"translate(0 " (HEAD + ROW * row as f64) ")"} {
                    (self.step(step))
                    text.end x=(took_end) y="14" { (step.took()) }
                    rect.target width="100%" height=(ROW) { title { (self.cells(step).join("\n").trim().replace("\n\n", "\n")) } }
                    @let source = html! { text.code x=(took_end + 16.0) y="14" { (step.source()) } };
                    @match step {
                        LaneStep::Call { link: Some(link), .. } => a href=(link) rel="noreferrer" { (source) },
                        _ => (source),
                    }
                }
            }
        };
        let table = Table::new().text(["Thread", "Step", "Source"]).figures(["Starts at", "Took"]);
        let values = table.with_rows(self.steps.iter().map(|step| self.cells(step).to_vec())).without_empty_columns();
        let least_width = Some(tenth(took_end + 16.0 + widest_source));
        let names = self.steps.iter().map(LaneStep::short_name).collect();
        let row_names = Some(RowNames { top: HEAD, row_height: ROW, names });
        Drawing { legend: Vec::new(), margins: (0.0, 0.0), least_width, row_names, values, height: foot, body }
    }

    fn lane_width(&self) -> f64 {
        (500.0 / self.lanes.len().max(1) as f64).clamp(84.0, 170.0).floor()
    }

    fn left_of(&self, lane: usize) -> f64 {
        TIMES + self.lane_width() * lane as f64
    }

    fn rail(&self, lane: usize) -> f64 {
        self.left_of(lane) + 12.0
    }

    /// Each row has one step, so its label may run across the lanes to its right.
    fn label(&self, step: &LaneStep) -> (f64, String) {
        match step {
            LaneStep::Call { lane, depth, name, .. } => {
                (self.rail(*lane) + 10.0 + INDENT * *depth.min(&6) as f64, clipped(name, MAX_NAME_CHARS))
            }
            LaneStep::HandOff { from, to, through, .. } => {
                (self.rail(*from.max(to)) + 10.0, clipped(through, MAX_NAME_CHARS))
            }
        }
    }

    fn label_end(&self, step: &LaneStep) -> f64 {
        let (x, label) = self.label(step);
        x + text_width(&label)
    }

    /// It leaves out the rows whose labels cross it.
    fn rail_path(&self, lane: usize) -> String {
        let x = self.rail(lane);
        let is_free = |step: &LaneStep| !(self.label(step).0 - 4.0..self.label_end(step)).contains(&x);
        let rows = self.steps.iter().zip(0..).filter(|(step, _)| is_free(step));
        rows.map(|(_, row)| format!("M{x} {}v{ROW}", HEAD + ROW * f64::from(row))).collect()
    }

    fn heads(&self, foot: f64, end: f64) -> Markup {
        let fitted =
            |text: &str, lanes: usize| clipped(text, ((self.lane_width() * lanes as f64 - 6.0) / 6.5) as usize);
        let processes = self
            .lanes
            .chunk_by(|a, b| a.pid == b.pid)
            .scan(0, |next, lanes| Some((std::mem::replace(next, *next + lanes.len()), lanes)));
        html! {
            @for (first, lanes) in processes {
                @let (x, next) = (self.left_of(first), first + lanes.len());
                @let width = if next == self.lanes.len() { end + 6.0 } else { self.left_of(next) - 4.0 } - x;
                rect.band x=(x) width=(width) height=(foot) rx="4" {}
                text.strong.bold x=(x + 7.0) y="18" { (fitted(&lanes[0].process, lanes.len())) title { (lanes[0].process) } }
            }
            @for (position, lane) in self.lanes.iter().enumerate() {
                text x=(self.left_of(position) + 7.0) y="38" { (fitted(&lane.thread, 1)) title { (lane.thread) } }
                path.rule d=(self.rail_path(position)) {}
            }
        }
    }

    fn step(&self, step: &LaneStep) -> Markup {
        let (x, label) = self.label(step);
        html! {
            @match step {
                LaneStep::Call { lane, at, waits, .. } => {
                    text.end x=(TIMES - 12.0) y="14" { (at) }
                    rect class={(self.colour.class()) @if *waits { " light" } @else { " solid" }} x=(self.rail(*lane) - 4.0) y="1" width="8" height=(ROW - 2.0) rx="2" {}
                    text.code.strong[!waits] x=(x) y="14" { (label) }
                }
                LaneStep::HandOff { from, to, .. } => {
                    @let back = if to > from { -7 } else { 7 };
                    g class=(self.colour.class()) {
                        path.line d={"M" (self.rail(*from)) " 1v9H" (self.rail(*to) + f64::from(back))} {}
                        path.solid d={"M" (self.rail(*to)) " 10l" (back) " -4v8z"} {}
                    }
                    text.italic x=(x) y="14" { (label) }
                }
            }
        }
    }

    fn cells(&self, step: &LaneStep) -> [String; 5] {
        let named = |lane: &usize| self.lanes.get(*lane).map_or(String::new(), Lane::name);
        match step {
            LaneStep::Call { lane, at, name, source, took, .. } => {
                [named(lane), name.clone(), source.clone(), at.clone(), took.clone()]
            }
            LaneStep::HandOff { from, to, through, took } => {
                [named(from), format!("to {}, {through}", named(to)), String::new(), String::new(), took.clone()]
            }
        }
    }
}

impl LaneStep {
    fn took(&self) -> &str {
        let (LaneStep::Call { took, .. } | LaneStep::HandOff { took, .. }) = self;
        took
    }

    /// A function without its class or namespace.
    fn short_name(&self) -> String {
        match self {
            LaneStep::Call { name, .. } => name.rsplit([':', '.']).next().unwrap_or(name).to_owned(),
            LaneStep::HandOff { .. } => "↳ hand-off".into(),
        }
    }

    /// Without its folders, which the hover has.
    fn source(&self) -> String {
        match self {
            LaneStep::Call { source, .. } => clipped(source.rsplit('/').next().unwrap_or(source), 40),
            LaneStep::HandOff { .. } => String::new(),
        }
    }
}
