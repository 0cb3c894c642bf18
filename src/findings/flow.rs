//! The one pass over a run's tokens, and all that later findings need from it.

use std::collections::HashMap;

use super::results::EngineLevel;
use super::sections::Sections;
use super::stats::Sample;
use crate::error::Result;
use crate::model::{CountSource, Label, PassRow, RequestRow, Run, TokenEvent};
use crate::time::Nanos;

/// Series over a pass have this many points.
pub const POINTS: usize = 200;

#[derive(Default)]
pub struct Flows {
    /// In the order of the run's requests.
    pub requests: Vec<RequestFlow>,
    /// In the order of the run's passes.
    pub passes: Vec<PassFlow>,
    /// By engine and level, of requests that count for latency.
    pub gaps: HashMap<(Label, u32), Gaps>,
    /// Where text was kept: each answer's events, with their tokens.
    pub texts: HashMap<usize, Vec<(Label, u32)>>,
}

#[derive(Clone, Copy, Default)]
pub struct RequestFlow {
    pub window_tokens: f64,
    /// When its longest pause between two events began, and how long it was.
    pub longest_gap: (Nanos, Nanos),
    /// The most tokens a second within any one second, where a depth table needs it.
    pub peak_rate: Option<f32>,
    /// Its section of its level, for the intervals of latencies.
    pub section: u8,
    has_events: bool,
}

#[derive(Clone, Default)]
pub struct PassFlow {
    pub step: Nanos,
    /// The tokens written in each step.
    pub tokens: Vec<f64>,
    /// At each step's start, the prompt and answer tokens of the requests that had begun and not ended.
    pub held_tokens: Vec<f64>,
}

#[derive(Default)]
pub struct Gaps {
    pub between_events: Sample,
    /// Only where the later event is known to hold one token.
    pub between_tokens: Sample,
    pub counts: EventCounts,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct EventCounts {
    pub events: u64,
    pub tokens: u64,
    /// Events that shared a read with the one before.
    pub merged: u64,
    /// Gaps that were left out, because the event at either end shared its read with another.
    #[serde(default)]
    pub unseen_gaps: u64,
    /// Events in answers whose tokens outnumber their events, without saying where.
    pub uncounted: u64,
}

/// Whether its times enter the latency figures.
pub fn counts_for_latency(request: &RequestRow) -> bool {
    request.is_measured() && request.is_ok() && !request.model_load
}

impl Flows {
    pub fn read(run: &Run, engine_levels: &[EngineLevel]) -> Result<Flows> {
        let _span = tracing::info_span!("read tokens").entered();
        let mut flows = Flows { requests: vec![RequestFlow::default(); run.requests.len()], ..Flows::default() };
        for engine_level in engine_levels {
            for (section, position) in engine_level.sectioned(Sections::of(engine_level)) {
                flows.requests[position].section = section as u8;
            }
        }
        let mut pass_of = vec![None; run.requests.len()];
        for (position, pass) in run.passes.iter().enumerate() {
            let (first, requests) = run.requests_of(pass);
            pass_of[first..][..requests.len()].fill(Some(position));
            let step = (pass.end_ns - pass.start_ns).times(1.0 / POINTS as f64) + Nanos(1);
            flows.passes.push(PassFlow {
                step: step.max(Nanos(1)),
                tokens: vec![0.0; POINTS],
                held_tokens: vec![0.0; POINTS + 1],
            });
        }
        run.each_answer(|position, events| {
            if let Some(pass) = pass_of[position] {
                flows.add(run, position, pass, events);
            }
        })?;
        // An answer may have a count and no event, as when it ends at once. Its tokens are counted at its end.
        for ((request, flow), pass) in run.requests.iter().zip(&mut flows.requests).zip(pass_of) {
            if !flow.has_events
                && pass.zip(request.end_ns).is_some_and(|(pass, end)| run.passes[pass].window().contains(&end))
            {
                flow.window_tokens = request.output_tokens.unwrap_or(0).into();
            }
        }
        for pass in &mut flows.passes {
            (1..POINTS).for_each(|point| pass.held_tokens[point] += pass.held_tokens[point - 1]);
            pass.held_tokens.truncate(POINTS);
        }
        Ok(flows)
    }

    fn add(&mut self, run: &Run, position: usize, pass: usize, events: &[TokenEvent]) {
        let (request, pass_flow, pass) = (&run.requests[position], &mut self.passes[pass], &run.passes[pass]);
        let weight = assumed_weight(request, events);
        let tokens = |event: &TokenEvent| if event.assumed { weight } else { event.tokens.into() };
        pass_flow.add(pass, request, events.iter().map(|event| (event.time_ns, tokens(event))));
        let gaps = || events.windows(2).map(|pair| (pair[0].time_ns, pair[1].time_ns - pair[0].time_ns, &pair[1]));
        let is_depth_test = run.manifest.level(request.level).is_some_and(|level| level.primed_tokens.is_some());
        let section = self.requests[position].section;
        self.requests[position] = RequestFlow {
            section,
            window_tokens: events.iter().filter(|event| pass.window().contains(&event.time_ns)).map(tokens).sum(),
            longest_gap: gaps().map(|(start, gap, _)| (start, gap)).max_by_key(|(_, gap)| *gap).unwrap_or_default(),
            peak_rate: is_depth_test.then(|| peak_rate(events)).flatten(),
            has_events: true,
        };
        if counts_for_latency(request) {
            let Gaps { between_events, between_tokens, counts } =
                self.gaps.entry((request.engine.clone(), request.level)).or_default();
            // One more token than events is the end-of-sequence token, which has no text.
            let hides_tokens = (weight - 1.0) * events.iter().filter(|event| event.assumed).count() as f64 > 1.5;
            let trusts_assumed = !hides_tokens && request.output_tokens_source == Some(CountSource::Server);
            for (later, (_, gap, event)) in (1..).zip(gaps()) {
                if shares_a_read(events, later - 1) || shares_a_read(events, later) {
                    counts.unseen_gaps += 1;
                    continue;
                }
                between_events.add(section.into(), gap.as_millis());
                if event.tokens == 1 && (trusts_assumed || !event.assumed) {
                    between_tokens.add(section.into(), gap.as_millis());
                }
            }
            counts.events += events.len() as u64;
            counts.tokens += u64::from(request.output_tokens.unwrap_or(0));
            counts.merged += events.iter().filter(|event| event.merged).count() as u64;
            counts.uncounted += if hides_tokens { events.len() as u64 } else { 0 };
        }
        if let Some(text) = events.iter().map(|event| Some((event.text.clone()?, event.tokens))).collect() {
            self.texts.insert(position, text);
        }
    }
}

/// Events that came in one read have one time, which is not known to be the time of any of them. The gap before such a
/// read holds the gaps inside it too.
fn shares_a_read(events: &[TokenEvent], index: usize) -> bool {
    events[index].merged || events.get(index + 1).is_some_and(|next| next.merged)
}

/// Events without a count share the tokens that the server's total leaves over. No time is made up for them.
fn assumed_weight(request: &RequestRow, events: &[TokenEvent]) -> f64 {
    let assumed = events.iter().filter(|event| event.assumed).count();
    let counted: f64 = events.iter().filter(|event| !event.assumed).map(|event| f64::from(event.tokens)).sum();
    request
        .output_tokens
        .filter(|_| assumed > 0)
        .map_or(1.0, |total| (f64::from(total) - counted).max(0.0) / assumed as f64)
}

/// An answer shorter than a second has its overall rate.
fn peak_rate(events: &[TokenEvent]) -> Option<f32> {
    let rate = |span: &[TokenEvent]| {
        let seconds = (span.last()?.time_ns - span.first()?.time_ns).as_secs();
        (seconds > 0.0).then(|| (span[1..].iter().map(|event| f64::from(event.tokens)).sum::<f64>() / seconds) as f32)
    };
    let second_from = |first: usize| {
        let length = events[first..].partition_point(|event| event.time_ns - events[first].time_ns < Nanos::secs(1));
        rate(events.get(first..=first + length)?)
    };
    (0..events.len()).filter_map(second_from).chain(rate(events)).reduce(f32::max)
}

impl PassFlow {
    fn add(&mut self, pass: &PassRow, request: &RequestRow, events: impl Iterator<Item = (Nanos, f64)>) {
        let step = self.step.0;
        let point = |time: Nanos| ((time - pass.start_ns).0 / step).clamp(0, POINTS as i64 - 1) as usize;
        let mut held = f64::from(request.prompt_tokens());
        self.held_tokens[point(request.began_computing()) + 1] += held;
        for (time, tokens) in events {
            let point = point(time);
            self.tokens[point] += tokens;
            self.held_tokens[point + 1] += tokens;
            held += tokens;
        }
        self.held_tokens[point(request.last_seen()) + 1] -= held;
    }
}
