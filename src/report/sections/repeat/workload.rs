//! The workload file that sends a run's requests again, from the resolved workloads in its manifest.

use serde_json::{Value, json};

use super::toml_text::{self, Keys};
use crate::workload::{Arrival, Conversation, Workload, recording};

/// The keys whose values are files.
const PATH_KEYS: [&str; 2] = ["/recording/path", "/prompts/corpus"];

/// Tables that change a workload by being there, even with no key.
const OPTIONAL_TABLES: [&str; 3] = ["arrival", "conversation", "recording"];

/// Several workloads become the cases of one file. `rename` gives what it has in place of each path.
pub fn file(workloads: &[Value], mut rename: impl FnMut(&str) -> String) -> String {
    let mut cases: Vec<Keys> = Vec::new();
    for workload in workloads {
        let keys = given_keys(workload.clone(), &mut rename);
        if !cases.contains(&keys) {
            cases.push(keys);
        }
    }
    // Only whole tables are shared, since a case's key can remove another from the table that it is merged into.
    let mut shared = cases.first().cloned().unwrap_or_default();
    shared.retain(|name, value| cases.iter().all(|case| case.get(name) == Some(value)));
    for case in &mut cases {
        case.retain(|name, _| !shared.contains_key(name));
    }
    toml_text::file(&shared, "case", if cases.len() > 1 { &cases } else { &[] })
}

/// Those that differ from the defaults.
fn given_keys(mut workload: Value, mut rename: impl FnMut(&str) -> String) -> Keys {
    for key in PATH_KEYS {
        if let Some(Value::String(path)) = workload.pointer_mut(key) {
            *path = rename(path);
        }
    }
    let Value::Object(mut keys) = workload else { return Keys::new() };
    let mut defaults = json!(Workload::default());
    defaults["arrival"] = json!(Arrival::default());
    defaults["conversation"] = json!(Conversation::default());
    defaults["recording"] = json!(recording::Settings::default());
    // A recording's default endpoint depends on what it holds.
    if keys.get("recording").is_some_and(Value::is_object) {
        defaults["endpoint"] = Value::Null;
    }
    keys.retain(|name, value| {
        let (Value::Object(table), Some(default)) = (&mut *value, defaults[name].as_object()) else {
            return !value.is_null() && *value != defaults[name];
        };
        table.retain(|name, value| !value.is_null() && default.get(name) != Some(value));
        !table.is_empty() || OPTIONAL_TABLES.contains(&name.as_str())
    });
    keys
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::{Suite, built_in_names};

    fn resolved(suite: Suite) -> Vec<Value> {
        suite.cases.iter().map(|case| json!(case)).collect()
    }

    #[test]
    fn every_built_in_workload_is_read_back_as_it_was() {
        for name in built_in_names() {
            let original = resolved(Suite::built_in(name, &[]).unwrap());
            let text = file(&original, str::to_owned);
            assert_eq!(resolved(Suite::parse(&text).unwrap()), original, "{name}:\n{text}");
        }
    }
}
