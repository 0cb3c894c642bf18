//! What continuing an interrupted run needs: checks that it is the same run, and which repeats it had finished.

pub mod changes;
mod earlier_run;
pub mod environment;

pub use earlier_run::{EarlierRepeats, check_same_run, continued_epoch, different_run, open};
