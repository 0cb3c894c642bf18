//! An engine file's `[[tuning]]`: the flags that are worth trying, and what `abreast tune` must know of each.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::matrix::{self, VariedValue};
use crate::error::Result;
use crate::input::Document;
use crate::model::Setting;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tunable {
    /// A flag with its dashes, or an environment variable.
    pub flag: String,
    /// An environment variable that the engine reads in its place.
    pub variable: Option<String>,
    /// Tried where the lineup has no `vary`. As there, `true` gives a flag without a value, and `false` leaves it out.
    #[serde(default)]
    pub values: Vec<VariedValue>,
    /// Further values, as multiples of the number of CPUs that the engine has.
    #[serde(default)]
    pub values_per_cpu: Vec<f64>,
    /// What the engine uses where the flag is not given.
    pub default: Option<VariedValue>,
    /// The simulator's setting that it gives. A flag for `kv_pool` makes it unified, and one for `host_cache_tokens`
    /// is in MiB.
    pub simulates: Option<Setting>,
    /// It is tried only with `--allow-changed-answers`.
    #[serde(default)]
    pub changes_answers: bool,
    /// It is tried only on prompts of real text.
    #[serde(default)]
    pub needs_text: bool,
    /// The bytes that each of its values takes for a number in the KV cache.
    #[serde(default)]
    pub kv_bytes: BTreeMap<String, f64>,
}

pub fn validate(tunables: &[Tunable], document: &Document) -> Result<()> {
    for (position, tunable) in tunables.iter().enumerate() {
        let error_at = |key: &str, message: String| document.error_at(&format!("tuning.{position}.{key}"), message);
        let placeholder = [VariedValue::Present(false)];
        let values = if tunable.values.is_empty() { &placeholder } else { &tunable.values[..] };
        matrix::check(&tunable.flag, values).map_err(|(message, help)| error_at("flag", message).help(help))?;
        if tunables[..position].iter().any(|earlier| earlier.flag == tunable.flag) {
            return Err(error_at("flag", format!("`{}` is listed twice", tunable.flag)).help("remove one of them"));
        }
        if matches!(tunable.simulates, Some(Setting::Replicas | Setting::Routing)) {
            let error = error_at("simulates", "tuning does not simulate this setting".into());
            return Err(error.help("remove `simulates`, so that the flag is measured"));
        }
        if tunable.values_per_cpu.iter().any(|multiple| !(1e-3..1e3).contains(multiple)) {
            return Err(error_at("values_per_cpu", "give multiples above 0, as in [0.5, 1]".into()));
        }
        if tunable.kv_bytes.values().any(|bytes| !(1e-3..1e3).contains(bytes)) {
            return Err(error_at("kv_bytes", "give bytes above 0, as in { f16 = 2 }".into()));
        }
    }
    Ok(())
}
