//! The answers about load: who is ahead, from where, and whether they still write the same words.

use super::contest;
use super::writer::AnswerWriter;
use crate::findings::greedy::Agreement;
use crate::findings::latency::Latency;
use crate::findings::saturation::{KNEE_SHARE, Saturation};
use crate::findings::scaling::{EnginePair, LevelContest, Scaling, ThroughputCurve};
use crate::findings::verdict::Criterion;
use crate::findings::{LevelResult, Verdict};
use crate::report::wording::names::too_short;
use crate::text::{count, counted, figure, listed, percent};

pub fn scaling(writer: &mut AnswerWriter) {
    let all = writer.findings.scaling();
    for scaling in all {
        writer.begin_case(&scaling.name, all.len());
        scaling.pairs.iter().for_each(|pair| lead(writer, pair));
        if let [only] = &scaling.engines[..]
            && scaling.pairs.is_empty()
        {
            let results: Vec<_> =
                scaling.levels.iter().filter_map(|level| writer.findings.result(&only.engine, *level)).collect();
            let ends = results.first().into_iter().chain(results.last().filter(|_| results.len() > 1));
            writer.say_all(ends.map(|result| speed_of(writer, result)).collect::<Vec<_>>());
        }
        let knees: Vec<String> = scaling.engines.iter().filter_map(|curve| knee(writer, scaling, curve)).collect();
        writer.say_all(knees);
        writer.say_all(scaling.engines.iter().filter_map(ceiling));
        published(writer, scaling);
        failures(writer, scaling);
    }
}

/// One engine's main figures at one level.
pub fn speed_of(writer: &AnswerWriter, result: &LevelResult) -> String {
    let (at, engine) = (at_load(writer, result.level), &result.engine);
    if result.requests.completed == 0 {
        return format!("{at}, {engine} completes no request that started in the window.");
    }
    let median = |latency: Latency| Some(format!("{} of {} ms", latency.name(), figure(latency.median_ms(result)?)));
    let medians = listed([Latency::Ttft, Latency::Tpot].into_iter().filter_map(median));
    let medians = if medians.is_empty() { medians } else { format!(", with a median {medians}") };
    let spread = result.spread_output_tokens_per_s.filter(|_| result.depends_on_edges());
    let doubt =
        spread.map_or(String::new(), |spread| format!(" (or {}: the window is too short to tell)", figure(spread)));
    let limit = if result.is_rate_limited() { " under its host's rate limit" } else { "" };
    format!(
        "{at}, {engine} writes {} tokens/s in total{limit}{doubt}{medians}.",
        figure(result.throughput().unwrap_or(0.0))
    )
}

fn at_load(writer: &AnswerWriter, level: u32) -> String {
    let has_load = writer.run.manifest.level(level).is_some_and(|level| level.load().is_some());
    if has_load { format!("At {}", writer.load(level)) } else { "Here".into() }
}

fn lead(writer: &mut AnswerWriter, pair: &EnginePair) {
    let ends = pair.points.first().into_iter().chain(pair.points.last().filter(|_| pair.points.len() > 1));
    let ends: Vec<String> = ends.flat_map(|point| verdict_clause(writer, pair, point)).collect();
    writer.say_all(ends);
    let order_at =
        |level: u32| pair.points.iter().find(|point| point.level == level).map_or(("", ""), |point| pair.order(point));
    for (before, after) in &pair.crossovers {
        let (from, to) = order_at(*before);
        writer.say(format!(
            "The lead passes from {from} to {to} between {} and {}.",
            writer.load(*before),
            writer.load(*after)
        ));
    }
    let is_unrepeated = |point: &LevelContest| point.contest.speed_ratio().is_some_and(|ratio| ratio.n == 1);
    let in_what = leading_criteria(pair);
    match (pair.gap_from_level, &pair.points[..]) {
        (_, [] | [_]) => {}
        (Some(level), [first, ..]) if first.level == level => {
            writer.say(format!("{} is ahead of {} at every load{in_what}.", order_at(level).0, order_at(level).1))
        }
        (Some(level), _) => writer.say(format!(
            "{} is ahead of {} from {} up{in_what}.",
            order_at(level).0,
            order_at(level).1,
            writer.load(level)
        )),
        (None, points) if points.iter().all(|point| point.contest.verdict == Verdict::Equal) => {
            writer.say(format!("No load shows a real gap between {} and {}.", pair.baseline, pair.engine));
        }
        (None, points) if points.iter().all(shows_no_gap) && !points.iter().any(is_unrepeated) => {
            writer.say(format!(
                "No load shows a real gap between {} and {}, though the intervals leave room for one.",
                pair.baseline, pair.engine
            ));
        }
        (None, _) => {}
    }
    if pair.points.iter().any(is_unrepeated) {
        writer.caveat(writer.lack_of_repeats());
    }
}

/// Says so where the lead at the heaviest loads is only in TTFT or TPOT at some of them, and not in speed.
fn leading_criteria(pair: &EnginePair) -> String {
    let leading = pair.points.iter().skip_while(|point| Some(point.level) != pair.gap_from_level);
    let criteria: Vec<Criterion> = leading.map(|point| point.contest.decided_by).collect();
    let named = [(Criterion::Ttft, "TTFT"), (Criterion::Tpot, "TPOT")];
    let latencies = listed(named.iter().filter(|(criterion, _)| criteria.contains(criterion)).map(|(_, name)| name));
    if latencies.is_empty() {
        return latencies;
    }
    let is_everywhere = criteria.iter().all(|criterion| matches!(criterion, Criterion::Ttft | Criterion::Tpot));
    format!(", though {}only in median {latencies}", if is_everywhere { "" } else { "at some loads " })
}

fn shows_no_gap(point: &LevelContest) -> bool {
    !point.contest.verdict.is_gap() && point.contest.latency_gaps.is_empty() && point.contest.speed_ratio().is_some()
}

fn verdict_clause(writer: &AnswerWriter, pair: &EnginePair, point: &LevelContest) -> Vec<String> {
    let at = at_load(writer, point.level);
    let (first, second) = pair.order(point);
    let results = writer.findings.result(first, point.level).zip(writer.findings.result(second, point.level));
    results.map_or(Vec::new(), |(first, second)| contest::sentences(&at, first, second))
}

fn knee(writer: &AnswerWriter, scaling: &Scaling, curve: &ThroughputCurve) -> Option<String> {
    let results: Vec<&LevelResult> = scaling
        .levels
        .iter()
        .filter_map(|level| writer.findings.result(&curve.engine, *level))
        .filter(|result| result.valid && !result.has_stalled() && !result.is_rate_limited())
        .collect();
    let heaviest = *results.last()?;
    let best_unstalled = results.iter().filter_map(|result| result.throughput()).fold(0.0, f64::max);
    let (engine, best) = (&curve.engine, figure(best_unstalled));
    let speed_at = |result: &LevelResult| {
        format!("{} tokens/s at {}", figure(result.throughput().unwrap_or(0.0)), writer.named_load(result.level))
    };
    if curve.saturation == Saturation::NoOutput {
        return Some(format!("{engine} wrote no token that counts, at any load."));
    }
    if results.len() < 2 {
        return None;
    }
    Some(match curve.saturation {
        Saturation::Knee { level } => {
            // A window that is short beside the requests can make a fall up.
            let has_fallen = heaviest.throughput() < Some(KNEE_SHARE * best_unstalled) && !heaviest.depends_on_edges();
            let fall = if has_fallen { format!(" It falls to {}.", speed_at(heaviest)) } else { String::new() };
            let (knee, share) = (writer.load(level), percent(KNEE_SHARE));
            format!("{engine}'s knee is at {knee}, where it has at least {share} of its best, {best} tokens/s.{fall}")
        }
        Saturation::Rising { from_level } => {
            let previous = writer.findings.result(engine, from_level)?;
            let ttfts = previous.ttft_ms.as_ref().zip(heaviest.ttft_ms.as_ref());
            let cost = ttfts.map_or(String::new(), |(from, to)| {
                format!(", while its TTFT p90 goes from {} to {} ms", figure(from.p90.value), figure(to.p90.value))
            });
            let (from, to) = (speed_at(previous), speed_at(heaviest));
            format!("{engine} shows no knee at these loads: it goes from {from} to {to}{cost}.")
        }
        Saturation::KeptUp => match heaviest.burst {
            Some(burst) => format!(
                "The data cannot tell whether {engine} keeps up with {}: {}.",
                writer.load(heaviest.level),
                too_short(burst)
            ),
            None => format!(
                "{engine} shows no knee: no rate was seen to overload it, and it writes {}.",
                speed_at(heaviest)
            ),
        },
        Saturation::Overloaded { level } => {
            let result = writer.findings.result(engine, level)?;
            let served = figure(result.served_per_s());
            let what = match result.is_overloaded() {
                true => "is overloaded".to_owned(),
                false => format!("loses {} of its requests", percent(result.lost_share())),
            };
            let already = if level == results[0].level { " already" } else { "" };
            format!("{engine} {what}{already} at {}, where it completes {served} requests/s.", writer.named_load(level))
        }
        Saturation::Unclear | Saturation::NoOutput => format!(
            "The data cannot tell whether {engine} has reached its knee: it goes from {} to {}.",
            speed_at(results[results.len() - 2]),
            speed_at(heaviest)
        ),
    })
}

fn ceiling(curve: &ThroughputCurve) -> Option<String> {
    let (alone, ceiling) = curve.single_user_tokens_per_s.zip(curve.ceiling_tokens_per_s)?;
    let condition = if curve.ceiling_assumes_all_weights { " if every token reads all the weights" } else { "" };
    let allowed = format!("the {} that the memory bandwidth allows{condition}", figure(ceiling));
    let speed = format!("One user of {} gets {} tokens/s", curve.engine, figure(alone));
    if alone <= ceiling {
        return Some(format!("{speed}, {} of {allowed}.", percent(alone / ceiling)));
    }
    let experts = if curve.ceiling_assumes_all_weights { "a mixture of experts, " } else { "" };
    Some(format!(
        "{speed}, more than {allowed}. That happens with {experts}speculative decoding, a model that fits in the \
         processor's cache, or a `memory_bandwidth_gb_s` that is too low."
    ))
}

fn published(writer: &mut AnswerWriter, scaling: &Scaling) {
    for beside in &scaling.published {
        let (claimed, users) = (figure(beside.published_output_tokens_per_s), counted(beside.users, "user"));
        let here = beside.measured_output_tokens_per_s.map_or("that was not measured here".into(), |measured| {
            format!("here it was {}, or {}", figure(measured), percent(measured / beside.published_output_tokens_per_s))
        });
        writer.say(format!("For {} at {users}, {} gives {claimed} tokens/s; {here}.", beside.engine, beside.source));
    }
}

fn failures(writer: &mut AnswerWriter, scaling: &Scaling) {
    for engine in writer.engines() {
        let results = scaling.levels.iter().filter_map(|level| writer.findings.result(engine, *level));
        let (failed, started) = results.fold((0, 0), |sums, result| {
            (sums.0 + result.requests.failed - result.requests.rate_limited, sums.1 + result.requests.started)
        });
        let stalled = scaling.levels.iter().filter_map(|level| writer.findings.result(engine, *level));
        let stalled = listed(stalled.filter(|result| result.has_stalled()).map(|result| writer.load(result.level)));
        if !stalled.is_empty() {
            writer.restate_warning(format!("{engine} stalled at {stalled}, which lowers its figures there."));
            if scaling.levels.len() > 1 {
                writer.caveat(format!("{engine}'s knee is found without {stalled}."));
            }
        }
        let limited = scaling.levels.iter().filter_map(|level| writer.findings.result(engine, *level));
        let limited = listed(limited.filter(|result| result.is_rate_limited()).map(|result| writer.load(result.level)));
        if !limited.is_empty() {
            writer.restate_warning(format!(
                "{engine}'s host refused requests at {limited} (HTTP 429), so no lead and no knee is found there."
            ));
        }
        if failed > 0 {
            let some = format!("{} of {}", count(failed), counted(started, "request"));
            writer.restate_warning(format!("{engine} failed {some}, whose tokens do not count."));
        }
    }
}

pub fn greedy(writer: &mut AnswerWriter) {
    let (between, within): (Vec<&Agreement>, Vec<&Agreement>) =
        writer.findings.greedy().iter().partition(|agreement| agreement.engine != agreement.other_engine);
    let total = |all: &[&Agreement], of: fn(&Agreement) -> usize| all.iter().copied().map(of).sum::<usize>();
    for (all, what) in [(&between, "Between engines"), (&within, "Between loads on one engine")] {
        let (pairs, differing) =
            (counted(total(all, |agreement| agreement.prompts), "pair"), total(all, |agreement| agreement.differing));
        let divergences = all.iter().filter_map(|agreement| Some((agreement, agreement.earliest.as_ref()?)));
        match divergences.min_by_key(|(_, divergence)| divergence.token) {
            None if all.is_empty() => {}
            None => writer.say(format!("{what}, the greedy answers are the same in all {pairs}.")),
            Some((agreement, divergence)) => {
                let who = |engine: &str, level| format!("{engine} at {}", writer.named_load(level));
                writer.say(format!(
                    "{what}, the greedy answers differ in {} of {pairs}, first at token {}: \
                     after “{}”, {} writes “{}” and {} “{}”.",
                    count(differing),
                    divergence.token,
                    divergence.before,
                    who(&agreement.other_engine, agreement.other_level),
                    divergence.other_text,
                    who(&agreement.engine, agreement.level),
                    divergence.text,
                ));
            }
        }
    }
    let miscounted = between.iter().filter(|agreement| agreement.differing_prompt_counts > 0);
    let engines: std::collections::BTreeSet<&str> =
        miscounted.flat_map(|agreement| [&*agreement.engine, &*agreement.other_engine]).collect();
    if !engines.is_empty() {
        writer.caveat(format!(
            "{} counted the same prompts differently, so their templates or tokenizers differ.",
            listed(engines)
        ));
    }
}
