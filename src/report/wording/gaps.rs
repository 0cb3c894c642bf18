//! A gap in words: its size, the parts that make it, what differs between the engines there, and what to try.

use super::operators::class_name;
use crate::findings::Findings;
use crate::findings::gaps::{Evidence, Gap, LevelTimes, Part, PartTime, ms_in};
use crate::findings::precision::{kv_precision, precision};
use crate::findings::{LevelResult, launches};
use crate::model::{EngineRecord, HandicapRecord, KvPool, LaunchRecord, Metric, OperatorClass, PassRow, Presence};
use crate::text::{counted, figure, listed, percent};

/// A part with less of the difference is not named.
const NOTABLE_SHARE: f64 = 0.2;

/// Lengths that differ by less are taken as the same work.
const NOTABLE_RATIO: f64 = 1.1;
const NOTABLE_LOSS: f64 = 0.01;

/// One side of a gap. The two may be from different runs.
pub struct Side<'a> {
    /// What the sentences call it.
    name: String,
    findings: &'a Findings,
    engine: &'a EngineRecord,
    times: &'a LevelTimes,
    result: &'a LevelResult,
}

pub struct GapText {
    pub sentences: Vec<String>,
    /// What to try. Several levels may have the same.
    pub advice: Option<String>,
    pub caveats: Vec<String>,
}

impl<'a> Side<'a> {
    pub fn of(findings: &'a Findings, engine: &str, level: u32) -> Option<Side<'a>> {
        Some(Side {
            name: engine.to_owned(),
            findings,
            engine: findings.run.manifest.engine(engine)?,
            times: findings.times_of(engine, level)?,
            result: findings.result(engine, level)?,
        })
    }

    pub fn named(self, name: &str) -> Side<'a> {
        Side { name: name.to_owned(), ..self }
    }

    fn pass(&self) -> Option<&'a PassRow> {
        self.findings.run.passes.iter().find(|pass| *pass.engine == self.engine.name && pass.level == self.times.level)
    }

    fn launch(&self) -> Option<&'a LaunchRecord> {
        let measured = launches::measured(&self.findings.run.manifest, self.engine);
        measured
            .into_iter()
            .find(|launch| launch.levels.as_ref().is_none_or(|levels| levels.contains(&self.times.level)))
    }

    fn handicaps(&self) -> &'a [HandicapRecord] {
        let build = self.launch().and_then(|launch| launch.build.as_ref()).or(self.engine.build.as_ref());
        build.map_or(&[], |build| &build.handicaps)
    }

    fn kv_precision(&self) -> Option<String> {
        kv_precision(self.launch().and_then(|launch| launch.facts.as_ref()).unwrap_or(&self.engine.facts))
    }

    fn advice(&self, key: &str) -> Option<String> {
        self.engine.guide.advice.get(key).cloned()
    }

    fn has_preempted(&self) -> bool {
        let run = &self.findings.run;
        let mut passes =
            run.passes.iter().filter(|pass| *pass.engine == self.engine.name && pass.level == self.times.level);
        passes.any(|pass| {
            let readings = run.metrics.series(&pass.engine, Metric::Preemptions, pass.start_ns..=pass.end_ns);
            readings.iter().any(|reading| reading.increase() > Some(0.0))
        })
    }
}

pub fn part_name(part: Part) -> &'static str {
    match part {
        Part::Waiting => "waiting",
        Part::Prefill => "prefill",
        Part::Decode => "decode",
        Part::OthersPrefill => "others' prefill",
        Part::Server => "server overhead",
        Part::Draft => "drafting",
        Part::Class(class) => class_name(class),
        Part::BetweenOperators => "time between operators",
        Part::Unaccounted => "unaccounted time",
    }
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
    sentences.push(format!("{}.", shares(gap, &gap.stages)));
    sentences.extend(step);
    let classes: Vec<PartTime> = gap.parts.iter().copied().filter(|part| part.name.is_forward_pass()).collect();
    let is_notable = |part: &PartTime| gap.share_of(part) >= NOTABLE_SHARE;
    if gap.evidence == Evidence::Operators && classes.first().is_some_and(is_notable) {
        sentences.push(format!("By operator, {}.", lower_first(&shares(gap, &classes))));
    }
    let (cause, advice) = cause(gap, slower, faster);
    sentences.extend(cause);
    sentences.extend(unequal_work(slower, faster));
    let advice = advice.map(|advice| format!("To try on {a}: {advice}."));
    GapText { sentences, advice, caveats: caveats(gap, slower, faster) }
}

fn lower_first(text: &str) -> String {
    if text.starts_with("KV") { text.to_owned() } else { text[..1].to_lowercase() + &text[1..] }
}

/// "Decode is 81% of the difference, and prefill 22%".
fn shares(gap: &Gap, parts: &[PartTime]) -> String {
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
    format!("{subject} {} {} ms more{others}{offset}", if is_plural { "take" } else { "takes" }, figure(first.ms))
}

/// What is known to differ between the engines and bears on the largest part, and what to try.
fn cause(gap: &Gap, slower: &Side, faster: &Side) -> (Option<String>, Option<String>) {
    let Some(largest) = gap.parts.first() else { return (None, None) };
    if largest.name != Part::Waiting {
        return cause_of(largest.name, gap, slower, faster);
    }
    let in_flight = slower.result.peak_in_flight;
    let lacks_slots = |slots: &u32| *slots < in_flight && faster.times.slots.is_none_or(|other| other > *slots);
    if let Some(slots) = slower.times.slots.filter(lacks_slots) {
        let cause =
            format!("{} has {} for up to {}.", slower.name, counted(slots, "slot"), counted(in_flight, "request"));
        return (Some(cause), slower.advice("slots_busy"));
    }
    if slower.has_preempted() {
        return (
            Some(format!("{}'s KV cache filled, and it preempted requests.", slower.name)),
            slower.advice("kv_full"),
        );
    }
    // A queue multiplies a small difference in the time that requests take to serve.
    let served_ms = gap.faster_ms - ms_in(&faster.times.best().stages, Part::Waiting);
    match gap.parts.get(1).filter(|_| gap.without_waiting_ms() >= (NOTABLE_RATIO - 1.0) * served_ms) {
        Some(next) => {
            let (cause, advice) = cause_of(next.name, gap, slower, faster);
            let follows = format!(
                "The requests ahead also take {} ms longer to serve, with the most in {}.",
                figure(gap.without_waiting_ms()),
                part_name(next.name)
            );
            (Some(cause.map_or(follows.clone(), |cause| format!("{follows} {cause}"))), advice)
        }
        None => (None, None),
    }
}

fn cause_of(part: Part, gap: &Gap, slower: &Side, faster: &Side) -> (Option<String>, Option<String>) {
    let (a, b) = (&slower.name, &faster.name);
    let stage = gap.stages.iter().map(|stage| stage.name).find(|stage| *stage != Part::Waiting);
    let is_prefill = matches!(stage, Some(Part::Prefill | Part::OthersPrefill));
    let computed = slower.times.computed_prompt_tokens.zip(faster.times.computed_prompt_tokens);
    if let Some((more, fewer)) = computed.filter(|(more, fewer)| is_prefill && *more >= 1.5 * fewer) {
        let cause = format!("{a} computes {} tokens of the mean prompt, and {b} only {}.", figure(more), figure(fewer));
        return (Some(cause), slower.advice("no_reuse"));
    }
    if part == Part::Decode && slower.times.output_tokens >= NOTABLE_RATIO * faster.times.output_tokens {
        let is_as_quick = gap.decode_step_ms.is_none_or(|(long, short)| long < NOTABLE_RATIO * short);
        if is_as_quick {
            return (None, None);
        }
    }
    let mut facts = Vec::new();
    let mut advice = None;
    for handicap in slower.handicaps().iter().filter(|_| part.is_forward_pass()) {
        let Presence::Present { phrase, remedy, .. } = &handicap.presence else { continue };
        if !faster.handicaps().iter().any(|other| other.name == handicap.name && other.presence != Presence::Absent) {
            facts.push(format!("{a} {phrase}"));
            advice = advice.or(Some(remedy.clone()));
        }
    }
    let differing =
        |of: &dyn Fn(&Side) -> Option<String>| of(slower).zip(of(faster)).filter(|(ours, theirs)| ours != theirs);
    let is_stage = matches!(part, Part::Prefill | Part::Decode | Part::OthersPrefill);
    if is_stage || part == Part::Class(OperatorClass::Matmul) {
        let weights = differing(&|side| precision(side.engine));
        facts.extend(weights.map(|(ours, theirs)| format!("{a}'s weights are {ours} and {b}'s {theirs}")));
    }
    if is_stage || matches!(part, Part::Class(OperatorClass::Attention | OperatorClass::KvCache)) {
        let caches = differing(&|side| side.kv_precision());
        facts.extend(caches.map(|(ours, theirs)| format!("{a}'s KV cache is {ours} and {b}'s {theirs}")));
        let pools = [slower, faster].map(|side| side.pass().and_then(|pass| pass.kv_pool));
        if slower.engine.kind == faster.engine.kind && pools == [Some(KvPool::Unified), Some(KvPool::Split)] {
            facts.push(format!("{a}'s KV pool is unified and {b}'s split"));
            advice = advice.or(slower.advice("unified_pool"));
        }
    }
    let key = match part {
        Part::Class(OperatorClass::Matmul) => "slow_matmul",
        Part::Class(OperatorClass::Attention) => "slow_attention",
        Part::BetweenOperators => "between_operators",
        Part::Server => "server_overhead",
        Part::OthersPrefill if facts.is_empty() => "long_prompts",
        _ => "",
    };
    ((!facts.is_empty()).then(|| facts.join("; ") + "."), advice.or(slower.advice(key)))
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
            true => "The repeats differ too much to confirm the size of this gap.".into(),
            false => "Fewer than three repeats cannot tell a gap from a change in the machine's speed.".into(),
        });
    }
    let silent = [slower, faster].into_iter().filter(|side| side.times.by_client.evidence == Evidence::Client);
    if gap.evidence == Evidence::Client {
        caveats.push(format!(
            "{} did not report when each prefill began, so the line between waiting and prefill is an estimate, and \
             prefill includes the way to the engine.",
            listed(silent.map(|side| &side.name))
        ));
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
