//! A gap in words: its size, the parts that make it, what differs between the engines there, and what to try.

use super::causes::{self, Cause, NOTABLE_RATIO};
use super::names::part_name;
use super::side::Side;
use crate::findings::gaps::{Evidence, Gap, Part, PartTime, ms_in};
use crate::text::{figure, listed, percent};

/// A part with less of the difference is not named.
const NOTABLE_SHARE: f64 = 0.2;

const NOTABLE_LOSS: f64 = 0.01;

pub struct GapText {
    pub sentences: Vec<String>,
    /// The last of those: what differs between the engines, and between their work.
    pub causes: Vec<String>,
    /// What to try. Several levels may have the same.
    pub advice: Option<String>,
    pub caveats: Vec<String>,
}

/// `at` opens the first sentence, as in "At 16 users".
pub fn describe(gap: &Gap, at: &str, slower: &Side, faster: &Side) -> GapText {
    let (a, b) = (&slower.name, &faster.name);
    let mut sentences = vec![format!(
        "{at}, the mean request takes {} ms on {a} and {} on {b}.",
        figure(gap.slower_ms),
        figure(gap.faster_ms)
    )];
    let steps = gap.decode_step_ms.filter(|_| ms_in(&gap.stages, Part::Decode) >= NOTABLE_SHARE * gap.difference_ms());
    let step = steps.filter(|(long, short)| long > short).map(|(long, short)| {
        let what =
            if gap.evidence >= Evidence::Probes { "A decode step" } else { "Without a prefill beside it, a token" };
        format!("{what} takes {} ms against {}.", figure(long), figure(short))
    });
    sentences.push(format!("{}.", shares(gap, &gap.stages, a)));
    sentences.extend(step);
    let classes: Vec<PartTime> = gap.parts.iter().copied().filter(|part| part.name.is_forward_pass()).collect();
    let is_notable = |part: &PartTime| gap.share_of(part) >= NOTABLE_SHARE;
    if gap.evidence == Evidence::Operators && classes.first().is_some_and(is_notable) {
        sentences.push(format!("By operator, {}.", lower_first(&shares(gap, &classes, a))));
    }
    let Cause { sentences: cause, advice } = causes::find(gap, slower, faster);
    let causes = [cause, unequal_work(slower, faster)].concat();
    sentences.extend(causes.clone());
    let advice = advice.map(|advice| format!("To try on {a}: {advice}."));
    GapText { sentences, causes, advice, caveats: caveats(gap, slower, faster) }
}

fn lower_first(text: &str) -> String {
    if text.starts_with("KV") { text.to_owned() } else { text[..1].to_lowercase() + &text[1..] }
}

/// "Decode is 81% of the difference, and prefill 22%".
fn shares(gap: &Gap, parts: &[PartTime], slower: &str) -> String {
    let Some((first, rest)) = parts.split_first() else { return "No part differs".into() };
    let name = part_name(first.name);
    let subject = name[..1].to_uppercase() + &name[1..];
    let is_plural = matches!(first.name, Part::Class(_)) && name.ends_with('s');
    let verb = if is_plural { "are" } else { "is" };
    let others = rest.iter().filter(|part| gap.share_of(part) >= NOTABLE_SHARE);
    let named_share = gap.share_of(first) + others.clone().map(|part| gap.share_of(part)).sum::<f64>();
    if named_share <= 1.0 + NOTABLE_SHARE / 4.0 {
        let others = listed(others.map(|part| format!("{} {}", part_name(part.name), percent(gap.share_of(part)))));
        let others = if others.is_empty() { others } else { format!(", and {others}") };
        return format!("{subject} {verb} {} of the difference{others}", percent(gap.share_of(first).min(1.0)));
    }
    // Shares above the whole would puzzle, so these are times.
    let others = listed(others.map(|part| format!("{} {} ms more", part_name(part.name), figure(part.ms))));
    let others = if others.is_empty() { others } else { format!(" and {others}") };
    let favouring = rest.last().filter(|part| -gap.share_of(part) >= NOTABLE_SHARE / 4.0);
    let offset =
        favouring.map_or(String::new(), |part| format!(", but {} {} ms less", part_name(part.name), figure(-part.ms)));
    format!(
        "{subject} {} {} ms more on {slower}{others}{offset}",
        if is_plural { "take" } else { "takes" },
        figure(first.ms)
    )
}

/// Why the two mean requests are not the same work.
fn unequal_work(slower: &Side, faster: &Side) -> Vec<String> {
    let mut sentences = Vec::new();
    let (ours, theirs) = (slower.times.output_tokens, faster.times.output_tokens);
    if ours.max(theirs) >= NOTABLE_RATIO * ours.min(theirs) {
        sentences.push(format!(
            "The work is not the same: the mean answer has {} tokens on {} and {} on {}.",
            figure(ours),
            slower.name,
            figure(theirs),
            faster.name
        ));
    }
    let (ours, theirs) = (slower.result.lost_share(), faster.result.lost_share());
    if (ours - theirs).abs() > NOTABLE_LOSS {
        sentences.push(format!(
            "Only completed requests count here, and {} lost {} of its requests against {}'s {}.",
            faster.name,
            percent(theirs),
            slower.name,
            percent(ours)
        ));
    }
    sentences
}

fn caveats(gap: &Gap, slower: &Side, faster: &Side) -> Vec<String> {
    let mut caveats = Vec::new();
    let is_predicted = slower.findings.run.manifest.prediction.is_some();
    if !gap.confirmed && !is_predicted {
        caveats.push(match slower.times.has_repeats && faster.times.has_repeats {
            true if gap.class_confirmed => format!(
                "The repeats differ too much to confirm this gap, though they agree that more of {}'s time in the model \
                 goes to {}.",
                slower.name,
                gap.parts.first().map_or("", |part| part_name(part.name))
            ),
            true => "The repeats differ too much to confirm the size of this gap.".into(),
            false => "Fewer than three repeats cannot tell a gap from a change in the machine's speed.".into(),
        });
    }
    if gap.evidence == Evidence::Client {
        caveats.push(
            "Where an engine does not report when each prefill began, the line between waiting and prefill is an \
             estimate, and prefill includes the way to the engine."
                .into(),
        );
    }
    for side in [slower, faster] {
        if gap.evidence < Evidence::Probes && side.has_preempted() {
            caveats
                .push(format!("{} preempted requests, and without --probe their pauses count as decode.", side.name));
        }
        if side.result.has_stalled() {
            caveats.push(format!("{} stalled, and that time is in whichever part a request was then in.", side.name));
        }
    }
    let can_time_operators = [slower, faster].iter().all(|side| side.engine.guide.advice.contains_key("slow_matmul"));
    let is_in_the_model = gap.parts.first().is_some_and(|part| part.name.is_forward_pass());
    if gap.evidence < Evidence::Operators
        && is_in_the_model
        && can_time_operators
        && !is_predicted
        && !has_operators(slower)
    {
        caveats.push("--operators splits the model's time by operator.".into());
    }
    caveats
}

fn has_operators(side: &Side) -> bool {
    side.findings.run.manifest.levels.iter().any(|level| level.operator_budget.is_some())
}
