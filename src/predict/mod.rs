//! `abreast predict`: fits step costs to a source, simulates a workload with them, and writes that as a run.

mod cliff;
mod engine_model;
mod fit;
mod fleet_size;
mod forecast;
mod predictor;
pub mod settings;
mod source;
mod trial;
mod variant;
mod what_if;

pub use engine_model::EngineModel;
pub use predictor::{Ask, Request, predict};
pub use source::Source;
