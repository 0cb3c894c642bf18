//! Reads a run's tokens once, and keeps what the analyses need: ITL samples, tokens over time, and longest gaps.

use std::collections::HashMap;

use super::engine_level::EngineLevel;
use super::pass_series::{PassSeries, assumed_weight};
use super::stats::Sample;
use crate::error::Result;
use crate::model::{CountSource, Label, Run, TokenEvent};
use crate::time::Nanos;

#[derive(Default)]
pub struct TokenStats {
    /// In the order of the run's requests.
    pub requests: Vec<StreamStats>,
    /// In the order of the run's passes.
    pub passes: Vec<PassSeries>,
    /// By engine and level, of requests that count for latency.
    pub gaps: HashMap<(Label, u32), Gaps>,
    /// For the requests of depth levels, by position: the most tokens a second within any one second.
    pub peak_rates: HashMap<usize, f32>,
    /// Where text was kept: each answer's events, with their tokens.
    pub texts: HashMap<usize, Vec<(Label, u32)>>,
}

/// Of one request's stream.
#[derive(Clone, Copy, Default)]
pub struct StreamStats {
    pub window_tokens: f64,
    /// When its longest pause between two events began, and how long it was.
    pub longest_gap: (Nanos, Nanos),
    /// Its section of its level, for the intervals of latencies.
    pub section: u8,
    has_events: bool,
}

#[derive(Default)]
pub struct Gaps {
    pub between_events: Sample,
    /// Only where the later event is known to hold one token.
    pub between_tokens: Sample,
    pub counts: EventCounts,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct EventCounts {
    pub events: u64,
    pub tokens: u64,
    /// Events that shared a read with the one before.
    pub merged: u64,
    /// Gaps that were left out, because the event at either end shared its read with another.
    pub unseen_gaps: u64,
    /// Events in answers whose tokens outnumber their events, without saying where.
    pub uncounted: u64,
}

impl TokenStats {
    pub fn read(run: &Run, engine_levels: &[EngineLevel]) -> Result<TokenStats> {
        let _span = tracing::info_span!("read tokens").entered();
        let mut token_stats =
            TokenStats { requests: vec![StreamStats::default(); run.requests.len()], ..TokenStats::default() };
        for engine_level in engine_levels {
            for (section, position) in engine_level.sectioned(engine_level.sections()) {
                token_stats.requests[position].section = section as u8;
            }
        }
        let mut pass_of = vec![None; run.requests.len()];
        for (position, pass) in run.passes.iter().enumerate() {
            let (first, requests) = run.requests_of(pass);
            pass_of[first..][..requests.len()].fill(Some(position as u32));
            token_stats.passes.push(PassSeries::new(pass.start_ns..=pass.end_ns));
        }
        run.each_answer(|position, events| {
            if let Some(pass) = pass_of[position] {
                token_stats.add(run, position, pass as usize, events);
            }
        })?;
        // An answer may have a count and no event, as when it ends at once. Its tokens are counted at its end.
        for ((request, stream), pass) in run.requests.iter().zip(&mut token_stats.requests).zip(pass_of) {
            if !stream.has_events
                && pass.zip(request.end_ns).is_some_and(|(pass, end)| run.passes[pass as usize].window().contains(&end))
            {
                stream.window_tokens = request.output_tokens.unwrap_or(0).into();
            }
        }
        token_stats.passes.iter_mut().for_each(PassSeries::finish);
        Ok(token_stats)
    }

    fn add(&mut self, run: &Run, position: usize, pass: usize, events: &[TokenEvent]) {
        let (request, series, pass) = (&run.requests[position], &mut self.passes[pass], &run.passes[pass]);
        let weight = assumed_weight(request, events);
        let tokens = |event: &TokenEvent| if event.assumed { weight } else { event.tokens.into() };
        series.add(request, events);
        let gaps = || events.windows(2).map(|pair| (pair[0].time_ns, pair[1].time_ns - pair[0].time_ns, &pair[1]));
        if run.manifest.level(request.level).is_some_and(|level| level.primed_tokens.is_some()) {
            self.peak_rates.extend(peak_rate(events).map(|rate| (position, rate)));
        }
        let section = self.requests[position].section;
        self.requests[position] = StreamStats {
            section,
            window_tokens: events.iter().filter(|event| pass.window().contains(&event.time_ns)).map(tokens).sum(),
            longest_gap: gaps().map(|(start, gap, _)| (start, gap)).max_by_key(|(_, gap)| *gap).unwrap_or_default(),
            has_events: true,
        };
        if request.counts_for_latency() {
            let Gaps { between_events, between_tokens, counts } =
                self.gaps.entry((request.engine.clone(), request.level)).or_default();
            // One more token than events is the end-of-sequence token, which has no text.
            let beyond_events = (weight - 1.0) * events.iter().filter(|event| event.assumed).count() as f64;
            let hides_tokens = beyond_events - f64::from(request.hidden_reasoning_tokens.unwrap_or(0)) > 1.5;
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
            counts.tokens += u64::from(request.streamed_tokens().unwrap_or(0));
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
