//! `abreast tune`: searches the engines' settings in brief trials, guided by the simulator, and then measures the best
//! against the user's own.
//!
//! Each trial and the final round is a run of its own, in a folder under `trials/`. The tuning's folder gets the tables
//! of the final round.

mod belief;
mod configured;
mod failures;
mod final_round;
mod flag;
mod introduction;
mod lineup_file;
mod load;
mod opening;
mod outlook;
mod publish;
mod search;
mod simulation;
mod space;
mod state;
#[cfg(test)]
mod tests;
mod timing;
mod trial;
mod tuner;

pub use space::MAX_SETTINGS;
pub use state::is_resumable;
pub use tuner::{Request, Tuner};

use crate::error::Result;
use crate::runner::FinishedRun;

pub fn tune(mut tuner: Tuner) -> Result<FinishedRun> {
    introduction::lines(&tuner).iter().for_each(|line| tuner.say(line));
    let played = play(&mut tuner);
    publish::publish(tuner, played)
}

fn play(tuner: &mut Tuner) -> Result<()> {
    if tuner.state.tuning.final_round.is_none() {
        opening::play(tuner)?;
        let finalists = search::play(tuner)?;
        final_round::plan(tuner, finalists)?;
    }
    final_round::play(tuner)
}
