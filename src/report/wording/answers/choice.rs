//! "So which one?": which engine for which load, or that the data cannot tell.

use super::gaps;
use super::writer::AnswerWriter;
use crate::findings::LevelResult;
use crate::findings::choice::{Pick, Reason, pick};
use crate::findings::latency::Latency;
use crate::findings::reuse::{MAX_EQUAL_SHARE_GAP, ReuseTotal};
use crate::findings::scaling::Scaling;
use crate::findings::verdict::{Contest, Criterion};
use crate::report::wording::fairness::unfairness;
use crate::report::wording::names::shortfall;
use crate::text::{counted, figure, listed, percent};

pub fn write(writer: &mut AnswerWriter) {
    if writer.engines().count() < 2 || writer.run.manifest.prediction.is_some() {
        return;
    }
    if !writer.is_beside_warnings {
        writer.say_all(unfairness(writer.findings.fairness(), &writer.run.manifest));
    }
    writer.findings.scaling().iter().for_each(|scaling| by_load(writer, scaling));
    writer.end_cases();
    if !writer.is_beside_warnings {
        let heaviest = gaps::told(writer.findings).pop().filter(|gap| gap.confirmed);
        let text = heaviest.and_then(|gap| gaps::text_of(writer, gap));
        writer.say_all(text.map(|text| [text.sentences, Vec::from_iter(text.advice)].concat().join(" ")));
    }
    by_reuse(writer);
    by_exhaustion(writer);
    match writer.run.manifest.has_simulated_engine() {
        true => writer.restate_warning("Simulated engines took part, so this says nothing of real ones.".into()),
        false => writer.caveat("This holds for this model, hardware and workload, and for no other.".into()),
    }
}

fn by_load(writer: &mut AnswerWriter, scaling: &Scaling) {
    let results =
        |level: u32| writer.findings.results().iter().filter(move |result| result.level == level && result.valid);
    let contested = scaling.levels.iter().copied().filter(|level| results(*level).count() > 1);
    let picks: Vec<(u32, Pick)> = contested.map(|level| (level, pick(&results(level).collect::<Vec<_>>()))).collect();
    writer.begin_case(&scaling.name, writer.findings.scaling().len());
    for same in picks.chunk_by(|a, b| a.1 == b.1) {
        let (from, to) = (writer.load(same[0].0), writer.load(same[same.len() - 1].0));
        let loads = match same.len() {
            all if all == picks.len() && all > 1 => format!("At every load from {from} to {to}"),
            1 if picks.len() == 1 => "For this load".into(),
            1 => format!("At {from}"),
            _ => format!("From {} to {to}", from.split(' ').next().unwrap_or(from)),
        };
        let heaviest = same[same.len() - 1].0;
        let at = if same.len() > 1 { format!(" at {to}") } else { String::new() };
        let figures = figures(&results(heaviest).collect::<Vec<_>>(), &same[0].1);
        writer.say(format!(
            "{loads}, {}{}.",
            wording(&same[0].1),
            figures.map_or(String::new(), |figures| format!(": {figures}{at}"))
        ));
    }
    if let Some((level, Pick::One(winner, _))) = picks.last() {
        what_others_do_better(writer, *level, winner);
    }
}

/// The figure that decided, for the best few engines. `results` are those of one level.
fn figures(results: &[&LevelResult], pick: &Pick) -> Option<String> {
    const MAX_ENGINES: usize = 3;
    let criterion = match pick {
        Pick::RateLimited(_) => Criterion::RateLimit,
        Pick::One(_, Some(Reason::Other(criterion))) => *criterion,
        _ if Contest::of(results.get(..1)?, results.get(1..2)?).by_latency => Criterion::EndToEnd,
        _ => Criterion::Throughput,
    };
    // Each with its unit, and whether more is better.
    let (value, unit, is_more_better): (fn(&LevelResult) -> Option<f64>, _, _) = match criterion {
        Criterion::RateLimit => return None,
        Criterion::Slo | Criterion::Goodput => {
            (|result| result.slo.as_ref()?.goodput_tokens_per_s, " tokens/s within it", true)
        }
        Criterion::Completion | Criterion::Losses => {
            (|result| Some(100.0 * result.lost_share()), "% of requests lost", false)
        }
        Criterion::Overload | Criterion::EndToEnd => {
            (|result| Latency::EndToEnd.median_ms(result), " ms median end to end", false)
        }
        Criterion::Ttft => (|result| Latency::Ttft.median_ms(result), " ms median", false),
        Criterion::Tpot => (|result| Latency::Tpot.median_ms(result), " ms median", false),
        Criterion::Throughput | Criterion::TradeOff => (LevelResult::throughput, " tokens/s", true),
    };
    let mut values: Vec<(f64, &str)> =
        results.iter().filter_map(|result| Some((value(result)?, &*result.engine))).collect();
    values.sort_by(|a, b| if is_more_better { b.0.total_cmp(&a.0) } else { a.0.total_cmp(&b.0) });
    let later_unit = if unit.starts_with('%') { "%" } else { "" };
    let units = std::iter::once(unit).chain(std::iter::repeat(later_unit));
    let parts = values
        .iter()
        .take(MAX_ENGINES)
        .zip(units)
        .map(|((value, engine), unit)| format!("{}{unit} for {engine}", figure(*value)));
    Some(listed(parts)).filter(|text| !text.is_empty())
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
            Criterion::Throughput | Criterion::TradeOff | Criterion::RateLimit => format!("{engine} is ahead"),
        },
        Pick::One(engine, None) => format!("{engine} is ahead"),
        Pick::Any(engines) => format!("{} are as fast as each other", listed(engines)),
        Pick::TradeOff(engines) => format!("{} trade one latency for another, so an SLO must decide", listed(engines)),
        Pick::RateLimited(engines) => {
            format!("a rate limit refused requests to {}, so the data cannot tell which is faster", listed(engines))
        }
        Pick::CannotTell => "the data cannot tell which is faster".into(),
    }
}

/// The engine that is ahead is not always the one that begins sooner, or that writes each answer faster.
fn what_others_do_better(writer: &mut AnswerWriter, level: u32, winner: &str) {
    let Some(ours) = writer.findings.result(winner, level) else { return };
    writer.say_all(
        shortfall(ours).map(|shortfall| format!("But at {}, {winner} {shortfall}.", writer.named_load(level))),
    );
    for theirs in writer.findings.results().iter().filter(|result| result.level == level && result.engine != winner) {
        if theirs.lost_share() > ours.lost_share() {
            continue;
        }
        let contest = Contest::of(&[theirs], &[ours]);
        let better = contest.latency_gaps.iter().filter(|gap| gap.ahead && gap.confirmed);
        let told = |latency: Latency| {
            let (short, long) = (figure(latency.median_ms(theirs)?), figure(latency.median_ms(ours)?));
            Some(format!("{} ({short} against {long} ms)", latency.name()))
        };
        let better = listed(better.filter_map(|gap| told(gap.latency)));
        if !better.is_empty() {
            writer.say(format!(
                "Yet at {}, {} has the shorter median {better}.",
                writer.named_load(level),
                theirs.engine
            ));
        }
    }
}

/// It speaks of tokens and not of time: the same tokens save more time on an engine whose prefill is slower.
fn by_reuse(writer: &mut AnswerWriter) {
    let totals = ReuseTotal::all(writer.run, writer.findings.reuse());
    let [best, rest @ ..] = &totals[..] else { return };
    let share_of = |total: &ReuseTotal| format!("{} for {}", percent(total.reused_share()), total.engine);
    let shares = listed(totals.iter().map(share_of));
    let leaders = totals.iter().take_while(|total| best.reused_share() - total.reused_share() <= MAX_EQUAL_SHARE_GAP);
    let leaders: Vec<&str> = leaders.map(|total| total.engine).collect();
    if leaders.len() < totals.len() {
        writer.say(format!(
            "On these prompts, {} reused the most tokens. As a share of the ideal, it was {shares}.",
            listed(leaders)
        ));
    } else if !rest.is_empty() {
        writer.say(format!("Over all cases they reuse about the same share of the ideal: {shares}."));
    }
}

fn by_exhaustion(writer: &mut AnswerWriter) {
    let mut lossless = Vec::new();
    let mut losses = Vec::new();
    for engine in writer.engines() {
        let own = writer.findings.kv_exhaustion().iter().filter(|found| found.engine == engine);
        let ran_out: Vec<_> = own.filter(|found| !found.behaviour.is_empty()).collect();
        match ran_out.iter().map(|found| found.lost_tokens).sum::<u64>() {
            _ if ran_out.is_empty() => {}
            0 => lossless.push(engine),
            lost => losses.push(format!("{engine} lost {}", counted(lost, "planned output token"))),
        }
    }
    if !lossless.is_empty() && !losses.is_empty() {
        writer.say(format!(
            "When the KV cache filled, {} only delayed requests. {}, in requests that were cut short, rejected or failed.",
            listed(lossless),
            listed(losses)
        ));
    }
}
