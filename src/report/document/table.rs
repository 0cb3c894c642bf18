//! A table of plain text, which the terminal, the page and Markdown all show.

/// Stands where there is no figure.
pub const NONE: &str = "–";

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub title: String,
    pub columns: Vec<Column>,
    /// Each has a cell for every column.
    pub rows: Vec<Vec<Cell>>,
    pub note: Option<String>,
    /// A terminal shows a first cell that repeats only once, and breaks long headings.
    pub is_compact: bool,
}

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    /// A heading above this column and the following ones, up to the next that has one.
    pub group: Option<String>,
    /// Words are aligned to the left, and figures to the right.
    pub is_text: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cell {
    pub text: String,
    pub tone: Tone,
}

/// What a text means to the reader. Each output chooses how that looks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tone {
    #[default]
    Plain,
    Strong,
    Faint,
    Good,
    Bad,
    Warning,
    Hint,
}

impl Tone {
    pub fn cell(self, text: impl Into<String>) -> Cell {
        Cell { text: text.into(), tone: self }
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Cell {
        Tone::Plain.cell(text)
    }
}

impl Cell {
    pub fn none() -> Cell {
        Tone::Faint.cell(NONE)
    }
}

impl Table {
    pub fn new() -> Table {
        Table::default()
    }

    /// A compact table with a title.
    pub fn titled(title: impl Into<String>) -> Table {
        Table { title: title.into(), is_compact: true, ..Table::default() }
    }

    /// Adds columns of words.
    pub fn text(self, names: impl IntoIterator<Item = impl Into<String>>) -> Table {
        self.with_columns(None, names, true)
    }

    /// Adds columns of figures.
    pub fn figures(self, names: impl IntoIterator<Item = impl Into<String>>) -> Table {
        self.with_columns(None, names, false)
    }

    /// Adds columns of figures under one heading.
    pub fn group(self, heading: &str, names: impl IntoIterator<Item = impl Into<String>>) -> Table {
        self.with_columns(Some(heading.to_owned()), names, false)
    }

    fn with_columns(
        mut self,
        mut group: Option<String>,
        names: impl IntoIterator<Item = impl Into<String>>,
        is_text: bool,
    ) -> Table {
        self.columns.extend(names.into_iter().map(|name| Column { name: name.into(), group: group.take(), is_text }));
        self
    }

    /// A short row is filled up with empty cells.
    pub fn push(&mut self, cells: impl IntoIterator<Item = impl Into<Cell>>) {
        let mut row: Vec<Cell> = cells.into_iter().map(Into::into).collect();
        row.resize(self.columns.len(), Cell::default());
        self.rows.push(row);
    }

    pub fn with_rows(mut self, rows: impl IntoIterator<Item = Vec<String>>) -> Table {
        rows.into_iter().for_each(|row| self.push(row));
        self
    }

    pub fn with_note(self, note: impl Into<String>) -> Table {
        Table { note: Some(note.into()), ..self }
    }

    pub fn without_empty_columns(mut self) -> Table {
        for column in (0..self.columns.len()).rev() {
            if self.rows.iter().all(|row| row[column].text == NONE || row[column].text.is_empty()) {
                self.columns.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    /// Each column's name after that of its group, for an output with one row of headings.
    pub fn full_headings(&self) -> Vec<String> {
        let mut group = "";
        let mut headings = Vec::new();
        for column in &self.columns {
            group = column.group.as_deref().unwrap_or(group);
            headings.push(if group.is_empty() { column.name.clone() } else { format!("{group}, {}", column.name) });
        }
        headings
    }
}
