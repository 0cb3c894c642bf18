//! A table on the page. It scrolls sideways where it is too wide, and its rows' names stay in view.

use maud::{Markup, html};

use crate::report::document::{Cell, Table};

/// A cell longer than this may wrap.
const SHORT_CELL: usize = 28;

/// On a phone, the columns that stay in view are together at most this many characters wide.
const MAX_NAME_CHARS: usize = 20;

const CHARACTER_EM: f64 = 0.58;

/// Rows with the same first cell form a group, in which only the first shows it. `label` names it for a screen reader.
pub fn render(table: &Table, label: &str) -> Markup {
    let names = name_columns(table);
    let headings = table.full_headings();
    let width = |column: usize| {
        let cells = table.rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.text.as_str());
        let heading_words = headings.get(column).into_iter().flat_map(|heading| heading.split(' '));
        let widest = cells.chain(heading_words).map(|text| text.chars().count()).max().unwrap_or(0);
        let chars = widest.min(if names == 1 { MAX_NAME_CHARS * 2 / 3 } else { MAX_NAME_CHARS / 2 });
        format!("{:.1}em", chars as f64 * CHARACTER_EM + 0.4)
    };
    html! {
        div.scrolls tabindex="0" role="group" aria-label=(label) {
            table style={"--first:" (width(0)) ";--second:" (width(1))} {
                thead {
                    tr {
                        @for (position, (name, column)) in headings.iter().zip(&table.columns).enumerate() {
                            th.text[column.is_text].name[position < names] scope="col" { (name) }
                        }
                    }
                }
                @for group in table.rows.chunk_by(|a, b| a.first() == b.first()) {
                    tbody { @for (position, cells) in group.iter().enumerate() { (row(table, cells, names, position == 0)) } }
                }
            }
        }
    }
}

/// How many columns it takes to tell the rows apart: the second too where the first repeats.
fn name_columns(table: &Table) -> usize {
    let has_groups = table.rows.windows(2).any(|pair| pair[0].first() == pair[1].first());
    if has_groups && table.columns.len() > 2 { 2 } else { 1 }
}

fn row(table: &Table, cells: &[Cell], names: usize, starts_group: bool) -> Markup {
    let Some((_, others)) = cells.split_first() else { return html! {} };
    // In a table of words with a column for each engine, what holds for all of them stands once.
    let is_shared = table.columns.iter().all(|column| column.is_text)
        && others.len() > 1
        && others.iter().all(|cell| *cell == others[0]);
    let shown = if is_shared { 1 } else { cells.len() };
    let is_long = |cell: &Cell| cell.text.chars().count() > SHORT_CELL;
    html! {
        tr {
            @for (position, (cell, column)) in cells.iter().zip(&table.columns).take(shown).enumerate() {
                @let is_long = column.is_text && is_long(cell);
                @if position < names {
                    th.name.text[column.is_text].long[is_long] scope="row" { @if starts_group || position > 0 { (cell.text) } }
                } @else {
                    td.text[column.is_text].long[is_long] { (cell.text) }
                }
            }
            @if is_shared {
                td.text.long[is_long(&others[0])] colspan=(others.len()) { i { "each: " } (others[0].text) }
            }
        }
    }
}
