//! What the first calls of a log show to be misleading in all of them.

use std::collections::HashSet;

use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::row::{Detail, KnownPrompt, ReadResult};
use crate::workload::recording::settings::Settings;
use crate::workload::total_tokens;

#[derive(Clone, Copy)]
pub struct Corrections {
    /// LiteLLM makes up a session for a request that names none, and a call outside any trace gets one of its own.
    has_made_up_sessions: bool,
    /// More was cached than the text holds, as where the tools or the history are not logged. The counts then say
    /// more of what prompts share than the text does.
    lacks_shared_text: bool,
}

fn text_tokens(detail: &Detail) -> Option<u32> {
    let KnownPrompt::Segments(segments) = &detail.prompt else { return None };
    segments.iter().any(|segment| !segment.is_exact()).then(|| total_tokens(segments))
}

pub fn has_text(detail: &Detail) -> bool {
    text_tokens(detail).is_some()
}

fn has_partial_text(detail: &Detail) -> bool {
    detail.assumed.contains(&Assumption::PartialText)
}

impl Corrections {
    pub fn of(sample: &[Detail], settings: &Settings) -> Corrections {
        let sessions: HashSet<Option<u64>> = sample.iter().map(|detail| detail.session).collect();
        let cached = |detail: &Detail| detail.call.as_ref().map(|call| call.cached);
        Corrections {
            has_made_up_sessions: sample.len() > 1
                && sessions.len() == sample.len()
                && settings.columns.session.is_none(),
            lacks_shared_text: sample
                .iter()
                .any(|detail| has_partial_text(detail) && cached(detail) > text_tokens(detail)),
        }
    }

    pub fn applied(self, mut entry: ReadResult) -> ReadResult {
        if let ReadResult::Row(row) = &mut entry
            && let Some(detail) = &mut row.detail
        {
            if self.lacks_shared_text && has_partial_text(detail) {
                detail.prompt = KnownPrompt::Nothing;
                detail.assumed.retain(|assumed| *assumed != Assumption::PartialText);
                detail.assumed.push(Assumption::UnusableText);
            }
            if self.has_made_up_sessions && has_text(detail) && detail.session.take().is_some() {
                detail.assumed.retain(|assumed| *assumed != Assumption::SessionFromTrace);
                detail.assumed.push(Assumption::SessionFromText);
            }
        }
        entry
    }
}
