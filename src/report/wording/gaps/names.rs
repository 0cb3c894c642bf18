//! What the parts of a request are called.

use crate::findings::gaps::Part;
use crate::report::wording::operators::class_name;

pub fn part_name(part: Part) -> &'static str {
    match part {
        Part::Waiting => "waiting",
        Part::Prefill => "prefill",
        Part::Decode => "decode",
        Part::OthersPrefill => "others' prefill",
        Part::Server => "server overhead",
        Part::Draft => "drafting",
        Part::Class(class) => class_name(class),
        Part::BetweenOperators => "time between operators",
        Part::Unaccounted => "unaccounted time",
    }
}
