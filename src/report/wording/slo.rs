//! Why a level missed its SLO, in words.

use std::fmt;

use crate::findings::slo::SloMiss;
use crate::text::{counted, figure, percent};

impl fmt::Display for SloMiss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            SloMiss::NothingMeasured => f.write_str("no request was measured"),
            SloMiss::RateLimited { share } => {
                write!(f, "its host's rate limit refused {} of requests (HTTP 429)", percent(share))
            }
            SloMiss::Latency { latency, limit, met, required, omitted, extends_short_answers, unfinished } => {
                let (name, met, required) = (latency.name(), percent(met), percent(required));
                write!(f, "{name} was within {limit} for {met} of requests, and {required} must be")?;
                if omitted > 0 {
                    write!(f, " (counting {} that waiting users could not send)", counted(omitted, "request"))?;
                }
                if unfinished > 0 {
                    write!(f, " (counting {} without a whole answer as too slow)", counted(unfinished, "request"))?;
                }
                if extends_short_answers {
                    f.write_str(" (with each short answer timed as if it had its planned length)")?;
                }
                Ok(())
            }
            SloMiss::ErrorRate { lost, allowed, includes_unfinished } => {
                let fate = if includes_unfinished { "failed, were cut short or were never answered" } else { "failed" };
                write!(f, "{} of requests {fate}, and at most {} may", percent(lost), percent(allowed))
            }
            SloMiss::Stalled { share } => {
                write!(f, "it wrote no token for {} of the window, beyond what the limits allow", percent(share))
            }
            SloMiss::Backlog { first, last, confirmed: true } => {
                write!(f, "its backlog kept growing, from {} to {} requests", figure(first), figure(last))
            }
            SloMiss::Backlog { first, last, confirmed: false } => write!(
                f,
                "the window is too short to tell: the requests in flight were still rising, from {} to {}",
                figure(first),
                figure(last)
            ),
            SloMiss::NotSent { share } => {
                write!(f, "{} of requests could not be sent, so this load was not tested", percent(share))
            }
            SloMiss::LostEvents => f.write_str("abreast lost token events, so the times are not known"),
        }
    }
}

/// `summary.json` has each miss as its sentence.
impl serde::Serialize for SloMiss {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
