//! An explanation in words. What probes observed is said flatly, and what is inferred is said to be.

use std::cmp::Reverse;

use super::{Evidence, Explanation};
use crate::findings::flow::counts_for_latency;
use crate::findings::outcome_name;
use crate::findings::path::{Facts, RequestStage, Stall};
use crate::model::{RequestRow, Run};
use crate::text::{clipped, count, counted, figure, listed, percent};
use crate::time::Nanos;

/// A smaller share of a request's time is not worth a word.
const NOTABLE: f64 = 0.05;

/// `tokens` holds how many had come by each event.
pub fn of(explanation: &Explanation, run: &Run, request: &RequestRow, tokens: &[u64]) -> Vec<String> {
    let peers = run.peers_of(request);
    if request.sent_ns.is_none() {
        return vec![format!("It was never sent: {}.", cause(request))];
    }
    let total = explanation.stages.total_ns;
    let mut stalls: Vec<&Stall> = explanation.stalls.iter().collect();
    stalls.retain(|stall| stall.length_ns > total.times(NOTABLE));
    stalls.sort_by_key(|stall| stall.at_ns);
    let stalls = stalls.into_iter().filter_map(|stall| waited(stall, explanation.evidence, tokens));
    let stages = explanation.stages.stages.iter().map(|time| (time.stage, time.time_ns));
    let shares =
        largest(stages, total).map(|(stage, time)| format!("{stage} ({})", percent(time.as_secs() / total.as_secs())));
    let shares = Some(listed(shares)).filter(|shares| !shares.is_empty());
    let opening = [
        Some(outline(run, request)),
        late_start(request),
        shares.map(|shares| format!("Most of that went to {shares}.")),
        cache(request, explanation.facts.as_ref()),
    ];
    let company = match &explanation.facts {
        Some(facts) => decisions(facts, explanation),
        None => Vec::from_iter(open_beside(request, peers)),
    };
    let failure =
        (!request.is_ok()).then(|| format!("It ended as {}: {}.", outcome_name(request.outcome), cause(request)));
    opening.into_iter().flatten().chain(stalls).chain(company).chain(failure).collect()
}

fn cause(request: &RequestRow) -> String {
    clipped(request.error.as_deref().unwrap_or("the client stopped reading").trim_end_matches('.'), 240)
}

fn largest(
    stages: impl Iterator<Item = (RequestStage, Nanos)>,
    total: Nanos,
) -> impl Iterator<Item = (RequestStage, Nanos)> {
    let mut stages: Vec<_> = stages.filter(|(_, time)| *time > total.times(NOTABLE)).collect();
    stages.sort_by_key(|(_, time)| Reverse(*time));
    stages.into_iter().take(3)
}

fn outline(run: &Run, request: &RequestRow) -> String {
    let took = request.last_seen() - request.start();
    let repeats = run.passes.iter().filter(|pass| pass.level == request.level && pass.engine == request.engine);
    let completed = repeats.flat_map(|pass| run.requests_of(pass).1).filter(|peer| counts_for_latency(peer));
    let mut usual: Vec<_> = completed.filter_map(|peer| Some((peer.end_to_end()?, peer.output_tokens))).collect();
    usual.sort_unstable();
    let against =
        usual.get(usual.len().saturating_sub(1) / 2).filter(|(median, _)| usual.len() > 2 && *median > Nanos::ZERO);
    let against = against.map_or(String::new(), |(median, tokens)| {
        let length = tokens.filter(|tokens| request.output_tokens != Some(*tokens));
        let length = length.map_or(String::new(), |tokens| format!(", which wrote {}", counted(tokens, "token")));
        match figure(took.as_secs() / median.as_secs()).as_str() {
            "1" => format!(" That is as long as the median request of its level{length}."),
            times => format!(" That is {times} times the median request of its level{length}."),
        }
    });
    let later = request.output_tokens.zip(request.tpot());
    let later =
        later.map_or(String::new(), |(tokens, each)| format!(", then {} more at {each} each", count(tokens - 1)));
    match request.ttft() {
        Some(ttft) => format!("It took {took}: {ttft} to its first token{later}.{against}"),
        None => format!("It took {took}, and got no token."),
    }
}

fn late_start(request: &RequestRow) -> Option<String> {
    let lag = request.sent_ns? - request.start();
    (lag > (request.last_seen() - request.start()).times(NOTABLE)).then(|| {
        format!("It went out {lag} after it was due, for a connection or for abreast; the rest counts from there.")
    })
}

fn cache(request: &RequestRow, facts: Option<&Facts>) -> Option<String> {
    let cached = facts.and_then(|facts| facts.cached_tokens).or(request.cached_tokens)?;
    let (prompt, ideal) = (request.prompt_tokens(), request.ideal_cached_tokens);
    let missed = ideal.saturating_sub(cached) > prompt / 4;
    let missed =
        if missed { format!(", where an ideal cache would have held {}", count(ideal)) } else { String::new() };
    let cached = if cached == 0 { "none".into() } else { count(cached) };
    Some(format!("Of its {}, {cached} came from the cache{missed}.", counted(prompt, "prompt token")))
}

/// The wait for a first token is told only as far as it is known to be more than the request's own prefill.
fn waited(stall: &Stall, evidence: Evidence, tokens: &[u64]) -> Option<String> {
    let length = stall.length_ns;
    let parts: Vec<_> = largest(stall.stages.iter().copied(), length).collect();
    let told = listed(parts.iter().map(|(stage, time)| format!("{stage} ({time})")));
    let is_observed = evidence == Evidence::Probes;
    let others = others(stall);
    let Some(before) = stall.after_events.checked_sub(1) else {
        let is_own = parts.first().is_some_and(|(stage, _)| *stage == RequestStage::Prefill);
        let behind = others.map(|others| match (is_observed, is_own) {
            (true, true) => format!(", sharing the engine with {others}"),
            (true, false) => format!(", behind {others}"),
            (false, _) => format!(", during {others}"),
        });
        let told = if evidence == Evidence::Client || parts.is_empty() { String::new() } else { format!(": {told}") };
        let is_plain = behind.is_none() && (evidence == Evidence::Client || (is_own && parts.len() == 1));
        return (!is_plain)
            .then(|| format!("It waited {length} for a first token{}{told}.", behind.unwrap_or_default()));
    };
    let was_preempted = parts.first().is_some_and(|(stage, _)| *stage == RequestStage::Preempted);
    let why = match others {
        Some(others) if is_observed && !was_preempted => format!(" behind {others}"),
        _ if is_observed => format!(": {told}"),
        Some(others) => format!(", probably behind {others}, which ran then"),
        None => ", which no prefill of the run explains".into(),
    };
    Some(format!("After token {} it stalled {length}{why}.", count(*tokens.get(before)?)))
}

/// The prefills that fill a stall, if they do.
fn others(stall: &Stall) -> Option<String> {
    let first = stall.prefills.first().filter(|_| stall.others_prefill_ns > stall.length_ns.times(0.5))?;
    let named = format!("the {}-token prefill of request {}", count(first.tokens), first.request_id);
    Some(match stall.prefilled_requests {
        ..=1 => named,
        all => format!("{named} and {}", counted(all - 1, "other")),
    })
}

fn decisions(facts: &Facts, explanation: &Explanation) -> Vec<String> {
    let times = |number: usize| if number == 1 { "once".to_owned() } else { counted(number, "time") };
    let spent = |stage| explanation.stages.time_in(stage);
    let said = [
        (
            spent(RequestStage::HandOff) > explanation.stages.total_ns.times(0.2),
            "Hand-offs include any wait for a core, so see whether the engine has enough.".to_owned(),
        ),
        (
            facts.deferrals > 0,
            format!("Every slot was taken, so it was deferred, and queued for {}.", spent(RequestStage::Queue)),
        ),
        (facts.kv_failures > 0, format!("The KV cache had no room for it {}.", times(facts.kv_failures))),
        (
            facts.preemptions > 0,
            format!(
                "It was preempted {}, for {} in all, and {} were prefilled in the end.",
                times(facts.preemptions),
                spent(RequestStage::Preempted),
                counted(facts.prefill_tokens, "token")
            ),
        ),
        (
            facts.companions > 0,
            format!(
                "It shared batches with {}, in batches of up to {}.",
                counted(facts.companions, "other request"),
                count(facts.largest_batch)
            ),
        ),
    ];
    said.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence)).collect()
}

fn open_beside(request: &RequestRow, peers: &[RequestRow]) -> Option<String> {
    let is_open = |peer: &&RequestRow| {
        peer.sent_ns.is_some() && peer.sent_ns < request.sent_ns && Some(peer.last_seen()) > request.sent_ns
    };
    let open = peers.iter().filter(is_open).count();
    (open > 0).then(|| format!("When it was sent, the engine already had {}.", counted(open, "request")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::path::Prefill;

    /// Two seconds, of which request 31's prefill took `prefill_ms`.
    fn stall(after_events: usize, stages: &[(RequestStage, i64)], prefill_ms: i64) -> Stall {
        let time_ns = Nanos::millis(prefill_ms);
        Stall {
            after_events,
            at_ns: Nanos::ZERO,
            length_ns: Nanos::secs(2),
            stages: stages.iter().map(|(stage, millis)| (*stage, Nanos::millis(*millis))).collect(),
            prefills: vec![Prefill { request_id: "31".into(), tokens: 4000, time_ns }],
            prefilled_requests: 1,
            others_prefill_ns: time_ns,
        }
    }

    #[test]
    fn a_stall_is_laid_to_a_prefill_that_fills_it_and_hedged_unless_observed() {
        let stall = stall(2, &[(RequestStage::BehindPrefill, 1900)], 1900);
        let [observed, inferred] =
            [Evidence::Probes, Evidence::Reported].map(|by| waited(&stall, by, &[1, 5]).unwrap());
        assert_eq!(observed, "After token 5 it stalled 2 s behind the 4,000-token prefill of request 31.");
        assert!(inferred.contains("probably behind the 4,000-token prefill"), "{inferred}");
    }

    #[test]
    fn a_wait_for_a_slot_or_for_kv_room_is_not_laid_to_a_prefill_that_merely_ran_then() {
        let said = |stall: Stall| waited(&stall, Evidence::Probes, &[1]).unwrap();
        let queued = stall(0, &[(RequestStage::Queue, 1800), (RequestStage::Prefill, 200)], 300);
        assert_eq!(said(queued), "It waited 2 s for a first token: queue (1.8 s) and prefill (200 ms).");
        assert_eq!(
            said(stall(1, &[(RequestStage::Preempted, 2000)], 1900)),
            "After token 1 it stalled 2 s: preempted (2 s)."
        );
    }
}
