//! One line of the doctor's report.

use serde::Serialize;

#[derive(Serialize)]
pub struct DoctorCheck {
    pub name: String,
    pub finding: String,
    /// None if the check passed.
    pub remedy: Option<String>,
}

impl DoctorCheck {
    pub(super) fn new(name: &str, finding: String) -> DoctorCheck {
        DoctorCheck { name: name.into(), finding, remedy: None }
    }

    pub(super) fn remedy_unless(self, is_fine: bool, remedy: &str) -> DoctorCheck {
        DoctorCheck { remedy: (!is_fine).then(|| remedy.into()), ..self }
    }
}
