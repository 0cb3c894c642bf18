//! The fewest replicas that meet a workload's SLO, for each way of routing.

use std::collections::BTreeMap;

use super::trial::{Trial, TrialResult};
use crate::error::Result;
use crate::model::{FleetSize, MAX_REPLICAS, Routing, ServerSettings};
use crate::simulator::Slowdown;

/// The most that are tried for each open request. One is not always enough: round-robin routing can come back to a busy
/// replica, and each of several has fewer old prompts in its caches.
const MAX_REPLICAS_FOR_A_REQUEST: u32 = 16;

pub fn find(trial: &Trial, price_per_hour: Option<f64>) -> Result<Vec<FleetSize>> {
    let mut sizes: Vec<FleetSize> = Vec::new();
    for routing in Routing::ALL {
        let trial = Trial { settings: ServerSettings { routing, ..trial.settings }, ..trial.clone() };
        let from = sizes.last().and_then(|size| size.replicas).unwrap_or(trial.settings.replicas);
        let mut tried = BTreeMap::new();
        let replicas = fewest(&trial, Slowdown::NONE, from, &mut tried)?;
        let from = replicas.or(tried.keys().last().copied()).unwrap_or(from);
        let margin = tried.get(&from).map_or(Slowdown::NONE, |result| trial.margin(result));
        let fast = fewest(&trial, margin.times(-1.0), from, &mut BTreeMap::new())?;
        let slow = fewest(&trial, margin, from, &mut BTreeMap::new())?;
        let met = replicas.and_then(|replicas| Some((replicas, tried.get(&replicas)?)));
        let cost = met.zip(price_per_hour).and_then(|((replicas, result), price)| {
            Some(price * f64::from(replicas) / (result.output_tokens_per_s.filter(|rate| *rate > 0.0)? * 3600.0) * 1e6)
        });
        let good_share =
            |(replicas, result): (&u32, &TrialResult)| Some((*replicas, result.result.slo.as_ref()?.good_share?));
        sizes.push(FleetSize {
            routing,
            replicas,
            interval: (
                [fast, replicas].into_iter().flatten().min(),
                slow.zip(replicas).map(|(slow, replicas)| slow.max(replicas)),
            ),
            cached_share: met.and_then(|(_, result)| result.result.cached_share),
            cost_per_million_output_tokens: cost,
            curve: tried.iter().filter_map(good_share).collect(),
        });
    }
    Ok(sizes)
}

/// What earlier levels left holds only for the fleet that played them.
fn with_replicas<'a>(trial: &Trial<'a>, replicas: u32) -> Trial<'a> {
    let leftovers = if replicas == trial.settings.replicas { trial.leftovers.clone() } else { Default::default() };
    Trial { settings: ServerSettings { replicas, ..trial.settings }, leftovers, ..trial.clone() }
}

/// Steps away from `from` by more and more until the answer changes, and then bisects.
fn fewest(trial: &Trial, slowdown: Slowdown, from: u32, tried: &mut BTreeMap<u32, TrialResult>) -> Result<Option<u32>> {
    let (mut missing, mut meeting): (Option<u32>, Option<u32>) = (None, None);
    let mut replicas = from;
    for step in (0..).map(|power| 1u32 << power.min(12)) {
        let result = with_replicas(trial, replicas).result(slowdown, None)?;
        let open = result.result.peak_in_flight;
        let most = open.saturating_mul(MAX_REPLICAS_FOR_A_REQUEST).min(MAX_REPLICAS);
        *(if result.meets_slo() == Some(true) { &mut meeting } else { &mut missing }) = Some(replicas);
        tried.insert(replicas, result);
        replicas = match (missing, meeting) {
            (Some(missing), Some(meeting)) if meeting > missing + 1 => missing.midpoint(meeting),
            (Some(missing), None) if missing < open.min(most) => (missing + step).min(most),
            (Some(missing), None) if missing < most => most,
            (None, Some(meeting)) if meeting > 1 => meeting.saturating_sub(step).max(1),
            _ => break,
        };
    }
    Ok(meeting)
}
