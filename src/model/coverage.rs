//! How much of an engine its probes saw: the functions found and missed, and the events lost.

use serde::{Deserialize, Serialize};

use super::Mark;

/// Tells a probed engine where to write its events.
pub const FOLDER_VARIABLE: &str = "ABREAST_PROBE_FOLDER";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// The best means by which any function was probed, or `None` if none was.
    pub mechanism: Option<Means>,
    pub found: Vec<Found>,
    pub missed: Vec<Missed>,
    /// Calls recorded in the time asked for, including those that served no request.
    pub events: u64,
    /// At most this many more were made in that time, and overwritten or dropped.
    pub events_lost: u64,
    /// What is missing or doubtful, in words for the user.
    pub notes: Vec<String>,
    /// Known only when the engine's revision is.
    pub upstream: Option<Links>,
}

impl Coverage {
    /// Whether a point that would have shown `mark` was missed.
    pub fn lacks(&self, mark: Mark) -> bool {
        self.missed.iter().any(|missed| !missed.optional && missed.marks.contains(&mark))
    }
}

/// A function that was probed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub by: Means,
    pub events: u64,
}

/// A point for which no function was probed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Missed {
    pub name: String,
    pub reason: String,
    /// Only some versions or set-ups have it.
    pub optional: bool,
    /// What its calls would have shown.
    pub marks: Vec<Mark>,
}

/// How a function came to be probed, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Means {
    /// Python's `sys.monitoring`.
    Monitoring,
    /// A jump written over the function's first instructions, in memory. It sees every call.
    Hooks,
    /// A changed import. It sees only calls from another module.
    Interposition,
}

/// The engine's source on the web, at the revision that ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Links {
    pub base: String,
    /// Only files that start with this are there.
    pub within: String,
}

impl Links {
    pub fn to(&self, file: &str, line: Option<u32>) -> Option<String> {
        let anchor = line.map(|line| format!("#L{line}")).unwrap_or_default();
        file.starts_with(&self.within).then(|| format!("{}{file}{anchor}", self.base))
    }
}
