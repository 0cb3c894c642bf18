//! The one model of everything that abreast shows: sections of sentences, tables and charts. It knows nothing of runs.
//!
//! `sections/` and `screens/` make documents of findings, and `render/` writes a document for the terminal, as HTML or
//! as Markdown.

pub mod table;
mod term;

use std::path::PathBuf;

pub use self::table::{Cell, NONE, Table, Tone};
pub use self::term::{Term, UnexplainedTerms};
use super::chart::{Chart, Colour};

#[derive(Default)]
pub struct Document {
    pub title: String,
    /// When, on what and how, in a few words each.
    pub byline: Vec<String>,
    pub engines: Vec<EngineKey>,
    /// The answer that stands above all others.
    pub conclusion: Option<Answer>,
    pub sections: Vec<Section>,
    /// A page and Markdown explain each of these where they first use it.
    pub terms: &'static [Term],
}

/// An engine in the legend at the head of a report.
pub struct EngineKey {
    pub name: String,
    pub colour: Colour,
    /// Its version and its model.
    pub about: String,
}

#[derive(Default)]
pub struct Section {
    /// Its anchor on the page.
    pub id: &'static str,
    /// A word or two, for the list of contents.
    pub topic: &'static str,
    pub title: String,
    /// The blocks are its evidence. A report has all answers at its head.
    pub answer: Option<Answer>,
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub title: &'static str,
    pub sentences: Vec<Sentence>,
    pub caveats: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Sentence {
    /// Where an answer covers several cases, the name of the case that this sentence begins.
    pub case: Option<String>,
    pub text: String,
}

pub enum Block {
    Heading(String),
    Text(String),
    /// Text in small print.
    Aside(String),
    /// A paragraph that opens with a label.
    Labelled(Cell, String),
    /// A path after a label. It is never wrapped.
    Path(Cell, PathBuf),
    Notes(Vec<Note>),
    Charts(Vec<Chart>),
    Table(Table),
    /// A page and Markdown show only its name until it is opened. A terminal shows all of it.
    Folded {
        name: String,
        is_open: bool,
        blocks: Vec<Block>,
    },
    /// Text to be copied as it is, such as a command. A page gives it a copy button.
    Verbatim(String),
    Requests(Vec<ExplainedRequest>),
    /// A button that opens the timeline of the request with this id, on a page that is served.
    Timeline(String),
}

pub struct ExplainedRequest {
    pub request_id: String,
    pub colour: Colour,
    /// Its engine and level.
    pub setting: String,
    pub sentences: Vec<String>,
    /// Others that the same sentences explain.
    pub similar: Vec<SimilarRequest>,
}

pub struct SimilarRequest {
    pub request_id: String,
    /// What sets it apart, such as its time.
    pub detail: String,
}

pub struct Note {
    /// What a terminal calls it, such as "warning".
    pub label: Cell,
    pub text: String,
    pub remedy: Option<String>,
}

impl Document {
    pub fn new(title: impl Into<String>, sections: Vec<Section>) -> Document {
        Document { title: title.into(), sections, ..Document::default() }
    }

    pub fn charts(&self) -> Vec<&Chart> {
        fn within(blocks: &[Block]) -> Vec<&Chart> {
            let charts = blocks.iter().flat_map(|block| match block {
                Block::Charts(charts) => charts.iter().collect(),
                Block::Folded { blocks, .. } => within(blocks),
                _ => Vec::new(),
            });
            charts.collect()
        }
        self.sections.iter().flat_map(|section| within(&section.blocks)).collect()
    }
}

impl Section {
    pub fn new(title: impl Into<String>, blocks: impl IntoIterator<Item = Block>) -> Section {
        Section { title: title.into(), blocks: blocks.into_iter().collect(), ..Section::default() }
    }

    pub fn untitled(blocks: impl IntoIterator<Item = Block>) -> Section {
        Section::new("", blocks)
    }

    pub fn is_empty(&self) -> bool {
        self.answer.is_none() && self.blocks.is_empty()
    }
}

impl Block {
    /// None where there are none.
    pub fn charts(charts: impl IntoIterator<Item = Chart>) -> Option<Block> {
        Some(Vec::from_iter(charts)).filter(|charts| !charts.is_empty()).map(Block::Charts)
    }

    /// None where there are none.
    pub fn notes(notes: impl IntoIterator<Item = Note>) -> Option<Block> {
        Some(Vec::from_iter(notes)).filter(|notes| !notes.is_empty()).map(Block::Notes)
    }

    pub fn folded(name: impl Into<String>, blocks: Vec<Block>) -> Block {
        Block::Folded { name: name.into(), is_open: false, blocks }
    }
}

impl Note {
    pub fn warning(text: String, remedy: Option<String>) -> Note {
        Note { label: Tone::Warning.cell("warning"), text, remedy }
    }

    pub fn symptom(text: String, remedy: Option<String>) -> Note {
        Note { label: Tone::Hint.cell("symptom"), text, remedy }
    }

    pub fn remark(text: String) -> Note {
        Note { label: Tone::Faint.cell("note"), text, remedy: None }
    }
}
