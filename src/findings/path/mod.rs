//! Where one request's time went inside an engine, from the spans that probes recorded and the client's own times.
//!
//! Make one [`Index`] of an engine's spans, then ask it about any number of requests.

mod batch_matcher;
mod batches;
mod calls;
mod decisions;
mod hand_offs;
mod id_check;
mod index;
mod intervals;
mod model_steps;
mod request_path;
mod stages;
mod stalls;

pub use self::batches::Batch;
pub use self::calls::Call;
pub use self::decisions::{Decisions, Observed};
pub use self::hand_offs::{Boundary, Crossing, HandOff, HandOffEnd, HandOffTotal};
pub use self::id_check::{IdProblem, PathPoint, check_ids};
pub use self::index::Index;
pub use self::intervals::{ClientTimes, Interval, Partition};
pub use self::request_path::RequestPath;
pub use self::stages::{Breakdown, RequestStage, StageTime};
pub use self::stalls::{Prefill, STALL_FACTOR, Stall, stalls_in};

#[cfg(test)]
mod tests;
