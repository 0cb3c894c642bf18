//! "So which one?": which engine for which load, or that the data cannot tell.

use super::contest::latency_name;
use super::reuse::{CLOSE, Total};
use super::{Writer, heading, unfairness};
use crate::findings::LevelResult;
use crate::findings::scaling::Scaling;
use crate::findings::verdict::{Contest, Criterion, Latency, Verdict};
use crate::text::{figure, listed, percent};

#[derive(Clone, PartialEq)]
enum Pick<'a> {
    /// With the reason, if it beats all others for the same one.
    One(&'a str, Option<Reason>),
    Any(Vec<&'a str>),
    TradeOff(Vec<&'a str>),
    CannotTell,
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Speed,
    Other(Criterion),
}

pub fn write(writer: &mut Writer) {
    if writer.engines().count() < 2 {
        return;
    }
    writer.sentences.extend(unfairness(writer.run, writer.findings));
    writer.findings.scaling.iter().for_each(|scaling| by_load(writer, scaling));
    by_reuse(writer);
    by_exhaustion(writer);
    writer.caveat(match writer.findings.simulated {
        true => "Simulated engines took part, so this says nothing of real ones.".into(),
        false => "This holds for this model, hardware and workload, and for no other.".into(),
    });
}

fn by_load(writer: &mut Writer, scaling: &Scaling) {
    let results =
        |level: u32| writer.findings.results.iter().filter(move |result| result.level == level && result.valid);
    let contested = scaling.levels.iter().copied().filter(|level| results(*level).count() > 1);
    let picks: Vec<(u32, Pick)> = contested.map(|level| (level, pick(&results(level).collect::<Vec<_>>()))).collect();
    let mut lead = heading(&scaling.name, writer.findings.scaling.len());
    for run in picks.chunk_by(|a, b| a.1 == b.1) {
        let (from, to) = (writer.load(run[0].0), writer.load(run[run.len() - 1].0));
        let loads = match run.len() {
            all if all == picks.len() && all > 1 => format!("At every load from {from} to {to}"),
            1 if picks.len() == 1 => "For this load".into(),
            1 => format!("At {from}"),
            _ => format!("From {} to {to}", from.split(' ').next().unwrap_or(from)),
        };
        writer.say(format!("{}{loads}, {}.", std::mem::take(&mut lead), wording(&run[0].1)));
    }
    if let Some((level, Pick::One(winner, _))) = picks.last() {
        what_others_do_better(writer, *level, winner);
    }
}

fn wording(pick: &Pick) -> String {
    match pick {
        Pick::One(engine, Some(Reason::Speed)) => format!("{engine} is the faster"),
        Pick::One(engine, Some(Reason::Other(criterion))) => match criterion {
            Criterion::Completion => format!("only {engine} completes requests"),
            Criterion::Slo => format!("only {engine} meets the SLO"),
            Criterion::Goodput => format!("no engine meets the SLO, and {engine} serves the most within it"),
            Criterion::Overload => format!("only {engine} is not overloaded"),
            Criterion::Losses => format!("{engine} loses the fewest requests"),
            Criterion::EndToEnd => format!("{engine} has the shorter end-to-end time"),
            Criterion::Ttft => format!("{engine} has the shorter TTFT"),
            Criterion::Tpot => format!("{engine} has the shorter TPOT"),
            Criterion::Throughput | Criterion::TradeOff => format!("{engine} is ahead"),
        },
        Pick::One(engine, None) => format!("{engine} is ahead"),
        Pick::Any(engines) => format!("{} are as fast as each other", listed(engines)),
        Pick::TradeOff(engines) => format!("{} trade one latency for another, so an SLO must decide", listed(engines)),
        Pick::CannotTell => "the data cannot tell which is faster".into(),
    }
}

fn pick<'a>(results: &[&'a LevelResult]) -> Pick<'a> {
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

/// The engine that is ahead is not always the one that begins sooner, or that writes each answer faster.
fn what_others_do_better(writer: &mut Writer, level: u32, winner: &str) {
    let Some(ours) = writer.findings.result(winner, level) else { return };
    for theirs in writer.findings.results.iter().filter(|result| result.level == level && result.engine != winner) {
        if theirs.lost_share() > ours.lost_share() {
            continue;
        }
        let contest = Contest::of(&[theirs], &[ours]);
        let better = contest.latency_gaps.iter().filter(|gap| gap.ahead && gap.confirmed);
        let told = |latency: Latency| {
            let (short, long) = (figure(latency.median_ms(theirs)?), figure(latency.median_ms(ours)?));
            Some(format!("{} ({short} against {long} ms)", latency_name(latency)))
        };
        let better = listed(better.filter_map(|gap| told(gap.latency)));
        if !better.is_empty() {
            writer.say(format!("Yet at {}, {} has the shorter median {better}.", writer.load(level), theirs.engine));
        }
    }
}

/// It speaks of tokens and not of time: the same tokens save more time on an engine whose prefill is slower.
fn by_reuse(writer: &mut Writer) {
    let totals = Total::all(writer);
    let [best, rest @ ..] = &totals[..] else { return };
    let share_of = |total: &Total| format!("{} for {}", percent(total.share()), total.engine);
    let shares = listed(totals.iter().map(share_of));
    let leaders = totals.iter().take_while(|total| best.share() - total.share() <= CLOSE);
    let leaders: Vec<&str> = leaders.map(|total| total.engine).collect();
    if leaders.len() < totals.len() {
        writer.say(format!(
            "Where prompts share their start as these did, the most tokens are reused by {}: of the ideal, {shares}.",
            listed(leaders)
        ));
    } else if !rest.is_empty() {
        writer.say(format!("Over all cases they reuse about the same share of the ideal: {shares}."));
    }
}

fn by_exhaustion(writer: &mut Writer) {
    let of = |engine: &str| {
        let ran_out =
            writer.findings.kv_exhaustion.iter().filter(|found| found.engine == engine && !found.behaviour.is_empty());
        ran_out.map(|found| found.lost_tokens).max()
    };
    let keepers = listed(writer.engines().filter(|engine| of(engine) == Some(0)));
    let losers = listed(writer.engines().filter(|engine| of(engine) > Some(0)));
    if !keepers.is_empty() && !losers.is_empty() {
        writer.say(format!(
            "Where demand may outgrow the KV cache, answers come late but whole from {keepers}, \
             and are lost on {losers}."
        ));
    }
}
