//! What is known to differ between two engines and bears on the largest part of their gap, and what to try.

use super::names::part_name;
use super::side::Side;
use crate::findings::gaps::{Gap, Part, ms_in};
use crate::findings::precision::precision;
use crate::model::{KvPool, OperatorClass, Presence};
use crate::text::{counted, figure};

/// Times and lengths that differ by less are taken as the same.
pub const NOTABLE_RATIO: f64 = 1.1;

/// A difference in reuse is named from this ratio of computed tokens on, and advice follows where reuse would save this
/// share of the gap.
const NOTABLE_REUSE_RATIO: f64 = 1.5;
const NOTABLE_SAVING: f64 = 0.2;

#[derive(Default)]
pub struct Cause {
    pub sentences: Vec<String>,
    pub advice: Option<String>,
}

pub fn find(gap: &Gap, slower: &Side, faster: &Side) -> Cause {
    let Some(largest) = gap.parts.first().map(|part| part.name) else { return Cause::default() };
    let a = &slower.name;
    // Without probes, a wait for room or a preemption may be counted in any part.
    let may_wait_for_room = largest == Part::Waiting || slower.has_preempted();
    if may_wait_for_room && slower.has_full_kv_cache() && !faster.has_full_kv_cache() {
        let preempted = if slower.has_preempted() { ", and it preempted requests" } else { "" };
        return Cause {
            sentences: vec![format!("{a}'s KV cache was full{preempted}.")],
            advice: slower.advice("kv_full"),
        };
    }
    if largest != Part::Waiting {
        return of_part(largest, gap, slower, faster);
    }
    let in_flight = slower.result.peak_in_flight;
    let lacks_slots = |slots: &u32| *slots < in_flight && faster.times.slots.is_none_or(|other| other > *slots);
    if let Some(slots) = slower.times.slots.filter(lacks_slots).filter(|_| !slower.has_full_kv_cache()) {
        let sentence = format!("{a} has {} for up to {}.", counted(slots, "slot"), counted(in_flight, "request"));
        return Cause { sentences: vec![sentence], advice: slower.advice("slots_busy") };
    }
    // A queue multiplies a small difference in the time that requests take to serve.
    let served_ms = gap.faster_ms - ms_in(&faster.times.best().stages, Part::Waiting);
    let is_slower_to_serve = gap.without_waiting_ms() >= (NOTABLE_RATIO - 1.0) * served_ms;
    let Some(next) = gap.parts.get(1).filter(|_| is_slower_to_serve) else { return Cause::default() };
    let mut cause = of_part(next.name, gap, slower, faster);
    let (longer, part) = (figure(gap.without_waiting_ms()), part_name(next.name));
    cause
        .sentences
        .insert(0, format!("The requests ahead also take {longer} ms longer to serve, with the most in {part}."));
    cause
}

fn of_part(part: Part, gap: &Gap, slower: &Side, faster: &Side) -> Cause {
    if let Some(cause) = by_reuse(gap, slower, faster) {
        return cause;
    }
    let has_longer_answers = slower.times.output_tokens >= NOTABLE_RATIO * faster.times.output_tokens;
    if part == Part::Decode
        && has_longer_answers
        && gap.decode_step_ms.is_none_or(|(long, short)| long < NOTABLE_RATIO * short)
    {
        return Cause::default();
    }
    let (a, b) = (&slower.name, &faster.name);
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
    // Smaller batches spread others' prefill over more steps, and make it no shorter, so there is no advice for that.
    let key = match part {
        Part::Class(OperatorClass::Matmul) => Some("slow_matmul"),
        Part::Class(OperatorClass::Attention) => Some("slow_attention"),
        Part::BetweenOperators => Some("between_operators"),
        Part::Server => Some("server_overhead"),
        _ => None,
    };
    let sentences = Vec::from_iter((!facts.is_empty()).then(|| facts.join("; ") + "."));
    Cause { sentences, advice: advice.or_else(|| slower.advice(key?)) }
}

/// The faster engine's own TTFTs with and without its cache show what reuse is worth.
fn by_reuse(gap: &Gap, slower: &Side, faster: &Side) -> Option<Cause> {
    let stage = gap.stages.iter().map(|stage| stage.name).find(|stage| *stage != Part::Waiting)?;
    let (more, fewer) = slower.times.computed_prompt_tokens.zip(faster.times.computed_prompt_tokens)?;
    let would_save =
        faster.times.reuse_saving_ms.map(|saving| saving >= NOTABLE_SAVING * ms_in(&gap.stages, Part::Prefill));
    if !matches!(stage, Part::Prefill | Part::OthersPrefill)
        || more < NOTABLE_REUSE_RATIO * fewer
        || would_save == Some(false)
    {
        return None;
    }
    let (a, b) = (&slower.name, &faster.name);
    let sentence = format!("{a} computes {} tokens of the mean prompt, and {b} only {}.", figure(more), figure(fewer));
    Some(Cause { sentences: vec![sentence], advice: would_save.and_then(|_| slower.advice("no_reuse")) })
}
