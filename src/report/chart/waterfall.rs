//! A gauge over time, above one bar for each request on the same time axis.

use maud::{Markup, html};

use super::marks::{RIGHT, WIDTH, across, marker, path_through, placed, stretched, tenth};
use super::{Axis, Colour, Drawing, Key, Swatch};
use crate::report::document::table::Table;
use crate::text::figure;

const GAUGE_TOP: f64 = 28.0;
const GAUGE_FOOT: f64 = 128.0;
const ROWS_TOP: f64 = 164.0;
const ROWS_HEIGHT: f64 = 240.0;

/// The gauge's value shows on hover in this many stretches.
const STRETCHES: usize = 24;

/// Times are in seconds.
pub struct Waterfall {
    pub colour: Colour,
    pub time: Axis,
    pub gauge: Axis,
    /// In order of time.
    pub readings: Vec<(f64, f64)>,
    /// Where the gauge is full, if that is known.
    pub capacity: Option<f64>,
    /// Above the bars.
    pub heading: String,
    pub requests: Vec<WaterfallRow>,
}

pub struct WaterfallRow {
    pub id: String,
    pub start: f64,
    pub first_token: Option<f64>,
    pub end: f64,
    pub stall: Option<StallSpan>,
    pub failed: bool,
    /// What happened to it, in words.
    pub ending: String,
}

#[derive(Clone, Copy)]
pub struct StallSpan {
    pub from: f64,
    pub to: f64,
    pub is_preemption: bool,
}

impl Waterfall {
    pub fn draw(self) -> Drawing {
        let margin = self.gauge.margin();
        let pitch = (ROWS_HEIGHT / self.requests.len().max(1) as f64).clamp(3.0, 14.0).floor();
        let foot = ROWS_TOP + pitch * self.requests.len() as f64 + 4.0;
        let rows = || self.requests.iter().zip((0..).map(|row| ROWS_TOP + pitch * f64::from(row)));
        let bars = |span: fn(&WaterfallRow) -> Option<(f64, f64)>| -> String {
            let bar = |(request, y): (&WaterfallRow, f64)| {
                let (from, to) = span(request).map(|(from, to)| (self.time.at(from), self.time.at(to)))?;
                let length = tenth(((to - from) * WIDTH).max(0.8));
                Some(format!("M{} {y}h{length}v{}h-{length}z", tenth(from * WIDTH), pitch - 1.0))
            };
            rows().filter_map(bar).collect()
        };
        let body = html! {
            (self.time.horizontal(ROWS_TOP, foot, margin + RIGHT))
            (self.gauge.vertical(GAUGE_TOP, GAUGE_FOOT, margin))
            text x=(-margin) y=(ROWS_TOP - 8.0) { (self.heading) }
            g class=(self.colour.class()) {
                g.row { (self.gauge_plot()) }
                (stretched(foot, html! {
                    path.light d=(bars(|request| Some((request.start, request.first_token.unwrap_or(request.end))))) {}
                    path.solid d=(bars(|request| Some((request.first_token?, request.end)))) {}
                    path.paper d=(bars(|request| request.stall.map(|stall| (stall.from, stall.to)))) {}
                    path.plain.light d=(bars(|request| request.stall_span(false))) {}
                    path.plain.solid d=(bars(|request| request.stall_span(true))) {}
                }))
            }
            g.plain {
                @for (request, y) in rows().filter(|(request, _)| request.failed) {
                    (placed(self.time.at(request.end), y + (pitch - 1.0) / 2.0, html! { g transform="translate(6)" { (marker(Colour::Plain, Swatch::Cross)) } }))
                }
            }
            @for (request, y) in rows() {
                rect.target y=(y) width="100%" height=(pitch) data-request=(request.id) { title { (request.hover()) } }
            }
        };
        let (legend, values) = (self.legend(), self.values());
        Drawing {
            legend,
            margins: (margin, RIGHT),
            least_width: None,
            row_names: None,
            values,
            height: foot + 42.0,
            body,
        }
    }

    fn gauge_plot(&self) -> Markup {
        let height_of = |value: f64| self.gauge.height_of(value, GAUGE_TOP, GAUGE_FOOT);
        let line = path_through(self.readings.iter().map(|(time, value)| (self.time.at(*time), height_of(*value))));
        let (Some((first, _)), Some((last, _))) = (self.readings.first(), self.readings.last()) else {
            return html! {};
        };
        let [first, last] = [first, last].map(|time| tenth(self.time.at(*time) * WIDTH));
        html! {
            (stretched(GAUGE_FOOT, html! {
                path.faint d={(line) "L" (last) " " (GAUGE_FOOT) "H" (first) "z"} {}
                path.line d=(line) {}
            }))
            @if let Some(y) = self.capacity.map(|capacity| tenth(height_of(capacity))) {
                line.plain.dashed x2="100%" y1=(y) y2=(y) {}
                text.end.halo x="100%" y=(tenth(y - 5.0)) { "full" }
            }
            @for (from, to, highest) in self.stretches() {
                rect.target x=(across(self.time.at(from))) y=(GAUGE_TOP) width=(across(self.time.at(to) - self.time.at(from))) height=(GAUGE_FOOT - GAUGE_TOP) {
                    title { (figure(from)) " to " (figure(to)) " s\nat most " (self.gauge.quantity(highest)) }
                }
            }
        }
    }

    /// From when, to when, and the highest reading in between.
    fn stretches(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        let length = self.readings.len().div_ceil(STRETCHES).max(1);
        (0..self.readings.len().saturating_sub(1)).step_by(length).map(move |first| {
            let stretch = &self.readings[first..=(first + length).min(self.readings.len() - 1)];
            (stretch[0].0, stretch[stretch.len() - 1].0, stretch.iter().map(|(_, value)| *value).fold(0.0, f64::max))
        })
    }

    fn legend(&self) -> Vec<Key> {
        let any = |is: fn(&WaterfallRow) -> bool| self.requests.iter().any(is);
        [
            Key::new(self.colour, Swatch::Light, "before the first token"),
            Key::new(self.colour, Swatch::Solid, "writing"),
        ]
        .into_iter()
        .chain(
            any(|request| request.stall_span(false).is_some())
                .then(|| Key::new(Colour::Plain, Swatch::Light, "stalled")),
        )
        .chain(
            any(|request| request.stall_span(true).is_some())
                .then(|| Key::new(Colour::Plain, Swatch::Solid, "preempted")),
        )
        .chain(any(|request| request.failed).then(|| Key::new(Colour::Plain, Swatch::Cross, "failed or cut short")))
        .collect()
    }

    fn values(&self) -> Table {
        let table = Table::new().text(["Request", "What happened"]);
        let table = table.figures(["Start (s)", "First token (s)", "End (s)", "Stall (s)"]);
        let rows = self.requests.iter().map(|request| {
            let stall = request.stall.map(|stall| stall.to - stall.from);
            let times = [Some(request.start), request.first_token, Some(request.end), stall];
            let times = times.map(|time| time.map_or(String::new(), |time| format!("{time:.3}")));
            [request.id.clone(), request.ending.clone()].into_iter().chain(times).collect()
        });
        table.with_rows(rows).without_empty_columns()
    }
}

impl WaterfallRow {
    fn stall_span(&self, is_preemption: bool) -> Option<(f64, f64)> {
        self.stall.filter(|stall| stall.is_preemption == is_preemption).map(|stall| (stall.from, stall.to))
    }

    fn hover(&self) -> String {
        let lasting = |from: f64, to: f64| crate::time::Nanos::from_secs(to - from);
        let mut lines = vec![self.id.clone(), self.ending.clone(), format!("{} in all", lasting(self.start, self.end))];
        lines.extend(self.first_token.map(|first| format!("TTFT {}", lasting(self.start, first))));
        lines.extend(self.stall.map(|StallSpan { from, to, .. }| format!("stalled for {}", lasting(from, to))));
        lines.join("\n")
    }
}
