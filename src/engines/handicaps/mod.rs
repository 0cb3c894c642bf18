//! Looks for known handicaps in a running engine: ways of building or starting it that make it slower than it can be.
//!
//! The engine file says what they are. The result goes into the manifest, where the fairness check reads it.

mod binary;
mod observation;
mod rules;
#[cfg(test)]
mod tests;

pub use rules::BuildRules;

use std::collections::BTreeMap;

use self::observation::{Detection, Observation};
use self::rules::{HandicapRule, VectorRule};
use super::kind::Kind;
use super::{Identity, LaunchInfo};
use crate::model::{BuildRecord, GpuUse, HandicapRecord, Presence};
use crate::text::listed;

const REMOTE: &str = "it runs on another machine";
const PROCESS_NOT_FOUND: &str =
    "its process was not found on this machine, as with a proxy, a container, another user or a renamed program";

/// Empty for an engine whose file has no `[build]` table.
pub fn inspect_build(identity: &Identity, launched: Option<&LaunchInfo>) -> BuildRecord {
    let Some(rules) = &identity.kind.build else { return BuildRecord::default() };
    check_rules(rules, &Observation::of(rules, identity, launched), identity.http.address.is_loopback())
}

/// Whether these flags and variables alone keep an engine of this kind on the CPU.
pub fn settings_rule_out_gpu(kind: &Kind, words: &[String], env: &BTreeMap<String, String>) -> bool {
    let observation = Observation {
        command: Some(words.to_vec()),
        environment: env.clone(),
        spellings: kind.launch.as_ref().map_or(&[], |launch| &launch.spellings),
        ..Observation::default()
    };
    let rule = kind.build.as_ref().and_then(|rules| rules.gpu.as_ref());
    rule.and_then(|rule| observation.detect(&rule.evidence)).is_some_and(|detection| !detection.is_detected)
}

fn check_rules(rules: &BuildRules, observation: &Observation, is_loopback: bool) -> BuildRecord {
    let not_seen_here = observation.cpu_flags.is_none().then_some(if is_loopback { PROCESS_NOT_FOUND } else { REMOTE });
    let gpu = rules.gpu.as_ref().map(|rule| {
        let detection = observation.detect(&rule.evidence);
        GpuUse {
            is_used: detection.as_ref().map(|detection| detection.is_detected),
            seen_in: detection.map(|detection| detection.seen_in),
            remedy: rule.remedy.clone(),
        }
    });
    let on_gpu = gpu.as_ref().map_or(Some(false), |gpu| gpu.is_used);
    let checker = HandicapChecker { observation, on_gpu, not_seen_here };

    let mut computes_on_cpu = on_gpu.map(|on_gpu| !on_gpu);
    let mut handicaps = Vec::new();
    for rule in rules.handicap.iter().filter(|rule| !rule.only_on_gpu || on_gpu != Some(false)) {
        let presence = checker.handicap(rule);
        match presence {
            Presence::Present { .. } if rule.computes_on_cpu => computes_on_cpu = Some(true),
            Presence::Unknown { .. } if rule.computes_on_cpu && computes_on_cpu == Some(false) => {
                computes_on_cpu = None;
            }
            _ => {}
        }
        handicaps.push(HandicapRecord { name: rule.name.clone(), presence });
    }
    if let Some(rule) = rules.vector_instructions.as_ref().filter(|_| computes_on_cpu != Some(false)) {
        let presence = checker.vector_instructions(rule, computes_on_cpu == Some(true));
        handicaps.insert(0, HandicapRecord { name: "missing vector instructions".into(), presence });
    }
    BuildRecord { not_seen_here: not_seen_here.map(str::to_owned), gpu, handicaps }
}

struct HandicapChecker<'a> {
    observation: &'a Observation<'a>,
    on_gpu: Option<bool>,
    not_seen_here: Option<&'static str>,
}

impl HandicapChecker<'_> {
    fn handicap(&self, rule: &HandicapRule) -> Presence {
        match self.observation.detect(&rule.evidence) {
            None => self.unknown(&rule.hint),
            Some(Detection { is_detected: false, .. }) => Presence::Absent,
            Some(Detection { seen_in, .. }) if rule.only_on_gpu && self.on_gpu.is_none() => Presence::Unknown {
                reason: format!("it was seen in {seen_in}, but matters only on a GPU, and its device was not seen"),
            },
            Some(Detection { seen_in, .. }) => {
                Presence::Present { phrase: rule.phrase.clone(), seen_in, remedy: rule.remedy.clone() }
            }
        }
    }

    fn vector_instructions(&self, rule: &VectorRule, is_known_to_use_cpu: bool) -> Presence {
        let Some(cpu_flags) = &self.observation.cpu_flags else { return self.unknown(&rule.hint) };
        let sets: Vec<_> = rule.set.iter().filter(|set| cpu_flags.contains(&set.cpu_flag)).collect();
        if sets.is_empty() {
            return Presence::Unknown { reason: "the CPU has none of the sets that its engine file lists".into() };
        }
        let mut missing = Vec::new();
        let mut seen_in = None;
        let mut has_unknown = false;
        for set in sets {
            match self.observation.detect(&set.evidence) {
                Some(detection) if detection.is_detected => {}
                Some(detection) => {
                    missing.push(&set.name);
                    seen_in.get_or_insert(detection.seen_in);
                }
                None => has_unknown = true,
            }
        }
        let phrase = format!("is built without {}", listed(missing));
        match seen_in {
            Some(seen_in) if is_known_to_use_cpu => Presence::Present { phrase, seen_in, remedy: rule.remedy.clone() },
            Some(_) => Presence::Unknown { reason: format!("it {phrase}, which matters if any layer is on the CPU") },
            None if has_unknown => self.unknown(&rule.hint),
            None => Presence::Absent,
        }
    }

    fn unknown(&self, hint: &Option<String>) -> Presence {
        let reason = self.not_seen_here.or(hint.as_deref()).unwrap_or("nothing that abreast can read shows it");
        Presence::Unknown { reason: reason.to_owned() }
    }
}
