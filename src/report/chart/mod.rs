//! Charts as SVG, for the page and as files of their own. Nothing here knows what is being drawn.
//!
//! Horizontal positions are percentages of the plot's width, and vertical ones are pixels. So one drawing fits a screen
//! of any width, and its text keeps its size.

mod axis;
mod bars;
mod drawing;
mod lanes;
mod lines;
mod marks;
mod waterfall;

use maud::{Markup, PreEscaped, html};

pub use self::axis::Axis;
pub use self::bars::{Bar, Bars, Group, Part};
pub use self::drawing::{Drawing, PlottedValue, RowNames};
pub use self::lanes::{Lane, LaneStep, Lanes};
pub use self::lines::{Line, Lines, Point};
pub use self::marks::{Colour, Key, Swatch};
use self::marks::{WIDTH, tenth, text_width};
pub use self::waterfall::{StallSpan, Waterfall, WaterfallRow};
use crate::text::{clipped, printable_lines};

pub const STYLE: &str = include_str!("chart.css");

/// Around a chart that is a file.
const PADDING: f64 = 20.0;
const LINE: f64 = 18.0;

pub struct Chart {
    /// Its file's name and its anchor.
    pub name: String,
    pub title: String,
    /// How to read it.
    pub caption: String,
    pub drawing: Drawing,
}

impl Chart {
    pub fn new(name: &str, title: impl Into<String>, caption: impl Into<String>, drawing: Drawing) -> Chart {
        Chart { name: name.to_owned(), title: title.into(), caption: caption.into(), drawing }
    }

    /// The plot alone. Its labels reach into the margins, which the page leaves free.
    pub fn inline(&self) -> Markup {
        html! {
            svg.chart width="100%" height=(tenth(self.drawing.height)) role="img" aria-label=(self.title) {
                (self.drawing.body)
            }
        }
    }

    /// A file that stands alone: with its title, its legend and a line on where it is from.
    pub fn file(&self, source: &str) -> String {
        let Drawing { margins: (left, right), least_width, height, body, .. } = &self.drawing;
        let plot = least_width.unwrap_or(WIDTH);
        let inner = left + plot + right;
        let (legend, plot_top) = self.legend(inner, PADDING + 2.0 * LINE);
        let notes = [wrapped(&self.caption, inner), wrapped(source, inner)].concat();
        let notes_top = plot_top + height + LINE;
        let (width, total) = (tenth(inner + 2.0 * PADDING), tenth(notes_top + notes.len() as f64 * LINE));
        let svg = html! {
            svg.chart xmlns="http://www.w3.org/2000/svg" width=(width) height=(total) viewBox={"0 0 " (width) " " (total)} {
                title { (self.title) }
                style { (PreEscaped(STYLE)) }
                rect.paper width="100%" height="100%" {}
                text.title x=(PADDING) y=(PADDING + 12.0) { (clipped(&self.title, (inner / 8.5) as usize)) }
                (legend)
                svg x=(PADDING + left) y=(plot_top) width=(plot) height=(tenth(*height)) overflow="visible" { (body) }
                @for (position, line) in notes.iter().enumerate() {
                    text x=(PADDING) y=(tenth(notes_top + position as f64 * LINE)) { (line) }
                }
            }
        };
        // XML allows neither control characters nor these two.
        printable_lines(&svg.0).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}") + "\n"
    }

    /// The keys in rows, and where they end.
    fn legend(&self, width: f64, top: f64) -> (Markup, f64) {
        let (mut x, mut y, mut keys) = (0.0, top, Vec::new());
        for key in &self.drawing.legend {
            let room = 40.0 + text_width(&key.label);
            if x > 0.0 && x + room > width {
                (x, y) = (0.0, y + LINE);
            }
            keys.push(html! {
                g transform={"translate(" (tenth(PADDING + x)) " " (y - 11.0) ")"} {
                    (key.sample())
                    text.strong x="26" y="11" { (key.label) }
                }
            });
            x += room;
        }
        (html! { @for key in &keys { (key) } }, if keys.is_empty() { top - 8.0 } else { y + 14.0 })
    }
}

fn wrapped(text: &str, width: f64) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut().filter(|line| text_width(line) + text_width(word) < width) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(value: f64, interval: (f64, f64)) -> PlottedValue {
        PlottedValue { value, interval: Some(interval), ..PlottedValue::default() }
    }

    #[test]
    fn a_point_and_its_whisker_stand_where_the_axes_say() {
        let point = Point { x: 25.0, y: reading(750.0, (500.0, 4000.0)), label: String::new(), tag: None };
        let series = vec![Line { name: "a".into(), colour: Colour::Engine(0), points: vec![point], curve: Vec::new() }];
        let lines = Lines { x: Axis::linear("", "", [100.0]), y: Axis::linear("", "", [1000.0]), series, mark: None };
        // The plot runs from 228 at 0 up to 28 at 1,000.
        let svg = lines.draw().body.0;
        assert!(svg.contains(r#"<svg x="25%" y="78""#) && svg.contains(r#"x2="25%" y1="128" y2="28""#), "{svg}");
        assert_eq!(svg.matches("M-3 0h6").count(), 1, "the end that is cut off has no cap");
    }

    #[test]
    fn the_parts_of_a_bar_follow_each_other() {
        let part = |label: &str, value| Part { key: Key::new(Colour::Plain, Swatch::Solid, label), value };
        let parts = vec![part("first", 30.0), part("absent", 0.0), part("second", 45.0)];
        let bar =
            Bar { parts, ..Bar::new("a", Colour::Plain, PlottedValue { value: 75.0, ..PlottedValue::default() }) };
        let groups = vec![Group { name: String::new(), bars: vec![bar] }];
        let drawing = Bars { axis: Axis::linear("Time", "ms", [100.0]), groups }.draw();
        assert!(
            drawing.body.0.contains(r#"x="0%" y="3" width="30%""#)
                && drawing.body.0.contains(r#"x="30%" y="3" width="45%""#)
        );
        assert_eq!(drawing.values.rows, [["a", "75", "30", "45"].map(Into::into)]);
    }
}
