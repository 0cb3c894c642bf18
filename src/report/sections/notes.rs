//! A run's warnings and diagnoses as notes.

use crate::findings::Findings;
use crate::findings::diagnosis::SymptomKind;
use crate::findings::warnings::WarningKind;
use crate::report::document::{Block, Note};
use crate::report::wording::{diagnosis, warnings};

/// Of one kind. Further ones say the same of other engines.
const MAX_OPEN_WARNINGS: usize = 2;

fn warning_notes(findings: &Findings) -> Vec<(WarningKind, Note)> {
    let manifest = &findings.run.manifest;
    let texts = warnings::describe(findings.warnings(), manifest).into_iter();
    texts.map(|text| (text.code, Note::warning(text.sentence(manifest), Some(text.remedy)))).collect()
}

/// The first few of each kind, and the others folded.
pub fn warnings(findings: &Findings) -> Vec<Block> {
    let (mut open, mut more) = (Vec::new(), Vec::new());
    for (kind, note) in warning_notes(findings) {
        if open.iter().filter(|(shown, _)| *shown == kind).count() < MAX_OPEN_WARNINGS {
            open.push((kind, note));
        } else {
            more.push(note);
        }
    }
    let name = format!("{} more of these kinds", more.len());
    let folded = Block::notes(more).map(|more| Block::folded(name, vec![more]));
    Block::notes(open.into_iter().map(|(_, note)| note)).into_iter().chain(folded).collect()
}

/// Without the client's limit, which is among the warnings. A prediction tries the settings, and so needs no guesses.
pub fn diagnoses(findings: &Findings) -> Option<Block> {
    let manifest = &findings.run.manifest;
    if manifest.prediction.is_some() {
        return None;
    }
    let texts = diagnosis::describe(findings.diagnoses(), manifest).into_iter();
    let shown = texts.filter(|text| text.code != SymptomKind::ClientLimit);
    Block::notes(shown.map(|text| Note::symptom(text.sentence(Some(manifest)), text.advice)))
}
