//! Checks this machine: its limits and clock, whether probes will work, and abreast's own measurement error on it.

mod check;
mod clock_server;
mod peak;
mod self_test;
mod system;

use serde::Serialize;

pub use check::DoctorCheck;

use crate::engines::Lineup;
use crate::error::Result;
use crate::interrupt::Interrupt;
use crate::model::DevicePeak;

#[derive(Serialize)]
pub struct Checkup {
    pub checks: Vec<DoctorCheck>,
    pub peaks: Vec<DevicePeak>,
    #[serde(flatten)]
    pub measured: self_test::SelfTest,
}

/// Without a lineup, probes are checked for the engines on `PATH`.
pub fn examine(lineup: Option<&Lineup>, interrupt: Interrupt) -> Result<Checkup> {
    let mut checks = vec![system::open_files()];
    checks.extend(system::ports());
    checks.extend(system::clock());
    checks.extend(system::probes(lineup)?);
    let measured = self_test::measure(interrupt)?;
    checks.extend(measured.checks());
    let peaks = peak::measure();
    checks.extend(peak::checks(&peaks));
    Ok(Checkup { checks, peaks, measured })
}
