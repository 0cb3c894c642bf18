//! The status of one engine, as the dashboard shows it and as `--json` prints it.

use serde::{Serialize, Serializer};

use super::histogram::Bucket;
use super::history::{MetricsHistory, RECENT_WINDOW, Snapshot, SnapshotDelta};
use crate::engines::{Identity, key_help};
use crate::model::Metric;
use crate::report::wording::diagnosis::DiagnosisText;
use crate::report::wording::warnings::{REPLICAS_MESSAGE, REPLICAS_REMEDY};
use crate::time::Nanos;

/// Rates are over this long, so that they do not flicker.
const RATE_WINDOW: Nanos = Nanos::secs(10);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Availability {
    Up,
    /// It has answered once, and rates need two readings.
    Measuring,
    /// Its answer is overdue, so the figures are old.
    Silent,
    Down,
}

/// A value, or the reason why there is none. In JSON each reason is null.
#[derive(Clone, Copy, PartialEq)]
pub enum Figure<T = f64> {
    Value(T),
    Measuring,
    NotExposed,
    /// The engine is down, or has had no request to measure.
    Unavailable,
}

pub struct PollState<'a> {
    pub name: String,
    pub url: String,
    pub state: Availability,
    pub error: Option<String>,
    pub identity: Option<&'a Identity>,
    pub metrics_status: Option<u16>,
    pub history: &'a MetricsHistory,
}

#[derive(Serialize)]
pub struct EngineStatus {
    pub name: String,
    pub url: String,
    pub kind: Option<String>,
    pub model: Option<String>,
    pub simulated: bool,
    pub state: Availability,
    pub restarts: u32,
    pub now: Now,
    pub rates: Rates,
    pub recent: Recent,
    pub lifetime: Lifetime,
    /// Why it is down, what it does not expose and how to turn that on, and how to read its counters.
    pub notes: Vec<String>,
    pub diagnoses: Vec<DiagnosisText>,
}

#[derive(Serialize)]
pub struct Now {
    pub running: Figure,
    pub slots: Option<u32>,
    pub waiting: Figure,
    pub kv_usage: Figure,
    pub gpu_usage: Figure,
}

#[derive(Serialize)]
pub struct Rates {
    pub span_s: Option<f64>,
    pub output_tokens_per_s: Figure,
    pub prompt_tokens_per_s: Figure,
    pub requests_per_s: Figure,
    pub steps_per_s: Figure,
}

#[derive(Serialize)]
pub struct Recent {
    pub span_s: Option<f64>,
    pub ttft_samples: Figure,
    pub ttft_p50_s: Figure<Bucket>,
    pub ttft_p95_s: Figure<Bucket>,
    pub cached_share: Figure,
}

#[derive(Serialize)]
pub struct Lifetime {
    pub requests: Figure,
    pub prompt_tokens: Figure,
    pub cached_tokens: Figure,
    pub output_tokens: Figure,
    pub preemptions: Figure,
}

impl<T: Serialize> Serialize for Figure<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Figure::Value(value) = self { value.serialize(serializer) } else { serializer.serialize_none() }
    }
}

impl<T> Figure<T> {
    fn and_then<U>(self, next: impl FnOnce(T) -> Option<U>) -> Figure<U> {
        match self {
            Figure::Value(value) => next(value).map_or(Figure::Unavailable, Figure::Value),
            Figure::Measuring => Figure::Measuring,
            Figure::NotExposed => Figure::NotExposed,
            Figure::Unavailable => Figure::Unavailable,
        }
    }
}

/// Applies `of` to `delta`. The latest snapshot shows whether the engine exposes the figure at all.
fn figure<T>(
    latest: Option<&Snapshot>,
    delta: Option<SnapshotDelta>,
    of: impl Fn(SnapshotDelta) -> Option<T>,
) -> Figure<T> {
    match latest.map(|latest| of(latest.lifetime())) {
        None => Figure::Unavailable,
        Some(None) => Figure::NotExposed,
        Some(Some(_)) => delta.and_then(of).map_or(Figure::Measuring, Figure::Value),
    }
}

impl EngineStatus {
    pub fn new(poll_state: PollState) -> EngineStatus {
        let PollState { identity, history, .. } = poll_state;
        let latest = history.latest();
        let slots = identity.and_then(|identity| identity.capacity.slots);
        let rate_delta = history.delta(RATE_WINDOW);
        let recent_delta = history.delta(RECENT_WINDOW);
        let lifetime_delta = latest.map(Snapshot::lifetime);
        let value = |metric| figure(latest, lifetime_delta, |delta| delta.increase(metric));
        let rate = |of: fn(&SnapshotDelta) -> Option<f64>| {
            figure(latest, rate_delta, |delta| Some(of(&delta)? / delta.seconds()))
        };
        let ttfts = || figure(latest, recent_delta, |delta| delta.histogram(Metric::TtftSeconds));
        let cached =
            figure(latest, recent_delta, |delta| delta.increase(Metric::CachedTokens).zip(delta.prompt_tokens()));
        let diagnoses = identity.map(|identity| {
            let symptoms = history.observations(slots).symptoms();
            symptoms
                .iter()
                .map(|symptom| DiagnosisText::new(&poll_state.name, symptom, &identity.kind.advice))
                .collect()
        });
        let simulated = identity.is_some_and(|identity| identity.kind.simulated);
        let simulated_note = simulated.then(|| "its figures are simulated".to_owned());
        let notes =
            [poll_state.error.clone(), poll_state.metrics_note(), simulated_note].into_iter().flatten().collect();
        EngineStatus {
            kind: identity.map(|identity| identity.kind.name.clone()),
            model: identity.map(|identity| identity.model.clone()),
            simulated,
            state: if poll_state.state == Availability::Up && rate_delta.is_none() && !history.has_replicas {
                Availability::Measuring
            } else {
                poll_state.state
            },
            restarts: history.restarts,
            now: Now {
                running: value(Metric::Running),
                slots,
                waiting: value(Metric::Waiting),
                kv_usage: value(Metric::KvUsage),
                gpu_usage: value(Metric::GpuUsage),
            },
            rates: Rates {
                span_s: rate_delta.map(|delta| delta.seconds()),
                output_tokens_per_s: rate(|delta| delta.output_tokens()),
                prompt_tokens_per_s: rate(|delta| delta.prompt_tokens()),
                requests_per_s: rate(|delta| delta.increase(Metric::Requests)),
                steps_per_s: rate(|delta| delta.increase(Metric::Steps)),
            },
            recent: Recent {
                span_s: recent_delta.map(|delta| delta.seconds()),
                ttft_samples: ttfts().and_then(|ttfts| Some(ttfts.count())),
                ttft_p50_s: ttfts().and_then(|ttfts| ttfts.percentile(50.0)),
                ttft_p95_s: ttfts().and_then(|ttfts| ttfts.percentile(95.0)),
                cached_share: cached.and_then(|(cached, all)| (all > 0.0).then(|| (cached / all).min(1.0))),
            },
            lifetime: Lifetime {
                requests: value(Metric::Requests),
                prompt_tokens: figure(latest, lifetime_delta, |delta| delta.prompt_tokens()),
                cached_tokens: value(Metric::CachedTokens),
                output_tokens: figure(latest, lifetime_delta, |delta| delta.output_tokens()),
                preemptions: value(Metric::Preemptions),
            },
            notes,
            diagnoses: diagnoses.unwrap_or_default(),
            name: poll_state.name,
            url: poll_state.url,
        }
    }
}

impl PollState<'_> {
    fn metrics_note(&self) -> Option<String> {
        let latest = self.history.latest()?;
        let metrics = &self.identity?.kind.metrics;
        if self.history.has_replicas {
            return Some(format!(
                "{REPLICAS_MESSAGE}. Each reading is one replica's, and gives no rate: {REPLICAS_REMEDY}"
            ));
        }
        if latest.has_no_engine_metrics() {
            return Some(match (self.metrics_status, &metrics.enable) {
                (Some(401 | 403), _) => format!("its metrics need a key: {}", key_help()),
                (_, Some(enable)) => format!("it exposes no metrics: {enable}"),
                (Some(_), None) => "it exposes no metrics".into(),
                (None, None) => "its metrics have no name that abreast knows".into(),
            });
        }
        let lacks = |metric| latest.value(metric).is_none();
        let limitations = [
            (lacks(Metric::OutputTokens) && !lacks(Metric::FinishedOutputTokens))
                .then_some("output tokens count when their request ends"),
            (lacks(Metric::CachedTokens) && !lacks(Metric::ComputedPromptTokens))
                .then_some("cached prompt tokens do not count"),
        ];
        Some(limitations.into_iter().flatten().collect::<Vec<_>>().join("; ")).filter(|note| !note.is_empty())
    }
}
