//! Symptoms, their evidence, and what to try.

use serde::Serialize;

use super::Findings;
use crate::tables::Run;

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub engine: String,
    pub levels: Vec<u32>,
    pub symptom: String,
    pub evidence: String,
    pub advice: Option<String>,
}

pub fn find(_run: &Run, _findings: &Findings) -> Vec<Diagnosis> {
    Vec::new()
}
