//! A recording's cache breaks, as `record` and `inspect` show them.

use crate::model::{BreakKind, CacheBreaks};
use crate::report::document::{Block, Section, Tone};
use crate::report::wording::cache_breaks::{COMPARE, break_sentence, engine_miss_sentence, no_break_sentence, remedy};

const FIND_THE_CAUSE: &str = "Replay the recording on that engine: the report tells an eviction from another slot and \
                              from a missing checkpoint, and names the flag.";

/// It is empty where no turn was compared with an earlier one.
pub fn section(breaks: &CacheBreaks) -> Section {
    if breaks.follow_ups == 0 {
        return Section::default();
    }
    let by = |culprit: &str, text: String| Block::Labelled(Tone::Warning.cell(format!("{culprit:<8}")), text);
    let mut blocks = Vec::new();
    for total in &breaks.kinds {
        let is_template = matches!(total.kind, BreakKind::TemplateDroppedReasoning | BreakKind::TemplateRewroteHistory);
        let text = format!("{} {}", break_sentence(total, breaks.follow_ups), remedy(total.kind));
        blocks.push(by(if is_template { "Template" } else { "Client" }, text));
    }
    if blocks.is_empty() {
        blocks.push(Block::Text(no_break_sentence(breaks)));
    }
    if breaks.engine_misses.requests > 0 {
        blocks.push(by("Engine", format!("{} {FIND_THE_CAUSE}", engine_miss_sentence(breaks.engine_misses))));
    }
    if breaks.kinds.iter().any(|total| total.kind != BreakKind::HistoryCompacted) {
        blocks.push(Block::Aside(format!("To measure the gain of mending this, run the recording with {COMPARE}")));
    }
    Section::new("Cache breaks", blocks)
}
