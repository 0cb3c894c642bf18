//! Symptoms and their evidence. One set of rules serves a run's levels and `abreast watch`.

mod batching;
mod level;
mod observations;
mod rules;
mod symptom;

pub use level::find;
pub use observations::{CacheTotals, DecodeSpeed, GaugeSample, Observations, TtftTail};
pub use rules::KV_FULL;
pub use symptom::{Diagnosis, KvPressure, Readings, SlotsEffect, SlowdownCause, Symptom, SymptomKind};
