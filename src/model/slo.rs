//! A service level objective.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::time::Period;

/// What a good request looks like. A level that misses it makes the run exit with 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Slo {
    pub ttft: Option<Period>,
    pub tpot: Option<Period>,
    #[serde(alias = "end_to_end")]
    pub e2e: Option<Period>,
    /// The largest share of failed requests, from 0 to 1.
    pub error_rate: Option<f64>,
    /// The share of requests that must meet each time limit.
    pub attainment: f64,
    /// Search for the highest load that passes, starting from the load in `[arrival]` or from a recording's speed.
    pub search: bool,
}

impl Default for Slo {
    fn default() -> Self {
        Slo { ttft: None, tpot: None, e2e: None, error_rate: None, attainment: 0.95, search: false }
    }
}

impl Slo {
    pub fn is_set(&self) -> bool {
        self.ttft.is_some() || self.tpot.is_some() || self.e2e.is_some() || self.error_rate.is_some()
    }
}
