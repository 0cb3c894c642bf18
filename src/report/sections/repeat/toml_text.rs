//! Writes JSON values as a TOML file. Each value takes one line, and shows no character that a page would alter.

use std::fmt::Write;

use serde_json::{Map, Value};

use crate::text::printable;

pub type Keys = Map<String, Value>;

/// Plain keys, then a `[table]` for each object, and then a `[[list_name]]` table for each of `list`.
pub fn file(keys: &Keys, list_name: &str, list: &[Keys]) -> String {
    let mut paragraphs = vec![assignments(keys.iter().filter(|(_, value)| !value.is_object())).join("\n")];
    let table = |heading: String, keys: &Keys| [vec![heading], assignments(keys.iter())].concat().join("\n");
    for (name, value) in keys {
        paragraphs.extend(value.as_object().map(|keys| table(format!("[{}]", key(name)), keys)));
    }
    paragraphs.extend(list.iter().map(|keys| table(format!("[[{list_name}]]"), keys)));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs.join("\n\n")
}

/// TOML has no null, so a key without a value is left out.
fn assignments<'a>(keys: impl Iterator<Item = (&'a String, &'a Value)>) -> Vec<String> {
    keys.filter(|(_, value)| !value.is_null())
        .map(|(name, value)| format!("{} = {}", key(name), inline(value)))
        .collect()
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", ")),
        Value::Object(keys) if keys.is_empty() => "{}".into(),
        Value::Object(keys) => format!("{{ {} }}", assignments(keys.iter()).join(", ")),
        other => other.to_string(),
    }
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if is_bare { name.to_owned() } else { quoted(name) }
}

fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            '\n' => quoted += "\\n",
            _ if printable(character.encode_utf8(&mut [0; 4])).starts_with(character) => quoted.push(character),
            _ => _ = write!(quoted, "\\u{:04X}", u32::from(character)),
        }
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_is_read_back_as_it_was() {
        let text = "\"\"\" '\\\n[[engine]]\r\t\u{7f}\u{1b}\u{202e}é";
        let keys = json!({"table": {text: [text, 1e-6, {"a": true}]}, "plain": text});
        let written = file(keys.as_object().unwrap(), "", &[]);
        assert_eq!(crate::text::printable_lines(&written), written);
        assert_eq!(toml::from_str::<Value>(&written).unwrap(), keys);
    }
}
