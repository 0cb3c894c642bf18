//! What each command prints, as a document.

pub mod cache_breaks;
pub mod comparison;
pub mod explanation;
pub mod inspect;
mod path;
pub mod prediction_error;
mod results;
pub mod run;
mod trace;
mod warnings;
