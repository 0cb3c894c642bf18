//! Horizontal bars in groups: one reading each with its interval, or stacked from parts.

use maud::{Markup, html};

use super::marks::{across, block, marker, placed, tenth, text_width};
use super::{Axis, Colour, Drawing, Key, PlottedValue, Swatch};
use crate::report::document::table::Table;
use crate::text::{clipped, figure};

const THICKNESS: f64 = 16.0;
const ROW: f64 = 22.0;
const HEADING: f64 = 24.0;

/// A longer name stands above its bar, since a phone has no room beside it.
const MAX_SIDE_LABEL_WIDTH: f64 = 100.0;

/// The characters that fit across a phone.
const MAX_NAME_CHARS: usize = 36;

pub struct Bars {
    pub axis: Axis,
    pub groups: Vec<Group>,
}

pub struct Group {
    /// May be empty where there is only one.
    pub name: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub name: String,
    pub colour: Colour,
    pub reading: PlottedValue,
    /// Written at its end.
    pub label: String,
    /// With none, the bar is as long as its reading.
    pub parts: Vec<Part>,
    /// Values to compare it with, each from zero.
    pub marks: Vec<Part>,
}

pub struct Part {
    pub key: Key,
    pub value: f64,
}

impl Bar {
    pub fn new(name: &str, colour: Colour, reading: PlottedValue) -> Bar {
        Bar {
            name: name.to_owned(),
            colour,
            label: figure(reading.value),
            reading,
            parts: Vec::new(),
            marks: Vec::new(),
        }
    }

    fn parts_and_marks(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().chain(&self.marks)
    }
}

impl Bars {
    pub fn draw(self) -> Drawing {
        let widest = self.bars().map(|(_, bar)| text_width(&bar.name)).fold(0.0, f64::max);
        let left = if widest > MAX_SIDE_LABEL_WIDTH { 4.0 } else { widest + 12.0 };
        let (mut y, mut rows) = (0.0, Vec::new());
        for group in &self.groups {
            if !group.name.is_empty() {
                rows.push(
                    html! { text.strong.bold.halo x=(-left) y=(y + 16.0) { (clipped(&group.name, MAX_NAME_CHARS)) } },
                );
                y += HEADING;
            }
            for bar in &group.bars {
                if widest > MAX_SIDE_LABEL_WIDTH {
                    rows.push(html! { text.strong.halo y=(y + 13.0) { (clipped(&bar.name, MAX_NAME_CHARS)) } });
                    y += 15.0;
                } else {
                    rows.push(html! { text.strong.end x="-8" y=(y + 15.0) { (bar.name) } });
                }
                rows.push(html! { g.row { (self.bar(group, bar, y + 3.0)) } });
                y += ROW;
            }
            y += 6.0;
        }
        let right = self.bars().map(|(_, bar)| text_width(&end_label(bar))).fold(12.0, f64::max) + 12.0;
        let body = html! { (self.axis.horizontal(0.0, y, left + right)) @for row in rows { (row) } };
        let (legend, values) = (self.legend(), self.values());
        Drawing { legend, margins: (left, right), least_width: None, row_names: None, values, height: y + 42.0, body }
    }

    fn bars(&self) -> impl Iterator<Item = (&Group, &Bar)> {
        self.groups.iter().flat_map(|group| group.bars.iter().map(move |bar| (group, bar)))
    }

    fn bar(&self, group: &Group, bar: &Bar, y: f64) -> Markup {
        let subject = if group.name.is_empty() { bar.name.clone() } else { format!("{}, {}", bar.name, group.name) };
        let stretch = |key: &Key, from: f64, to: f64, hover: &str| {
            let (x, width) = (across(self.axis.at(from)), across(self.axis.at(to) - self.axis.at(from)));
            html! { g class=(key.colour.class()) { (block(key.swatch, (&x, &width), (y, THICKNESS), Some(hover))) } }
        };
        let (mut end, mut blocks) = (0.0, Vec::new());
        for Part { key, value } in bar.parts.iter().filter(|part| part.value > 0.0) {
            let hover = format!("{subject}\n{}: {}", key.label, self.axis.quantity(*value));
            blocks.push(stretch(key, end, end + value, &hover));
            end += value;
        }
        if bar.parts.is_empty() {
            let swatch = if bar.reading.no_interval.is_some() { Swatch::Outline } else { Swatch::Solid };
            end = bar.reading.value;
            blocks.push(stretch(&Key::new(bar.colour, swatch, ""), 0.0, end, &bar.reading.hover(&subject, &self.axis)));
        }
        let middle = y + THICKNESS / 2.0;
        let end = bar
            .marks
            .iter()
            .map(|mark| mark.value)
            .chain(bar.reading.interval.map(|(_, high)| high))
            .fold(end, f64::max);
        html! {
            @for block in blocks { (block) }
            @for Part { key, value } in bar.marks.iter().filter(|mark| mark.value > 0.0) {
                (placed(self.axis.at(*value), middle, html! {
                    g class=(key.colour.class()) { (marker(key.colour, key.swatch)) title { (subject) "\n" (key.label) ": " (self.axis.quantity(*value)) } }
                }))
            }
            @if let Some((low, high)) = bar.reading.interval {
                line.plain.whisker x1=(across(self.axis.at(low))) x2=(across(self.axis.at(high))) y1=(tenth(middle)) y2=(tenth(middle)) {}
                @for cap in [low, high].into_iter().filter(|cap| self.axis.holds(*cap)) {
                    (placed(self.axis.at(cap), middle, html! { path.plain.whisker d="M0-3v6" {} }))
                }
            }
            (placed(self.axis.at(end), middle, html! {
                @if bar.reading.failed > 0 { g.plain transform="translate(9)" { (marker(Colour::Plain, Swatch::Cross)) } }
                text.strong.halo x=(if bar.reading.failed > 0 { 18 } else { 7 }) y="4" { (bar.label) }
            }))
        }
    }

    /// Each kind of part that occurs, in the order in which bars list them.
    fn part_keys(&self) -> Vec<&Key> {
        let parts = || self.bars().flat_map(|(_, bar)| bar.parts_and_marks());
        let mut keys: Vec<&Key> = Vec::new();
        for key in parts().map(|part| &part.key) {
            let occurs = parts().any(|part| part.key.label == key.label && part.value > 0.0);
            if occurs && keys.iter().all(|known| known.label != key.label) {
                keys.push(key);
            }
        }
        keys
    }

    fn legend(&self) -> Vec<Key> {
        let any = |is: fn(&PlottedValue) -> bool| self.bars().any(|(_, bar)| is(&bar.reading));
        // A part's shade means the same in every engine's colour.
        self.part_keys()
            .into_iter()
            .map(|key| Key { colour: Colour::Plain, ..key.clone() })
            .chain(
                any(|bar| bar.no_interval.is_some()).then(|| Key::new(Colour::Plain, Swatch::Outline, "no interval")),
            )
            .chain(any(|bar| bar.failed > 0).then(|| Key::new(Colour::Plain, Swatch::Cross, "some requests failed")))
            .collect()
    }

    fn values(&self) -> Table {
        let keys = self.part_keys();
        let table = Table::new().text(["", ""]).figures([self.axis.heading()]).figures(PlottedValue::COLUMNS);
        let table = table.figures(keys.iter().map(|key| &key.label));
        let rows = self.bars().map(|(group, bar)| {
            let part = |key: &&Key| bar.parts_and_marks().find(|part| part.key.label == key.label);
            let parts = keys.iter().map(|key| part(key).map_or(String::new(), |part| figure(part.value)));
            [group.name.clone(), bar.name.clone()].into_iter().chain(bar.reading.cells()).chain(parts).collect()
        });
        table.with_rows(rows).without_empty_columns()
    }
}

fn end_label(bar: &Bar) -> String {
    bar.label.clone() + if bar.reading.failed > 0 { " ×" } else { "" }
}
