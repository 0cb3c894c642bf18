//! Whether the client sent its requests late enough to change a conclusion.

use super::results::LevelResult;
use crate::model::Run;

/// A send lag matters from this long, and from these shares of the TTFT and of an SLO's limit.
const MIN_LAG_MS: f64 = 5.0;
const MIN_LAG_SHARE_OF_TTFT: f64 = 0.1;
const MIN_LAG_SHARE_OF_LIMIT: f64 = 0.05;

/// The 99th percentile of the send lag, where it is long enough to change a conclusion. An open loop's latencies
/// include the lag. A closed loop's leave it out, so there it matters only as idle time.
pub fn client_delay_ms(run: &Run, result: &LevelResult) -> Option<f64> {
    let lag = result.send_lag_ms.as_ref()?;
    if result.users.is_some() {
        let cycle_ms = result.end_to_end_ms.as_ref().map_or(0.0, |all| all.p50.value);
        return (lag.mean > (cycle_ms / 50.0).max(1.0)).then_some(lag.p99.value);
    }
    let slo = run.manifest.level(result.level).and_then(|level| level.slo.as_ref());
    let limit = slo.and_then(|slo| slo.ttft.into_iter().chain(slo.e2e).map(|limit| limit.0).min());
    let floor_ms = limit.map_or(0.0, |limit| limit.as_millis() * MIN_LAG_SHARE_OF_LIMIT).max(MIN_LAG_MS);
    let matters = |lag_ms: f64, ttft_ms: f64| lag_ms > floor_ms && lag_ms > ttft_ms * MIN_LAG_SHARE_OF_TTFT;
    let (ttft_p50, ttft_p99) = result.ttft_ms.as_ref().map_or((0.0, 0.0), |all| (all.p50.value, all.p99.value));
    (matters(lag.p50.value, ttft_p50) || matters(lag.p99.value, ttft_p99)).then_some(lag.p99.value)
}
