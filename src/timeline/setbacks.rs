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
        // A timeline is on the measured clock, and the findings' times are without what sampling added.
        let measured = |position: usize, time| findings.probes.measured_time(&findings.run, position, time);
        for incident in findings.kv_exhaustion().iter().flat_map(|exhaustion| &exhaustion.incidents) {
            let Incident { position, from, until, .. } = *incident;
            if selection.requests.binary_search(&position).is_ok() {
                let incident =
                    Incident { from: measured(position, from), until: measured(position, until), ..*incident };
                setbacks.incidents.entry(position).or_default().push(incident);
            }
        }
        for &position in &selection.requests {
            let (start, length) = findings.measurements.tokens.requests[position].longest_gap;
            let gap = Interval { start: measured(position, start), end: measured(position, start + length) };
            setbacks.longest_gaps.insert(position, gap);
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
