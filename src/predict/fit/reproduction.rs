//! A source's own requests as they are simulated with the fitted costs, beside what was measured.

use std::collections::BTreeMap;

use super::free_run::Simulated;
use crate::findings::stats::distribution;
use crate::model::{Figure, Tokens};
use crate::predict::source::{Observed, SourcePass};
use crate::time::Nanos;

/// A pass with fewer requests has no error of its own.
const MIN_REQUESTS: u64 = 4;

const FIGURES: [Figure; 3] = [Figure::TtftMeanMs, Figure::TpotMeanMs, Figure::EndToEndMeanMs];

#[derive(Default)]
pub struct Reproduction {
    /// For each pass, and each of [`FIGURES`].
    passes: Vec<[Sums; 3]>,
    /// For each pass with enough requests, the logarithm of its simulated p99 TTFT over the measured one.
    tail_errors: Vec<f64>,
    /// Of the prompts whose cached tokens were reported.
    prompt_tokens: u64,
    cached_tokens: (u64, u64),
}

#[derive(Clone, Copy, Default)]
struct Sums {
    measured: f64,
    simulated: f64,
    requests: u64,
}

impl Reproduction {
    pub fn add_pass(&mut self, pass: &SourcePass, simulated: &[Simulated]) {
        let mut sums = [Sums::default(); 3];
        for (measured, simulated) in pass.requests.iter().zip(simulated) {
            for (sums, both) in sums.iter_mut().zip(seconds(measured, simulated)) {
                let Some((measured, simulated)) = both else { continue };
                *sums = Sums {
                    measured: sums.measured + measured,
                    simulated: sums.simulated + simulated,
                    requests: sums.requests + 1,
                };
            }
            if let Some(cached) = measured.cached_tokens {
                self.prompt_tokens += u64::from(measured.job.input);
                self.cached_tokens.0 += u64::from(cached);
                self.cached_tokens.1 += u64::from(simulated.cached_tokens);
            }
        }
        self.passes.push(sums);
        self.tail_errors.extend(tail_error(pass, simulated));
    }

    /// Over all requests: 0.02 where the simulated mean is 2% longer.
    pub fn errors(&self) -> BTreeMap<Figure, f64> {
        self.by_figure(|sums| {
            let total = |of: fn(&Sums) -> f64| sums.iter().map(of).sum::<f64>();
            total(|sums| sums.simulated) / total(|sums| sums.measured) - 1.0
        })
    }

    /// The root mean square over the passes, of the logarithm of simulated over measured.
    pub fn pass_errors(&self) -> BTreeMap<Figure, f64> {
        let mut errors = self.by_figure(|sums| {
            let counted =
                sums.iter().filter(|sums| sums.requests >= MIN_REQUESTS && sums.simulated > 0.0 && sums.measured > 0.0);
            let logs: Vec<f64> = counted.map(|sums| (sums.simulated / sums.measured).ln()).collect();
            root_mean_square(&logs)
        });
        let of_tails = Some(root_mean_square(&self.tail_errors)).filter(|error| error.is_finite());
        errors.extend(of_tails.map(|error| (Figure::TtftP99Ms, error)));
        errors
    }

    fn by_figure(&self, error: impl Fn(&[Sums]) -> f64) -> BTreeMap<Figure, f64> {
        let of_figure = |position: usize| Vec::from_iter(self.passes.iter().map(|pass| pass[position]));
        let errors = FIGURES.into_iter().zip(0..).map(|(figure, position)| (figure, error(&of_figure(position))));
        errors.filter(|(_, error)| error.is_finite()).collect()
    }

    pub fn cached_shares(&self) -> Option<(f64, f64)> {
        let share = |tokens: u64| tokens as f64 / self.prompt_tokens as f64;
        (self.prompt_tokens > 0).then(|| (share(self.cached_tokens.0), share(self.cached_tokens.1)))
    }
}

/// NaN without values.
fn root_mean_square(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

fn tail_error(pass: &SourcePass, simulated: &[Simulated]) -> Option<f64> {
    let both = pass.requests.iter().zip(simulated);
    let ttfts: Vec<(f64, f64)> = both.filter_map(|(measured, simulated)| seconds(measured, simulated)[0]).collect();
    let p99 = |of: fn(&(f64, f64)) -> f64| Some(distribution(ttfts.iter().map(of))?.p99.value);
    let error = (p99(|ttft| ttft.1)? / p99(|ttft| ttft.0)?).ln();
    (ttfts.len() as u64 >= MIN_REQUESTS && error.is_finite()).then_some(error)
}

/// TTFT, TPOT and end-to-end time, each as measured and as simulated, where both are known.
pub fn seconds(measured: &Observed, simulated: &Simulated) -> [Option<(f64, f64)>; 3] {
    let figures = |arrival: Nanos, first: Option<Nanos>, last: Option<Nanos>, tokens: Tokens| {
        let streaming = first.zip(last).filter(|_| tokens > 1).map(|(first, last)| (last - first).as_secs());
        let since_arrival = |time: Option<Nanos>| time.map(|time| (time - arrival).as_secs());
        [since_arrival(first), streaming.map(|seconds| seconds / f64::from(tokens - 1)), since_arrival(last)]
    };
    let real = figures(measured.arrival, measured.time_of(0), measured.last_token(), measured.output_tokens);
    let ours = figures(simulated.arrival, simulated.first_token, simulated.last_token, simulated.tokens);
    std::array::from_fn(|figure| real[figure].zip(ours[figure]))
}
