//! Each symptom with its evidence, and what to try.

use std::collections::BTreeMap;

use serde::Serialize;

use super::names::at_levels;
use super::warnings::CLIENT_REMEDY;
use crate::findings::diagnosis::{
    Diagnosis, KV_FULL, KvPressure, Readings, SlotsEffect, SlowdownCause, Symptom, SymptomKind,
};
use crate::model::{Manifest, load_name};
use crate::text::{count, counted, figure, percent};

/// Of the follow-up turns' prompt tokens, from which on cache breaks come before the engine's settings.
const MIN_BROKEN_SHARE: f64 = 0.25;

/// An engine file's advice, by its key.
type EngineAdvice = BTreeMap<String, String>;

/// A diagnosis as JSON has it.
#[derive(Clone, Debug, Serialize)]
pub struct DiagnosisText {
    pub code: SymptomKind,
    pub engine: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub levels: Vec<u32>,
    pub symptom: &'static str,
    pub evidence: String,
    pub advice: Option<String>,
}

impl DiagnosisText {
    pub fn new(engine: &str, symptom: &Symptom, engine_advice: &EngineAdvice) -> DiagnosisText {
        DiagnosisText {
            code: symptom.kind(),
            engine: engine.to_owned(),
            levels: Vec::new(),
            symptom: name(symptom.kind()),
            evidence: evidence(symptom),
            advice: advice(symptom, engine_advice),
        }
    }

    /// The symptom and its evidence, after the engine and the levels that they are about.
    pub fn sentence(&self, manifest: Option<&Manifest>) -> String {
        let levels = manifest.map_or(String::new(), |manifest| at_levels(&self.levels, manifest));
        format!("{}{levels}: {} ({})", self.engine, self.symptom, self.evidence)
    }
}

pub fn describe(diagnoses: &[Diagnosis], manifest: &Manifest) -> Vec<DiagnosisText> {
    let text = |Diagnosis { engine, levels, symptom }: &Diagnosis| {
        let record = manifest.engine(engine)?;
        let mut text = DiagnosisText::new(engine, symptom, &record.guide.advice);
        if symptom.kind() == SymptomKind::NoReuse {
            let when_off = record.has_prefix_caching_off().then(|| "turn its prefix caching on".to_owned());
            text.advice = when_off.or(record.checkpoint_advice().cloned()).or(text.advice);
        }
        if symptom.kind() == SymptomKind::SlotsBusy {
            text.advice = levels.last().and_then(|level| advice_on_breaks(manifest, *level)).or(text.advice);
        }
        if let [_, .., last] = levels[..] {
            text.evidence = format!("at {}: {}", load_name(&manifest.label(last)), text.evidence);
        }
        Some(DiagnosisText { levels: levels.clone(), ..text })
    };
    diagnoses.iter().filter_map(text).collect()
}

fn name(kind: SymptomKind) -> &'static str {
    match kind {
        SymptomKind::SlotsBusy => "requests wait with all slots busy",
        SymptomKind::KvFull => "the KV cache is full",
        SymptomKind::NoReuse => "long prompts are not reused from the cache",
        SymptomKind::LongPrompts => "a few long prompts make the TTFT tail",
        SymptomKind::IdleGpu => "it is slow on an idle GPU",
        SymptomKind::Slowing => "its speed fell under steady load",
        SymptomKind::ClientLimit => "the client sent requests late",
    }
}

fn in_readings(readings: Readings) -> String {
    format!("in {} of {}", count(readings.count), counted(readings.of, "reading"))
}

fn evidence(symptom: &Symptom) -> String {
    match *symptom {
        Symptom::SlotsBusy { slots, slots_are_stated, most_waiting, readings, .. } => {
            let limit = if slots_are_stated { "all that it has slots for" } else { "and never more" };
            format!(
                "{} ran, {limit}, while up to {} waited, {}",
                figure(slots),
                figure(most_waiting),
                in_readings(readings)
            )
        }
        Symptom::KvFull { pressure, preemptions, failures } => {
            let mut parts = Vec::from_iter(pressure.map(kv_pressure));
            if preemptions > 0 {
                parts.push(counted(preemptions, "preemption"));
            }
            if failures > 0 {
                parts.push(format!("{} failed for it", counted(failures, "request")));
            }
            parts.join("; ")
        }
        Symptom::NoReuse { mean_prompt_tokens, cached_share, ideal_share } => format!(
            "they average {} tokens, and {} came from the cache{}",
            figure(mean_prompt_tokens),
            percent(cached_share),
            ideal_share.map_or(String::new(), |ideal| format!(" where {} could have", percent(ideal)))
        ),
        Symptom::LongPrompts(ref tail) => {
            let explained =
                |share| format!("; {} of the slow requests had such a prompt or waited behind one", percent(share));
            format!(
                "from p50 to p99, TTFT goes from {} to {} and prompts from {} to {} tokens{}",
                tail.ttft_p50,
                tail.ttft_p99,
                figure(tail.prompt_p50),
                figure(tail.prompt_p99),
                tail.explained.map_or(String::new(), explained)
            )
        }
        Symptom::IdleGpu { tokens_per_s, usage } => {
            format!("{} tokens/s a request, with the GPU {} busy", figure(tokens_per_s), percent(usage))
        }
        Symptom::Slowing { first, last, cause } => {
            let cause = match cause {
                Some(SlowdownCause::GpuThrottled) => " and the GPU was throttled".into(),
                Some(SlowdownCause::KvFull) => " and the KV cache was full".into(),
                Some(SlowdownCause::LongerPrompts(first, last)) => {
                    format!(" and prompts grew from {} to {} tokens", figure(first), figure(last))
                }
                None => String::new(),
            };
            let (from, to, load) = (figure(first.tokens_per_s), figure(last.tokens_per_s), figure(last.requests));
            format!("from {from} to {to} tokens/s a request, with {load} at once{cause}")
        }
        Symptom::ClientLimit { send_lag_p99 } => {
            format!("requests went out up to {send_lag_p99} late, at the 99th percentile")
        }
    }
}

fn kv_pressure(pressure: KvPressure) -> String {
    match pressure {
        KvPressure::HighUsage { peak, is_estimated, readings } => {
            let estimated = if is_estimated { "an estimated " } else { "" };
            let (limit, peak) = (percent(KV_FULL), percent(peak.min(1.0)));
            format!("its use was above {limit} {}, up to {estimated}{peak}", in_readings(readings))
        }
        KvPressure::HeldBack { peak, readings } => {
            format!(
                "requests waited {}, with no room for another at up to {} in use",
                in_readings(readings),
                percent(peak)
            )
        }
    }
}

fn advice(symptom: &Symptom, engine_advice: &EngineAdvice) -> Option<String> {
    let key = match symptom {
        Symptom::SlotsBusy { more_slots, .. } => return advice_on_slots(*more_slots, engine_advice.get("slots_busy")),
        Symptom::KvFull { .. } | Symptom::Slowing { cause: Some(SlowdownCause::KvFull), .. } => "kv_full",
        Symptom::NoReuse { .. } => "no_reuse",
        Symptom::LongPrompts(_) => "long_prompts",
        Symptom::IdleGpu { .. } => "idle_gpu",
        Symptom::Slowing { cause: None, .. } => "slowing",
        Symptom::Slowing { cause: Some(SlowdownCause::LongerPrompts(..)), .. } => return None,
        Symptom::Slowing { cause: Some(SlowdownCause::GpuThrottled), .. } => {
            return Some("check the GPU's cooling and its power limit".into());
        }
        Symptom::ClientLimit { .. } => return Some(CLIENT_REMEDY.into()),
    };
    engine_advice.get(key).cloned()
}

/// A queue behind prompts that the client has the engine compute again is no reason for more slots.
fn advice_on_breaks(manifest: &Manifest, level: u32) -> Option<String> {
    let breaks = manifest.level(level)?.recording.as_ref()?.cache_breaks.as_ref()?;
    let share = breaks.lost_tokens() as f64 / breaks.prompt_tokens.max(1) as f64;
    (share >= MIN_BROKEN_SHARE).then(|| {
        format!("mend the client's cache breaks first: they keep the slots busy with {} of the follow-up turns' prompt tokens", percent(share))
    })
}

fn advice_on_slots(effect: SlotsEffect, add_slots: Option<&String>) -> Option<String> {
    let no_help = "lower the load or add capacity; more slots";
    match effect {
        SlotsEffect::Unknown => {
            Some(format!("{}; that helps only if a larger batch adds throughput, which was not measured", add_slots?))
        }
        SlotsEffect::WouldMissTpot => Some(format!("{no_help} would lengthen a TPOT that already misses the SLO")),
        SlotsEffect::PrefillBound(share) => Some(format!(
            "shorten or reuse prompts, or add capacity; prefill takes {} of the time in a slot, and more slots do not \
             speed it up",
            percent(share)
        )),
        SlotsEffect::Gain(smaller, full)
        | SlotsEffect::LittleGain(smaller, full)
        | SlotsEffect::LittleGainSoFar(smaller, full) => {
            let speeds = format!(
                "it decoded {} tokens/s in total with {} running, and {} with {}",
                figure(smaller.tokens_per_s),
                figure(smaller.requests.round()),
                figure(full.tokens_per_s),
                figure(full.requests.round())
            );
            match effect {
                SlotsEffect::Gain(..) => Some(format!("{}; {speeds}", add_slots?)),
                SlotsEffect::LittleGainSoFar(..) => Some(format!(
                    "{}, and measure whether that helps: {speeds}, but a larger batch may use faster kernels",
                    add_slots?
                )),
                _ => Some(format!("{no_help} would add little throughput: {speeds}")),
            }
        }
    }
}
