//! The findings in English. All sentences about a run are written here, and nothing is found out here.

pub mod answers;
pub mod comparison;
pub mod diagnosis;
pub mod disclosure;
pub mod explanation;
pub mod fairness;
mod launches;
pub mod names;
pub mod setup;
mod slo;
pub mod warnings;
