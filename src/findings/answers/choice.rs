//! "So which one?": which engine for which load, or that the data cannot tell.

use super::reuse::{CLOSE, Total};
use super::{Writer, heading};
use crate::findings::fairness::Standing;
use crate::findings::scaling::Scaling;
use crate::findings::sweep::{Verdict, paired, verdict};
use crate::findings::{LevelResult, scaling};
use crate::text::listed;

#[derive(Clone, PartialEq)]
enum Pick<'a> {
    One(&'a str),
    Any(Vec<&'a str>),
    CannotTell,
}

pub fn write(writer: &mut Writer) {
    if writer.engines().count() < 2 {
        return;
    }
    writer.findings.scaling.iter().for_each(|scaling| by_load(writer, scaling));
    by_reuse(writer);
    by_exhaustion(writer);
    for check in writer.findings.fairness.iter().filter(|check| check.status == Standing::Unfair) {
        writer.caveat(format!("The contest was not even: {}.", check.detail));
    }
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
        let choice = match &run[0].1 {
            Pick::One(engine) => format!("{engine} is the faster"),
            Pick::Any(engines) => format!("{} are as fast as each other", listed(engines)),
            Pick::CannotTell => "the data cannot tell which is faster".into(),
        };
        writer.say(format!("{}{loads}, {choice}.", std::mem::take(&mut lead)));
    }
    if let Some((level, Pick::One(winner))) = picks.last() {
        sooner_first_token(writer, *level, winner);
    }
}

fn pick<'a>(results: &[&'a LevelResult]) -> Pick<'a> {
    let against = |a: &LevelResult, b: &LevelResult| scaling::point(a, b).verdict;
    let unbeaten: Vec<&LevelResult> = results
        .iter()
        .copied()
        .filter(|a| results.iter().all(|b| a.engine == b.engine || against(a, b) != Verdict::Behind))
        .collect();
    match &unbeaten[..] {
        [only] => Pick::One(&only.engine),
        [first, rest @ ..] if rest.iter().all(|other| against(first, other) == Verdict::Equal) => {
            Pick::Any(unbeaten.iter().map(|result| &*result.engine).collect())
        }
        _ => Pick::CannotTell,
    }
}

/// The engine that writes more is not always the one that begins sooner.
fn sooner_first_token(writer: &mut Writer, level: u32, winner: &str) {
    let sooner = |engine: &&str| {
        let both = writer.findings.result(winner, level).zip(writer.findings.result(engine, level));
        let ratio = both
            .filter(|(_, other)| other.requests.failed == 0)
            .and_then(|(a, b)| paired(a, b, |repeat| repeat.ttft_p50_ms));
        ratio.is_some_and(|ratio| verdict(&ratio) == Verdict::Ahead)
    };
    let engines = listed(writer.engines().filter(sooner));
    if !engines.is_empty() {
        writer.say(format!("Yet at {} the first token comes sooner from {engines}.", writer.load(level)));
    }
}

fn by_reuse(writer: &mut Writer) {
    let totals = Total::all(writer);
    let best = totals.iter().take_while(|total| totals[0].share() - total.share() <= CLOSE);
    let best: Vec<&str> = best.map(|total| total.engine).collect();
    if best.len() < totals.len() {
        writer.say(format!("Where prompts share their start as these did, the cache saves most on {}.", listed(best)));
    } else if totals.len() > 1 {
        writer.say("Prefix reuse is no reason to choose.".into());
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
