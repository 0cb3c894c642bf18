//! What engines say on the wire: streamed answers and Prometheus pages. Nothing here depends on an engine's kind.

mod answer;
mod event;
pub mod prometheus;
mod response;
mod sse;

pub use answer::{Answer, Disposition, Ending, Output, Reported, error_message};
pub use response::Response;

#[cfg(test)]
mod tests;
