//! Text in columns and paragraphs for a terminal. Whatever it is given stays text.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::text::{printable, printable_lines};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const CYAN: Style = AnsiColor::Cyan.on_default().bold();
pub const GREEN: Style = AnsiColor::Green.on_default().bold();
pub const RED: Style = AnsiColor::Red.on_default().bold();

pub const GAP: usize = 3;

/// The columns and rows of the terminal that results or progress go to.
pub fn terminal_size() -> Option<(u16, u16)> {
    let size = rustix::termios::tcgetwinsize(std::io::stdout());
    let size = size.or_else(|_| rustix::termios::tcgetwinsize(std::io::stderr())).ok()?;
    (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col, size.ws_row))
}

/// The terminal's, within what is pleasant to read.
pub fn width() -> usize {
    terminal_size().map_or(100, |(columns, _)| columns.into()).clamp(40, 120)
}

pub fn styled(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", printable(text))
}

/// Columns are right-aligned, unless they are set to the left.
pub struct Grid {
    is_left: Vec<bool>,
    rows: Vec<Vec<(Style, String)>>,
}

impl Grid {
    pub fn new(left: usize) -> Grid {
        Grid::aligned(&vec![true; left])
    }

    pub fn aligned(is_left: &[bool]) -> Grid {
        Grid { is_left: is_left.to_vec(), rows: Vec::new() }
    }

    pub fn heading(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.styled_row(cells.into_iter().map(|cell| (BOLD, cell)));
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.styled_row(cells.into_iter().map(|cell| (Style::new(), cell)));
    }

    pub fn styled_row(&mut self, cells: impl IntoIterator<Item = (Style, impl AsRef<str>)>) {
        self.rows.push(cells.into_iter().map(|(style, cell)| (style, printable(cell.as_ref()))).collect());
    }

    pub fn blank(&mut self) {
        self.rows.push(Vec::new());
    }

    pub fn render(&self) -> String {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widest = |column: usize| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|(_, cell)| cell.width()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..columns).map(widest).collect();
        let mut text = String::new();
        for row in &self.rows {
            let mut owed = 0;
            for (column, (style, cell)) in row.iter().enumerate() {
                let slack = widths[column] - cell.width();
                let (before, after) = if self.is_left.get(column) == Some(&true) { (0, slack) } else { (slack, 0) };
                owed += before;
                if !cell.is_empty() {
                    let _ = write!(text, "{:1$}{style}{cell}{style:#}", "", std::mem::take(&mut owed));
                }
                owed += after + GAP;
            }
            text.push('\n');
        }
        text
    }
}

/// Wraps `text` to the terminal after `lead`, with later lines indented as far. Lines that start with a space, such
/// as a log's, are left whole.
pub fn paragraph(lead: &str, lead_style: Style, text: &str) -> String {
    let (indent, limit) = (lead.width(), width());
    let (mut wrapped, mut column) = (styled(lead_style, lead), indent);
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

/// A remark in small print, indented.
pub fn aside(text: &str) -> String {
    paragraph("  ", Style::new(), text).lines().map(|line| styled(DIM, line) + "\n").collect()
}

/// A bar for each value, in proportion to the largest.
pub fn sparkline(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let largest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values
        .iter()
        .map(|value| if *value > 0.0 { BARS[((value / largest * 8.0).ceil() as usize).clamp(1, 8) - 1] } else { '·' })
        .collect()
}
