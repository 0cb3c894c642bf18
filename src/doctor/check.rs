//! One line of the doctor's report.

use serde::Serialize;

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub finding: String,
    /// None if the check passed.
    pub remedy: Option<String>,
}

impl Check {
    pub(super) fn new(name: &str, finding: String) -> Check {
        Check { name: name.into(), finding, remedy: None }
    }

    pub(super) fn remedy_unless(self, is_fine: bool, remedy: &str) -> Check {
        Check { remedy: (!is_fine).then(|| remedy.into()), ..self }
    }
}
