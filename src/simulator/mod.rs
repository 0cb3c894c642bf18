//! Simulated engines on a virtual clock: their schedulers, the cost of a step, and a router in front of replicas.
//!
//! It shares no code with the mock, which is what its tests are checked against.

mod block_pool;
pub mod costs;
mod fleet;
mod host_cache;
mod job;
mod micro_batches;
mod pass;
mod recent_sizes;
mod slots;
mod slowdown;
mod step;
#[cfg(test)]
mod tests;
mod token_budget;

pub use fleet::{BURST, Fleet, Observer, scheduler};
pub use job::{Content, Job};
pub use pass::{PassEnd, Prefix, Served, Server, Sink, Totals, play, shareable_pieces};
pub use slowdown::Slowdown;
#[cfg(test)]
pub use step::Seat;
pub use step::{Amount, End, Event, Leftovers, Occupancy, Step, Work};
