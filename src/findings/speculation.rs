//! Speculative decoding at one level: how much of the drafts the model kept, and what a step then yielded.

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::gauges;
use crate::model::{Metric, RequestRow};

#[derive(Clone, Debug, Serialize)]
pub struct Speculation {
    pub source: DraftSource,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    /// None where nothing was drafted.
    pub acceptance_rate: Option<f64>,
    /// What one step of decode gave one request, steps without a draft included. Without speculation it is 1.
    pub tokens_per_step: Option<f64>,
    /// The same over the steps that had a draft, where the engine counts those.
    pub mean_acceptance_length: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DraftSource {
    /// The responses to the requests that count for latency.
    Responses,
    /// The engine's counters, over warm-up, window and drain.
    Counters,
}

struct Counts {
    source: DraftSource,
    drafted: f64,
    accepted: f64,
    /// Output tokens without each answer's first, which its prefill gives.
    decoded: f64,
    drafts: Option<f64>,
}

/// None where the engine does not speculate, or gives no counts.
pub fn find(engine_level: &EngineLevel) -> Option<Speculation> {
    let counts = from_responses(engine_level).or_else(|| from_counters(engine_level))?;
    let Counts { source, drafted, accepted, decoded, drafts } = counts;
    if drafted == 0.0 && !engine_level.run.manifest.engine(engine_level.engine)?.speculates() {
        return None;
    }
    // A step gives one token of its own. An engine may also count accepted tokens beyond the end of an answer.
    let steps = (decoded - accepted).max(drafts.unwrap_or(0.0));
    let ratio = |part: f64, whole: f64| (part.is_finite() && whole > 0.0).then(|| part / whole);
    Some(Speculation {
        source,
        draft_tokens: drafted as u64,
        accepted_tokens: accepted as u64,
        acceptance_rate: ratio(accepted, drafted),
        tokens_per_step: ratio(decoded, steps).filter(|tokens| *tokens >= 1.0),
        mean_acceptance_length: drafts.and_then(|drafts| ratio(drafts + accepted, drafts)),
    })
}

fn decoded_tokens(request: &RequestRow) -> f64 {
    request.output_tokens.unwrap_or(0).saturating_sub(1).into()
}

fn from_responses(engine_level: &EngineLevel) -> Option<Counts> {
    let mut counts = None;
    for request in engine_level.measured().filter(|request| request.counts_for_latency()) {
        let Some((drafted, accepted)) = request.draft_tokens.zip(request.accepted_draft_tokens) else { continue };
        let empty = Counts { source: DraftSource::Responses, drafted: 0.0, accepted: 0.0, decoded: 0.0, drafts: None };
        let sum = counts.get_or_insert(empty);
        sum.drafted += f64::from(drafted);
        sum.accepted += f64::from(accepted);
        sum.decoded += decoded_tokens(request);
    }
    counts
}

/// Counters also rise for other clients and other shards, so the output tokens are the engine's own count too.
fn from_counters(engine_level: &EngineLevel) -> Option<Counts> {
    let run = engine_level.run;
    let passes = || engine_level.passes.iter().map(|(_, pass)| *pass);
    let increase = |metric| passes().filter_map(|pass| gauges::increase(run, pass, metric)).reduce(|a, b| a + b);
    let (drafted, accepted) = (increase(Metric::DraftTokens)?, increase(Metric::AcceptedDraftTokens)?);
    let requests = || passes().flat_map(|pass| run.requests_of(pass).1);
    let decoded = match increase(Metric::OutputTokens).or_else(|| increase(Metric::FinishedOutputTokens)) {
        Some(output) => {
            let our_answers = requests().filter(|request| request.first_token_ns.is_some()).count() as f64;
            output - increase(Metric::Requests).unwrap_or(0.0).max(our_answers)
        }
        None => requests().map(decoded_tokens).sum(),
    };
    Some(Counts { source: DraftSource::Counters, drafted, accepted, decoded, drafts: increase(Metric::Drafts) })
}
