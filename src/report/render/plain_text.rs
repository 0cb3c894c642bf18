//! The words of a piece of a page, in which terms are looked for.

use maud::{Markup, html};

use crate::report::chart::Chart;

/// Each tag becomes a space. Text cannot hold `<` or `>`, since maud escapes them.
pub fn of_markup(markup: &Markup) -> String {
    let texts = markup.0.split('<').map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text));
    texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join(" ")
}

/// Its title, caption, legend, labels and tips.
pub fn of_chart(chart: &Chart) -> String {
    of_markup(&html! {
        p { (chart.title) }
        p { (chart.caption) }
        @for key in &chart.drawing.legend { p { (key.label) } }
        (chart.inline())
    })
}
