//! One engine against another at one level, in words.

use crate::findings::LevelResult;
use crate::findings::latency::Latency;
use crate::findings::stats::Estimate;
use crate::findings::verdict::{Contest, Criterion, LatencyGap, Verdict};
use crate::report::wording::names::times;
use crate::text::{figure, listed, percent};

/// The verdict with its figures, and then the latency gaps that it does not mention. `at` opens the first sentence.
pub fn sentences(at: &str, first: &LevelResult, second: &LevelResult) -> Vec<String> {
    let contest = Contest::of(&[first], &[second]);
    let mut sentences = vec![format!("{at}, {}.", verdict_clause(&contest, first, second))];
    let gaps = contest.latency_gaps.iter().filter(|gap| is_worth_stating(&contest, gap));
    let gaps: Vec<String> = gaps.filter_map(|gap| latency_gap(&contest, gap, first, second)).collect();
    if !gaps.is_empty() {
        sentences.push(format!("There, {}.", gaps.join("; ")));
    }
    sentences
}

/// Whether a gap adds to what the speed says. One in end-to-end time does so only if it decided or points the other way.
pub fn is_worth_stating(contest: &Contest, gap: &LatencyGap) -> bool {
    let agrees_with_speed = contest.speed_ratio().is_some_and(|speed| (speed.value > 1.0) == gap.ahead);
    let decided = contest.decided_by == Criterion::EndToEnd && !contest.by_latency;
    gap.latency != Latency::EndToEnd || decided || !agrees_with_speed
}

/// `first` is the engine that is ahead, or without a verdict the one that was faster.
fn verdict_clause(contest: &Contest, first: &LevelResult, second: &LevelResult) -> String {
    let (a, b) = (&first.engine, &second.engine);
    let both = |of: &dyn Fn(&LevelResult) -> Option<f64>, unit: &str| {
        let [ours, theirs] = [first, second].map(|result| of(result).map_or("?".into(), figure));
        format!("{ours} against {theirs} {unit}")
    };
    let end_to_end = both(&|result| Latency::EndToEnd.median_ms(result), "ms end to end");
    let speeds = if contest.by_latency { end_to_end.clone() } else { both(&LevelResult::throughput, "tokens/s") };
    let speed_name = if contest.by_latency { "end-to-end time" } else { "throughput" };
    let goodputs = both(&|result| result.slo.as_ref()?.goodput_tokens_per_s, "tokens/s within it");
    match (contest.decided_by, contest.speed_ratio()) {
        (Criterion::RateLimit, _) => {
            let limited = [first, second].into_iter().filter(|result| result.is_rate_limited());
            let shares = limited
                .map(|result| format!("{} of {}'s requests", percent(result.rate_limited_share()), result.engine));
            format!("a rate limit refused {}, so the speeds of {a} and {b} are not compared", listed(shares))
        }
        (Criterion::Completion, _) => format!("{a} completes requests and {b} none"),
        (Criterion::Slo, _) => format!("{a} meets the SLO and {b} misses it: {goodputs}"),
        (Criterion::Goodput, _) if contest.verdict.is_gap() => {
            format!("both miss the SLO, and {a} serves more than {b}: {goodputs}")
        }
        (Criterion::Goodput, _) => format!("both miss the SLO, and the data cannot tell {a} from {b}: {goodputs}"),
        (Criterion::Overload, _) => format!("{b} is overloaded and {a} is not: {a} takes {end_to_end}"),
        (Criterion::Losses, _) => format!(
            "{} of {b}'s requests fail or go unanswered, against {} of {a}'s, and {a} has {speeds}",
            percent(second.lost_share()),
            percent(first.lost_share())
        ),
        (_, None) if first.requests.completed + second.requests.completed == 0 => {
            format!("neither {a} nor {b} completes a request")
        }
        (_, None) => format!("{a} and {b} have no complete repeat to compare"),
        (_, Some(ratio)) => match (Verdict::of(&ratio), ratio.interval) {
            (Verdict::Ahead, _) => format!("{a} is {} as fast as {b}: {speeds}", times(&ratio)),
            (Verdict::Equal, _) => format!("{a} and {b} show no real difference in {speed_name}: {speeds}"),
            (_, None) => format!("{a} was {} as fast as {b} in one repeat: {speeds}", times(&ratio)),
            _ => format!("the data cannot tell {a} from {b} in {speed_name}: {speeds}, {}", times(&ratio)),
        },
    }
}

/// The longer latency over the shorter.
pub fn gap_size(contest: &Contest, gap: &LatencyGap) -> Option<Estimate> {
    contest.ratio_of(gap.latency).map(|ratio| if gap.ahead { ratio.inverse() } else { ratio.clone() })
}

fn latency_gap(contest: &Contest, gap: &LatencyGap, first: &LevelResult, second: &LevelResult) -> Option<String> {
    let (slower, quicker) = if gap.ahead { (second, first) } else { (first, second) };
    let size = gap_size(contest, gap)?;
    let doubt = if !gap.confirmed && size.interval.is_some() { ", which noise may explain" } else { "" };
    Some(format!(
        "{}'s median {} is {} {}'s ({} against {} ms{doubt})",
        slower.engine,
        gap.latency.name(),
        times(&size),
        quicker.engine,
        figure(gap.latency.median_ms(slower)?),
        figure(gap.latency.median_ms(quicker)?),
    ))
}
