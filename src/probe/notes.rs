//! A probed process's notes file: one JSON line for each function that it found or missed, and for each remark.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::Means;

/// One function that matches a point's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeSite {
    /// The number that its events carry.
    pub site: u16,
    /// Its point's index in the table.
    pub point: usize,
    pub name: Arc<str>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProbeNote {
    Found(ProbeSite),
    Placed { site: u16, by: Means },
    Missed { point: usize, reason: String },
    Version(String),
    Commit(String),
    Remark(String),
}

/// One process's notes, grouped by kind.
#[derive(Debug, Default)]
pub struct Notes {
    pub sites: BTreeMap<u16, ProbeSite>,
    pub placed: HashMap<u16, Means>,
    pub missed: HashMap<usize, String>,
    pub version: Option<String>,
    pub commit: Option<String>,
    pub remarks: Vec<String>,
}

impl Notes {
    /// Skips lines that it cannot parse, such as one that is still being written.
    pub fn parse(bytes: &[u8]) -> Notes {
        let mut notes = Notes::default();
        for note in bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
            match note {
                ProbeNote::Found(site) => _ = notes.sites.insert(site.site, site),
                ProbeNote::Placed { site, by } => _ = notes.placed.insert(site, by),
                ProbeNote::Missed { point, reason } => _ = notes.missed.insert(point, reason),
                ProbeNote::Version(version) => notes.version = Some(version),
                ProbeNote::Commit(commit) => notes.commit = Some(commit),
                ProbeNote::Remark(remark) => notes.remarks.push(remark),
            }
        }
        notes
    }
}
