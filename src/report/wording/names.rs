//! What the findings' kinds and stages are called.

use std::fmt;

use crate::findings::exhaustion::Behaviour;
use crate::findings::latency::Latency;
use crate::findings::overload::Burst;
use crate::findings::path::RequestStage;
use crate::findings::reuse::MissedTokens;
use crate::findings::{Estimate, LevelResult};
use crate::model::{Manifest, load_name};
use crate::text::{count, counted, figure, listed};

impl fmt::Display for RequestStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            RequestStage::Arrival => "reaching the server",
            RequestStage::Http => "HTTP",
            RequestStage::Template => "template",
            RequestStage::Tokenize => "tokenize",
            RequestStage::Queue => "queue",
            RequestStage::BeforePrefill => "wait before prefill",
            RequestStage::BeforeFirstToken => "wait for a first token",
            RequestStage::CacheLookup => "cache lookup",
            RequestStage::Schedule => "schedule",
            RequestStage::Prefill => "prefill",
            RequestStage::Decode => "decode",
            RequestStage::Draft => "draft",
            RequestStage::Sample => "sample",
            RequestStage::Detokenize => "detokenize",
            RequestStage::Write => "write",
            RequestStage::HandOff => "hand-offs",
            RequestStage::BehindPrefill => "batched with others' prefill",
            RequestStage::BehindOthers => "behind other requests",
            RequestStage::Preempted => "preempted",
            RequestStage::Delivery => "reaching the client",
            RequestStage::Unaccounted => "unaccounted",
        })
    }
}

impl Behaviour {
    pub fn name(self) -> &'static str {
        match self {
            Behaviour::Queued => "queued",
            Behaviour::Preempted => "preempted",
            Behaviour::Cut => "cut",
            Behaviour::Rejected => "rejected",
            Behaviour::Failed => "failed",
        }
    }
}

impl Latency {
    pub fn name(self) -> &'static str {
        match self {
            Latency::EndToEnd => "end-to-end time",
            Latency::Ttft => "TTFT",
            Latency::Tpot => "TPOT",
        }
    }
}

impl MissedTokens {
    pub fn named(&self) -> [(&'static str, u64); 6] {
        [
            ("block rounding", self.rounding),
            ("still being computed", self.in_flight),
            ("evicted", self.evicted),
            ("held in another slot", self.other_slot),
            ("no context checkpoint", self.no_checkpoint),
            ("unexplained", self.unexplained),
        ]
    }
}

/// Such as "failed 2 and cut 1 short, of 12 requests". None if every request got its whole answer.
pub fn shortfall(result: &LevelResult) -> Option<String> {
    let requests = &result.requests;
    let kinds = [
        ("failed", requests.failed, ""),
        ("cut", requests.short, " short"),
        ("left", requests.unanswered, " unanswered"),
    ];
    let present = kinds.iter().filter(|(_, number, _)| *number > 0);
    let told = listed(present.map(|(verb, number, rest)| format!("{verb} {}{rest}", count(*number))));
    (!told.is_empty()).then(|| format!("{told}, of {}", counted(requests.started, "request")))
}

/// Why a level does not show that its load could go on, and what to do.
pub fn too_short(burst: Burst) -> String {
    let Burst { requests, arriving, draining } = burst;
    let requests = counted(requests, "request");
    format!("its {requests} arrived within {arriving}, and the last ended {draining} after that; send more")
}

/// "2.1× (1.9 to 2.3)".
pub fn times(ratio: &Estimate) -> String {
    let interval = ratio.interval.map(|(low, high)| format!(" ({} to {})", figure(low), figure(high)));
    format!("{}×{}", figure(ratio.value), interval.unwrap_or_default())
}

/// As in " at 4 users". Nothing where they are all of the run's levels, or none.
pub fn at_levels(levels: &[u32], manifest: &Manifest) -> String {
    let mut levels = levels.to_vec();
    let place = manifest.order_by_load();
    levels.sort_by_key(|level| place(*level));
    let labels = levels.iter().filter_map(|level| manifest.level(*level));
    let labels = labels.map(|level| load_name(&level.label));
    match levels.len() {
        count if count == 0 || count == manifest.levels.len() => String::new(),
        1..=3 => format!(" at {}", labels.collect::<Vec<_>>().join("; ")),
        count => format!(" at {count} levels"),
    }
}
