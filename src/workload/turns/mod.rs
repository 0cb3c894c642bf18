//! Conversations in traffic: which earlier turn a chat request continues, and what its client changed since.
//!
//! `record` and the readers of logs share this. It holds recent prompts in memory, and stores nothing.

mod changes;
mod estimate;
mod keys;
mod outline;
mod quotes;
mod side_calls;
mod tracker;
mod words;

pub use changes::{Change, Comparison};
pub use estimate::{Estimate, LossEstimator};
pub use outline::Outline;
pub use tracker::{Limits, Link, NewTurn, TurnTracker};
