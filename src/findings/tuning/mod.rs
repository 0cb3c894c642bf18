//! What a tuning's trials and its final round show.

mod conclusion;
mod trial_figures;

pub use conclusion::{Conclusion, Gain, MIN_REPEATS, Tuned, breaks_more, find};
pub use trial_figures::trial_figures;
