//! What the findings know to have held back the selected requests.

use std::collections::HashMap;

use super::selection::Selection;
use crate::findings::Findings;
use crate::findings::exhaustion::{Behaviour, Incident};
use crate::findings::path::Interval;

/// By the request's position.
#[derive(Default)]
pub struct Setbacks {
    incidents: HashMap<usize, Vec<Incident>>,
    longest_gaps: HashMap<usize, Interval>,
}

impl Setbacks {
    pub fn of(findings: &Findings, selection: &Selection) -> Setbacks {
        let mut setbacks = Setbacks::default();
        for incident in findings.kv_exhaustion().iter().flat_map(|exhaustion| &exhaustion.incidents) {
            if selection.requests.binary_search(&incident.position).is_ok() {
                setbacks.incidents.entry(incident.position).or_default().push(*incident);
            }
        }
        for &position in &selection.requests {
            let (start, length) = findings.measurements.tokens.requests[position].longest_gap;
            setbacks.longest_gaps.insert(position, Interval { start, end: start + length });
        }
        setbacks
    }

    pub fn incident(&self, position: usize, behaviour: Behaviour) -> Option<&Incident> {
        self.incidents.get(&position)?.iter().find(|incident| incident.behaviour == behaviour)
    }

    pub fn longest_gap(&self, position: usize) -> Option<Interval> {
        self.longest_gaps.get(&position).copied()
    }
}
