//! This machine's fitness for measuring: its limits and clock, whether probes will work, and abreast's own error here.

mod beat;
mod system;
mod trial;

use serde::Serialize;

use crate::engines::Lineup;
use crate::error::Result;

#[derive(Serialize)]
pub struct Checkup {
    pub checks: Vec<Check>,
    #[serde(flatten)]
    pub measured: trial::Measured,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub finding: String,
    /// None where all is well.
    pub remedy: Option<String>,
}

impl Check {
    fn new(name: &str, finding: String) -> Check {
        Check { name: name.into(), finding, remedy: None }
    }

    fn unless(self, is_fine: bool, remedy: &str) -> Check {
        Check { remedy: (!is_fine).then(|| remedy.into()), ..self }
    }
}

/// Without a lineup, probes are checked for the engines on `PATH`.
pub fn examine(lineup: Option<&Lineup>) -> Result<Checkup> {
    let mut checks = vec![system::open_files()];
    checks.extend(system::ports());
    checks.extend(system::clock());
    checks.extend(system::probes(lineup)?);
    let measured = trial::measure()?;
    checks.extend(measured.checks());
    Ok(Checkup { checks, measured })
}
