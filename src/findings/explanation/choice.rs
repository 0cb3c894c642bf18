//! Which request to explain, and the median request that it is compared with.

use std::collections::HashMap;

use crate::findings::stats::median_by;
use crate::model::{Label, RequestRow, Run, Tokens};
use crate::time::Nanos;

/// The completed request with the median end-to-end time, over all repeats of a level on one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MedianRequest {
    pub end_to_end: Nanos,
    pub output_tokens: Option<Tokens>,
}

impl MedianRequest {
    fn candidate(request: &RequestRow) -> Option<MedianRequest> {
        let end_to_end = request.end_to_end().filter(|_| request.counts_for_latency())?;
        Some(MedianRequest { end_to_end, output_tokens: request.output_tokens })
    }

    fn among(candidates: Vec<MedianRequest>) -> Option<MedianRequest> {
        let has_enough = candidates.len() > 2;
        median_by(candidates, MedianRequest::cmp).filter(|median| has_enough && median.end_to_end > Nanos::ZERO)
    }

    pub fn of_level(run: &Run, request: &RequestRow) -> Option<MedianRequest> {
        let repeats = run.passes.iter().filter(|pass| pass.level == request.level && pass.engine == request.engine);
        MedianRequest::among(
            repeats.flat_map(|pass| run.requests_of(pass).1).filter_map(MedianRequest::candidate).collect(),
        )
    }
}

/// What the slowest requests are chosen by. None for one that was not measured or not sent.
pub fn time_taken(request: &RequestRow) -> Option<Nanos> {
    (request.is_measured() && request.sent_ns.is_some()).then(|| request.last_seen() - request.start())
}

/// Finds one request among those that it is shown one by one, so that a large run need not be in memory.
pub struct RequestSearch<'a> {
    /// None for the slowest.
    id: Option<&'a str>,
    found: Option<RequestRow>,
    /// By engine and level.
    candidates: HashMap<(Label, u32), Vec<MedianRequest>>,
}

impl<'a> RequestSearch<'a> {
    pub fn new(id: Option<&'a str>) -> RequestSearch<'a> {
        RequestSearch { id, found: None, candidates: HashMap::new() }
    }

    pub fn add(&mut self, request: &RequestRow) {
        let is_better = match self.id {
            Some(id) => *request.request_id == *id,
            None => time_taken(request) > self.found.as_ref().and_then(time_taken),
        };
        if is_better {
            self.found = Some(request.clone());
        }
        if let Some(candidate) = MedianRequest::candidate(request) {
            self.candidates.entry((request.engine.clone(), request.level)).or_default().push(candidate);
        }
    }

    /// The request, and the median request of its level.
    pub fn finish(mut self) -> Option<(RequestRow, Option<MedianRequest>)> {
        let request = self.found?;
        let candidates = self.candidates.remove(&(request.engine.clone(), request.level));
        Some((request, candidates.and_then(MedianRequest::among)))
    }
}
