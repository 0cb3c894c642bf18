//! The study's experiments.

use clap::ValueEnum;

/// In the order in which they are played. Those that need probes come last, since that takes a launch of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Experiment {
    Scaling,
    Greedy,
    Reuse,
    Depth,
    Exhaustion,
    Trace,
    Operators,
}

impl Experiment {
    pub(super) fn has_own_workload(self) -> bool {
        !matches!(self, Experiment::Trace | Experiment::Operators)
    }

    /// Also the name of its built-in workload, if it has one of its own.
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}
