//! Which of any number of engines to choose at one level.

use super::results::LevelResult;
use super::verdict::{Contest, Criterion, Verdict};

#[derive(Clone, PartialEq)]
pub enum Pick<'a> {
    /// With the reason, if it beats all others for the same one.
    One(&'a str, Option<Reason>),
    /// They are equal, and no other beats them.
    Any(Vec<&'a str>),
    /// Each has one latency that is shorter.
    TradeOff(Vec<&'a str>),
    /// Their hosts refused requests, so their speed is unknown.
    RateLimited(Vec<&'a str>),
    CannotTell,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Speed,
    Other(Criterion),
}

/// `results` are those of one level.
pub fn pick<'a>(results: &[&'a LevelResult]) -> Pick<'a> {
    let limited: Vec<&str> =
        results.iter().filter(|result| result.is_rate_limited()).map(|result| &*result.engine).collect();
    if !limited.is_empty() {
        return Pick::RateLimited(limited);
    }
    let against = |ours: &LevelResult, others: &[&LevelResult]| -> Vec<Contest> {
        let others = others.iter().filter(|other| other.engine != ours.engine);
        others.map(|other| Contest::of(&[ours], &[other])).collect()
    };
    let is_unbeaten =
        |ours: &&LevelResult| against(ours, results).iter().all(|contest| contest.verdict != Verdict::Behind);
    let unbeaten: Vec<&LevelResult> = results.iter().copied().filter(is_unbeaten).collect();
    let names = || unbeaten.iter().map(|result| &*result.engine).collect();
    match &unbeaten[..] {
        [] => Pick::CannotTell,
        [only] => {
            let reasons: Vec<Option<Reason>> = against(only, results).iter().map(reason).collect();
            Pick::One(&only.engine, reasons[0].filter(|_| reasons.iter().all(|reason| *reason == reasons[0])))
        }
        [first, ..] => {
            let contests = against(first, &unbeaten);
            if contests.iter().all(|contest| contest.verdict == Verdict::Equal) {
                Pick::Any(names())
            } else if contests.iter().all(|contest| contest.decided_by == Criterion::TradeOff) {
                Pick::TradeOff(names())
            } else {
                Pick::CannotTell
            }
        }
    }
}

fn reason(contest: &Contest) -> Option<Reason> {
    let by_speed = if contest.by_latency { Criterion::EndToEnd } else { Criterion::Throughput };
    let reason = if contest.decided_by == by_speed { Reason::Speed } else { Reason::Other(contest.decided_by) };
    (contest.verdict == Verdict::Ahead).then_some(reason)
}
