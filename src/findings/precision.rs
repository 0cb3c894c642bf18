//! The precision of an engine's weights and KV cache, and the size of its weights.

use std::collections::BTreeMap;

use crate::model::EngineRecord;

/// The weights' precision in one spelling, whatever the engine calls it.
pub fn precision(engine: &EngineRecord) -> Option<String> {
    normalize_precision(engine.facts.get("precision")?)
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
    let stated = fact.split(" (").next()?.to_lowercase();
    match stated.as_str() {
        "auto" => None,
        "float32" | "fp32" | "float" => Some("f32".into()),
        "float16" | "fp16" | "half" => Some("f16".into()),
        "bfloat16" => Some("bf16".into()),
        _ => Some(stated),
    }
}

pub fn weight_bytes(engine: &EngineRecord) -> Option<f64> {
    let number =
        |fact: &str| engine.fact(fact)?.parse::<f64>().ok().filter(|number| number.is_normal() && *number > 0.0);
    number("weight_bytes").or_else(|| match precision(engine)?.as_str() {
        "f32" => Some(number("parameters")? * 4.0),
        "f16" | "bf16" => Some(number("parameters")? * 2.0),
        _ => None,
    })
}

pub fn parameters(engine: &EngineRecord) -> Option<f64> {
    engine.fact("parameters")?.parse().ok()
}
