//! What every kind of chart draws with: colours, markers, legend keys and coordinates.

use std::fmt::Write;

use maud::{Markup, html};
use unicode_width::UnicodeWidthStr;

/// A plot's width in a file, and the width in which paths are laid out before a page stretches them.
pub const WIDTH: f64 = 640.0;

/// Room for half of the last number on an axis.
pub const RIGHT: f64 = 18.0;

/// An engine has a shape as well as a colour, for print and for readers who tell few colours apart.
const SHAPES: [&str; 6] = [
    "M-4.2 0a4.2 4.2 0 1 0 8.4 0a4.2 4.2 0 1 0-8.4 0",
    "M-3.7-3.7h7.4v7.4h-7.4z",
    "M0-5.2 4.9 3.6h-9.8z",
    "M0-5.3 5.3 0 0 5.3-5.3 0z",
    "M0 5.2 4.9-3.6h-9.8z",
    "M-1.7-5h3.4v3.3h3.3v3.4h-3.3v3.3h-3.4v-3.3h-3.3v-3.4h3.3z",
];

/// Colours are used only to tell engines apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Colour {
    /// By its position in the lineup.
    Engine(usize),
    Plain,
}

/// How a mark is filled or stroked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Swatch {
    Marker,
    Hollow,
    Dashed,
    Tick,
    Pointer,
    Cross,
    Solid,
    Medium,
    Light,
    Faint,
    Outline,
    Striped,
    Dotted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub colour: Colour,
    pub swatch: Swatch,
    pub label: String,
}

impl Colour {
    pub fn class(self) -> String {
        match self {
            Colour::Engine(position) => format!("e{}", position % SHAPES.len()),
            Colour::Plain => "plain".into(),
        }
    }

    /// Past the sixth engine, colours come again with other shapes.
    fn shape(self) -> &'static str {
        match self {
            Colour::Engine(position) => SHAPES[(position + position / SHAPES.len()) % SHAPES.len()],
            Colour::Plain => SHAPES[0],
        }
    }
}

impl Swatch {
    pub(super) fn class(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Key {
    pub fn new(colour: Colour, swatch: Swatch, label: impl Into<String>) -> Key {
        Key { colour, swatch, label: label.into() }
    }

    /// In a box of 20 by 14.
    pub fn sample(&self) -> Markup {
        html! {
            g class=(self.colour.class()) {
                @match self.swatch {
                    Swatch::Marker | Swatch::Hollow | Swatch::Cross | Swatch::Tick | Swatch::Pointer => g transform=(if self.swatch == Swatch::Pointer { "translate(10 13)" } else { "translate(10 7)" }) { (marker(self.colour, self.swatch)) },
                    Swatch::Dashed => path.dashed d="M1 7h18" {},
                    _ => (block(self.swatch, ("2", "16"), (1.0, 12.0), None)),
                }
            }
        }
    }
}

/// Centred on the origin.
pub(super) fn marker(colour: Colour, swatch: Swatch) -> Markup {
    let shape = match swatch {
        Swatch::Cross => "M-3.2-3.2 3.2 3.2M-3.2 3.2 3.2-3.2",
        Swatch::Tick => "M-1-9h2v18h-2z",
        Swatch::Pointer => "M0-3-4-10h8z",
        _ => colour.shape(),
    };
    html! { path class=(swatch.class()) d=(shape) {} }
}

/// Draws `content` with its origin at a share of the width and a height.
pub(super) fn placed(share: f64, y: f64, content: Markup) -> Markup {
    html! { svg x=(across(share)) y=(tenth(y)) overflow="visible" { (content) } }
}

/// A filled rectangle. A texture is a thick dashed line over it, which needs no definition elsewhere in the page.
pub(super) fn block(swatch: Swatch, (x, width): (&str, &str), (y, height): (f64, f64), hover: Option<&str>) -> Markup {
    let is_textured = matches!(swatch, Swatch::Striped | Swatch::Dotted);
    html! {
        @if is_textured {
            svg x=(x) y=(tenth(y)) width=(width) height=(height) {
                line class=(swatch.class()) x2="100%" y1="50%" y2="50%" stroke-width=(if swatch == Swatch::Striped { height } else { 4.0 }) {}
            }
        }
        rect class=(if is_textured { Swatch::Faint } else { swatch }.class()) x=(x) y=(tenth(y)) width=(width) height=(height) {
            @if let Some(hover) = hover { title { (hover) } }
        }
    }
}

/// Paths take no percentages, so they are drawn [`WIDTH`] wide and stretched.
pub(super) fn stretched(height: f64, content: Markup) -> Markup {
    let height = tenth(height);
    html! {
        svg width="100%" height=(height) viewBox={"0 0 " (WIDTH) " " (height)} preserveAspectRatio="none" overflow="visible" { (content) }
    }
}

/// Through points that are each a share of the width and a height.
pub(super) fn path_through(points: impl IntoIterator<Item = (f64, f64)>) -> String {
    points.into_iter().fold(String::new(), |mut path, (share, y)| {
        let _ = write!(path, "{}{} {}", if path.is_empty() { 'M' } else { ' ' }, tenth(share * WIDTH), tenth(y));
        path
    })
}

pub(super) fn across(share: f64) -> String {
    format!("{}%", (share * 10_000.0).round() / 100.0)
}

pub(super) fn tenth(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// Of a label in the widest of the usual fonts.
pub(super) fn text_width(text: &str) -> f64 {
    text.width() as f64 * 7.0
}
