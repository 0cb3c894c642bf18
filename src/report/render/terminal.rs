//! A document as text for a terminal, wrapped to its width.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::report::document::{Answer, Block, Cell, Document, Note, Section, Table, Tone};
use crate::text::{printable, printable_lines};

/// Between two columns.
pub const GAP: usize = 3;

/// Of what belongs to an answer.
const INDENT: &str = "  ";

/// The columns and rows of the terminal that results or progress go to.
pub fn terminal_size() -> Option<(u16, u16)> {
    let size = rustix::termios::tcgetwinsize(std::io::stdout());
    let size = size.or_else(|_| rustix::termios::tcgetwinsize(std::io::stderr())).ok()?;
    (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col, size.ws_row))
}

/// The terminal's width, limited to what is easy to read.
pub fn width() -> usize {
    terminal_size().map_or(100, |(columns, _)| columns.into()).clamp(40, 120)
}

pub fn styled(tone: Tone, text: &str) -> String {
    let style = match tone {
        Tone::Plain => Style::new(),
        Tone::Strong => Style::new().bold(),
        Tone::Faint => Style::new().dimmed(),
        Tone::Good => AnsiColor::Green.on_default().bold(),
        Tone::Bad => AnsiColor::Red.on_default().bold(),
        Tone::Warning => AnsiColor::Yellow.on_default().bold(),
        Tone::Hint => AnsiColor::Cyan.on_default().bold(),
    };
    format!("{style}{}{style:#}", printable(text))
}

/// A blank line stands between sections. Charts are left out.
pub fn render(document: &Document) -> String {
    let mut parts = vec![heading(&document.title)];
    parts.extend(document.sections.iter().filter(|section| !section.is_empty()).map(section));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn heading(text: &str) -> String {
    if text.is_empty() { String::new() } else { styled(Tone::Strong, text) + "\n" }
}

fn section(section: &Section) -> String {
    let mut text = heading(&section.title);
    let Some(found) = &section.answer else { return text + &blocks(&section.blocks, "") };
    text += &answer(found);
    if !section.blocks.is_empty() {
        text += "\n";
    }
    text + &blocks(&section.blocks, INDENT)
}

fn answer(answer: &Answer) -> String {
    let mut text = String::new();
    let mut indent = INDENT.to_owned();
    for sentence in &answer.sentences {
        if let Some(case) = &sentence.case {
            text += &format!("{INDENT}{}", heading(case));
            indent = INDENT.repeat(2);
        }
        text += &paragraph(&indent.as_str().into(), &sentence.text);
    }
    text.extend(answer.caveats.iter().map(|caveat| aside(INDENT, caveat)));
    text
}

/// A blank line stands before a table that follows another block, and after it unless an aside follows.
fn blocks(blocks: &[Block], indent: &str) -> String {
    let stands_apart = |block: &Block| matches!(block, Block::Table(_) | Block::Verbatim(_) | Block::Folded { .. });
    let mut text = String::new();
    for (position, shown) in blocks.iter().enumerate() {
        let follows_table = position > 0 && stands_apart(&blocks[position - 1]) && !matches!(shown, Block::Aside(_));
        if follows_table || (position > 0 && stands_apart(shown)) {
            text += "\n";
        }
        text += &block(shown, indent);
    }
    text
}

fn block(shown: &Block, indent: &str) -> String {
    match shown {
        Block::Heading(text) => format!("{indent}{}", heading(text)),
        Block::Text(text) => paragraph(&indent.into(), text),
        Block::Aside(text) => aside(indent, text),
        Block::Labelled(label, text) => paragraph(&label.tone.cell(format!("{indent}{} ", label.text)), text),
        Block::Path(label, path) => {
            format!("{} {}\n", styled(label.tone, &label.text), printable(&path.to_string_lossy()))
        }
        Block::Notes(notes) => notes.iter().map(note).collect(),
        Block::Table(shown) => {
            let lines: String = table(shown).lines().map(|line| format!("{indent}{line}\n")).collect();
            lines + &shown.note.as_ref().map_or(String::new(), |note| aside(indent, note))
        }
        Block::Folded { name, blocks: inner, .. } => heading(name) + &blocks(inner, indent),
        Block::Verbatim(text) => printable_lines(text) + "\n",
        Block::Charts(_) | Block::Requests(_) | Block::Timeline(_) => String::new(),
    }
}

fn note(Note { label, text, remedy }: &Note) -> String {
    let lead = label.tone.cell(format!("{}: ", label.text));
    let arrow = Tone::Faint.cell(format!("{:>1$}", "→ ", lead.text.width()));
    paragraph(&lead, text) + &remedy.as_ref().map_or(String::new(), |remedy| paragraph(&arrow, remedy))
}

/// Without its title and its note.
pub fn table(table: &Table) -> String {
    let mut lines: Vec<Vec<Cell>> = headings(table);
    for (position, row) in table.rows.iter().enumerate() {
        let mut cells: Vec<Cell> = row.iter().map(|cell| cell.tone.cell(printable(&cell.text))).collect();
        if table.is_compact && position > 0 && table.rows[position - 1][0] == row[0] {
            cells[0] = Cell::default();
        }
        lines.push(cells);
    }
    let widest = |column: usize| lines.iter().map(|line| line[column].text.width()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..table.columns.len()).map(widest).collect();
    let mut text = String::new();
    for line in &lines {
        // Spaces are written only before a cell with text, so that no line ends in them.
        let mut pending_spaces = 0;
        for ((cell, column), width) in line.iter().zip(&table.columns).zip(&widths) {
            let padding = width - cell.text.width();
            let (before, after) = if column.is_text { (0, padding) } else { (padding, 0) };
            pending_spaces += before;
            if !cell.text.is_empty() {
                text += &" ".repeat(std::mem::take(&mut pending_spaces));
                text += &styled(cell.tone, &cell.text);
            }
            pending_spaces += after + GAP;
        }
        text.push('\n');
    }
    text
}

/// The upper row holds the groups, or in a compact table the first half of each name that is wider than its column.
fn headings(table: &Table) -> Vec<Vec<Cell>> {
    let (mut upper, mut lower) = (Vec::new(), Vec::new());
    for (position, column) in table.columns.iter().enumerate() {
        let name = column.name.as_str();
        let widest_cell = table.rows.iter().map(|row| row[position].text.width()).max().unwrap_or(0);
        let breaks = name.match_indices(' ').map(|(at, _)| (&name[..at], &name[at + 1..]));
        let best_break = breaks.min_by_key(|(above, below)| above.len().max(below.len()));
        let halves = best_break.filter(|_| table.is_compact && name.width() > widest_cell);
        let (above, below) = halves.unwrap_or((column.group.as_deref().unwrap_or(""), name));
        upper.push(Tone::Strong.cell(printable(above)));
        lower.push(Tone::Strong.cell(printable(below)));
    }
    [upper, lower].into_iter().filter(|row| row.iter().any(|cell| !cell.text.is_empty())).collect()
}

/// Wraps `text` to the terminal after `lead`, with later lines indented as far. Lines that start with a space, such
/// as a log's, are left whole.
pub fn paragraph(lead: &Cell, text: &str) -> String {
    let (indent, limit) = (lead.text.width(), width());
    let mut wrapped = styled(lead.tone, &lead.text);
    let mut column = indent;
    for (number, line) in printable_lines(text).lines().enumerate() {
        let words: Vec<&str> = if line.starts_with(' ') { vec![line] } else { line.split(' ').collect() };
        for (position, word) in words.into_iter().enumerate() {
            if (position == 0 && number > 0) || (column > indent && column + 1 + word.width() > limit) {
                let _ = write!(wrapped, "\n{:indent$}", "");
                column = indent;
            }
            let space = if column > indent { " " } else { "" };
            wrapped.extend([space, word]);
            column += space.len() + word.width();
        }
    }
    wrapped + "\n"
}

fn aside(indent: &str, text: &str) -> String {
    paragraph(&indent.into(), text).lines().map(|line| styled(Tone::Faint, line) + "\n").collect()
}
