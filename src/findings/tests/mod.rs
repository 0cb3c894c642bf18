//! The analyses on runs that are built in memory from simulated queues, whose truth is known.

mod claims;
mod conditions;
mod cost;
mod coverage;
mod gaps;
mod gates;
mod queue;
mod tuning;
