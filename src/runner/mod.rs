//! Runs levels on engines: starts or reaches the engines, plays each pass, and leaves a whole run folder however the
//! run ends. [`Runner::measure`] is the function that a search calls.

mod context;
mod engine_handle;
mod exclusive;
mod finish;
mod first_rows;
mod level_plan;
mod open_files;
mod order;
mod probing;
mod progress;
mod resume;
mod run;
mod schedule;
mod search;
mod turns;
mod unanswered;

pub use engine_handle::entry_record;
pub use finish::{FinishedRun, set_status};
pub use level_plan::{LevelPlan, fit_recordings, levels_of};
pub use progress::Progress;
pub use run::{RunOptions, Runner};
pub use search::{next_load, play_and_search};
