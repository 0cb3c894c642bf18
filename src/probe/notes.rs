//! What a probed process says about itself: one JSON line for each thing that it found, missed or remarked.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::Means;

/// One function that answers to a point's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// The number that its events carry.
    pub site: u16,
    /// Its point's place in the table.
    pub point: usize,
    pub name: Arc<str>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Found(Site),
    Placed { site: u16, by: Means },
    Missed { point: usize, reason: String },
    Version(String),
    Commit(String),
    Remark(String),
}

/// One process's notes, sorted out.
#[derive(Debug, Default)]
pub struct Notes {
    pub sites: BTreeMap<u16, Site>,
    pub placed: HashMap<u16, Means>,
    pub missed: HashMap<usize, String>,
    pub version: Option<String>,
    pub commit: Option<String>,
    pub remarks: Vec<String>,
}

impl Notes {
    /// Passes over what it cannot read, such as a line that is still being written.
    pub fn parse(bytes: &[u8]) -> Notes {
        let mut notes = Notes::default();
        for note in bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
            match note {
                Note::Found(site) => drop(notes.sites.insert(site.site, site)),
                Note::Placed { site, by } => drop(notes.placed.insert(site, by)),
                Note::Missed { point, reason } => drop(notes.missed.insert(point, reason)),
                Note::Version(version) => notes.version = Some(version),
                Note::Commit(commit) => notes.commit = Some(commit),
                Note::Remark(remark) => notes.remarks.push(remark),
            }
        }
        notes
    }
}
