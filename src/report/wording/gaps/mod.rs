//! A gap between two engines, or two runs, in words.

mod causes;
mod names;
mod side;
mod text;

pub use self::names::part_name;
pub use self::side::Side;
pub use self::text::{GapText, describe};
