//! Why one engine is slower than another: each one's mean request in parts, and the difference in each part.

mod client;
mod decode_steps;
mod gap;
mod level_times;
mod prefill_starts;
mod probed;
mod step_times;
mod time_split;

pub use self::gap::{Gap, find, shows_speed};
pub use self::level_times::LevelTimes;
pub use self::step_times::{StepTimes, find as step_times};
#[cfg(test)]
pub use self::time_split::TimeSplit;
pub use self::time_split::{Evidence, Part, PartTime, ms_in};
