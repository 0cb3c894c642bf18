//! What a scheduler is, and what it decides in one step.

use super::job::Job;
use crate::model::Tokens;

pub trait Scheduler {
    /// The request waits from now on. It may end in the next step without ever running.
    fn add(&mut self, job: Job);

    /// Chooses a batch and takes it as computed. `step` comes empty. It is called only while requests are open.
    fn step(&mut self, step: &mut Step);

    /// How much of this prompt would be reused if it began now.
    fn cached_tokens(&self, job: &Job) -> Tokens;

    fn occupancy(&self) -> Occupancy;

    /// Whether the next step would only end requests, whatever arrives before it.
    fn is_about_to_fail(&self) -> bool {
        false
    }

    fn leftovers(&self) -> Leftovers {
        Leftovers::default()
    }

    /// Called before the first request. What does not fit this engine's settings is left out.
    fn start_with(&mut self, _leftovers: &Leftovers) {}
}

/// The prompts that earlier passes left in an engine. No later one shares them, but they take time to save and to list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leftovers {
    /// Each slot with its tokens, in the order in which they are taken next.
    pub slots: Vec<(usize, Tokens)>,
    /// The tokens of each prompt in the host cache, the oldest first.
    pub saved: Vec<Tokens>,
}

#[derive(Clone, Copy, Default)]
pub struct Occupancy {
    pub running: usize,
    pub waiting: usize,
    /// Held by running requests.
    pub kv_tokens: u64,
}

#[derive(Default)]
pub struct Step {
    pub batch: Vec<Seat>,
    pub events: Vec<(u32, Event)>,
    pub work: Work,
    /// A request could have run, and found no room in the KV cache.
    pub waited_for_kv: bool,
}

/// One request's part of a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub job: u32,
    pub tokens: Tokens,
    /// The tokens that it had in the KV cache before.
    pub position: Tokens,
    pub yields_token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// Its first prefill starts with this step.
    Began {
        cached_tokens: Tokens,
    },
    Preempted,
    Ended(End),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Complete,
    /// It reached the end of its slot before the end of its answer.
    Cut,
    /// Refused, since it could never fit.
    TooLong,
    /// The KV cache was full, and the engine failed it.
    KvFull,
}

/// All that the time of a step depends on.
#[derive(Clone, Debug, Default)]
pub struct Work {
    /// The tokens of each forward pass.
    pub passes: Vec<Tokens>,
    pub amounts: [f64; Amount::COUNT],
}

/// What costs the same for each unit, whatever the batch.
#[derive(Clone, Copy)]
pub enum Amount {
    Steps,
    /// Sampled and written.
    OutputTokens,
    NewRequests,
    /// The context of each request in the batch, which is read once.
    ContextTokens,
    /// Each prefill token with each token before it.
    PrefillPairs,
    /// KV cells that a forward pass reads, whether or not they are its requests' own.
    ScannedCells,
    /// Each further token of a stream with each of those cells.
    ScannedPairs,
    /// Those cells and pairs again, where the pass reads only a part of its cache. They are then not contiguous.
    StridedCells,
    StridedPairs,
    /// Forward passes of a shape that the engine has no graph or kernels for.
    NewGraphs,
    /// Read by the server since the step before, with their prompts' tokens. That holds the scheduler up where both
    /// share a CPU.
    ReadRequests,
    ReadTokens,
    /// Steps before which it read any. The first request of several costs the most.
    ReadingSteps,
    /// Steps with a prefill, which cannot take an engine's fast path for decoding alone.
    PrefillSteps,
    /// Saved to the host cache, or loaded from it.
    CopiedTokens,
    /// The prompts in the host cache, which are searched and listed one by one at each of its updates.
    ListedPrompts,
    /// The same again: another thread writes that list to the log while the step runs.
    LoggedPrompts,
    /// Each output token with each open request, where a token wakes the thread of every one.
    Wakeups,
}

impl Amount {
    pub const COUNT: usize = Amount::Wakeups as usize + 1;

    pub const READING: [Amount; 3] = [Amount::ReadRequests, Amount::ReadTokens, Amount::ReadingSteps];

    /// What is done before a step's prefills begin.
    pub const INTAKE: [Amount; 5] =
        [Amount::ReadRequests, Amount::ReadTokens, Amount::ReadingSteps, Amount::CopiedTokens, Amount::ListedPrompts];
}

impl Work {
    pub fn add(&mut self, amount: Amount, units: f64) {
        self.amounts[amount as usize] += units;
    }

    pub fn add_reading(&mut self, job: &Job) {
        self.amounts[Amount::ReadingSteps as usize] = 1.0;
        self.add(Amount::ReadRequests, 1.0);
        self.add(Amount::ReadTokens, job.input.into());
    }
}

impl Step {
    pub fn clear(&mut self) {
        self.batch.clear();
        self.events.clear();
        self.work.passes.clear();
        self.work.amounts = Default::default();
        self.waited_for_kv = false;
    }

    pub fn add_seat(&mut self, seat: Seat) {
        let (tokens, position) = (f64::from(seat.tokens), f64::from(seat.position));
        self.work.amounts[Amount::Steps as usize] = 1.0;
        self.work.add(Amount::ContextTokens, position + tokens);
        if seat.tokens > 1 {
            self.work.amounts[Amount::PrefillSteps as usize] = 1.0;
            self.work.add(Amount::PrefillPairs, tokens * (position + tokens / 2.0));
        }
        if seat.yields_token {
            self.work.add(Amount::OutputTokens, 1.0);
        }
        self.batch.push(seat);
    }

    pub fn begin(&mut self, job: u32, cached_tokens: Tokens) {
        self.work.add(Amount::NewRequests, 1.0);
        self.events.push((job, Event::Began { cached_tokens }));
    }

    pub fn end(&mut self, job: u32, end: End) {
        self.events.push((job, Event::Ended(end)));
    }
}
