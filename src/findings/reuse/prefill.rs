//! What a computed prompt token adds to an engine's TTFT, from requests that had the engine to themselves.

use crate::findings::occupancy::Occupancy;
use crate::findings::stats::median;
use crate::model::{EngineRecord, RequestRow, Run, Tokens};
use crate::time::Nanos;

/// A hit or a miss is told from timing only when the two would differ by this factor.
const MIN_CONTRAST: f64 = 1.5;

/// TTFT as a straight line over the tokens computed.
#[derive(Clone, Copy)]
pub struct PrefillCost {
    fixed_s: f64,
    per_token_s: f64,
    /// False if all prompts were about as long, so that the line had to be drawn through zero.
    has_slope: bool,
}

impl PrefillCost {
    /// Draws the line through the medians of the shorter and of the longer prefills, which outliers do not move.
    pub fn fit(run: &Run, engine: &EngineRecord) -> Option<PrefillCost> {
        let trials = engine.launches.iter().map(|launch| &launch.first_requests).chain([&engine.first_requests]);
        let trials = trials.flat_map(|trials| trials.iter().skip(1));
        let mut points: Vec<(f64, f64)> =
            trials.filter_map(|trial| Some((trial.input_tokens?.into(), trial.ttft_ns?.as_secs()))).collect();
        points.extend(alone(run, &engine.name).filter_map(|request| {
            let cached =
                request.cached_tokens.or((request.ideal_cached_tokens < request.prompt_tokens() / 10).then_some(0))?;
            Some((request.prompt_tokens().saturating_sub(cached).into(), request.ttft()?.as_secs()))
        }));
        let (least, most) =
            points.iter().fold((f64::MAX, 0.0_f64), |(least, most), (x, _)| (least.min(*x), most.max(*x)));
        let centre = |is_long: bool| {
            let half = || points.iter().filter(|(x, _)| (*x >= (least + most) / 2.0) == is_long);
            median(half().map(|(x, _)| *x)).zip(median(half().map(|(_, y)| *y)))
        };
        let (x, y) = centre(true).filter(|(x, _)| *x > 0.0)?;
        let short = centre(false).filter(|(shorter, _)| *shorter * 2.0 <= x);
        let per_token_s = short.map_or(y / x, |(x0, y0)| ((y - y0) / (x - x0)).max(0.0));
        Some(PrefillCost { fixed_s: (y - per_token_s * x).max(0.0), per_token_s, has_slope: short.is_some() })
    }

    pub fn saved(self, cached: Tokens) -> Option<Nanos> {
        (self.has_slope || cached == 0).then(|| Nanos::from_secs(self.per_token_s * f64::from(cached)))
    }

    /// A request that waited behind others looks like a miss, so this errs low.
    pub fn cached_by_timing(self, request: &RequestRow, attainable: Tokens) -> Option<Tokens> {
        let ttft = |cached: Tokens| {
            self.fixed_s + self.per_token_s * f64::from(request.prompt_tokens().saturating_sub(cached))
        };
        if attainable > 0 && ttft(0) < MIN_CONTRAST * ttft(attainable) {
            return None;
        }
        let saved_s = ttft(0) - (request.first_token_ns? - request.sent_ns?).as_secs();
        Some(((saved_s / self.per_token_s).round() as Tokens).min(attainable))
    }
}

fn alone<'a>(run: &'a Run, engine: &'a str) -> impl Iterator<Item = &'a RequestRow> {
    run.passes.iter().filter(move |pass| *pass.engine == *engine).flat_map(|pass| {
        let requests = run.requests_of(pass).1;
        let open =
            Occupancy::new(requests.iter().filter_map(|request| Some((request.sent_ns?, request.last_seen(), 1))));
        requests.iter().filter(move |request| {
            let waiting =
                request.sent_ns.zip(request.first_token_ns).filter(|_| request.is_ok() && !request.model_load);
            waiting.is_some_and(|(sent, first)| open.between(sent + Nanos(1), first) == 1)
        })
    })
}
