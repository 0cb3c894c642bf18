//! The load of one level.

use std::fmt;

use crate::text::{counted, figure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Users(u32),
    Rate(f64),
    Stages,
    Recorded,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&match self {
            Load::Users(users) => counted(*users, "user"),
            Load::Rate(rate) => format!("{} req/s", figure(*rate)),
            Load::Stages => "rate in stages".into(),
            Load::Recorded => "as recorded".into(),
        })
    }
}
