//! Times functions inside an unmodified engine, and attributes each call to its requests.
//!
//! [`prepare()`] sets up a folder, and returns the environment that makes an engine record its calls there.
//! [`collect()`] reads the folder back as spans. Which functions are probed, and how their ids are read, is data: see
//! [`Probes`].

mod attribute;
mod collect;
mod container;
mod coverage;
mod drafting;
mod environment;
mod fields;
mod files;
mod folders;
mod manifest;
mod native;
mod notes;
mod operators;
mod prepare;
mod python;
mod ring;
mod table;

pub use collect::{ProbeResults, collect};
pub use container::prepare_for_container;
pub use folders::{TempProbeFolder, folder_for_port, folder_for_this_process, folder_of_engine_at, is_in_use};
pub use manifest::check_folder;
pub use native::answer_preloaded_library;
pub use operators::{SampledStep, collect_samples, start_sampling};
pub use prepare::{obstacle, prepare};
pub use table::Probes;
