//! Whether more load still gives an engine more throughput, and where it stops doing so.

use serde::Serialize;

use super::results::LevelResult;
use super::verdict::{Verdict, throughput_ratio};

/// The knee is the lightest load that gives this share of an engine's best throughput.
pub const KNEE_SHARE: f64 = 0.9;

/// Between loads that are closer, an engine that scales perfectly gains too little to be told from one that does not.
const MIN_LOAD_STEP: f64 = 1.25;

/// An open loop's engine that loses this share of requests does not serve the rate, although no queue grows.
const SHEDDING_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Saturation {
    /// It wrote no token at any load.
    NoOutput,
    /// Heavier loads than this level's added little or nothing.
    Knee { level: u32 },
    /// Throughput rose from this level to the heaviest.
    Rising { from_level: u32 },
    /// No rate of an open loop was seen to be too much for it.
    KeptUp,
    /// This is the lowest rate that it could not serve, and no lower rate came near its best throughput.
    Overloaded { level: u32 },
    /// The loads are too few, too close or too noisy to tell.
    Unclear,
}

impl Saturation {
    /// `results` are one engine's, from the lightest load up.
    pub fn of(results: &[&LevelResult]) -> Saturation {
        let throughput = |result: &LevelResult| result.throughput().unwrap_or(0.0);
        let best = results.iter().map(|result| throughput(result)).fold(0.0, f64::max);
        let Some((heaviest, lighter)) = results.split_last().filter(|_| best > 0.0) else {
            return Saturation::NoOutput;
        };
        let knee = lighter.iter().find(|result| throughput(result) >= KNEE_SHARE * best);
        if heaviest.users.is_none() {
            // An open loop sets the throughput, so a flat curve shows a limit only if the engine was seen to reach one.
            let is_too_much = |result: &&&LevelResult| result.is_overloaded() || result.lost_share() >= SHEDDING_SHARE;
            return match (results.iter().find(is_too_much), knee) {
                _ if results
                    .iter()
                    .take_while(|result| !is_too_much(result))
                    .any(|result| result.overload.is_some()) =>
                {
                    Saturation::Unclear
                }
                (None, _) => Saturation::KeptUp,
                (Some(_), Some(knee)) if !is_too_much(&knee) && is_sublinear(knee, heaviest) => {
                    Saturation::Knee { level: knee.level }
                }
                (Some(first), _) => Saturation::Overloaded { level: first.level },
            };
        }
        match (knee, lighter.last()) {
            (Some(knee), _) if is_sublinear(knee, heaviest) => Saturation::Knee { level: knee.level },
            (None, Some(previous)) if has_gained(previous, heaviest) => {
                Saturation::Rising { from_level: previous.level }
            }
            _ => Saturation::Unclear,
        }
    }

    pub fn knee_level(self) -> Option<u32> {
        if let Saturation::Knee { level } = self { Some(level) } else { None }
    }
}

/// Whether throughput grew less than the load did, beyond noise.
fn is_sublinear(lighter: &LevelResult, heavier: &LevelResult) -> bool {
    let load_ratio = heavier.load().zip(lighter.load()).map_or(1.0, |(heavier, lighter)| heavier / lighter);
    let gain = throughput_ratio(&[(heavier, lighter)]);
    load_ratio >= MIN_LOAD_STEP && gain.and_then(|gain| gain.interval).is_none_or(|(_, high)| high < load_ratio)
}

fn has_gained(lighter: &LevelResult, heavier: &LevelResult) -> bool {
    let gain = throughput_ratio(&[(heavier, lighter)]);
    gain.is_some_and(|gain| gain.interval.is_none() || Verdict::of(&gain) == Verdict::Ahead)
}
