//! The answer about which settings are best.

use super::contest::{gap_size, is_worth_stating};
use super::speed::speed_of;
use super::writer::AnswerWriter;
use crate::findings::Findings;
use crate::findings::capacity::meets_slo;
use crate::findings::ranking::{Ranked, Ranking};
use crate::findings::verdict::{Criterion, Verdict};
use crate::report::wording::names::{shortfall, times};
use crate::text::listed;

pub fn write(writer: &mut AnswerWriter) {
    let all = writer.findings.ranking();
    for ranking in all {
        writer.begin_case(&ranking.name, all.len());
        writer.say(winners(ranking));
        let first = &ranking.entries[0].engine;
        let heaviest = writer.findings.result(first, ranking.entries[0].level);
        writer.say_all(heaviest.map(|result| speed_of(writer, result)));
        writer.say_all(heaviest.and_then(shortfall).map(|shortfall| format!("But there it {shortfall}.")));
        // A name that lists settings would make these sentences too long to read.
        let first = if writer.run.manifest.is_in_a_matrix(first) { "the first" } else { first };
        let scope = if ranking.levels > 1 { "On average over the loads, " } else { "" };
        for entry in ranking.entries[1..].iter().filter(|entry| entry.verdict != Verdict::Equal) {
            let (name, verdict, gaps) =
                (name(entry), verdict_clause(entry, first, ranking.levels), latency_gaps(entry, first));
            let is_about_one_load = entry.verdict == Verdict::Behind
                && matches!(entry.decided_by, Criterion::Completion | Criterion::Slo | Criterion::Overload);
            writer.say(format!("{}{name} {verdict}{gaps}.", if is_about_one_load { "" } else { scope }));
        }
        if is_tied_for_lack_of_repeats(ranking) {
            writer.say(writer.lack_of_repeats());
        }
    }
}

fn is_tied_for_lack_of_repeats(ranking: &Ranking) -> bool {
    let second = ranking.entries.get(1).filter(|second| second.rank == 1);
    second.and_then(|second| second.relative_speed.as_ref()).is_some_and(|speed| speed.interval.is_none())
}

fn name(entry: &Ranked) -> String {
    match &entry.settings[..] {
        // The name of a matrix's entry has its settings in it.
        _ if entry.engine.contains('=') => entry.engine.clone(),
        [only] => format!("{} ({only})", entry.engine),
        [first, second] => format!("{} ({first}, {second})", entry.engine),
        _ => entry.engine.clone(),
    }
}

fn winners(ranking: &Ranking) -> String {
    let (best, rest): (Vec<&Ranked>, Vec<&Ranked>) = ranking.entries.iter().partition(|entry| entry.rank == 1);
    let names = listed(best.iter().copied().map(name));
    let is_by_speed = |entry: &&Ranked| matches!(entry.decided_by, Criterion::Throughput | Criterion::EndToEnd);
    let before_others = if rest.is_empty() { "" } else { ", which rank first" };
    match best.len() {
        1 if rest.iter().all(is_by_speed) => format!("{names} is the fastest."),
        1 => format!("{names} ranks first."),
        _ if best.iter().all(|entry| entry.verdict == Verdict::Equal) => {
            format!("There is no real difference between {names}{before_others}.")
        }
        _ if best.iter().any(|entry| entry.decided_by == Criterion::TradeOff) => {
            format!("{names} share the first rank, since they trade one latency for another; an SLO would decide.")
        }
        _ => format!("The data cannot tell {names} apart{before_others}."),
    }
}

fn verdict_clause(entry: &Ranked, first: &str, levels: usize) -> String {
    let speed = entry.relative_speed.as_ref().map_or("none".into(), times);
    let speed = format!("has {speed} of {first}'s speed");
    let on_average = if levels > 1 { format!("{speed} on average") } else { speed.clone() };
    match (entry.verdict, entry.decided_by) {
        (Verdict::Behind, Criterion::Completion) => format!("completes no request at a load where {first} does"),
        (Verdict::Behind, Criterion::Slo) => {
            format!("misses the SLO at a load where {first} meets it, and {on_average}")
        }
        (Verdict::Behind, Criterion::Goodput) => format!("serves less within the SLO than {first}, and {speed}"),
        (Verdict::Behind, Criterion::Overload) => {
            format!("is overloaded at a rate where {first} is not, and {on_average}")
        }
        (Verdict::Behind, Criterion::Losses) => format!("loses more requests than {first}, and {speed}"),
        _ => speed,
    }
}

fn latency_gaps(entry: &Ranked, first: &str) -> String {
    let Some(contest) = &entry.against_first else { return String::new() };
    let gaps = contest.latency_gaps.iter().filter(|gap| is_worth_stating(contest, gap)).filter_map(|gap| {
        let (size, latency) = (times(&gap_size(contest, gap)?), gap.latency.name());
        Some(match gap.ahead {
            true => format!("{first}'s median {latency} is {size} its own"),
            false => format!("its median {latency} is {size} {first}'s"),
        })
    });
    let gaps = listed(gaps);
    if gaps.is_empty() { gaps } else { format!("; {gaps}") }
}

/// For each ranking whose first entry abreast launched: what to call that entry's command, and the command.
pub fn winning_commands(findings: &Findings) -> Vec<(String, String)> {
    let (all, manifest) = (findings.ranking(), &findings.run.manifest);
    let command = |ranking: &Ranking| {
        let first = ranking.entries.first()?;
        let is_tied = ranking.entries.get(1).is_some_and(|second| second.rank == 1);
        let has_slo = findings.capacity().iter().any(|capacity| capacity.name == ranking.name);
        let place = match is_tied {
            true if is_tied_for_lack_of_repeats(ranking) => "measured best in one repeat",
            true => "measured best, though within noise of the next",
            false => "ranks first",
        };
        let slo = match has_slo.then(|| meets_slo(&findings.run, findings.capacity(), &first.engine)) {
            Some(true) => ", and meets the SLO",
            Some(false) => ", but misses the SLO",
            None => "",
        };
        let case = if all.len() > 1 { format!(" in {}", ranking.name) } else { String::new() };
        let load = manifest.level(first.level)?.load_label();
        Some((format!("{} {place}{case}{slo}. Its command for {load} was:", first.engine), first.command.clone()?))
    };
    all.iter().filter_map(command).collect()
}
