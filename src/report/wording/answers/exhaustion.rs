//! The answer about a full KV cache.

use super::writer::AnswerWriter;
use crate::findings::Basis;
use crate::findings::exhaustion::{Behaviour, Exhaustion};
use crate::model::KvPool;
use crate::report::wording::explanation::quoted_error;
use crate::report::wording::fairness::kv_size_note;
use crate::text::{count, counted, figure, listed, percent};
use crate::time::Nanos;

pub fn write(writer: &mut AnswerWriter) {
    for engine in writer.engines() {
        let ours = || writer.findings.kv_exhaustion().iter().filter(move |found| found.engine == engine);
        let cliffs: Vec<&Exhaustion> = ours().filter(|found| found.is_cliff).collect();
        // An engine without a choice of pool meets the same cliff in each case.
        let is_new = |position: usize, cliff: &Exhaustion| {
            cliffs[..position]
                .iter()
                .all(|other| (other.kv_pool, &other.behaviour) != (cliff.kv_pool, &cliff.behaviour))
        };
        let has_choice = ours().any(|a| ours().any(|b| a.kv_pool != b.kv_pool));
        for (_, cliff) in cliffs.iter().enumerate().filter(|(position, cliff)| is_new(*position, cliff)) {
            let pool = match cliff.kv_pool.filter(|_| has_choice) {
                Some(KvPool::Split) => " in a split pool",
                Some(KvPool::Unified) => " in a unified pool",
                None => "",
            };
            let at = format!("With {}{pool} ({})", pressure(cliff), writer.load(cliff.level));
            let failed = cliff.incidents.iter().filter(|incident| incident.behaviour > Behaviour::Cut);
            let error = failed.filter_map(|incident| writer.run.requests.get(incident.position)).find_map(quoted_error);
            let error = error.map_or(String::new(), |error| format!(" Its error was {error}."));
            writer.say(format!("{at}, {engine} {}.{error}{}", behaviours(cliff), cost(cliff)));
        }
        if let Some(most) = ours().max_by_key(|found| found.demand_tokens).filter(|_| cliffs.is_empty()) {
            let at = format!("{} ({})", pressure(most), writer.load(most.level));
            let is_beyond = most.capacity_tokens.is_some_and(|capacity| most.demand_tokens > capacity);
            writer.say(if most.preemptions.is_none() && (is_beyond || most.unexplained_stalls > 0) {
                format!("With {at}, {engine} lost no token for lack of room. Whether it paused requests is not known.")
            } else {
                format!("{engine} never ran out, even with {at}.")
            });
        }
        let most_held = ours().map(|found| found.peak_held_tokens).max();
        if let Some((note, held)) = writer.run.manifest.engine(engine).and_then(kv_size_note).zip(most_held) {
            writer.say(format!("{note}. Here it ran requests of up to {} at once.", counted(held, "token")));
        }
        if ours().any(|found| !found.has_kv_gauge) {
            writer.caveat(format!("{engine} has no KV gauge, so its use is derived from the requests in flight."));
        }
        if ours().flat_map(|found| &found.events).any(|event| event.basis == Basis::Estimated) {
            writer.caveat(format!(
                "{engine} counts its preemptions without naming the requests, \
                 so they are attributed to the longest stalls; --probe observes them."
            ));
        }
        if ours().any(|found| found.preemptions.is_none() && found.unexplained_stalls > 0) {
            writer.caveat(format!(
                "Some of {engine}'s answers stalled. It does not count preemptions, so the cause is unknown."
            ));
        }
    }
}

fn pressure(found: &Exhaustion) -> String {
    found.capacity_tokens.map_or(format!("a demand of {} tokens", count(found.demand_tokens)), |capacity| {
        let share = (100.0 * found.demand_tokens as f64 / capacity.max(1) as f64).round() / 100.0;
        format!("demand at {} of its {} tokens", percent(share), count(capacity))
    })
}

fn behaviours(found: &Exhaustion) -> String {
    let described = |(behaviour, affected): (&Behaviour, &usize)| {
        let some = format!("{} of {}", count(*affected), counted(found.requests, "request"));
        let events = || found.events.iter().filter(|event| event.behaviour == *behaviour);
        let first = events().next().map_or(String::new(), |event| format!("{} in", Nanos::from_secs(event.after_s)));
        match behaviour {
            Behaviour::Queued => format!("queued {some}"),
            Behaviour::Preempted => format!("made {}", counted(found.preemptions.unwrap_or(0), "preemption")),
            Behaviour::Cut => format!("cut {some} short without an error"),
            Behaviour::Rejected => format!("rejected {some}"),
            Behaviour::Failed if events().count() == 1 && *affected > 1 => {
                format!("failed {some} in one moment, {first}")
            }
            Behaviour::Failed => format!("failed {some}, the first {first}"),
        }
    };
    listed(found.behaviour.iter().zip(&found.affected).map(described))
}

fn cost(found: &Exhaustion) -> String {
    let time = Nanos::from_secs;
    let costs = [
        Some(if found.lost_tokens > 0 {
            format!("lost {}", counted(found.lost_tokens, "token"))
        } else {
            "lost no token".into()
        }),
        (found.longest_stall_s > 0.0).then(|| format!("stalled an answer for {}", time(found.longest_stall_s))),
        (found.queued_s > 0.0).then(|| format!("kept requests waiting for {} in all", time(found.queued_s))),
        found.goodput_tokens_per_s.map(|goodput| format!("wrote {} tokens/s in whole answers", figure(goodput))),
    ];
    let recovery = match found.recovered {
        Some(true) => " It then served normally again.",
        Some(false) => " It did not recover.",
        None => "",
    };
    format!(" It {}.{recovery}", listed(costs.into_iter().flatten()))
}
