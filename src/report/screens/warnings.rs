//! A run's warnings for a screen, on which each is printed once.

use crate::findings::Findings;
use crate::model::Manifest;
use crate::report::document::{Block, Note};
use crate::report::wording::warnings::describe;
use crate::text::listed;

/// What a warning says of one or more engines.
struct Statement<'a> {
    engines: Vec<&'a str>,
    /// The rest of its sentence, after an engine's name.
    predicate: String,
    remedy: String,
}

/// A warning that reads the same for several engines names them all, and warnings in a row share their remedy.
pub fn block(findings: &Findings) -> Option<Block> {
    let manifest = &findings.run.manifest;
    let mut statements: Vec<Statement> = Vec::new();
    for text in describe(findings.warnings(), manifest) {
        let sentence = text.sentence(manifest);
        let (engine, predicate) = split_subject(&sentence, manifest);
        let reads_the_same = |other: &&mut Statement| other.predicate == predicate && other.remedy == text.remedy;
        match statements.iter_mut().find(reads_the_same) {
            Some(statement) => statement.engines.extend(engine),
            None => statements.push(Statement {
                engines: Vec::from_iter(engine),
                predicate: predicate.into(),
                remedy: text.remedy,
            }),
        }
    }
    let mut notes = Vec::new();
    for (position, Statement { engines, predicate, remedy }) in statements.iter().enumerate() {
        let is_all = manifest.engines.iter().map(|engine| &engine.name).eq(engines);
        let subject = match engines.len() {
            ..=1 => listed(engines),
            _ if is_all => "each engine".into(),
            _ => format!("each of {}", listed(engines)),
        };
        let is_remedy_next = statements.get(position + 1).is_some_and(|next| next.remedy == *remedy);
        notes.push(Note::warning(
            subject + predicate,
            Some(remedy.clone()).filter(|_| !is_remedy_next && !remedy.is_empty()),
        ));
    }
    Block::notes(notes)
}

/// The engine whose name a sentence starts with, and the rest of it.
fn split_subject<'a, 's>(sentence: &'s str, manifest: &'a Manifest) -> (Option<&'a str>, &'s str) {
    let names = manifest.engines.iter().map(|engine| &engine.name).chain(manifest.matrices.iter().flatten());
    let splits = names.filter_map(|name| Some((name.as_str(), sentence.strip_prefix(name.as_str())?)));
    let longest = splits.filter(|(_, rest)| rest.starts_with([' ', ':'])).max_by_key(|(name, _)| name.len());
    longest.map_or((None, sentence), |(name, rest)| (Some(name), rest))
}
