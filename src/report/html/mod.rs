//! `report.html`.

use crate::error::Result;
use crate::findings::Findings;
use crate::tables::Run;

pub fn write(_run: &Run, _findings: &Findings) -> Result<()> {
    Ok(())
}
