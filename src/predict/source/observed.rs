//! What a source says of one engine: its settings, and its requests with the times that were measured.

use crate::model::{EngineRecord, KvPool, SchedulerKind, ServerSettings, Setting, Tokens};
use crate::simulator::{BURST, End, Job};
use crate::time::Nanos;

/// A log that shows the slots of fewer requests has been cut short.
const MIN_SHOWN_SHARE: f64 = 0.9;

pub struct SourceEngine {
    pub record: EngineRecord,
    /// Of the pass that stands for the engine as a whole.
    pub settings: ServerSettings,
    pub assumed: Vec<Setting>,
    /// In order of time.
    pub passes: Vec<SourcePass>,
}

/// Requests that met an idle engine, and left it idle.
pub struct SourcePass {
    /// Its case and its load, for a pass of a run.
    pub level: Option<(Option<String>, String)>,
    pub settings: ServerSettings,
    /// Whether the engine was started anew for it.
    pub is_fresh: bool,
    /// By arrival. A job's id is its position here.
    pub requests: Vec<Observed>,
    pub probed: Option<ProbedPass>,
}

pub struct Observed {
    pub job: Job,
    pub arrival: Nanos,
    /// It was sent when this earlier request had ended, and this pause had passed.
    pub after: Option<(usize, Nanos)>,
    /// A user of a closed loop sent it at once, and it is no later turn of a conversation. Any other user could have.
    pub follows_any: bool,
    /// When its prefill began, as the engine reported it.
    pub began: Option<Nanos>,
    /// The output tokens whose times are known, each with its position in the answer, in order.
    pub token_times: Vec<(Tokens, Nanos)>,
    pub cached_tokens: Option<Tokens>,
    /// None if its client hung up, or its end is not known.
    pub end: Option<End>,
    pub output_tokens: Tokens,
}

pub struct ProbedPass {
    pub steps: Vec<ProbedStep>,
    /// When the scheduler took each request in, in order, with the request's position.
    pub intakes: Vec<(Nanos, usize)>,
    /// The slots in the order of their first use.
    pub slots: Vec<usize>,
    /// For each request.
    pub preemptions: Vec<u32>,
}

pub struct ProbedStep {
    pub scheduled: Nanos,
    pub end: Nanos,
    /// Its operators were timed, which made it longer.
    pub is_sampled: bool,
    /// Each request's position with its tokens, in order of position.
    pub batch: Vec<(u32, Tokens)>,
}

impl SourceEngine {
    /// Whether it had a split pool of several slots, and does not show which of them served most requests.
    pub fn hides_slots(&self) -> bool {
        let ServerSettings { scheduler, kv_pool, slots, .. } = self.settings;
        let (mut completed, mut shown) = (0.0, 0.0);
        for pass in &self.passes {
            for request in pass.requests.iter().filter(|request| request.end == Some(End::Complete)) {
                completed += 1.0;
                shown += f64::from(pass.probed.is_some() || request.job.slot.is_some());
            }
        }
        (scheduler, kv_pool) == (SchedulerKind::Slots, KvPool::Split)
            && slots > 1
            && shown < MIN_SHOWN_SHARE * completed
    }
}

impl SourcePass {
    /// The requests that arrived with this one, which is among them.
    pub fn burst_of(&self, request: &Observed) -> &[Observed] {
        let first_from = |time: Nanos| self.requests.partition_point(|other| other.arrival < time);
        &self.requests[first_from(request.arrival - BURST)..first_from(request.arrival + BURST)]
    }
}

impl Observed {
    pub fn time_of(&self, token: Tokens) -> Option<Nanos> {
        let position = self.token_times.binary_search_by_key(&token, |(token, _)| *token).ok()?;
        Some(self.token_times[position].1)
    }

    /// Only for a request that completed.
    pub fn last_token(&self) -> Option<Nanos> {
        self.end.filter(|end| matches!(end, End::Complete | End::Cut))?;
        self.time_of(self.output_tokens.checked_sub(1)?)
    }
}
