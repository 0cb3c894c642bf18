//! Where one request's time went and why, from the best evidence that the run has of it.

mod sentences;
mod unprobed;

use std::collections::HashMap;

use serde::Serialize;

use super::path::{Breakdown, ClientTimes, Facts, Index, RequestPath, Stall};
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
    pub evidence: Evidence,
    pub stages: Breakdown,
    /// The longest first.
    pub stalls: Vec<Stall>,
    /// What probes saw the engine decide.
    pub facts: Option<Facts>,
    pub sentences: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// Observed inside the engine.
    Probes,
    /// The phases that the engine reports in its answers. Causes are inferred.
    Reported,
    /// The client's own times alone.
    Client,
}

impl Explanation {
    /// Of the request at this position in the run's.
    pub fn of(run: &Run, position: usize) -> Result<Option<Explanation>> {
        let mut subjects = Subjects::read(run, [position].into_iter())?;
        run.spans(|pass, spans| {
            if subjects.any_in(pass) {
                subjects.follow(pass, &Index::new(spans));
            }
        })?;
        Ok(subjects.explain(position))
    }
}

/// The few requests that are looked at closely, by their positions in the run's.
pub(super) struct Subjects<'a> {
    run: &'a Run,
    chosen: HashMap<usize, Subject>,
}

#[derive(Default)]
struct Subject {
    /// Each event with output, and the tokens that had come by then.
    times: Vec<Nanos>,
    tokens: Vec<u64>,
    path: Option<RequestPath>,
}

impl Subject {
    fn client_times(&self, request: &RequestRow) -> ClientTimes<'_> {
        let end = request.last_seen();
        ClientTimes { sent: request.sent_ns.unwrap_or(end), tokens: &self.times, end }
    }
}

impl<'a> Subjects<'a> {
    pub fn read(run: &'a Run, positions: impl Iterator<Item = usize>) -> Result<Subjects<'a>> {
        let positions: Vec<usize> = positions.collect();
        let mut chosen: HashMap<usize, Subject> =
            positions.iter().map(|position| (*position, Subject::default())).collect();
        run.some_answers(positions.into_iter(), |position, events| {
            let Some(Subject { times, tokens, .. }) = chosen.get_mut(&position) else { return };
            for event in events {
                times.push(event.time_ns);
                tokens.push(tokens.last().unwrap_or(&0) + u64::from(event.tokens));
            }
        })?;
        Ok(Subjects { run, chosen })
    }

    fn any_in(&self, pass: &PassRow) -> bool {
        let (first, requests) = self.run.requests_of(pass);
        self.chosen.keys().any(|position| (first..first + requests.len()).contains(position))
    }

    /// Finds the paths of those that ran in `pass`.
    pub fn follow(&mut self, pass: &PassRow, index: &Index) {
        let (first, requests) = self.run.requests_of(pass);
        for (position, subject) in &mut self.chosen {
            if let Some(request) = position.checked_sub(first).and_then(|at| requests.get(at)) {
                subject.path = index.path(&request.request_id, subject.client_times(request));
            }
        }
    }

    pub fn path(&self, position: usize) -> Option<&RequestPath> {
        self.chosen.get(&position)?.path.as_ref()
    }

    pub fn explain(&self, position: usize) -> Option<Explanation> {
        let (request, subject) = (self.run.requests.get(position)?, self.chosen.get(&position)?);
        let peers = self.run.peers_of(request);
        let is_whole = |path: &&RequestPath| {
            path.facts.is_some() && path.stages.accounted().is_some_and(|share| share >= ENOUGH_ACCOUNTED)
        };
        let (evidence, stages, stalls, facts) = match subject.path.as_ref().filter(is_whole) {
            Some(path) => (Evidence::Probes, path.stages.clone(), path.stalls.clone(), path.facts.clone()),
            None => {
                let (evidence, stages, stalls) = unprobed::account(request, peers, subject.client_times(request));
                (evidence, stages, stalls, None)
            }
        };
        let mut explanation = Explanation {
            engine: request.engine.to_string(),
            level: request.level,
            request_id: request.request_id.to_string(),
            evidence,
            stages,
            stalls,
            facts,
            sentences: Vec::new(),
        };
        explanation.sentences = sentences::of(&explanation, self.run, request, &subject.tokens);
        Some(explanation)
    }
}
