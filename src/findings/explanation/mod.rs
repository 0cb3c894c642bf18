//! Where one request's time went and why, from the best evidence that the run has of it.

mod choice;
mod likeness;
mod unprobed;

use std::collections::HashMap;

use serde::Serialize;

pub use self::choice::{MedianRequest, RequestSearch, time_taken};
pub use self::likeness::group_alike;
use super::exhaustion::Incident;
use super::path::{Breakdown, ClientTimes, Decisions, Index, RequestPath, Stall};
use crate::error::Result;
use crate::model::{PassRow, RequestRow, Run};
use crate::time::Nanos;

/// Probes that account for less of a request's time have missed part of its path.
const ENOUGH_ACCOUNTED: f64 = 0.5;

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub engine: String,
    pub level: u32,
    pub request_id: String,
    pub evidence: TimingSource,
    pub stages: Breakdown,
    /// The longest first.
    pub stalls: Vec<Stall>,
    /// What probes saw the engine decide.
    pub facts: Option<Decisions>,
    #[serde(skip)]
    pub request: RequestRow,
    /// How many tokens had come by each of its events.
    #[serde(skip)]
    pub tokens_by_event: Vec<u64>,
    /// How many other requests the engine had when it was sent.
    #[serde(skip)]
    pub open_when_sent: usize,
    /// None where its level completed too few requests.
    #[serde(skip)]
    pub median_request: Option<MedianRequest>,
    /// What a full KV cache did to it, where the analysis of its whole level shows that and probes do not.
    #[serde(skip)]
    pub kv_incident: Option<Incident>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimingSource {
    /// Observed inside the engine.
    Probes,
    /// The phases that the engine reports in its answers. Causes are inferred.
    Reported,
    /// The client's own times alone.
    Client,
}

impl Explanation {
    /// Of the request at this position in the run.
    pub fn of(run: &Run, position: usize) -> Result<Option<Explanation>> {
        let mut followed_requests = FollowedRequests::read(run, [position].into_iter())?;
        run.spans_and_operators(|pass, spans, operators| {
            if followed_requests.any_in(pass) {
                followed_requests.follow(pass, &Index::new(spans).with_steps(operators, |_| None));
            }
        })?;
        Ok(followed_requests.explain(position))
    }
}

/// The few requests whose tokens and paths are kept, by their positions in the run.
pub(super) struct FollowedRequests<'a> {
    run: &'a Run,
    chosen: HashMap<usize, Followed>,
}

#[derive(Default)]
struct Followed {
    /// Each event with output, and the tokens that had come by then.
    times: Vec<Nanos>,
    tokens: Vec<u64>,
    path: Option<RequestPath>,
}

impl Followed {
    fn client_times(&self, request: &RequestRow) -> ClientTimes<'_> {
        let end = request.last_seen();
        ClientTimes { sent: request.sent_ns.unwrap_or(end), tokens: &self.times, end }
    }
}

impl<'a> FollowedRequests<'a> {
    pub fn read(run: &'a Run, positions: impl Iterator<Item = usize>) -> Result<FollowedRequests<'a>> {
        let positions: Vec<usize> = positions.collect();
        let mut chosen: HashMap<usize, Followed> =
            positions.iter().map(|position| (*position, Followed::default())).collect();
        // Paths are found on the clock of the spans.
        run.as_measured().some_answers(positions.into_iter(), |position, events| {
            let Some(Followed { times, tokens, .. }) = chosen.get_mut(&position) else { return };
            for event in events {
                times.push(event.time_ns);
                tokens.push(tokens.last().unwrap_or(&0) + u64::from(event.tokens));
            }
        })?;
        Ok(FollowedRequests { run, chosen })
    }

    fn any_in(&self, pass: &PassRow) -> bool {
        let (first, requests) = self.run.requests_of(pass);
        self.chosen.keys().any(|position| (first..first + requests.len()).contains(position))
    }

    /// Finds the paths of those that ran in `pass`.
    pub fn follow(&mut self, pass: &PassRow, index: &Index) {
        let (first, requests) = self.run.as_measured().requests_of(pass);
        for (position, followed) in &mut self.chosen {
            if let Some(request) = position.checked_sub(first).and_then(|at| requests.get(at)) {
                followed.path = index.path(&request.request_id, followed.client_times(request));
            }
        }
    }

    pub fn path(&self, position: usize) -> Option<&RequestPath> {
        self.chosen.get(&position)?.path.as_ref()
    }

    pub fn explain(&self, position: usize) -> Option<Explanation> {
        let (request, followed) = (self.run.requests.get(position)?, self.chosen.get(&position)?);
        let peers = self.run.peers_of(request);
        let is_whole = |path: &&RequestPath| {
            path.facts.is_some() && path.stages.accounted().is_some_and(|share| share >= ENOUGH_ACCOUNTED)
        };
        let (evidence, stages, stalls, facts) = match followed.path.as_ref().filter(is_whole) {
            Some(path) => (TimingSource::Probes, path.stages.clone(), path.stalls.clone(), path.facts.clone()),
            None => {
                let measured = &self.run.as_measured().requests[position];
                let peers = self.run.as_measured().peers_of(measured);
                let (stages, stalls) = unprobed::stages_and_stalls(measured, peers, followed.client_times(measured));
                let evidence =
                    if unprobed::has_reported_phases(request) { TimingSource::Reported } else { TimingSource::Client };
                (evidence, stages, stalls, None)
            }
        };
        let was_open = |peer: &&RequestRow| {
            peer.sent_ns.is_some() && peer.sent_ns < request.sent_ns && Some(peer.last_seen()) > request.sent_ns
        };
        Some(Explanation {
            engine: request.engine.to_string(),
            level: request.level,
            request_id: request.request_id.to_string(),
            evidence,
            stages,
            stalls,
            facts,
            request: request.clone(),
            tokens_by_event: followed.tokens.clone(),
            open_when_sent: peers.iter().filter(was_open).count(),
            median_request: MedianRequest::of_level(self.run, request),
            kv_incident: None,
        })
    }
}
