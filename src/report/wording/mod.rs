//! The findings in English. All sentences about a run are written here, and nothing is found out here.

pub mod answers;
pub mod cache_breaks;
pub mod comparison;
pub mod coverage;
pub mod diagnosis;
pub mod disclosure;
pub mod explanation;
pub mod fairness;
pub mod gaps;
mod launches;
pub mod names;
pub mod operators;
pub mod pools;
pub mod prediction;
pub mod setup;
mod slo;
pub mod terms;
pub mod warnings;
