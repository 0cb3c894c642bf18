//! The answer about prefix reuse.

use super::breaks;
use super::writer::AnswerWriter;
use crate::findings::reuse::{MAX_EQUAL_SHARE_GAP, ReuseResult, ReuseTotal};
use crate::model::{Attention, CachedSource, EngineRecord};
use crate::text::{counted, figure, listed, percent};

pub fn write(writer: &mut AnswerWriter) {
    let has_breaks = breaks::write(writer);
    let totals = ReuseTotal::all(writer.run, writer.findings.reuse());
    if let [best, rest @ ..] = &totals[..] {
        let others = listed(rest.iter().map(|total| format!("{} {}", total.engine, percent(total.reused_share()))));
        let others = if rest.is_empty() { others } else { format!(", and {others}") };
        let given = if has_breaks { "With the prompts as they were sent, " } else { "" };
        writer.say(format!(
            "{given}{} reused {} of the tokens that an ideal cache would have{others}.",
            best.engine,
            percent(best.reused_share())
        ));
    }
    for total in &totals {
        if writer.run.manifest.engine(total.engine).is_some_and(EngineRecord::has_prefix_caching_off) {
            writer.say(format!("{} was started with its prefix caching off.", total.engine));
            continue;
        }
        writer.say_all(misses(total));
        remedies(writer, total);
        checkpoints(writer, total);
    }
    widest_gap(writer, &totals);
    saving(writer, &totals);
    for result in writer.findings.reuse() {
        let how = match result.cached_tokens_source {
            Some(CachedSource::Server | CachedSource::Probes) => continue,
            Some(CachedSource::Counters) => "estimated from its counters",
            Some(CachedSource::Timing) => "estimated from timing",
            None => "unknown where timing does not show it",
        };
        writer.restate_warning(format!("{} reports no cached tokens, so its reuse is {how}.", result.engine));
    }
}

fn misses(total: &ReuseTotal) -> Option<String> {
    let block = total.results.first()?.granularity.block_tokens;
    let phrases = [
        if block > 1 {
            format!("fell outside its {block}-token blocks")
        } else {
            "was the last token, which is always computed".into()
        },
        "was still being computed for another request".into(),
        "had been evicted".into(),
        "was held in another slot".into(),
        "was computed again for lack of a context checkpoint".into(),
        "is unexplained".into(),
    ];
    let share = |cause: usize| total.share_of_ideal(|result| result.missed_tokens.named()[cause].1);
    let mut causes: Vec<(f64, String)> =
        (0..).map(share).take(phrases.len()).zip(phrases).filter(|(share, _)| *share >= 0.005).collect();
    causes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let causes = listed(causes.iter().map(|(share, phrase)| format!("{} {phrase}", percent(*share))));
    (!causes.is_empty()).then(|| format!("For {}, {causes}.", total.engine))
}

/// What to try against evictions and against misses in another slot. Runs of earlier releases lack the engine's flags.
fn remedies(writer: &mut AnswerWriter, total: &ReuseTotal) {
    let Some(engine) = writer.run.manifest.engine(total.engine) else { return };
    let advice = |key: &str, general: &'static str| engine.guide.advice.get(key).map_or(general, String::as_str);
    let name = total.engine;
    if total.share_of_ideal(|result| result.missed_tokens.evicted) > MAX_EQUAL_SHARE_GAP {
        writer.say(format!("Against evictions on {name}, {}.", advice("evicted", "give it a larger cache")));
    }
    if total.share_of_ideal(|result| result.missed_tokens.other_slot) > MAX_EQUAL_SHARE_GAP {
        let advice = advice("other_slot", "send each conversation to the same slot every time");
        writer.say(format!("Against misses in another slot on {name}, {advice}."));
    }
}

/// Why the engine needs context checkpoints and what to try, or that it is not known whether it does.
fn checkpoints(writer: &mut AnswerWriter, total: &ReuseTotal) {
    let Some(engine) = writer.run.manifest.engine(total.engine) else { return };
    let name = total.engine;
    let layers = match Attention::from_facts(&engine.facts) {
        Some(Attention::SlidingWindow) => "sliding-window",
        Some(Attention::Recurrent) => "recurrent",
        Some(Attention::Full) => return,
        None => {
            let doubtful =
                total.share_of_ideal(|result| result.missed_tokens.other_slot + result.missed_tokens.unexplained);
            if doubtful > MAX_EQUAL_SHARE_GAP && !engine.simulated {
                writer.caveat(format!(
                    "{name}'s model could not be read. If it has sliding-window or recurrent layers, its misses may \
                     be for lack of a context checkpoint; state `attention` in the lineup's [engine.disclosure]."
                ));
            }
            return;
        }
    };
    if total.share_of_ideal(|result| result.missed_tokens.no_checkpoint) > MAX_EQUAL_SHARE_GAP {
        let advice = engine.checkpoint_advice().map_or(String::new(), |advice| format!("; {advice}"));
        writer.say(format!(
            "{name}'s model has {layers} layers, so a prompt resumes only where their state was saved{advice}."
        ));
    }
}

fn widest_gap(writer: &mut AnswerWriter, totals: &[ReuseTotal]) {
    let share = |result: &ReuseResult| result.planned_hits() as f64 / result.prompt_tokens.max(1) as f64;
    let all = || totals.iter().flat_map(|total| &total.results);
    let pairs = all().flat_map(|a| all().filter(move |b| b.level == a.level).map(move |b| (a, b, share(a) - share(b))));
    let has_several = all().any(|a| all().any(|b| a.level != b.level));
    if let Some((a, b, _)) =
        pairs.max_by(|x, y| x.2.total_cmp(&y.2)).filter(|(.., gap)| *gap > 2.0 * MAX_EQUAL_SHARE_GAP && has_several)
    {
        let (ours, theirs) = (percent(share(a)), percent(share(b)));
        let label = writer.label(a.level);
        writer.say(format!(
            "They differ most in “{label}”: {} found {ours} of the prompt tokens cached, and {} {theirs}.",
            a.engine, b.engine
        ));
    }
}

fn saving(writer: &mut AnswerWriter, totals: &[ReuseTotal]) {
    let best = |total: &ReuseTotal| {
        let known = total.results.iter().filter_map(|result| Some((result, result.ttft_saved_ms?)));
        let (result, saved) = known.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, saved)| *saved > 0.0)?;
        let tokens = counted(result.planned_hits() / result.requests.max(1) as u64, "token");
        Some(format!("{} ms on {} (for {tokens} a request)", figure(saved), total.engine))
    };
    let savings = listed(totals.iter().filter_map(best));
    if !savings.is_empty() {
        writer.say(format!("In the best case, reuse took an estimated {savings} off the mean TTFT."));
    }
}
