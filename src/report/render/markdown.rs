//! A document as Markdown, for a README, a wiki, an issue or a pull request. Its charts are the files beside it.

use super::plain_text;
use crate::report::chart::Chart;
use crate::report::document::{Answer, Block, Cell, Document, ExplainedRequest, Note, Table, Tone, UnexplainedTerms};
use crate::text::{printable, printable_lines};

pub const FILE: &str = "report.md";

/// The folder of the charts, beside the file.
pub const CHARTS: &str = "charts";

/// Cells are padded so that the source reads as a table too, up to this width.
const MAX_PADDED_WIDTH: usize = 48;

/// `title_level` is 1 for a file of its own, and more for text that is pasted into another.
pub fn render(document: &Document, title_level: usize) -> String {
    let heading =
        |below_title: usize, text: &str| format!("{} {}", "#".repeat(title_level + below_title), escaped(text));
    let engines =
        document.engines.iter().map(|engine| format!("- **{}** {}", escaped(&engine.name), escaped(&engine.about)));
    let mut parts = vec![heading(0, &document.title), escaped(&document.byline.join(" · ")), lines(engines)];
    let answers = document.sections.iter().filter_map(|section| section.answer.as_ref());
    let terms = &mut UnexplainedTerms::new(document.terms);
    parts.extend(document.conclusion.iter().chain(answers).map(|shown| explained(answer(shown), terms)));
    for section in &document.sections {
        if !section.title.is_empty() {
            parts.push(explained(heading(1, &section.title), terms));
        }
        parts.extend(section.blocks.iter().map(|shown| block(shown, terms)));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}

/// A paragraph with the meanings of the terms that `text` is the first to use, or nothing.
fn meanings(text: &str, terms: &mut UnexplainedTerms) -> String {
    let used = terms.take_used_in(text);
    let items = lines(used.iter().map(|term| format!("> - *{}:* {}", escaped(term.name), escaped(term.meaning))));
    if items.is_empty() { items } else { format!("\n\n{items}") }
}

fn explained(text: String, terms: &mut UnexplainedTerms) -> String {
    let meanings = meanings(&text, terms);
    text + &meanings
}

fn block(shown: &Block, terms: &mut UnexplainedTerms) -> String {
    match shown {
        Block::Heading(text) => explained(format!("### {}", escaped(text)), terms),
        Block::Text(text) | Block::Aside(text) => explained(escaped(text), terms),
        Block::Labelled(label, text) => {
            explained(format!("**{}** {}", escaped(label.text.trim()), escaped(text)), terms)
        }
        Block::Path(label, path) => format!("{} {}", escaped(&label.text), escaped(&path.to_string_lossy())),
        Block::Notes(notes) => explained(lines(notes.iter().map(note)), terms),
        Block::Charts(charts) => Vec::from_iter(charts.iter().map(|shown| chart(shown, terms))).join("\n\n"),
        Block::Table(shown) => {
            let title =
                if shown.title.is_empty() { String::new() } else { format!("**{}**\n\n", escaped(&shown.title)) };
            let note = shown.note.as_ref().map_or(String::new(), |note| format!("\n\n{}", escaped(note)));
            explained(title + &table(shown) + &note, terms)
        }
        Block::Folded { name, is_open, blocks } => {
            // A reader may never unfold it, so a term that it explains is explained again at its next use.
            let terms = &mut terms.clone();
            let inner: Vec<String> = blocks.iter().map(|shown| block(shown, terms)).collect();
            let summary = maud::html! { summary { (printable(name)) } }.into_string();
            format!("<details{}>{summary}\n\n{}\n\n</details>", if *is_open { " open" } else { "" }, inner.join("\n\n"))
        }
        Block::Requests(requests) => explained(lines(requests.iter().map(request)), terms),
        Block::Timeline(_) => String::new(),
        // Nothing in an indented block is markup, and nothing can end it early.
        Block::Verbatim(text) => lines(printable_lines(text).lines().map(|line| format!("    {line}"))),
    }
}

fn chart(chart: &Chart, terms: &mut UnexplainedTerms) -> String {
    let meanings = meanings(&plain_text::of_chart(chart), terms);
    format!("![{}]({CHARTS}/{}.svg){meanings}", escaped(&chart.title), chart.name)
}

fn request(request: &ExplainedRequest) -> String {
    let (setting, id) = (escaped(&request.setting), escaped(&request.request_id));
    let own = format!("- **{setting}**, {id}: {}", escaped(&request.sentences.join(" ")));
    let similar =
        request.similar.iter().map(|other| format!("  - {} {}", escaped(&other.request_id), escaped(&other.detail)));
    lines([own].into_iter().chain(similar))
}

fn note(note: &Note) -> String {
    let remedy = note.remedy.iter().map(|remedy| format!("  - {}", escaped(remedy)));
    lines([format!("- {}", escaped(&note.text))].into_iter().chain(remedy))
}

/// Without its title and its note. What is bad is bold.
pub fn table(table: &Table) -> String {
    let cell = |cell: &Cell| match cell.tone {
        Tone::Bad if !cell.text.is_empty() => format!("**{}**", escaped(&cell.text)),
        _ => escaped(&cell.text),
    };
    let mut rows: Vec<Vec<String>> = vec![table.full_headings().iter().map(|name| escaped(name)).collect()];
    rows.extend(table.rows.iter().map(|row| row.iter().map(cell).collect()));
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let widths: Vec<usize> = (0..table.columns.len()).map(|column| widest(column).min(MAX_PADDED_WIDTH)).collect();
    let layout = || table.columns.iter().map(|column| column.is_text).zip(widths.iter().copied());
    let rule = layout().map(|(is_text, width)| {
        let dashes = "-".repeat(width - 1);
        if is_text { format!(":{dashes}") } else { format!("{dashes}:") }
    });
    rows.insert(1, rule.collect());
    lines(rows.iter().map(|row| {
        let padded =
            row.iter().zip(layout()).map(
                |(cell, (is_text, width))| {
                    if is_text { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
                },
            );
        format!("| {} |", padded.collect::<Vec<_>>().join(" | "))
    }))
}

fn answer(answer: &Answer) -> String {
    let mut text = format!("**{}**", answer.title);
    for sentence in &answer.sentences {
        if let Some(case) = &sentence.case {
            text += &format!("\n\n*{}:*", escaped(case));
        }
        text += &format!(" {}", escaped(&sentence.text));
    }
    text.extend(answer.caveats.iter().map(|caveat| format!("\n\n> {}", escaped(caveat))));
    text
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lines).join("\n")
}

/// On one line, and such that neither Markdown nor a forge that links @names and #numbers changes it.
fn escaped(text: &str) -> String {
    let text = printable(text);
    let escape = |(at, c): (usize, char)| {
        let joins = |side: Option<char>| side.is_some_and(char::is_alphanumeric);
        let (before, after) = (text[..at].chars().next_back(), text[at + c.len_utf8()..].chars().next());
        match c {
            '_' if joins(before) && joins(after) => c.to_string(),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{c}"),
            '<' | '>' | '&' => format!("&#{};", u32::from(c)),
            '@' | '#' if joins(after) || c == '#' => format!("{c}&#8203;"),
            c => c.to_string(),
        }
    };
    text.char_indices().map(escape).collect()
}
