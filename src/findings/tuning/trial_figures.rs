//! The figures by which a search compares brief trials, measured or simulated.

use crate::findings::slo;
use crate::findings::stats::median;
use crate::model::{Outcome, PassRow, RequestRow, Run, TrialFigures};
use crate::time::Nanos;

/// Over the complete passes of one engine at one level. None if it has none.
pub fn trial_figures(run: &Run, engine: &str, level: u32) -> Option<TrialFigures> {
    let counts = |pass: &&PassRow| pass.complete && pass.lost_events == 0 && pass.window_seconds() > 0.0;
    let passes = run.passes.iter().filter(|pass| *pass.engine == *engine && pass.level == level).filter(counts);
    let number = Some(passes.clone().count() as f64).filter(|number| *number > 0.0)?;
    let requests = || passes.clone().flat_map(|pass| run.requests_of(pass).1);
    let has_fixed_length = run.manifest.level(level).is_some_and(|level| level.fixed_length);
    let tpots = requests().filter(|_| has_fixed_length).filter_map(RequestRow::tpot);
    let tpot = median(tpots.map(Nanos::as_secs)).map(Nanos::from_secs);
    let rate = |counted: &dyn Fn(&RequestRow) -> bool| {
        let of_pass = |pass: &PassRow| {
            let requests = run.requests_of(pass).1.iter().filter(|request| counted(request));
            requests.filter_map(|request| tokens_in_window(request, pass, tpot)).fold(0.0, |sum, tokens| sum + tokens)
                / pass.window_seconds()
        };
        passes.clone().map(of_pass).sum::<f64>() / number
    };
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
/// taken to last no longer than its decode. With `tpot`, an answer that the drain cut off is continued at that pace, since
/// its prefill would otherwise count for too little.
fn tokens_in_window(request: &RequestRow, pass: &PassRow, tpot: Option<Nanos>) -> Option<f64> {
    let (first, mut last, mut tokens) = (request.first_token_ns?, request.last_token_ns?, request.output_tokens?);
    if let Some(tpot) =
        tpot.filter(|_| request.outcome == Outcome::Cancelled && request.planned_cancel_tokens.is_none())
    {
        let left = request.planned_output_tokens.saturating_sub(tokens);
        (last, tokens) = (last.max(pass.window_end_ns) + tpot.times(left.into()), tokens + left);
    }
    let began = Some(request.began_computing()).filter(|began| *began < first);
    let start = began.unwrap_or((first - (last - first)).max(request.due_ns)).min(last - Nanos(1));
    let inside = (last.min(pass.window_end_ns) - start.max(pass.window_start_ns)).max(Nanos::ZERO);
    Some(f64::from(tokens) * inside.as_secs() / (last - start).as_secs())
}

fn is_broken(request: &RequestRow) -> bool {
    request.outcome.is_failure() || slo::was_cut_short(request)
}

#[cfg(test)]
mod tests {
    use super::tokens_in_window;
    use crate::model::{Outcome, PassRow, RequestRow};
    use crate::time::Nanos;

    #[test]
    fn a_request_counts_the_same_whether_or_not_the_drain_lets_it_end() {
        let pass = PassRow { window_end_ns: Nanos::secs(5), ..PassRow::default() };
        let request = |outcome: Outcome, tokens: u32| RequestRow {
            admitted_ns: Some(Nanos::ZERO),
            first_token_ns: Some(Nanos::secs(4)),
            last_token_ns: Some(Nanos::secs(3 + i64::from(tokens))),
            planned_output_tokens: 7,
            output_tokens: Some(tokens),
            outcome,
            ..RequestRow::default()
        };
        for request in [request(Outcome::Ok, 7), request(Outcome::Cancelled, 2)] {
            assert_eq!(tokens_in_window(&request, &pass, Some(Nanos::secs(1))), Some(3.5));
        }
    }
}
