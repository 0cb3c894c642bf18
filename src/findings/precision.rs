//! The precision of an engine's weights and KV cache, and the size of its weights.

use std::collections::BTreeMap;

use crate::model::EngineRecord;
use crate::text::without_note;

/// The weights' precision in one spelling, whatever the engine calls it.
pub fn precision(engine: &EngineRecord) -> Option<String> {
    let name = normalize_precision(engine.facts.get("precision")?)?;
    Some(engine.fact("weight_bits").map_or(name.clone(), |bits| format!("{name} {bits}-bit")))
}

/// The same for the KV cache, whose values may have another precision than its keys.
pub fn kv_precision(facts: &BTreeMap<String, String>) -> Option<String> {
    let keys = normalize_precision(facts.get("kv_precision")?)?;
    Some(values_precision(facts).map_or(keys.clone(), |values| format!("K {keys}, V {values}")))
}

/// The precision of the KV cache's values, if it is not that of its keys.
pub fn values_precision(facts: &BTreeMap<String, String>) -> Option<String> {
    let keys = normalize_precision(facts.get("kv_precision")?)?;
    normalize_precision(facts.get("v_precision")?).filter(|values| *values != keys)
}

fn normalize_precision(fact: &str) -> Option<String> {
    let stated = without_note(fact).to_lowercase();
    match stated.as_str() {
        "auto" => None,
        "float32" | "fp32" | "float" => Some("f32".into()),
        "float16" | "fp16" | "half" => Some("f16".into()),
        "bfloat16" => Some("bf16".into()),
        "all f32" => Some("f32".into()),
        // vLLM names the kernel that it chose for the method.
        "awq_marlin" | "auto_awq" => Some("awq".into()),
        "gptq_marlin" | "auto_gptq" => Some("gptq".into()),
        _ => gguf_type(&stated),
    }
}

/// llama.cpp writes q4_k_m as "Q4_K - Medium", and the like. Any other name stays as it is.
fn gguf_type(stated: &str) -> Option<String> {
    if stated.starts_with("(guessed)") || stated.starts_with("unknown") {
        return None;
    }
    let (name, note) = stated.split_once(" - ").unwrap_or((stated, ""));
    Some(match (name, note) {
        ("q2_k", "medium") => "q2_k".into(),
        ("iq3_s mix", _) => "iq3_m".into(),
        ("mxfp4 moe", _) => "mxfp4_moe".into(),
        (_, "small") => format!("{name}_s"),
        (_, "medium") => format!("{name}_m"),
        (_, "large") => format!("{name}_l"),
        _ if note.contains("bpw") => name.into(),
        _ => stated.into(),
    })
}

/// The bytes of weights that an engine reads to generate one token for one user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BytesPerToken {
    pub bytes: f64,
    /// Its checkpoint could not be read, so these are all its weights. A mixture of experts reads fewer.
    pub is_all_weights: bool,
}

pub fn bytes_per_token(engine: &EngineRecord) -> Option<BytesPerToken> {
    let number =
        |fact: &str| engine.fact(fact)?.parse::<f64>().ok().filter(|number| number.is_normal() && *number > 0.0);
    let bytes_of = |parameters: &str| match precision(engine)?.as_str() {
        "f32" => Some(number(parameters)? * 4.0),
        "f16" | "bf16" => Some(number(parameters)? * 2.0),
        _ => None,
    };
    let is_stated = engine.entry.as_ref().is_some_and(|entry| entry.disclosure.contains_key("weight_bytes"));
    if let Some(bytes) = number("active_weight_bytes").or_else(|| bytes_of("active_parameters")).filter(|_| !is_stated)
    {
        return Some(BytesPerToken { bytes, is_all_weights: false });
    }
    let bytes = number("weight_bytes").or_else(|| bytes_of("parameters"))?;
    Some(BytesPerToken { bytes, is_all_weights: true })
}

pub fn parameters(engine: &EngineRecord) -> Option<f64> {
    engine.fact("parameters")?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn engine(facts: &[(&str, &str)]) -> EngineRecord {
        let facts = facts.iter().map(|(fact, value)| ((*fact).to_owned(), (*value).to_owned())).collect();
        EngineRecord { facts, ..EngineRecord::default() }
    }

    #[test]
    fn a_precision_has_one_spelling() {
        for (stated, name) in [
            ("all F32", Some("f32")),
            ("Q4_K - Medium", Some("q4_k_m")),
            ("Q2_K - Medium", Some("q2_k")),
            ("IQ3_S mix - 3.66 bpw", Some("iq3_m")),
            ("IQ4_XS - 4.25 bpw", Some("iq4_xs")),
            ("MXFP4 MoE", Some("mxfp4_moe")),
            ("(guessed) F16", None),
            ("awq_marlin", Some("awq")),
        ] {
            assert_eq!(precision(&engine(&[("precision", stated)])).as_deref(), name);
        }
        let packed = engine(&[("precision", "compressed-tensors"), ("weight_bits", "4")]);
        assert_eq!(precision(&packed).as_deref(), Some("compressed-tensors 4-bit"));
    }

    #[test]
    fn a_token_reads_the_active_weights_at_the_precision_that_they_were_loaded_in() {
        let read =
            |facts: &[(&str, &str)]| bytes_per_token(&engine(facts)).map(|read| (read.bytes, read.is_all_weights));
        let experts = [("parameters", "3000"), ("active_parameters", "300"), ("precision", "float32")];
        assert_eq!(read(&experts), Some((1200.0, false)));
        assert_eq!(read(&[("weight_bytes", "1500"), ("active_weight_bytes", "150")]), Some((150.0, false)));
        assert_eq!(read(&[("weight_bytes", "1500")]), Some((1500.0, true)));
        assert_eq!(read(&[("active_parameters", "300"), ("precision", "fp8")]), None);
    }
}
