//! A trial's figures with their intervals, which come from simulating a faster and a slower engine too.

use super::trial::{Destination, Trial, TrialResult};
use crate::error::{Error, Result};
use crate::machine::release_freed_memory;
use crate::model::{Figure, Forecast, Predicted, load_name};
use crate::simulator::{Leftovers, Slowdown};
use crate::time::Nanos;

/// A small trial is also simulated between the ends of its interval, since a figure need not change steadily with speed.
const MAX_TOKENS_FOR_MORE_SPEEDS: u64 = 500_000;

/// At a given rate the engine's speed hardly moves the throughput, but the ends of the window still do.
const MIN_THROUGHPUT_MARGIN: f64 = 0.01;

const NOTABLE_PROMPT_LENGTH_MARGIN: f64 = 0.05;
const NOTABLE_HOST_CACHE_MARGIN: f64 = 0.5;

pub struct Forecasted {
    pub forecast: Forecast,
    /// What one simulation of it takes, in tokens.
    pub size: u64,
    pub end: Nanos,
    pub leftovers: Leftovers,
}

impl TrialResult {
    fn figure(&self, figure: Figure) -> Option<f64> {
        if figure == Figure::OutputTokensPerS { self.output_tokens_per_s } else { figure.of(&self.result) }
    }

    pub fn meets_slo(&self) -> Option<bool> {
        self.result.slo.as_ref().map(|slo| slo.passed)
    }

    pub fn fills_kv_cache(&self) -> bool {
        self.totals.preemptions + self.totals.kv_waits + self.cut + self.result.requests.failed > 0
    }
}

impl Trial<'_> {
    pub fn result(&self, slowdown: Slowdown, destination: Option<Destination>) -> Result<TrialResult> {
        let empty =
            || Error::input(format!("at {}, no request falls inside the window", load_name(&self.record.label)));
        let result = self.play(slowdown, destination)?;
        release_freed_memory();
        result.ok_or_else(empty)
    }

    /// How much faster or slower the engine may be at the work of this result.
    pub fn margin(&self, result: &TrialResult) -> Slowdown {
        self.fit.margin(&result.totals, self.settings.kv_pool)
    }

    pub fn forecast(&self, destination: Option<Destination>) -> Result<Forecasted> {
        let central = self.result(Slowdown::NONE, destination)?;
        let totals = &central.totals;
        let unseen_share = totals.unseen_seconds / totals.busy_seconds.max(f64::MIN_POSITIVE);
        let margin = self.margin(&central);
        let size = totals.output_tokens + central.result.totals.input_tokens / 16;
        let shifts: &[f64] = if size <= MAX_TOKENS_FOR_MORE_SPEEDS { &[1.0, -1.0, 0.5, -0.5] } else { &[1.0, -1.0] };
        let others: Vec<TrialResult> =
            shifts.iter().map(|shift| self.result(margin.times(*shift), None)).collect::<Result<_>>()?;
        let predicted = |figure: Figure| {
            let value = central.figure(figure)?;
            let spread = match figure {
                Figure::OutputTokensPerS => MIN_THROUGHPUT_MARGIN,
                Figure::TtftP99Ms => self.fit.pass_margin(figure).max(self.fit.pass_margin(Figure::TtftMeanMs)),
                _ => self.fit.pass_margin(figure),
            };
            let ends = (value / spread.exp(), value * spread.exp());
            let values = others.iter().filter_map(|other| other.figure(figure));
            let interval = values.fold(ends, |(low, high), other| (low.min(other), high.max(other)));
            Some((figure, Predicted { value, interval: self.fit.with_late_logging(figure, interval, totals) }))
        };
        let result = &central.result;
        let forecast = Forecast {
            settings: self.settings,
            figures: Figure::ALL.into_iter().filter_map(predicted).collect(),
            requests: result.requests.started,
            failed: result.requests.failed,
            cut: central.cut,
            preemptions: totals.preemptions,
            fills_kv_cache: central.fills_kv_cache(),
            cached_share: result.cached_share,
            is_overloaded: result.is_overloaded(),
            good_share: result.slo.as_ref().and_then(|slo| slo.good_share),
            meets_slo: central
                .meets_slo()
                .map(|meets| [meets, others[0].meets_slo() == Some(true), others[1].meets_slo() == Some(true)]),
            largest_batch: totals.largest,
            unseen_share,
            has_other_prompts: margin.of_prefills >= NOTABLE_PROMPT_LENGTH_MARGIN,
            has_other_host_cache: margin.one_sided.abs() >= NOTABLE_HOST_CACHE_MARGIN,
        };
        Ok(Forecasted { forecast, size, end: central.end, leftovers: central.leftovers })
    }
}
