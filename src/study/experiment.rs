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
}

impl Experiment {
    /// Also the name of its built-in workload.
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}
