//! One engine as the card shows it, and as `--json` prints it.

use serde::{Serialize, Serializer};

use super::histogram::Bucket;
use super::history::{History, RECENT, Reading, Span};
use crate::engines::{Identity, key_help};
use crate::findings::diagnosis::Diagnosis;
use crate::model::Metric;
use crate::time::Nanos;

/// Rates are over this long, so that they do not flicker.
const RATE_SPAN: Nanos = Nanos::secs(10);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Up,
    /// It has answered once, and rates need two readings.
    Measuring,
    /// Its answer is overdue, so the figures are old.
    Silent,
    Down,
}

/// In JSON, all but a value is null.
#[derive(Clone, Copy, PartialEq)]
pub enum Figure<T = f64> {
    Value(T),
    Measuring,
    NotExposed,
    /// The engine is down, or has had no request to measure.
    Nothing,
}

pub struct Subject<'a> {
    pub name: String,
    pub url: String,
    pub state: State,
    pub trouble: Option<String>,
    pub identity: Option<&'a Identity>,
    pub refusal: Option<u16>,
    pub history: &'a History,
}

#[derive(Serialize)]
pub struct View {
    pub name: String,
    pub url: String,
    pub kind: Option<String>,
    pub model: Option<String>,
    pub simulated: bool,
    pub state: State,
    pub restarts: u32,
    pub now: Now,
    pub rates: Rates,
    pub recent: Recent,
    pub lifetime: Lifetime,
    /// Why it is down, what it does not expose and how to turn that on, and how to read its counters.
    pub notes: Vec<String>,
    pub diagnoses: Vec<Diagnosis>,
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
            Figure::Value(value) => next(value).map_or(Figure::Nothing, Figure::Value),
            Figure::Measuring => Figure::Measuring,
            Figure::NotExposed => Figure::NotExposed,
            Figure::Nothing => Figure::Nothing,
        }
    }
}

/// What `of` finds in `span`. The latest reading tells whether the engine exposes it at all.
fn figure<T>(latest: Option<&Reading>, span: Option<Span>, of: impl Fn(Span) -> Option<T>) -> Figure<T> {
    match latest.map(|latest| of(latest.lifetime())) {
        None => Figure::Nothing,
        Some(None) => Figure::NotExposed,
        Some(Some(_)) => span.and_then(of).map_or(Figure::Measuring, Figure::Value),
    }
}

impl View {
    pub fn new(subject: Subject) -> View {
        let Subject { identity, history, .. } = subject;
        let (latest, slots) = (history.latest(), identity.and_then(|identity| identity.capacity.slots));
        let (short, long, whole) = (history.span(RATE_SPAN), history.span(RECENT), latest.map(Reading::lifetime));
        let value = |metric| figure(latest, whole, |span| span.increase(metric));
        let rate = |of: fn(&Span) -> Option<f64>| figure(latest, short, |span| Some(of(&span)? / span.seconds()));
        let ttfts = || figure(latest, long, |span| span.histogram(Metric::TtftSeconds));
        let cached = figure(latest, long, |span| span.increase(Metric::CachedTokens).zip(span.prompt_tokens()));
        let diagnoses = identity.map(|identity| history.signs(slots).diagnose(&subject.name, &identity.kind.advice));
        let simulated = identity.is_some_and(|identity| identity.kind.simulated);
        View {
            kind: identity.map(|identity| identity.kind.name.clone()),
            model: identity.map(|identity| identity.model.clone()),
            simulated,
            state: if subject.state == State::Up && short.is_none() { State::Measuring } else { subject.state },
            restarts: history.restarts,
            now: Now {
                running: value(Metric::Running),
                slots,
                waiting: value(Metric::Waiting),
                kv_usage: value(Metric::KvUsage),
                gpu_usage: value(Metric::GpuUsage),
            },
            rates: Rates {
                span_s: short.map(|span| span.seconds()),
                output_tokens_per_s: rate(|span| span.output_tokens()),
                prompt_tokens_per_s: rate(|span| span.prompt_tokens()),
                requests_per_s: rate(|span| span.increase(Metric::Requests)),
                steps_per_s: rate(|span| span.increase(Metric::Steps)),
            },
            recent: Recent {
                span_s: long.map(|span| span.seconds()),
                ttft_samples: ttfts().and_then(|ttfts| Some(ttfts.count())),
                ttft_p50_s: ttfts().and_then(|ttfts| ttfts.percentile(50.0)),
                ttft_p95_s: ttfts().and_then(|ttfts| ttfts.percentile(95.0)),
                cached_share: cached.and_then(|(cached, all)| (all > 0.0).then(|| (cached / all).min(1.0))),
            },
            lifetime: Lifetime {
                requests: value(Metric::Requests),
                prompt_tokens: figure(latest, whole, |span| span.prompt_tokens()),
                cached_tokens: value(Metric::CachedTokens),
                output_tokens: figure(latest, whole, |span| span.output_tokens()),
                preemptions: value(Metric::Preemptions),
            },
            notes: subject
                .trouble
                .iter()
                .cloned()
                .chain(subject.about_its_metrics())
                .chain(simulated.then(|| "its figures are simulated".into()))
                .collect(),
            diagnoses: diagnoses.unwrap_or_default(),
            name: subject.name,
            url: subject.url,
        }
    }
}

impl Subject<'_> {
    fn about_its_metrics(&self) -> Option<String> {
        let (latest, metrics) = (self.history.latest()?, &self.identity?.kind.metrics);
        if latest.is_bare() {
            return Some(match (self.refusal, &metrics.enable) {
                (Some(401 | 403), _) => format!("its metrics need a key: {}", key_help()),
                (_, Some(enable)) => format!("it exposes no metrics: {enable}"),
                (Some(_), None) => "it exposes no metrics".into(),
                (None, None) => "its metrics have no name that abreast knows".into(),
            });
        }
        let lacks = |metric| latest.value(metric).is_none();
        let quirks = [
            (lacks(Metric::OutputTokens) && !lacks(Metric::FinishedOutputTokens))
                .then_some("output tokens count when their request ends"),
            (lacks(Metric::CachedTokens) && !lacks(Metric::ComputedPromptTokens))
                .then_some("cached prompt tokens do not count"),
        ];
        Some(quirks.into_iter().flatten().collect::<Vec<_>>().join("; ")).filter(|note| !note.is_empty())
    }
}
