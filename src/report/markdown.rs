//! `report.md`: the report for a README, a wiki or an issue, with its charts as the files beside it.

use super::document::{Block, Document, Note, Table};
use crate::text::printable;

pub const FILE: &str = "report.md";

pub fn render(document: &Document) -> String {
    let entrants =
        document.entrants.iter().map(|entrant| format!("- **{}** {}", escaped(&entrant.name), escaped(&entrant.about)));
    let mut parts =
        vec![format!("# {}", escaped(&document.title)), escaped(&document.byline.join(" · ")), lines(entrants)];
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
            format!("### {}\n\n{}", escaped(name), inner.join("\n\n"))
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

fn table(table: &Table) -> String {
    let row =
        |cells: &[String]| format!("| {} |", cells.iter().map(|cell| escaped(cell)).collect::<Vec<_>>().join(" | "));
    let rule: String =
        (0..table.columns.len()).map(|column| if column < table.left { "|:--" } else { "|--:" }).collect();
    lines([row(&table.columns), rule + "|"].into_iter().chain(table.rows.iter().map(|cells| row(cells))))
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lines).join("\n")
}

/// Text on one line, in which Markdown finds nothing to obey.
pub fn escaped(text: &str) -> String {
    let text = printable(text);
    let text = text.trim();
    let digits = text.len() - text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    let mut escaped = String::new();
    for (at, c) in text.char_indices() {
        let ends_word = text[at + c.len_utf8()..].chars().next().is_none_or(|next| next == ' ');
        let starts_list = (at == 0 && "-+=".contains(c)) || (at == digits && at > 0 && ".)".contains(c) && ends_word);
        if starts_list || "\\`*_[]<>|&~$#".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
        // A zero-width space keeps a forge from notifying whoever has that name.
        if c == '@' && !ends_word {
            escaped.push_str("&#8203;");
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_is_escaped_and_figures_are_left_alone() {
        assert_eq!(escaped("<b>a|b</b> ![x](y)\n# `c`"), r"\<b\>a\|b\</b\> !\[x\](y) \# \`c\`");
        assert_eq!(["1. a", "- a", "    a", "1.5 ms (p50)"].map(escaped), [r"1\. a", r"\- a", "a", "1.5 ms (p50)"]);
    }
}
