//! Follows requests through an unpatched engine's own source.
//!
//! [`arm`] prepares a folder and gives the environment that makes an engine record its calls there. [`collect`] reads
//! the folder back as [`Span`]s. Which functions are probed, and how their ids are read, is data: see [`Probes`].

mod arm;
mod attribute;
mod collect;
mod coverage;
mod folders;
mod native;
mod notes;
mod python;
mod ring;
mod table;

pub use arm::{arm, check_folder, obstacle};
pub use collect::{Observed, collect};
pub use folders::{Temporary, folder_for_port, is_in_use};
pub use native::answer_preloaded_library;
pub use table::Probes;
