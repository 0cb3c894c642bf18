//! The figures by which a search compares brief trials, measured or simulated.

use crate::findings::slo;
use crate::findings::stats::median;
use crate::model::{PassRow, RequestRow, Run, TrialFigures};
use crate::time::Nanos;

/// Over the complete passes of one engine at one level. None if it has none.
pub fn trial_figures(run: &Run, engine: &str, level: u32) -> Option<TrialFigures> {
    let counts = |pass: &&PassRow| pass.complete && pass.lost_events == 0 && pass.window_seconds() > 0.0;
    let passes = run.passes.iter().filter(|pass| *pass.engine == *engine && pass.level == level).filter(counts);
    let number = Some(passes.clone().count() as f64).filter(|number| *number > 0.0)?;
    let rate = |counted: &dyn Fn(&RequestRow) -> bool| {
        let of_pass = |pass: &PassRow| {
            let requests = run.requests_of(pass).1.iter().filter(|request| counted(request));
            requests.filter_map(|request| tokens_in_window(request, pass)).fold(0.0, |sum, tokens| sum + tokens)
                / pass.window_seconds()
        };
        passes.clone().map(of_pass).sum::<f64>() / number
    };
    let requests = || passes.clone().flat_map(|pass| run.requests_of(pass).1);
    let started = requests().count().max(1) as f64;
    let median_ms = |of: fn(&RequestRow) -> Option<Nanos>| {
        median(requests().filter(|request| request.counts_for_latency()).filter_map(of).map(Nanos::as_millis))
    };
    let limits = run.manifest.level(level).and_then(|level| level.slo.as_ref());
    let seconds: f64 = requests().map(|request| (request.last_seen() - request.due_ns).as_secs()).sum();
    Some(TrialFigures {
        output_tokens_per_s: rate(&|request| !is_broken(request)),
        goodput_tokens_per_s: limits.map(|limits| rate(&slo::good_requests(limits, run, level))),
        broken_share: requests().filter(|request| is_broken(request)).count() as f64 / started,
        ttft_p50_ms: median_ms(RequestRow::ttft),
        tpot_p50_ms: median_ms(RequestRow::tpot),
        mean_request_ns: Nanos::from_secs(seconds / started),
        completed: requests().filter(|request| request.is_ok()).count() as u64,
    })
}

/// With its tokens spread over the time in which it ran. Where the engine does not say when its prefill began, that is
/// taken to last no longer than its decode.
fn tokens_in_window(request: &RequestRow, pass: &PassRow) -> Option<f64> {
    let (first, last) = (request.first_token_ns?, request.last_token_ns?);
    let began = Some(request.began_computing()).filter(|began| *began < first);
    let start = began.unwrap_or((first - (last - first)).max(request.due_ns)).min(last - Nanos(1));
    let inside = (last.min(pass.window_end_ns) - start.max(pass.window_start_ns)).max(Nanos::ZERO);
    Some(f64::from(request.output_tokens?) * inside.as_secs() / (last - start).as_secs())
}

fn is_broken(request: &RequestRow) -> bool {
    request.outcome.is_failure() || slo::was_cut_short(request)
}
