//! Which slow requests have the same explanation.

use super::Explanation;

/// The share of two requests' time that may fall into different stages.
const MAX_DIFFERING_SHARE: f64 = 0.15;

impl Explanation {
    /// Whether both ran on one engine, ended alike, and spent their time in the same stages.
    pub fn is_like(&self, other: &Explanation) -> bool {
        let was_preempted = |of: &Explanation| of.facts.as_ref().is_some_and(|facts| facts.preemptions > 0);
        self.engine == other.engine
            && self.evidence == other.evidence
            && (self.request.outcome, &self.request.error) == (other.request.outcome, &other.request.error)
            && was_preempted(self) == was_preempted(other)
            && self.kv_incident.map(|incident| incident.behaviour)
                == other.kv_incident.map(|incident| incident.behaviour)
            && self.has_long_stall() == other.has_long_stall()
            && self.differing_share(other) <= MAX_DIFFERING_SHARE
    }

    /// Without probes, a stall between tokens is no stage of its own.
    fn has_long_stall(&self) -> bool {
        let long = self.stages.total_ns.times(MAX_DIFFERING_SHARE);
        self.facts.is_none() && self.stalls.iter().any(|stall| stall.after_events > 0 && stall.length_ns > long)
    }

    fn differing_share(&self, other: &Explanation) -> f64 {
        let share =
            |of: &Explanation, stage| of.stages.time_in(stage).as_secs() / of.stages.total_ns.as_secs().max(1e-9);
        let excess =
            self.stages.stages.iter().map(|time| (share(self, time.stage) - share(other, time.stage)).max(0.0));
        excess.sum()
    }
}

/// In the order of each group's first member, which all the others are like.
pub fn group_alike(explanations: &[Explanation]) -> Vec<Vec<&Explanation>> {
    let mut groups: Vec<Vec<&Explanation>> = Vec::new();
    for explanation in explanations {
        match groups.iter_mut().find(|group| group[0].is_like(explanation)) {
            Some(group) => group.push(explanation),
            None => groups.push(vec![explanation]),
        }
    }
    groups
}
