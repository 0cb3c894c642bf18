//! One document gives the same content in each output, and foreign text stays text in all of them.

use super::{html, markdown, terminal};
use crate::report::document::{Block, Document, Section, Table, Tone};

fn document(name: &str) -> Document {
    let mut table = Table::new().text(["Stage"]).group("a", ["ms", "share"]);
    table.push([name.into(), Tone::Bad.cell("12.5"), "40%".into()]);
    table.push(["decode", "3"]);
    Document::new("Title", vec![Section::new("Stages", [Block::Table(table)])])
}

#[test]
fn words_are_aligned_to_the_left_and_figures_to_the_right() {
    let screen = anstream::adapter::strip_str(&terminal::render(&document("queue"))).to_string();
    let expected =
        ["Title", "", "Stages", "            a", "Stage      ms   share", "queue    12.5     40%", "decode      3"];
    assert_eq!(screen.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn markdown_names_each_column_with_its_group() {
    let expected =
        "| Stage  |    a, ms | a, share |\n| :----- | -------: | -------: |\n| queue  | **12.5** |      40% |";
    assert!(markdown::render(&document("queue"), 1).contains(expected), "{}", markdown::render(&document("queue"), 1));
}

#[test]
fn a_cell_is_never_markup() {
    let document = document("<img>|\x1b[2J");
    assert!(!terminal::render(&document).contains("\x1b[2J"));
    assert!(markdown::render(&document, 1).contains("&#60;img&#62;\\|"));
    assert!(html::render(&document, None).contains("&lt;img&gt;|"));
}
