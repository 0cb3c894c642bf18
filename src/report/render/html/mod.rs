//! `report.html`: one file that needs no network, and reads without its script.

mod table;

use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use url::Url;

use super::plain_text;
use crate::report::chart::{self, Chart, Drawing, Key, RowNames, Swatch};
use crate::report::document::{Answer, Block, Document, ExplainedRequest, Note, Sentence, Table, UnexplainedTerms};
use crate::text::printable_lines;

pub const FILE: &str = "report.html";

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("perfetto.js"), include_str!("tips.js"), include_str!("page.js"));

/// What stays in view of an answer that is more than twice as long, as with many engines.
const FIRST_SENTENCES: usize = 5;

/// With the address of a Perfetto UI, the page is one that `abreast open` serves, and has buttons that lead there.
pub fn render(document: &Document, perfetto: Option<&Url>) -> String {
    let terms = &mut UnexplainedTerms::new(document.terms);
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
                    (answers(document, terms))
                    @for section in &document.sections {
                        section id=(section.id) {
                            (explained(html! { h2 { (section.title) } }, terms))
                            (blocks(&section.blocks, terms))
                        }
                    }
                }
                footer { "Made by abreast " (env!("CARGO_PKG_VERSION")) "." }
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
            @if !is_served { p.byline { code { "abreast open RUN" } " shows this page with links into Perfetto." } }
        }
    }
}

/// The meanings of the terms that `text` is the first to use.
fn meanings(text: &str, terms: &mut UnexplainedTerms) -> Markup {
    let used = terms.take_used_in(text);
    html! {
        @if !used.is_empty() {
            dl.terms { @for term in used { div { dt { (term.name) } " " dd { (term.meaning) } } } }
        }
    }
}

fn explained(content: Markup, terms: &mut UnexplainedTerms) -> Markup {
    html! { (content) (meanings(&plain_text::of_markup(&content), terms)) }
}

fn answers(document: &Document, terms: &mut UnexplainedTerms) -> Markup {
    html! {
        @if let Some(conclusion) = &document.conclusion {
            div.choice {
                div { h2 { (conclusion.title) } (answer(conclusion, conclusion.sentences.len(), terms)) }
                @if let Some(chart) = document.charts().first() { figure { (drawn(chart)) (meanings(&plain_text::of_chart(chart), terms)) } }
            }
        }
        @for section in &document.sections {
            @if let Some(found) = &section.answer {
                @let all = found.sentences.len();
                div.answer {
                    h3 { a href={"#" (section.id)} { (found.title) } }
                    (answer(found, if all > 2 * FIRST_SENTENCES { FIRST_SENTENCES } else { all }, terms))
                }
            }
        }
    }
}

/// The sentences after the first `in_view` are folded.
fn answer(answer: &Answer, in_view: usize, terms: &mut UnexplainedTerms) -> Markup {
    let (first, more) = answer.sentences.split_at(in_view);
    let sentences = |sentences: &[Sentence]| {
        html! { @for sentence in sentences { @if let Some(case) = &sentence.case { h4 { (case) } } p { (sentence.text) } } }
    };
    let said = html! {
        (sentences(first))
        @if !more.is_empty() { details.folded { summary { (more.len()) " more" } (sentences(more)) } }
        @for caveat in &answer.caveats { p.aside { (caveat) } }
    };
    let text = format!("{} {}", answer.title, plain_text::of_markup(&said));
    html! { div { (said) (meanings(&text, terms)) } }
}

fn blocks(list: &[Block], terms: &mut UnexplainedTerms) -> Markup {
    html! { @for shown in list { (block(shown, terms)) } }
}

fn block(shown: &Block, terms: &mut UnexplainedTerms) -> Markup {
    match shown {
        Block::Heading(text) => explained(html! { h3 { (text) } }, terms),
        Block::Text(text) => explained(html! { p { (text) } }, terms),
        Block::Aside(text) => explained(html! { p.aside { (text) } }, terms),
        Block::Labelled(label, text) => explained(html! { p { b { (label.text) } " " (text) } }, terms),
        Block::Path(label, path) => html! { p { (label.text) " " code { (path.to_string_lossy()) } } },
        Block::Notes(notes) => html! { ul.notes { @for each in notes { li { (explained(note(each), terms)) } } } },
        Block::Charts(charts) => html! { div.charts { @for chart in charts { (figure(chart, terms)) } } },
        Block::Table(shown) => explained(table(shown, &shown.title), terms),
        // A reader may never unfold it, so a term that it explains is explained again at its next use.
        Block::Folded { name, is_open, blocks: inner } => html! {
            details.folded open[*is_open] { summary { (name) } (blocks(inner, &mut terms.clone())) }
        },
        Block::Verbatim(text) => html! { div.verbatim { pre { code { (text) } } } },
        Block::Requests(requests) => {
            html! { ul.cases { @for each in requests { li { (explained(request(each), terms)) } } } }
        }
        Block::Timeline(request_id) => timeline(request_id, "Open this request in Perfetto"),
    }
}

/// Only a page that is served shows it.
fn timeline(request_id: &str, label: &str) -> Markup {
    html! { button type="button" data-request=(request_id) { (label) } }
}

fn request(request: &ExplainedRequest) -> Markup {
    html! {
        p { (sample(&Key::new(request.colour, Swatch::Marker, ""))) b { (request.setting) } " " code.aside { (request.request_id) } }
        @for sentence in &request.sentences { p { (sentence) } }
        p { (timeline(&request.request_id, "Open this request in Perfetto")) }
        @for similar in &request.similar {
            p { code { (similar.request_id) } " " (similar.detail) " " (timeline(&similar.request_id, "Open in Perfetto")) }
        }
    }
}

fn note(note: &Note) -> Markup {
    html! {
        p { (note.text) }
        @if let Some(remedy) = &note.remedy { p.aside { "→ " (with_code(remedy)) } }
    }
}

/// Advice names commands and keys between backticks.
fn with_code(text: &str) -> Markup {
    html! { @for (position, part) in text.split('`').enumerate() { @if position % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn sample(key: &Key) -> Markup {
    html! { svg.chart.sample width="20" height="14" aria-hidden="true" { (key.sample()) } }
}

fn figure(chart: &Chart, terms: &mut UnexplainedTerms) -> Markup {
    let values = table(&chart.drawing.values, &format!("Values: {}", chart.title));
    html! {
        figure.wide[chart.drawing.least_width.is_some()] id={"chart-" (chart.name)} {
            (drawn(chart))
            div.below {
                (meanings(&plain_text::of_chart(chart), terms))
                details.values { summary { "Values" } (explained(values, &mut terms.clone())) }
            }
        }
    }
}

fn drawn(chart: &Chart) -> Markup {
    let Drawing { legend, margins: (left, right), least_width, row_names, .. } = &chart.drawing;
    let least = least_width.map_or(String::new(), |width| format!(";min-width:{width}px"));
    let plot = html! { div.plot style={"padding:0 " (right) "px 0 " (left) "px" (least)} { (chart.inline()) } };
    html! {
        figcaption { b { (chart.title) } " " span { (chart.caption) } }
        ul.legend { @for key in legend { li { (sample(key)) (key.label) } } }
        @if least_width.is_some() {
            div.scrolls tabindex="0" role="group" aria-label=(chart.title) {
                div.named { @if let Some(names) = row_names { (sticky_names(names)) } (plot) }
            }
        } @else {
            (plot)
        }
    }
}

/// The drawing has the names too, so a screen reader skips these.
fn sticky_names(RowNames { top, row_height, names }: &RowNames) -> Markup {
    html! {
        div.names aria-hidden="true" style={"padding-top:" (top) "px;line-height:" (row_height) "px"} {
            @for name in names { div { (name) } }
        }
    }
}

fn table(table: &Table, label: &str) -> Markup {
    html! {
        @if !table.title.is_empty() { h4 { (table.title) } }
        (table::render(table, label))
        @if let Some(note) = &table.note { p.aside { (with_code(note)) } }
    }
}
