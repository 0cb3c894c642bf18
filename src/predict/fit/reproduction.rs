//! Simulates a source's own requests with the fitted costs alone, and sets the result beside what was measured.

use std::collections::BTreeMap;

use crate::model::{Figure, Tokens};
use crate::predict::source::{Observed, SourcePass};
use crate::simulator::costs::Costs;
use crate::simulator::{Event, Fleet, Observer, Step};
use crate::time::Nanos;

/// A pass with fewer requests has no error of its own.
const MIN_REQUESTS: u64 = 4;

const FIGURES: [Figure; 3] = [Figure::TtftMeanMs, Figure::TpotMeanMs, Figure::EndToEndMeanMs];

#[derive(Default)]
pub struct Reproduction {
    /// For each pass, and each of [`FIGURES`].
    passes: Vec<[Sums; 3]>,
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

#[derive(Clone, Default)]
struct Simulated {
    arrival: Nanos,
    first_token: Option<Nanos>,
    last_token: Option<Nanos>,
    tokens: Tokens,
    cached_tokens: Tokens,
}

struct Player<'a> {
    costs: &'a Costs,
    requests: Vec<Simulated>,
    ended: Vec<(usize, Nanos)>,
}

impl Observer for Player<'_> {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        let end = start + self.costs.step(&step.work);
        for seat in step.batch.iter().filter(|seat| seat.yields_token) {
            let request = &mut self.requests[seat.job as usize];
            request.first_token.get_or_insert(end);
            request.last_token = Some(end);
            request.tokens += 1;
        }
        for (job, event) in &step.events {
            match event {
                Event::Began { cached_tokens } => self.requests[*job as usize].cached_tokens = *cached_tokens,
                Event::Ended(_) => self.ended.push((*job as usize, end)),
                Event::Preempted => {}
            }
        }
        end
    }
}

impl Reproduction {
    pub fn add_pass(&mut self, pass: &SourcePass, fleet: &mut Fleet, costs: &Costs) {
        let mut player = Player { costs, requests: vec![Simulated::default(); pass.requests.len()], ended: Vec::new() };
        let mut followers: Vec<Option<(usize, Nanos)>> = vec![None; pass.requests.len()];
        let send = |position: usize, time: Nanos, player: &mut Player, fleet: &mut Fleet| {
            let job = &pass.requests[position].job;
            player.requests[position].arrival = time;
            fleet.submit(time + costs.request_overhead(job.input), job.clone());
        };
        for (position, request) in pass.requests.iter().enumerate() {
            match request.after {
                Some((earlier, pause)) => followers[earlier] = Some((position, pause)),
                None => send(position, request.arrival, &mut player, fleet),
            }
        }
        while fleet.next_time() < Nanos::NEVER {
            fleet.advance(&mut player);
            while let Some((ended, time)) = player.ended.pop() {
                if let Some((follower, pause)) = followers[ended] {
                    send(follower, time + pause, &mut player, fleet);
                }
            }
        }
        let mut sums = [Sums::default(); 3];
        for (measured, simulated) in pass.requests.iter().zip(&player.requests) {
            for (sums, both) in sums.iter_mut().zip(seconds(measured, simulated)) {
                let Some((measured, simulated)) = both else { continue };
                *sums = Sums { measured: sums.measured + measured, simulated: sums.simulated + simulated, requests: sums.requests + 1 };
            }
            if let Some(cached) = measured.cached_tokens {
                self.prompt_tokens += u64::from(measured.job.input);
                self.cached_tokens.0 += u64::from(cached);
                self.cached_tokens.1 += u64::from(simulated.cached_tokens);
            }
        }
        self.passes.push(sums);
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
        self.by_figure(|sums| {
            let counted = sums.iter().filter(|sums| sums.requests >= MIN_REQUESTS && sums.simulated > 0.0 && sums.measured > 0.0);
            let squares: Vec<f64> = counted.map(|sums| (sums.simulated / sums.measured).ln().powi(2)).collect();
            (squares.iter().sum::<f64>() / squares.len() as f64).sqrt()
        })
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

/// Each of [`FIGURES`] as measured and as simulated, where both are known.
fn seconds(measured: &Observed, simulated: &Simulated) -> [Option<(f64, f64)>; 3] {
    let figures = |arrival: Nanos, first: Option<Nanos>, last: Option<Nanos>, tokens: Tokens| {
        let streaming = first.zip(last).filter(|_| tokens > 1).map(|(first, last)| (last - first).as_secs());
        let since_arrival = |time: Option<Nanos>| time.map(|time| (time - arrival).as_secs());
        [since_arrival(first), streaming.map(|seconds| seconds / f64::from(tokens - 1)), since_arrival(last)]
    };
    let real = figures(measured.arrival, measured.time_of(0), measured.last_token(), measured.output_tokens);
    let ours = figures(simulated.arrival, simulated.first_token, simulated.last_token, simulated.tokens);
    std::array::from_fn(|figure| real[figure].zip(ours[figure]))
}
