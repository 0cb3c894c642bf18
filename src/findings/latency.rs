//! The latencies of a request that SLOs limit and that verdicts compare.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Latency {
    EndToEnd,
    Ttft,
    Tpot,
}
