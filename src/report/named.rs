//! The requests that a report names, all of which its timeline must have.

use super::summary::Summary;
use crate::findings::Findings;

/// Their positions in the run: the example paths, the slowest, and then all whose ids are on the page or in
/// `summary.json`. The ids are read from the text, so that a new chart or warning cannot be forgotten here.
pub fn requests(findings: &Findings, page: &str) -> Vec<usize> {
    let paths = findings.probes.paths.iter().map(|example| example.path.request_id.as_str());
    let slowest = findings.probes.slowest.iter().map(|explanation| explanation.request_id.as_str());
    let summary = serde_json::to_string(&Summary(findings)).unwrap_or_default();
    let ids = paths.chain(slowest).chain(words(page)).chain(words(&summary));
    ids.filter_map(|id| findings.run.position_of(id)).collect()
}

/// An id such as `e0.l1.r0.7` is one word, also at the end of a sentence.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| !c.is_alphanumeric() && !matches!(c, '.' | '-' | '_');
    text.split(is_separator).map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty())
}
