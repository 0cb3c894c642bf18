//! Service levels: how many requests were good enough, and whether a level passes.

use serde::{Deserialize, Serialize};

use crate::tables::RequestRow;
use crate::text::percent;
use crate::time::{Nanos, Period};
use crate::wire::Outcome;
use crate::workload::Slo;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attainment {
    pub passed: bool,
    /// The share of requests that completed within every limit.
    pub good_share: Option<f64>,
    pub goodput_requests_per_s: Option<f64>,
    pub goodput_tokens_per_s: Option<f64>,
    pub misses: Vec<String>,
}

type Measure = fn(&RequestRow) -> Option<Nanos>;

/// A failed request meets no limit, and neither does one that was still unanswered when the run gave up on it.
/// Those that their user cancelled, or that abreast could not send, are not judged.
pub fn attainment<'a>(slo: &Slo, measured: impl Iterator<Item = &'a RequestRow>, window_s: f64) -> Attainment {
    let is_judged = |request: &&RequestRow| {
        request.outcome != Outcome::NotSent
            && !(request.outcome == Outcome::Cancelled && request.planned_cancel_tokens.is_some())
    };
    let judged: Vec<&RequestRow> = measured.filter(is_judged).collect();
    let limits: [(&str, Option<Period>, Measure); 3] = [
        ("TTFT", slo.ttft, |request| request.ttft().or(request.end_to_end())),
        ("TPOT", slo.tpot, RequestRow::tpot),
        ("end-to-end time", slo.e2e, RequestRow::end_to_end),
    ];
    let limits: Vec<(&str, Nanos, Measure)> =
        limits.into_iter().filter_map(|(name, limit, measure)| Some((name, limit?.0, measure))).collect();
    let meets = |request: &RequestRow, limit: Nanos, measure: Measure| {
        request.is_ok() && measure(request).is_none_or(|time| time <= limit)
    };
    let share = |count: usize| count as f64 / judged.len() as f64;
    let mut misses = Vec::from_iter(judged.is_empty().then(|| "no request was measured".to_owned()));
    for (name, limit, measure) in &limits {
        let met = share(judged.iter().filter(|request| meets(request, *limit, *measure)).count());
        if met < slo.attainment {
            misses.push(format!(
                "{name} was within {limit} for {} of requests, and {} must be",
                percent(met),
                percent(slo.attainment)
            ));
        }
    }
    let failed = share(judged.iter().filter(|request| request.outcome.is_failure()).count());
    if let Some(most) = slo.error_rate.filter(|most| failed > *most) {
        misses.push(format!("{} of requests failed, and at most {} may", percent(failed), percent(most)));
    }
    let is_good = |request: &&&RequestRow| {
        request.is_ok() && limits.iter().all(|(_, limit, measure)| meets(request, *limit, *measure))
    };
    let good: Vec<_> = judged.iter().filter(is_good).collect();
    let per_second = |amount: f64| (window_s > 0.0).then(|| amount / window_s);
    Attainment {
        passed: misses.is_empty(),
        good_share: (!judged.is_empty()).then(|| share(good.len())),
        goodput_requests_per_s: per_second(good.len() as f64),
        goodput_tokens_per_s: per_second(
            good.iter().fold(0.0, |sum, request| sum + f64::from(request.output_tokens.unwrap_or(0))),
        ),
        misses,
    }
}
