//! Lines against two axes: through a few readings with their intervals, or through many points as a curve.

use maud::{Markup, html};

use super::marks::{RIGHT, across, marker, path_through, placed, stretched, tenth};
use super::{Axis, Colour, Drawing, Key, PlottedValue, Swatch};
use crate::report::document::table::Table;
use crate::text::{clipped, figure};

const TOP: f64 = 28.0;
const FOOT: f64 = 228.0;

pub struct Lines {
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Line>,
    /// A height to compare with.
    pub mark: Option<(f64, Key)>,
}

pub struct Line {
    pub name: String,
    pub colour: Colour,
    pub points: Vec<Point>,
    /// What the line runs through, where that is more than the points.
    pub curve: Vec<(f64, f64)>,
}

pub struct Point {
    pub x: f64,
    pub y: PlottedValue,
    /// What it is, such as "8 users".
    pub label: String,
    /// Written beside it.
    pub tag: Option<String>,
}

impl Lines {
    pub fn draw(self) -> Drawing {
        let margin = self.y.margin();
        let body = html! {
            (self.x.horizontal(FOOT, FOOT, margin + RIGHT))
            (self.y.vertical(TOP, FOOT, margin))
            @if let Some((value, key)) = &self.mark {
                @let y = tenth(self.height_of(*value));
                line class={(key.colour.class()) " dashed"} x2="100%" y1=(y) y2=(y) {}
            }
            (stretched(FOOT, html! { @for series in &self.series { (self.line(series)) } }))
            @for series in &self.series {
                g class={(series.colour.class()) " row"} { @for point in &series.points { (self.point(series, point)) } }
            }
        };
        let (legend, values) = (self.legend(), self.values());
        Drawing {
            legend,
            margins: (margin, RIGHT),
            least_width: None,
            row_names: None,
            values,
            height: FOOT + 42.0,
            body,
        }
    }

    fn height_of(&self, value: f64) -> f64 {
        self.y.height_of(value, TOP, FOOT)
    }

    fn line(&self, series: &Line) -> Markup {
        let own: Vec<(f64, f64)> = series.points.iter().map(|point| (point.x, point.y.value)).collect();
        let through = if series.curve.is_empty() { &own } else { &series.curve };
        let path = path_through(through.iter().map(|(x, y)| (self.x.at(*x), self.height_of(*y))));
        html! { path class={(series.colour.class()) " line"} d=(path) {} }
    }

    fn point(&self, series: &Line, point: &Point) -> Markup {
        let (share, y) = (self.x.at(point.x), self.height_of(point.y.value));
        let mut hover = point.y.hover(&format!("{}, {}", series.name, point.label), &self.y);
        if self.shows_x(point) {
            hover += &format!("\nat {}", self.x.quantity(point.x));
        }
        let swatch = if point.y.no_interval.is_some() { Swatch::Hollow } else { Swatch::Marker };
        html! {
            @if let Some((low, high)) = point.y.interval {
                line.whisker x1=(across(share)) x2=(across(share)) y1=(tenth(self.height_of(low))) y2=(tenth(self.height_of(high))) {}
                // An end without a cap lies outside the plot.
                @for end in [low, high].into_iter().filter(|end| self.y.holds(*end)) {
                    (placed(share, self.height_of(end), html! { path.whisker d="M-3 0h6" {} }))
                }
            }
            (placed(share, y, html! {
                (marker(series.colour, swatch))
                @if point.y.failed > 0 { g transform="translate(10 -9)" { (marker(series.colour, Swatch::Cross)) } }
                @if let Some(tag) = point.tag.as_ref().filter(|_| !self.is_crowded(point)) { text.middle.halo.small y="-9" { (tag) } }
                circle.target r="11" { title { (hover) } }
            }))
        }
    }

    /// Whether an earlier point's tag is in the way of its own.
    fn is_crowded(&self, point: &Point) -> bool {
        let earlier =
            self.series.iter().flat_map(|series| &series.points).take_while(|other| !std::ptr::eq(*other, point));
        earlier.into_iter().any(|other| {
            (self.x.at(other.x) - self.x.at(point.x)).abs() < 0.045
                && (self.height_of(other.y.value) - self.height_of(point.y.value)).abs() < 13.0
        })
    }

    /// A label such as "8 users" or "p90" says it already.
    fn shows_x(&self, point: &Point) -> bool {
        !point.label.contains(&figure(point.x))
    }

    fn legend(&self) -> Vec<Key> {
        let any = |is: fn(&PlottedValue) -> bool| {
            self.series.iter().flat_map(|series| &series.points).any(|point| is(&point.y))
        };
        let engines =
            self.series.iter().map(|series| Key::new(series.colour, Swatch::Marker, clipped(&series.name, 40)));
        self.mark
            .iter()
            .map(|(_, key)| key.clone())
            .chain(engines)
            .chain(any(|y| y.no_interval.is_some()).then(|| Key::new(Colour::Plain, Swatch::Hollow, "no interval")))
            .chain(any(|y| y.failed > 0).then(|| Key::new(Colour::Plain, Swatch::Cross, "some requests failed")))
            .collect()
    }

    fn values(&self) -> Table {
        let table = Table::new().text(["Engine", "At"]).figures([self.x.heading(), self.y.heading()]);
        let rows = self.series.iter().flat_map(|series| {
            series.points.iter().map(|point| {
                let x = if self.shows_x(point) { figure(point.x) } else { String::new() };
                [series.name.clone(), point.label.clone(), x].into_iter().chain(point.y.cells()).collect()
            })
        });
        table.figures(PlottedValue::COLUMNS).with_rows(rows).without_empty_columns()
    }
}
