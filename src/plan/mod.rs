//! The plan: the requests of a workload, and when each is sent. It is generated lazily, and is the same for every
//! engine.

mod arrivals;
mod demand;
mod history;
mod interleave;
mod lengths;
mod level;
mod load;
mod lru;
mod mend;
mod moved_text;
mod pass;
mod random;
mod recorded;
mod request;
mod statistics;
mod synthetic;

pub use demand::{Demand, MAX_SCANNED_REQUESTS, distinct_repeats, scan};
pub use lengths::{LengthCounts, LengthFigures};
pub use level::Level;
pub use load::Load;
pub use pass::Pass;
pub use recorded::Recorded;
pub use request::{After, Request, Session, Sessions};
pub use statistics::PlanStatistics;

#[cfg(test)]
mod tests;
