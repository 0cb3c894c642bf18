//! `report.html`: one file that needs no network, and reads without its script.

use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use url::Url;

use crate::report::chart::{self, Chart, Drawing, Key, Swatch};
use crate::report::document::{Answer, Block, Cell, Document, ExplainedRequest, Note, Sentence, Table};
use crate::text::printable_lines;

pub const FILE: &str = "report.html";

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("perfetto.js"), include_str!("page.js"));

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
                meta http-equiv="Content-Security-Policy" content=(policy(perfetto));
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

/// The browser runs our script and no other, and fetches only from the server that sent the page. It may also ask
/// whether Perfetto is up. A policy cannot name an IPv6 address, so then it names only the scheme.
fn policy(perfetto: Option<&Url>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, printable_lines(SCRIPT).as_bytes());
    let hash = base64::engine::general_purpose::STANDARD.encode(digest);
    let fetches = match perfetto.map(|url| (url, url.host())) {
        Some((url, Some(url::Host::Ipv6(_)))) => format!("; connect-src 'self' {}:", url.scheme()),
        Some((url, _)) => format!("; connect-src 'self' {}", url.origin().ascii_serialization()),
        None => String::new(),
    };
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
                @for engine in &document.engines {
                    li { (sample(&Key::new(engine.colour, Swatch::Marker, ""))) b { (engine.name) } " " span { (engine.about) } }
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
    html! {
        @if let Some(conclusion) = &document.conclusion {
            div.choice {
                div { h2 { (conclusion.title) } (answer(conclusion, conclusion.sentences.len())) }
                @if let Some(chart) = document.charts().first() { figure { (drawn(chart)) } }
            }
        }
        @for section in &document.sections {
            @if let Some(found) = &section.answer {
                @let all = found.sentences.len();
                div.answer {
                    h3 { a href={"#" (section.id)} { (found.title) } }
                    (answer(found, if all > 2 * FIRST_SENTENCES { FIRST_SENTENCES } else { all }))
                }
            }
        }
    }
}

/// The sentences after the first `in_view` are folded.
fn answer(answer: &Answer, in_view: usize) -> Markup {
    let (first, more) = answer.sentences.split_at(in_view);
    let sentences = |sentences: &[Sentence]| {
        html! { @for sentence in sentences { @if let Some(case) = &sentence.case { h4 { (case) } } p { (sentence.text) } } }
    };
    html! {
        div {
            (sentences(first))
            @if !more.is_empty() { details.folded { summary { (more.len()) " more" } (sentences(more)) } }
            @for caveat in &answer.caveats { p.aside { (caveat) } }
        }
    }
}

fn blocks(list: &[Block]) -> Markup {
    html! {
        @for block in list {
            @match block {
                Block::Heading(text) => h3 { (text) },
                Block::Text(text) => p { (text) },
                Block::Aside(text) => p.aside { (text) },
                Block::Labelled(label, text) => p { b { (label.text) } " " (text) },
                Block::Path(label, path) => p { (label.text) " " code { (path.to_string_lossy()) } },
                Block::Notes(notes) => ul.notes { @for each in notes { (note(each)) } },
                Block::Charts(charts) => div.charts { @for chart in charts { (figure(chart)) } },
                Block::Table(shown) => (table(shown)),
                Block::Folded { name, is_open, blocks: inner } => details.folded open[*is_open] { summary { (name) } (blocks(inner)) },
                Block::Verbatim(text) => pre { code { (text) } },
                Block::Requests(requests) => ul.cases { @for each in requests { (request(each)) } },
                Block::Timeline(request_id) => (timeline(request_id)),
            }
        }
    }
}

/// Only a page that is served shows it.
fn timeline(request_id: &str) -> Markup {
    html! { button type="button" data-request=(request_id) { "Open this request in Perfetto" } }
}

fn request(request: &ExplainedRequest) -> Markup {
    html! {
        li {
            p { (sample(&Key::new(request.colour, Swatch::Marker, ""))) b { (request.setting) } " " code.aside { (request.request_id) } }
            @for sentence in &request.sentences { p { (sentence) } }
            (timeline(&request.request_id))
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

/// Rows with the same first cell form a group, in which only the first shows it.
fn table(table: &Table) -> Markup {
    let headings = table.full_headings().into_iter().zip(&table.columns);
    html! {
        @if !table.title.is_empty() { h4 { (table.title) } }
        div.scrolls {
            table {
                thead { tr { @for (name, column) in headings { th class=[class(column.is_text, "")] { (name) } } } }
                @for group in table.rows.chunk_by(|a, b| a.first() == b.first()) {
                    tbody { @for (position, cells) in group.iter().enumerate() { (row(table, cells, position == 0)) } }
                }
            }
        }
        @if let Some(note) = &table.note { p.aside { (with_code(note)) } }
    }
}

fn row(table: &Table, cells: &[Cell], starts_group: bool) -> Markup {
    let Some((first, others)) = cells.split_first() else { return html! {} };
    // In a table of words with a column for each engine, what holds for all of them stands once.
    let is_shared = table.columns.iter().all(|column| column.is_text)
        && others.len() > 1
        && others.iter().all(|cell| *cell == others[0]);
    html! {
        tr {
            td class=[class(table.columns[0].is_text, &first.text)] { @if starts_group { (first.text) } }
            @if is_shared {
                td class=[class(true, &others[0].text)] colspan=(others.len()) { i { "each: " } (others[0].text) }
            } @else {
                @for (cell, column) in others.iter().zip(&table.columns[1..]) {
                    td class=[class(column.is_text, &cell.text)] { (cell.text) }
                }
            }
        }
    }
}

fn class(is_text: bool, text: &str) -> Option<&'static str> {
    is_text.then(|| if text.chars().count() > SHORT_CELL { "text long" } else { "text" })
}
