//! The answers about load: who is ahead, from where, and whether they still write the same words.

use super::{Writer, heading, times};
use crate::findings::greedy::Agreement;
use crate::findings::scaling::{Curve, KNEE_SHARE, Pair, Point, Scaling};
use crate::findings::sweep::Verdict;
use crate::text::{count, counted, figure, listed, percent};

pub fn scaling(writer: &mut Writer) {
    let all = &writer.findings.scaling;
    for scaling in all {
        let first = writer.sentences.len();
        scaling.pairs.iter().for_each(|pair| lead(writer, pair));
        let knees: Vec<String> = scaling.engines.iter().filter_map(|curve| knee(writer, scaling, curve)).collect();
        writer.sentences.extend(knees);
        writer.sentences.extend(scaling.engines.iter().filter_map(ceiling));
        published(writer, scaling);
        failures(writer, scaling);
        if let Some(sentence) = writer.sentences.get_mut(first) {
            sentence.insert_str(0, &heading(&scaling.name, all.len()));
        }
    }
}

fn lead(writer: &mut Writer, pair: &Pair) {
    let ends = pair.points.first().into_iter().chain(pair.points.last().filter(|_| pair.points.len() > 1));
    let ends: Vec<String> = ends.map(|point| standing(writer, pair, point)).collect();
    writer.sentences.extend(ends);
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
    let is_unrepeated = |point: &Point| point.lead().is_some_and(|ratio| ratio.interval.is_none());
    match (pair.gap_from_level, &pair.points[..]) {
        (_, [] | [_]) => {}
        (Some(level), [first, ..]) if first.level == level => {
            writer.say(format!("{} is ahead of {} at every load.", order_at(level).0, order_at(level).1))
        }
        (Some(level), _) => writer.say(format!(
            "{}'s lead over {} is real from {} up.",
            order_at(level).0,
            order_at(level).1,
            writer.load(level)
        )),
        (None, points) if points.iter().all(|point| !point.verdict.is_gap() && !is_unrepeated(point)) => {
            writer.say(format!("No load shows a real gap between {} and {}.", pair.baseline, pair.engine));
        }
        (None, _) => {}
    }
    if pair.points.iter().any(is_unrepeated) {
        writer.caveat("One repeat gives no interval, so no gap is called real: add --set window.repeats=3.".into());
    }
}

fn standing(writer: &Writer, pair: &Pair, point: &Point) -> String {
    let ((first, second), at) = (pair.order(point), writer.load(point.level));
    let at = if writer.run.manifest.level(point.level).is_some_and(|level| level.load().is_some()) {
        format!("At {at}")
    } else {
        "Here".into()
    };
    let figures = [first, second].map(|engine| {
        let result = writer.findings.result(engine, point.level)?;
        Some(figure(if point.by_latency { result.end_to_end_ms.as_ref()?.p50.value } else { result.throughput()? }))
    });
    let [ours, theirs] = figures.map(|figure| figure.unwrap_or("?".into()));
    let unit = if point.by_latency { "ms end to end" } else { "tokens/s" };
    let figures = format!("{ours} against {theirs} {unit}");
    match (point.verdict, point.lead()) {
        (Verdict::Ahead | Verdict::Behind, None) => format!("{at}, {first} completes requests and {second} none."),
        (_, None) => format!("{at}, {first} and {second} have no whole repeat to compare."),
        (Verdict::Equal, _) => format!("{at}, {first} and {second} show no real difference: {figures}."),
        (Verdict::Unclear, Some(ratio)) if ratio.interval.is_some() => {
            format!("{at}, the data cannot tell {first} from {second}: {figures}, {}.", times(&ratio))
        }
        (_, Some(ratio)) => format!("{at}, {first} is {} as fast as {second}: {figures}.", times(&ratio)),
    }
}

fn knee(writer: &Writer, scaling: &Scaling, curve: &Curve) -> Option<String> {
    let (engine, best, at) = (&curve.engine, figure(curve.best_output_tokens_per_s), writer.load(curve.best_level));
    match curve.knee_level {
        _ if scaling.levels.len() < 2 => {
            scaling.pairs.is_empty().then(|| format!("{engine} writes {best} tokens/s ({at})."))
        }
        Some(level) => {
            let (knee, share) = (writer.load(level), percent(KNEE_SHARE));
            Some(format!("{engine}'s knee is at {knee}, where it has at least {share} of its best, {best} tokens/s."))
        }
        None => Some(format!("{engine} shows no knee: it is still gaining at {at}, with {best} tokens/s.")),
    }
}

fn ceiling(curve: &Curve) -> Option<String> {
    let (alone, ceiling) = curve.single_user_tokens_per_s.zip(curve.ceiling_tokens_per_s)?;
    let (share, alone, ceiling) = (percent(alone / ceiling), figure(alone), figure(ceiling));
    Some(format!(
        "One user of {} gets {alone} tokens/s, {share} of the {ceiling} that the memory bandwidth allows.",
        curve.engine
    ))
}

fn published(writer: &mut Writer, scaling: &Scaling) {
    for beside in &scaling.published {
        let (claimed, users) = (figure(beside.published_output_tokens_per_s), counted(beside.users, "user"));
        let here = beside.measured_output_tokens_per_s.map_or("that was not measured here".into(), |measured| {
            format!("here it was {}, or {}", figure(measured), percent(measured / beside.published_output_tokens_per_s))
        });
        writer.say(format!("For {} at {users}, {} gives {claimed} tokens/s; {here}.", beside.engine, beside.source));
    }
}

fn failures(writer: &mut Writer, scaling: &Scaling) {
    for engine in writer.engines() {
        let results = scaling.levels.iter().filter_map(|level| writer.findings.result(engine, *level));
        let (failed, started) =
            results.fold((0, 0), |sums, result| (sums.0 + result.requests.failed, sums.1 + result.requests.started));
        if failed > 0 {
            let some = format!("{} of {}", count(failed), counted(started, "request"));
            writer.caveat(format!("{engine} failed {some}, whose tokens do not count."));
        }
    }
}

pub fn greedy(writer: &mut Writer) {
    let (between, within): (Vec<&Agreement>, Vec<&Agreement>) =
        writer.findings.greedy.iter().partition(|agreement| agreement.engine != agreement.other_engine);
    let total = |all: &[&Agreement], of: fn(&Agreement) -> usize| all.iter().copied().map(of).sum::<usize>();
    for (all, what) in [(&between, "Between engines"), (&within, "Between loads on one engine")] {
        let (pairs, differing) =
            (counted(total(all, |agreement| agreement.prompts), "pair"), total(all, |agreement| agreement.differing));
        let partings = all.iter().filter_map(|agreement| Some((agreement, agreement.earliest.as_ref()?)));
        match partings.min_by_key(|(_, parting)| parting.token) {
            None if all.is_empty() => {}
            None => writer.say(format!("{what}, the greedy answers are the same in all {pairs}.")),
            Some((agreement, parting)) => {
                let who = |engine: &str, level| format!("{engine} at {}", writer.load(level));
                writer.say(format!(
                    "{what}, the greedy answers differ in {} of {pairs}, first at token {}: \
                     after “{}”, {} writes “{}” and {} “{}”.",
                    count(differing),
                    parting.token,
                    parting.before,
                    who(&agreement.other_engine, agreement.other_level),
                    parting.other_text,
                    who(&agreement.engine, agreement.level),
                    parting.text,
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
