//! The questions that an index of spans answers about one request.

use serde::Serialize;

use super::calls::{self, Call};
use super::decisions::{self, Decisions};
use super::hand_offs::{self, Crossing, HandOffs};
use super::index::Index;
use super::intervals::ClientTimes;
use super::stages::{self, Breakdown};
use super::stalls::{self, Stall};
use crate::model::Span;

/// All that was observed of one request.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RequestPath {
    pub request_id: String,
    pub calls: Vec<Call>,
    pub hand_offs: HandOffs,
    pub stages: Breakdown,
    /// The longest first.
    pub stalls: Vec<Stall>,
    pub facts: Option<Decisions>,
}

impl Index<'_> {
    /// `None` if no probe saw the request.
    pub fn path(&self, request_id: &str, times: ClientTimes) -> Option<RequestPath> {
        let request = self.request(request_id)?;
        let crossings = hand_offs::crossings(&request);
        let timeline = stages::timeline(&request, &crossings, times);
        Some(RequestPath {
            request_id: request_id.to_owned(),
            calls: calls::folded(&request, times.sent),
            hand_offs: hand_offs::summarised(&request, &crossings, times.sent),
            stages: stages::breakdown(&request, &timeline, times),
            stalls: stalls::plain_stalls(&request, &timeline, times),
            facts: decisions::of(&request),
        })
    }

    pub fn stages(&self, request_id: &str, times: ClientTimes) -> Option<Breakdown> {
        let request = self.request(request_id)?;
        let timeline = stages::timeline(&request, &hand_offs::crossings(&request), times);
        Some(stages::breakdown(&request, &timeline, times))
    }

    /// Also `None` if it was not seen to join the queue, since its start may then have been lost.
    pub fn facts(&self, request_id: &str) -> Option<Decisions> {
        self.request(request_id).and_then(|request| decisions::of(&request))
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
