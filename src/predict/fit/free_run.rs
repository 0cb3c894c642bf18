//! Simulates a source's requests with given costs alone. Of the measured times it uses only the arrivals and the pauses.

use std::collections::VecDeque;

use crate::model::Tokens;
use crate::predict::source::SourcePass;
use crate::simulator::costs::Costs;
use crate::simulator::{Event, Fleet, Observer, Step};
use crate::time::Nanos;

#[derive(Clone, Default)]
pub struct Simulated {
    pub arrival: Nanos,
    pub first_token: Option<Nanos>,
    /// Only if it has ended.
    pub last_token: Option<Nanos>,
    latest_token: Nanos,
    pub tokens: Tokens,
    pub cached_tokens: Tokens,
}

struct Player<'a, F> {
    pass: &'a SourcePass,
    costs: &'a Costs,
    requests: Vec<Simulated>,
    ended: Vec<(usize, Nanos)>,
    /// The measured first and last tokens that have not been simulated yet.
    times_left: usize,
    on_step: F,
}

impl<F: FnMut(&Step)> Observer for Player<'_, F> {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        (self.on_step)(step);
        let end = start + self.costs.step(&step.work);
        for (job, time) in self.costs.token_times(step, start, end) {
            let request = &mut self.requests[job];
            request.tokens += 1;
            request.latest_token = time;
            if request.tokens == 1 {
                request.first_token = Some(time);
                self.times_left -= usize::from(self.pass.requests[job].time_of(0).is_some());
            }
        }
        for &(job, event) in &step.events {
            let request = &mut self.requests[job as usize];
            match event {
                Event::Began { cached_tokens } => request.cached_tokens = cached_tokens,
                Event::Ended(_) => {
                    request.last_token = (request.tokens > 0).then_some(request.latest_token);
                    self.times_left -= usize::from(self.pass.requests[job as usize].last_token().is_some());
                    self.ended.push((job as usize, request.last_token.filter(|last| *last > start).unwrap_or(end)));
                }
                Event::Preempted => {}
            }
        }
        end
    }
}

/// With `may_stop`, it stops after the last token that was measured, and leaves the fleet busy.
pub fn play(
    pass: &SourcePass,
    fleet: &mut Fleet,
    costs: &Costs,
    may_stop: bool,
    on_step: impl FnMut(&Step),
) -> Vec<Simulated> {
    let known = pass.requests.iter().flat_map(|request| [request.time_of(0), request.last_token()]).flatten();
    let requests = vec![Simulated::default(); pass.requests.len()];
    let mut player = Player { pass, costs, requests, ended: Vec::new(), times_left: known.count(), on_step };
    let send = |position: usize, time: Nanos, simulated: &mut [Simulated], fleet: &mut Fleet| {
        simulated[position].arrival = time;
        fleet.send(time, pass.requests[position].job.clone(), costs);
    };
    let mut followers: Vec<Option<(usize, Nanos)>> = vec![None; pass.requests.len()];
    // A real engine takes a burst in another order. If each user then kept its own requests, some would run out early.
    let mut of_any_user = VecDeque::new();
    for (position, request) in pass.requests.iter().enumerate() {
        match request.after {
            Some((_, pause)) if request.follows_any => of_any_user.push_back((position, pause)),
            Some((earlier, pause)) => followers[earlier] = Some((position, pause)),
            None => send(position, request.arrival, &mut player.requests, fleet),
        }
    }
    while fleet.next_time() < Nanos::NEVER && (player.times_left > 0 || !may_stop) {
        fleet.advance(&mut player);
        while let Some((ended, time)) = player.ended.pop() {
            if let Some((follower, pause)) = followers[ended].or_else(|| of_any_user.pop_front()) {
                send(follower, time + pause, &mut player.requests, fleet);
            }
        }
    }
    player.requests
}
