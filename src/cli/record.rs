//! `abreast record`.

use super::Done;
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Arguments {}

pub fn main(_arguments: Arguments) -> Result<Done> {
    Err(Error::input("not built yet"))
}
