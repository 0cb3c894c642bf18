//! `report.html`: one file that needs no network, and reads without its script.

use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use url::Url;

use super::chart::{self, Chart, Drawing, Key, Swatch};
use super::document::{Block, Case, Document, Note};
use super::sheets::Sheet;
use crate::findings::answers::{Answer, Question};
use crate::text::printable_lines;

pub const FILE: &str = "report.html";

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// What stays in view of an answer that is more than twice as long, as with many engines.
const FIRST_SENTENCES: usize = 5;

/// A cell longer than this may wrap.
const SHORT_CELL: usize = 28;

/// With the address of a Perfetto UI, the page is one that `abreast open` serves, and has buttons that lead there.
pub fn render(document: &Document, perfetto: Option<&Url>) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy(perfetto.is_some()));
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (document.title) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) (PreEscaped(chart::STYLE)) }
            }
            body data-perfetto=[perfetto] {
                (header(document, perfetto.is_some()))
                main {
                    (answers(document))
                    @for section in &document.sections {
                        section id=(section.id) { h2 { (section.title) } (blocks(&section.blocks)) }
                    }
                }
                footer {
                    "Made by abreast " (env!("CARGO_PKG_VERSION")) ". "
                    @if perfetto.is_none() { code { "abreast open RUN" } " shows every token of this run in Perfetto." }
                }
                script { (PreEscaped(printable_lines(SCRIPT))) }
            }
        }
    };
    printable_lines(&page.0) + "\n"
}

/// The browser runs our script and no other, and fetches nothing but a timeline from the server that sent the page.
fn policy(is_served: bool) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, printable_lines(SCRIPT).as_bytes());
    let hash = base64::engine::general_purpose::STANDARD.encode(digest);
    let fetches = if is_served { "; connect-src 'self'" } else { "" };
    format!(
        "default-src 'none'; base-uri 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{hash}'{fetches}"
    )
}

fn header(document: &Document, is_served: bool) -> Markup {
    html! {
        header {
            p.byline { (document.byline.join(" · ")) }
            h1 { (document.title) }
            ul.entrants {
                @for entrant in &document.entrants {
                    li { (sample(&Key::new(entrant.ink, Swatch::Marker, ""))) b { (entrant.name) } " " span { (entrant.about) } }
                }
            }
            nav aria-label="Contents" {
                @for section in &document.sections { a href={"#" (section.id)} { (section.topic) } }
                @if is_served { button #timeline type="button" { "Open the timeline in Perfetto" } }
            }
        }
    }
}

fn answers(document: &Document) -> Markup {
    let said = |answer: &Answer| {
        let is_long = answer.sentences.len() > 2 * FIRST_SENTENCES && answer.question != Question::Choice;
        let (first, more) = answer.sentences.split_at(if is_long { FIRST_SENTENCES } else { answer.sentences.len() });
        html! {
            div {
                @for sentence in first { p { (sentence) } }
                @if is_long { details.folded { summary { (more.len()) " more" } @for sentence in more { p { (sentence) } } } }
                @for caveat in &answer.caveats { p.aside { (caveat) } }
            }
        }
    };
    html! {
        @if let Some(choice) = document.choice {
            div.choice {
                div { h2 { (choice.title) } (said(choice)) }
                @if let Some(chart) = document.charts().first() { figure { (drawn(chart)) } }
            }
         }
        @for section in &document.sections {
            @if let Some(answer) = section.answer { div.answer { h3 { a href={"#" (section.id)} { (answer.title) } } (said(answer)) } }
        }
    }
}

fn blocks(list: &[Block]) -> Markup {
    html! {
        @for block in list {
            @match block {
                Block::Heading(text) => h3 { (text) },
                Block::Text(text) => p { (text) },
                Block::Notes(notes) => ul.notes { @for each in notes { (note(each)) } },
                Block::Charts(charts) => div.charts { @for chart in charts { (figure(chart)) } },
                Block::Table(sheet) => (table(sheet)),
                Block::Folded(name, inner) => details.folded { summary { (name) } (blocks(inner)) },
                Block::Command(command) => pre { code { (command) } },
                Block::Cases(cases) => ul.cases { @for each in cases { (case(each)) } },
                Block::Timeline(request_id) => (timeline(request_id)),
            }
        }
    }
}

/// Only a page that is served shows it.
fn timeline(request_id: &str) -> Markup {
    html! { button type="button" data-request=(request_id) { "Open this request in Perfetto" } }
}

fn case(case: &Case) -> Markup {
    html! {
        li {
            p { (sample(&Key::new(case.ink, Swatch::Marker, ""))) b { (case.setting) } " " code.aside { (case.request_id) } }
            @for sentence in &case.sentences { p { (sentence) } }
            (timeline(&case.request_id))
        }
    }
}

fn note(note: &Note) -> Markup {
    html! {
        li {
            p { (note.text) }
            @if let Some(remedy) = &note.remedy { p.aside { "→ " (with_code(remedy)) } }
        }
    }
}

/// Advice names commands and keys between backticks.
fn with_code(text: &str) -> Markup {
    html! { @for (position, part) in text.split('`').enumerate() { @if position % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn sample(key: &Key) -> Markup {
    html! { svg.chart.sample width="20" height="14" aria-hidden="true" { (key.sample()) } }
}

fn figure(chart: &Chart) -> Markup {
    html! {
        figure.wide[chart.drawing.least_width.is_some()] id={"chart-" (chart.name)} {
            (drawn(chart))
            details.values { summary { "Values" } (table(&chart.drawing.values)) }
        }
    }
}

fn drawn(chart: &Chart) -> Markup {
    let Drawing { legend, margins: (left, right), least_width, .. } = &chart.drawing;
    let least = least_width.map_or(String::new(), |width| format!(";min-width:{width}px"));
    html! {
        figcaption { b { (chart.title) } " " span { (chart.caption) } }
        ul.legend { @for key in legend { li { (sample(key)) (key.label) } } }
        div.scrolls[least_width.is_some()] {
            div.plot style={"padding:0 " (right) "px 0 " (left) "px" (least)} { (chart.inline()) }
        }
    }
}

/// A first cell that repeats the one above is left out, so that rows form groups.
fn table(sheet: &Sheet) -> Markup {
    let class = |is_text: bool, cell: &str| match is_text {
        true if cell.chars().count() > SHORT_CELL => Some("text long"),
        true => Some("text"),
        false => None,
    };
    // In a table of words with a column for each engine, what holds for all of them stands once.
    let shared = |row: &[String]| {
        let others = row.get(1..).filter(|others| others.len() > 1 && others.iter().all(|cell| *cell == others[0]));
        others.filter(|_| sheet.is_text.iter().all(|is_text| *is_text)).map(<[String]>::len)
    };
    html! {
        @if !sheet.title.is_empty() { h4 { (sheet.title) } }
        div.scrolls {
            table {
                thead { tr { @for (name, is_text) in sheet.columns.iter().zip(&sheet.is_text) { th class=[class(*is_text, "")] { (name) } } } }
                @for group in sheet.rows.chunk_by(|a, b| a.first() == b.first()) {
                    tbody {
                        @for (position, row) in group.iter().enumerate() {
                            tr {
                                @let span = shared(row);
                                @for (column, (cell, is_text)) in row.iter().zip(&sheet.is_text).enumerate().take(if span.is_some() { 2 } else { row.len() }) {
                                    td class=[class(*is_text, cell)] colspan=[span.filter(|_| column == 1)] {
                                        @if column == 1 && span.is_some() { i { "each: " } } @if column > 0 || position == 0 { (cell) } }
                                }
                            }
                        }
                    }
                }
            }
        }
        @if let Some(note) = &sheet.note { p.aside { (with_code(note)) } }
    }
}
