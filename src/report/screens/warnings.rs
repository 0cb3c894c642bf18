//! A run's warnings for a screen, on which each is printed once.

use crate::findings::Findings;
use crate::report::document::{Block, Note};
use crate::report::wording::warnings::{WarningText, describe};
use crate::text::listed;

/// A warning that reads the same for several engines names them all, and warnings in a row share their remedy.
pub fn block(findings: &Findings) -> Option<Block> {
    let manifest = &findings.run.manifest;
    let mut groups: Vec<(WarningText, Vec<String>)> = Vec::new();
    for text in describe(findings.warnings(), manifest) {
        let reads_the_same = |other: &WarningText| WarningText { engine: text.engine.clone(), ..other.clone() } == text;
        match groups.iter_mut().find(|(other, _)| reads_the_same(other)) {
            Some((_, engines)) => engines.extend(text.engine),
            None => groups.push((text.clone(), Vec::from_iter(text.engine))),
        }
    }
    let mut notes = Vec::new();
    for (position, (text, engines)) in groups.iter().enumerate() {
        let engine = if engines.len() > 1 { Some(format!("each of {}", listed(engines))) } else { text.engine.clone() };
        let is_remedy_next = groups.get(position + 1).is_some_and(|(next, _)| next.remedy == text.remedy);
        let remedy = Some(text.remedy.clone()).filter(|remedy| !is_remedy_next && !remedy.is_empty());
        notes.push(Note::warning(WarningText { engine, ..text.clone() }.sentence(manifest), remedy));
    }
    Block::notes(notes)
}
