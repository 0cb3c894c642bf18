//! An explanation in words. What probes observed is stated as fact, and what is inferred is marked as such.

use std::cmp::Reverse;

use crate::findings::exhaustion::{Behaviour, Incident};
use crate::findings::explanation::{Explanation, MedianRequest, TimingSource};
use crate::findings::path::{Decisions, RequestStage, Stall};
use crate::model::{RequestRow, load_name};
use crate::text::{clipped, count, counted, figure, listed, percent};
use crate::time::Nanos;

/// A smaller share of a request's time is not mentioned.
const NOTABLE: f64 = 0.05;

pub fn sentences(explanation: &Explanation) -> Vec<String> {
    let request = &explanation.request;
    if request.sent_ns.is_none() {
        return vec![format!("It was never sent: {}.", cause(request))];
    }
    let mut sentences = vec![outline(request, explanation.median_request)];
    sentences.extend(late_start(request));
    let total = explanation.stages.total_ns;
    let stages = largest(explanation.stages.stages.iter().map(|time| (time.stage, time.time_ns)), total);
    let shares = listed(stages.map(|(stage, time)| format!("{stage} ({})", percent(time.as_secs() / total.as_secs()))));
    if !shares.is_empty() {
        sentences.push(format!("Most of that went to {shares}."));
    }
    sentences.extend(cache(request, explanation.facts.as_ref()));
    let mut stalls: Vec<&Stall> = explanation.stalls.iter().collect();
    stalls.retain(|stall| stall.length_ns > total.times(NOTABLE));
    stalls.sort_by_key(|stall| stall.at_ns);
    sentences
        .extend(stalls.iter().filter_map(|stall| waited(stall, explanation.evidence, &explanation.tokens_by_event)));
    sentences.extend(explanation.kv_incident.and_then(lack_of_room));
    match (&explanation.facts, explanation.open_when_sent) {
        (Some(facts), _) => sentences.extend(decisions(facts, explanation)),
        (None, 0) => {}
        (None, open) => {
            sentences.push(format!("When it was sent, the engine already had {}.", counted(open, "request")))
        }
    }
    let silence = request.last_token_ns.map(|last| request.last_seen() - last);
    if let Some(silence) = silence.filter(|silence| !request.is_ok() && *silence > total.times(0.5)) {
        sentences.push(format!("No token came in its last {silence}."));
    }
    if !request.is_ok() {
        sentences.push(format!("It ended as {}: {}.", request.outcome.name(), cause(request)));
    }
    sentences
}

fn lack_of_room(incident: Incident) -> Option<String> {
    let length = incident.until - incident.from;
    match incident.behaviour {
        Behaviour::Queued => Some(format!("It probably waited for room in the KV cache, and began after {length}.")),
        Behaviour::Preempted => Some(format!("Its stall of {length} was probably one of the engine's preemptions.")),
        Behaviour::Cut => Some("Its answer was cut short.".into()),
        Behaviour::Rejected | Behaviour::Failed => None,
    }
}

/// What the engine, or the connection to it, said of a request that failed.
pub fn quoted_error(request: &RequestRow) -> Option<String> {
    request.error.is_some().then(|| format!("“{}”", cause(request)))
}

/// A request beside the one whose sentences explain it too. `level` is given if that one's is another.
pub fn similar(explanation: &Explanation, level: Option<String>) -> String {
    let took = explanation.request.last_seen() - explanation.request.start();
    format!(
        "took {took}{}, for the same reasons.",
        level.map_or(String::new(), |level| format!(" at {}", load_name(&level)))
    )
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

fn outline(request: &RequestRow, median: Option<MedianRequest>) -> String {
    let took = request.last_seen() - request.start();
    let against = median.map_or(String::new(), |MedianRequest { end_to_end: median, output_tokens: tokens }| {
        let length = tokens.filter(|tokens| request.output_tokens != Some(*tokens));
        let length = length.map_or(String::new(), |tokens| format!(", which wrote {}", counted(tokens, "token")));
        match figure(took.as_secs() / median.as_secs()).as_str() {
            "1" => format!(" That is as long as the median request of its level{length}."),
            times => format!(" That is {times} times the median request of its level{length}."),
        }
    });
    let later = request.streamed_tokens().zip(request.tpot());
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
        format!(
            "It went out {lag} after it was due, because connecting or abreast was slow; the stages count from there."
        )
    })
}

fn cache(request: &RequestRow, facts: Option<&Decisions>) -> Option<String> {
    let cached = facts.and_then(|facts| facts.cached_tokens).or(request.cached_tokens)?;
    let (prompt, ideal) = (request.prompt_tokens(), request.ideal_cached_tokens);
    let missed = ideal.saturating_sub(cached) > prompt / 4;
    let missed =
        if missed { format!(", where an ideal cache would have held {}", count(ideal)) } else { String::new() };
    let cached = if cached == 0 { "none".into() } else { count(cached) };
    Some(format!("Of its {}, {cached} came from the cache{missed}.", counted(prompt, "prompt token")))
}

/// The wait for a first token is mentioned only if it is known to hold more than the request's own prefill.
fn waited(stall: &Stall, evidence: TimingSource, tokens: &[u64]) -> Option<String> {
    let length = stall.length_ns;
    let parts: Vec<_> = largest(stall.stages.iter().copied(), length).collect();
    let told = listed(parts.iter().map(|(stage, time)| format!("{stage} ({time})")));
    let is_observed = evidence == TimingSource::Probes;
    let others = others(stall);
    let Some(before) = stall.after_events.checked_sub(1) else {
        let is_own = parts.first().is_some_and(|(stage, _)| *stage == RequestStage::Prefill);
        let behind = others.map(|others| match (is_observed, is_own) {
            (true, true) => format!(", sharing the engine with {others}"),
            (true, false) => format!(", behind {others}"),
            // Another request's wait for its first token may have been a queue, and no prefill.
            (false, _) if evidence == TimingSource::Client => {
                format!(", in a queue or behind {others}; the engine does not say which")
            }
            (false, _) => format!(", during {others}"),
        });
        let told =
            if evidence == TimingSource::Client || parts.is_empty() { String::new() } else { format!(": {told}") };
        let is_plain = behind.is_none() && (evidence == TimingSource::Client || (is_own && parts.len() == 1));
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

fn decisions(facts: &Decisions, explanation: &Explanation) -> Vec<String> {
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
    fn a_stall_is_attributed_to_a_prefill_that_fills_it_and_hedged_unless_observed() {
        let stall = stall(2, &[(RequestStage::BehindPrefill, 1900)], 1900);
        let [observed, inferred] =
            [TimingSource::Probes, TimingSource::Reported].map(|by| waited(&stall, by, &[1, 5]).unwrap());
        assert_eq!(observed, "After token 5 it stalled 2 s behind the 4,000-token prefill of request 31.");
        assert!(inferred.contains("probably behind the 4,000-token prefill"), "{inferred}");
    }

    #[test]
    fn a_wait_for_a_slot_or_for_kv_room_is_not_attributed_to_a_prefill_that_merely_ran_then() {
        let said = |stall: Stall| waited(&stall, TimingSource::Probes, &[1]).unwrap();
        let queued = stall(0, &[(RequestStage::Queue, 1800), (RequestStage::Prefill, 200)], 300);
        assert_eq!(said(queued), "It waited 2 s for a first token: queue (1.8 s) and prefill (200 ms).");
        assert_eq!(
            said(stall(1, &[(RequestStage::Preempted, 2000)], 1900)),
            "After token 1 it stalled 2 s: preempted (2 s)."
        );
    }
}
