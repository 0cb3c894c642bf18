//! Where one request's time went inside an engine, from the spans that probes recorded and the client's own times.
//!
//! Make one [`Index`] of an engine's spans, then ask it about any number of requests.

mod calls;
mod facts;
mod hand_offs;
mod id_check;
mod index;
mod intervals;
mod stages;
mod stalls;

use serde::{Deserialize, Serialize};

pub use self::calls::Call;
pub use self::facts::Facts;
pub use self::hand_offs::{Boundary, Crossing, End, HandOff, HandOffs};
pub use self::id_check::check_ids;
pub use self::index::Index;
pub use self::intervals::{Interval, Shares};
pub use self::stages::{Breakdown, RequestStage, StageTime};
pub use self::stalls::{Prefill, Stall, stalls_in};
use crate::model::Span;
use crate::time::Nanos;

/// What the client saw of a request, on the spans' clock.
#[derive(Clone, Copy, Debug)]
pub struct ClientTimes<'a> {
    pub sent: Nanos,
    /// Each event that carried output.
    pub tokens: &'a [Nanos],
    pub end: Nanos,
}

/// All that was observed of one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestPath {
    pub request_id: String,
    pub calls: Vec<Call>,
    pub hand_offs: HandOffs,
    pub stages: Breakdown,
    /// The longest first.
    pub stalls: Vec<Stall>,
    pub facts: Option<Facts>,
}

impl Index<'_> {
    /// `None` if no probe saw the request. So it is with the other questions.
    pub fn path(&self, request_id: &str, times: ClientTimes) -> Option<RequestPath> {
        let request = self.request(request_id)?;
        let crossings = hand_offs::crossings(&request);
        let timeline = stages::timeline(&request, &crossings, times);
        Some(RequestPath {
            request_id: request_id.to_owned(),
            calls: calls::folded(&request, times.sent),
            hand_offs: hand_offs::summarised(&request, &crossings, times.sent),
            stages: stages::breakdown(&request, &timeline, times),
            stalls: stalls_in(&timeline, times, |gap| stalls::prefills_during(&request, gap)),
            facts: facts::of(&request),
        })
    }

    pub fn stages(&self, request_id: &str, times: ClientTimes) -> Option<Breakdown> {
        let request = self.request(request_id)?;
        let timeline = stages::timeline(&request, &hand_offs::crossings(&request), times);
        Some(stages::breakdown(&request, &timeline, times))
    }

    /// Also `None` if it was not seen to join the queue, since its start may then have been lost.
    pub fn facts(&self, request_id: &str) -> Option<Facts> {
        self.request(request_id).and_then(|request| facts::of(&request))
    }

    /// By start.
    pub fn spans_of(&self, request_id: &str) -> impl DoubleEndedIterator<Item = &Span> {
        self.request(request_id).into_iter().flat_map(|request| request.visits()).map(|visit| visit.span)
    }

    /// Every time that it changed thread or process.
    pub fn crossings(&self, request_id: &str) -> Vec<Crossing> {
        self.request(request_id).map(|request| hand_offs::crossings(&request)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
