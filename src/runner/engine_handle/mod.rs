//! One engine during a run: launched or reached, checked, prepared for each level, and restarted when it must be.

mod engine_set;
mod entry_record;
mod gpu_memory;
mod peak;
mod placement;
mod process;
mod readiness;

pub use engine_set::{assign_names, choose_mode, for_each, share_a_router, share_vocabulary};
pub use entry_record::of as entry_record;
pub use process::EngineHandle;
