//! Splits the time of a level's requests by what probes saw, and by class where operators were timed.

use super::decode_steps::DecodeSteps;
use super::time_split::{Evidence, Part, PartTime, TimeSplit, mean_over, time_ms};
use crate::findings::engine_level::EngineLevel;
use crate::findings::path::RequestStage;
use crate::findings::probes::{ProbeFindings, ProbedLevel};
use crate::findings::steps::{Step, StepKind};
use crate::model::{OperatorClass, RequestRow};

/// A full buffer keeps only the newest events. With fewer requests followed, the client's split is used.
const MIN_FOLLOWED_SHARE: f64 = 0.5;

/// The probes' sums include requests that did not complete, which the mean request leaves out.
const MAX_INCOMPLETE_SHARE: f64 = 0.02;

pub fn split(engine_level: &EngineLevel, probes: &ProbeFindings) -> Option<TimeSplit> {
    let (engine, level) = (&**engine_level.engine, engine_level.level);
    let probed = probes.levels.iter().find(|probed| probed.engine == engine && probed.level == level)?;
    let started = engine_level.measured().count() as f64;
    let incomplete = engine_level.measured().filter(|request| !request.counts_for_latency()).count() as f64;
    if (probed.requests as f64) < MIN_FOLLOWED_SHARE * started || incomplete > MAX_INCOMPLETE_SHARE * started {
        return None;
    }
    let from_send =
        |request: &RequestRow| (request.last_seen() - request.sent_ns.unwrap_or(request.due_ns)).as_millis();
    let to_mean = mean_over(engine_level, from_send)? / probed.stages.total_ns.as_millis();
    if !to_mean.is_finite() {
        return None;
    }
    let mut decode_steps = DecodeSteps::default();
    let mut seats_beside_prefill = 0;
    for step in probes.steps_of(engine, level).flat_map(|steps| &steps.all) {
        let seats = measured_decoding_requests(step, engine_level);
        match step.kind() {
            StepKind::Decode if seats > 0 && step.sample.is_none() => {
                decode_steps.add_batch(step.requests.len(), step.plain_ns.as_millis());
            }
            StepKind::Mixed => seats_beside_prefill += seats,
            _ => {}
        }
    }
    let ms = |stage: RequestStage| probed.stages.time_in(stage).as_millis();
    // A step that also holds a prefill would have taken a plain step's time without it.
    let own_share = decode_steps.mean_ms().unwrap_or(0.0) * seats_beside_prefill as f64;
    let own_share = own_share.min(ms(RequestStage::BehindPrefill));
    let named = [
        (Part::Waiting, ms(RequestStage::Queue) + ms(RequestStage::Preempted)),
        (Part::Prefill, ms(RequestStage::Prefill)),
        (Part::Decode, ms(RequestStage::Decode) + own_share),
        (Part::OthersPrefill, ms(RequestStage::BehindPrefill) - own_share),
        (Part::Draft, ms(RequestStage::Draft)),
    ];
    let accounted = probed.stages.total_ns.as_millis() - ms(RequestStage::Unaccounted);
    let server = accounted - named.iter().map(|(_, ms)| ms).sum::<f64>();
    let means: Vec<(Part, f64)> =
        named.into_iter().chain([(Part::Server, server)]).map(|(part, sum)| (part, sum * to_mean)).collect();
    let mut split = TimeSplit::new(mean_over(engine_level, time_ms)?, Evidence::Probes, &means, decode_steps);
    let mut sampling = probes.sampling.iter().filter(|sampling| sampling.engine == engine && sampling.level == level);
    if let Some(classes) = classes(probed, to_mean).filter(|_| !sampling.any(|sampling| sampling.is_too_inflated())) {
        let others = split.stages.iter().copied().filter(|stage| !stage.name.is_forward_pass());
        split.classes = classes.into_iter().chain(others).collect();
        split.classes_in_repeats = probed.classes_in_passes.clone();
        split.evidence = Evidence::Operators;
    }
    Some(split)
}

fn measured_decoding_requests(step: &Step, engine_level: &EngineLevel) -> usize {
    let decoding = step.requests.iter().filter(|seat| seat.prefill_tokens == 0);
    decoding.filter_map(|seat| seat.request).filter(|at| engine_level.run.requests[*at as usize].is_measured()).count()
}

fn classes(probed: &ProbedLevel, to_mean: f64) -> Option<Vec<PartTime>> {
    let forward = probed.stages.forward_ns.as_ref()?;
    let stages = [&forward.prefill, &forward.decode, &forward.behind_prefill];
    let of_class = |class: OperatorClass| PartTime {
        name: Part::Class(class),
        ms: to_mean * stages.iter().map(|times| times.of(class).as_millis()).sum::<f64>(),
    };
    let between = to_mean * stages.iter().map(|times| times.between_operators.as_millis()).sum::<f64>();
    Some(
        OperatorClass::ALL
            .map(of_class)
            .into_iter()
            .chain([PartTime { name: Part::BetweenOperators, ms: between }])
            .collect(),
    )
}
