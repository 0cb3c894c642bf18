//! A run: its manifest and its smaller tables in memory, and its tokens and spans as streams.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;

use hashbrown::HashTable;

use super::{LevelRole, Manifest, MetricStore, Operator, PassRow, RequestId, RequestRow, Span, TokenEvent};
use crate::error::Result;

pub struct Run {
    /// The folder that it was read from, to name it by.
    pub path: PathBuf,
    pub manifest: Manifest,
    pub passes: Vec<PassRow>,
    /// In order of level, repeat, engine and time, without the abandoned ones.
    pub requests: Vec<RequestRow>,
    pub metrics: MetricStore,
    /// The position of each request, found by the hash of its id.
    positions: HashTable<u32>,
    hasher: RandomState,
    streams: Box<dyn Streams>,
    /// Of a retimed run: the one that it was made from.
    measured: Option<Arc<Run>>,
}

/// The source of the tables that may not fit in memory.
pub trait Streams: Send + Sync {
    /// Visits each request that has events, or only those at `positions`, with its position in the run's requests.
    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()>;

    /// Visits each pass that probes saw.
    fn spans(&self, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()>;

    /// Those of one pass, by step and start.
    fn operators(&self, _: &PassRow) -> Result<Vec<Operator>> {
        Ok(Vec::new())
    }
}

/// The token events of a run that was built in memory, by request id. Such a run has no spans.
impl Streams for HashMap<RequestId, Vec<TokenEvent>> {
    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        for (position, request) in run.requests.iter().enumerate() {
            let events = self.get(&request.request_id).filter(|events| !events.is_empty());
            if let Some(events) = events.filter(|_| positions.is_none_or(|positions| positions.contains(&position))) {
                visit(position, events);
            }
        }
        Ok(())
    }

    fn spans(&self, _: &Run, _: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        Ok(())
    }
}

/// The order of [`Run::requests`].
pub fn sort_requests(requests: &mut [RequestRow]) {
    requests.sort_unstable_by(|a, b| {
        (a.level, a.repeat, &a.engine, a.due_ns, a.index).cmp(&(b.level, b.repeat, &b.engine, b.due_ns, b.index))
    });
}

impl Run {
    pub fn new(
        path: PathBuf,
        manifest: Manifest,
        passes: Vec<PassRow>,
        mut requests: Vec<RequestRow>,
        mut metrics: MetricStore,
        streams: Box<dyn Streams>,
    ) -> Run {
        sort_requests(&mut requests);
        metrics.sort();
        // A prediction's counters start from zero in every pass.
        let is_measured = manifest.prediction.is_none();
        for attached in manifest.engines.iter().filter(|engine| is_measured && engine.launches.is_empty()) {
            metrics.drop_if_from_replicas(&attached.name);
        }
        let hasher = RandomState::new();
        let hash = |position: &u32| hasher.hash_one(requests[*position as usize].request_id.as_str());
        let mut positions = HashTable::with_capacity(requests.len());
        for position in (0..).take(requests.len()) {
            positions.insert_unique(hash(&position), position, hash);
        }
        Run { path, manifest, passes, requests, metrics, positions, hasher, streams, measured: None }
    }

    /// `measured` with other times in its passes, requests and tokens. Each request keeps its position.
    pub fn retimed(
        measured: Arc<Run>,
        passes: Vec<PassRow>,
        requests: Vec<RequestRow>,
        streams: Box<dyn Streams>,
    ) -> Run {
        Run {
            path: measured.path.clone(),
            manifest: measured.manifest.clone(),
            passes,
            requests,
            metrics: measured.metrics.clone(),
            positions: measured.positions.clone(),
            hasher: measured.hasher.clone(),
            streams,
            measured: Some(measured),
        }
    }

    pub fn is_retimed(&self) -> bool {
        self.measured.is_some()
    }

    /// The run on the clock of its tables. Spans, operators and metrics are always on that clock.
    pub fn as_measured(&self) -> &Run {
        self.measured.as_deref().unwrap_or(self)
    }

    /// Visits each request that has events, with its position in `requests`. Its events are in order.
    pub fn each_answer(&self, mut visit: impl FnMut(usize, &[TokenEvent])) -> Result<()> {
        self.streams.answers(self, None, &mut visit)
    }

    /// The same for those at `positions`, without reading all of a large run.
    pub fn some_answers(
        &self,
        positions: impl Iterator<Item = usize>,
        mut visit: impl FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        let positions: Vec<usize> = positions.filter(|position| *position < self.requests.len()).collect();
        self.streams.answers(self, Some(&positions), &mut visit)
    }

    /// Visits each pass that probes saw, with its spans. One pass at a time fits in memory, and a whole run may not.
    pub fn spans(&self, mut visit: impl FnMut(&PassRow, &[Span])) -> Result<()> {
        self.streams.spans(self, &mut visit)
    }

    /// The operators of a pass's sampled steps, by step and start.
    pub fn operators(&self, pass: &PassRow) -> Result<Vec<Operator>> {
        let is_sampled = self.manifest.level(pass.level).is_some_and(|level| level.operator_budget.is_some());
        if is_sampled { self.streams.operators(pass) } else { Ok(Vec::new()) }
    }

    /// As [`Run::spans`], with each pass's operators.
    pub fn spans_and_operators(&self, mut visit: impl FnMut(&PassRow, &[Span], &[Operator])) -> Result<()> {
        let mut failure = None;
        self.spans(|pass, spans| match self.operators(pass) {
            Ok(operators) => visit(pass, spans, &operators),
            Err(error) => failure = Some(error),
        })?;
        failure.map_or(Ok(()), Err)
    }

    /// Whether the run is one traced request for each engine, and nothing else.
    pub fn is_trace(&self) -> bool {
        self.manifest.levels.len() == 1
            && self.manifest.role(0) == LevelRole::Trace
            && self.requests.len() <= self.manifest.engines.len()
    }

    pub fn position_of(&self, request_id: &str) -> Option<usize> {
        let has_id = |position: &u32| self.requests[*position as usize].request_id == request_id;
        self.positions.find(self.hasher.hash_one(request_id), has_id).map(|position| *position as usize)
    }

    /// The requests of the pass that `request` is in, itself included.
    pub fn peers_of(&self, request: &RequestRow) -> &[RequestRow] {
        let RequestRow { engine, level, repeat, .. } = request;
        self.requests_of(&PassRow { engine: engine.clone(), level: *level, repeat: *repeat, ..PassRow::default() }).1
    }

    /// One engine's requests in one repeat of one level, with the position of the first.
    pub fn requests_of(&self, pass: &PassRow) -> (usize, &[RequestRow]) {
        let order = |request: &RequestRow| {
            (request.level, request.repeat, &request.engine).cmp(&(pass.level, pass.repeat, &pass.engine))
        };
        let start = self.requests.partition_point(|request| order(request).is_lt());
        (start, &self.requests[start..][..self.requests[start..].partition_point(|request| order(request).is_eq())])
    }
}

const _: () = {
    const fn can_be_shared_between_threads<T: Send + Sync>() {}
    can_be_shared_between_threads::<Run>();
};
