//! `report.md`: the report for a README, a wiki or an issue, with its charts as the files beside it.

use super::document::{Block, Document, Note};
use super::sheets::{Sheet, markdown_text as escaped};
use crate::findings::answers::Answer;
use crate::text::printable;

pub const FILE: &str = "report.md";

pub fn render(document: &Document) -> String {
    let entrants =
        document.entrants.iter().map(|entrant| format!("- **{}** {}", escaped(&entrant.name), escaped(&entrant.about)));
    let mut parts =
        vec![format!("# {}", escaped(&document.title)), escaped(&document.byline.join(" · ")), lines(entrants)];
    parts.extend(
        document.choice.into_iter().chain(document.sections.iter().filter_map(|section| section.answer)).map(answer),
    );
    for section in &document.sections {
        parts.push(format!("## {}", section.title));
        parts.extend(section.blocks.iter().map(block));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}

fn block(shown: &Block) -> String {
    match shown {
        Block::Heading(text) => format!("### {}", escaped(text)),
        Block::Text(text) => escaped(text),
        Block::Notes(notes) => lines(notes.iter().map(note)),
        Block::Charts(charts) => lines(
            charts.iter().map(|chart| format!("![{}]({}/{}.svg)", escaped(&chart.title), super::CHARTS, chart.name)),
        ),
        Block::Table(values) => table(values),
        Block::Folded(name, blocks) => {
            let inner: Vec<String> = blocks.iter().map(block).collect();
            let summary = maud::html! { summary { (printable(name)) } };
            format!("<details>{}\n\n{}\n\n</details>", summary.0, inner.join("\n\n"))
        }
        Block::Cases(cases) => lines(cases.iter().map(|case| {
            format!(
                "- **{}**, {}: {}",
                escaped(&case.setting),
                escaped(&case.request_id),
                escaped(&case.sentences.join(" "))
            )
        })),
        Block::Timeline(_) => String::new(),
        // Nothing in an indented block is markup, and nothing can end it early.
        Block::Command(command) => format!("    {}", printable(command)),
    }
}

fn note(note: &Note) -> String {
    let remedy = note.remedy.iter().map(|remedy| format!("  - {}", escaped(remedy)));
    lines([format!("- {}", escaped(&note.text))].into_iter().chain(remedy))
}

fn table(sheet: &Sheet) -> String {
    let note = sheet.note.as_ref().map_or(String::new(), |note| format!("\n{}", escaped(note)));
    format!("**{}**\n\n{}{note}", escaped(&sheet.title), sheet.markdown()).trim_end().to_owned()
}

fn answer(answer: &Answer) -> String {
    let caveats = answer.caveats.iter().map(|caveat| format!("\n\n> {}", escaped(caveat)));
    format!("**{}** {}{}", answer.title, escaped(&answer.sentences.join(" ")), caveats.collect::<String>())
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lines).join("\n")
}
