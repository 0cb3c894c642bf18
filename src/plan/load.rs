//! The load of one level.

use std::fmt;

use crate::model::AS_RECORDED;
use crate::text::{counted, figure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Users(u32),
    Rate(f64),
    Stages,
    /// A recording at its own times. It has a speed where that is what a sweep or a search varies.
    Recorded {
        speed: Option<f64>,
    },
}

impl Load {
    pub fn is_recorded(self) -> bool {
        matches!(self, Load::Recorded { .. })
    }

    pub fn speed(self) -> Option<f64> {
        if let Load::Recorded { speed } = self { speed } else { None }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&match self {
            Load::Users(users) => counted(*users, "user"),
            Load::Rate(rate) => format!("{} req/s", figure(*rate)),
            Load::Stages => "rate in stages".into(),
            Load::Recorded { speed: Some(speed) } => format!("{}× speed", figure(*speed)),
            Load::Recorded { speed: None } => AS_RECORDED.into(),
        })
    }
}
