//! Each finding as a table of plain text, which the terminal, the page and the Markdown all show.

mod conditions;
mod questions;

pub use conditions::{disclosure, fairness};

use super::grid::{Grid, aside};
use crate::findings::answers::Question;
use crate::findings::{Estimate, Findings};
use crate::model::Run;
use crate::text::figure;

/// Stands where there is no figure.
pub const NONE: &str = "–";

#[derive(Clone, Debug, Default)]
pub struct Sheet {
    pub title: String,
    pub columns: Vec<String>,
    /// The columns that hold words. The others hold figures, and are set to the right.
    pub is_text: Vec<bool>,
    pub rows: Vec<Vec<String>>,
    pub note: Option<String>,
}

/// The tables behind an answer; none where the run has no data for them.
pub fn of(question: Question, run: &Run, findings: &Findings) -> Vec<Sheet> {
    let sheets = match question {
        Question::Scaling => {
            findings.scaling.iter().flat_map(|scaling| questions::scaling(run, findings, scaling)).collect()
        }
        Question::Greedy => vec![questions::greedy(run, findings)],
        Question::Reuse => vec![questions::reuse(run, findings)],
        Question::Crossings => vec![questions::crossings(findings)],
        Question::Exhaustion => vec![questions::exhaustion(run, findings)],
        Question::Depth => vec![questions::depth(run, findings)],
        Question::ColdStart => vec![questions::cold_start(findings)],
        Question::Ranking => findings.ranking.iter().map(questions::ranking).collect(),
        Question::Capacity => vec![questions::capacity(run, findings)],
        Question::Choice => Vec::new(),
    };
    sheets.into_iter().filter(|sheet| !sheet.rows.is_empty()).collect()
}

impl Sheet {
    /// A column whose name starts with `<` holds words.
    pub fn new(title: impl Into<String>, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Sheet {
        let column = |name: &str| (name.strip_prefix('<').unwrap_or(name).to_owned(), name.starts_with('<'));
        let (columns, is_text) = columns.into_iter().map(|name| column(name.as_ref())).unzip();
        Sheet { title: title.into(), columns, is_text, ..Sheet::default() }
    }

    pub fn with_rows(self, rows: impl IntoIterator<Item = Vec<String>>) -> Sheet {
        Sheet { rows: rows.into_iter().collect(), ..self }
    }

    pub fn with_note(self, note: impl Into<String>) -> Sheet {
        Sheet { note: Some(note.into()), ..self }
    }

    pub fn without_empty_columns(mut self) -> Sheet {
        for column in (0..self.columns.len()).rev() {
            if self.rows.iter().all(|row| row[column] == NONE || row[column].is_empty()) {
                self.columns.remove(column);
                self.is_text.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    /// A heading's words are stacked where that makes its column narrower.
    pub fn for_terminal(&self) -> String {
        let mut grid = Grid::aligned(&self.is_text);
        let widest = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let halves = self.columns.iter().enumerate().map(|(column, name)| {
            let gaps = name.match_indices(' ').map(|(at, _)| (&name[..at], &name[at + 1..]));
            let split = gaps.min_by_key(|(above, below)| above.len().max(below.len()));
            split.filter(|_| name.chars().count() > widest(column)).unwrap_or(("", name))
        });
        let (above, below): (Vec<&str>, Vec<&str>) = halves.unzip();
        [above, below]
            .iter()
            .filter(|line| line.iter().any(|word| !word.is_empty()))
            .for_each(|line| grid.heading(line));
        for (position, row) in self.rows.iter().enumerate() {
            let is_repeat = position > 0 && self.rows[position - 1][0] == row[0];
            grid.row(row.iter().enumerate().map(|(column, cell)| if column == 0 && is_repeat { "" } else { cell }));
        }
        let table: String = grid.render().lines().map(|line| format!("  {line}\n")).collect();
        table + &self.note.as_ref().map_or(String::new(), |note| aside(note))
    }

    pub fn markdown(&self) -> String {
        let cells = |row: &[String]| row.iter().map(|cell| markdown_text(cell)).collect::<Vec<_>>();
        let lines: Vec<Vec<String>> = [&self.columns].into_iter().chain(&self.rows).map(|row| cells(row)).collect();
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).fold(3, usize::max).min(48);
        let columns: Vec<(usize, bool)> =
            self.is_text.iter().enumerate().map(|(column, is_text)| (width(column), *is_text)).collect();
        let line = |cells: &Vec<String>| {
            let padded = |(cell, (width, is_text)): (&String, &(usize, bool))| {
                if *is_text { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            };
            format!("| {} |\n", cells.iter().zip(&columns).map(padded).collect::<Vec<_>>().join(" | "))
        };
        let rule = |(width, is_text): &(usize, bool)| {
            if *is_text { format!(":{}", "-".repeat(width - 1)) } else { format!("{}:", "-".repeat(width - 1)) }
        };
        let body: String = lines[1..].iter().map(line).collect();
        line(&lines[0]) + &line(&columns.iter().map(rule).collect()) + &body
    }
}

/// Text that Markdown, and a forge that looks for mentions, show as it is, on one line.
pub fn markdown_text(text: &str) -> String {
    let text = crate::text::printable(text);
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

fn or_none(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| NONE.into())
}

fn number(value: Option<f64>) -> String {
    or_none(value.map(figure))
}

/// "120 ±4%".
pub fn estimate(estimate: &Estimate) -> String {
    match estimate.interval.filter(|_| estimate.value > 0.0) {
        Some((_, high)) => {
            format!("{} ±{:.0}%", figure(estimate.value), (100.0 * (high / estimate.value - 1.0)).ceil())
        }
        None => figure(estimate.value),
    }
}
