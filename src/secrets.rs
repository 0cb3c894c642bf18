//! Keeps keys out of run folders and off the screen.
//!
//! Whatever reads a key tells this module, and whatever stores or shows foreign text passes it through [`redact`].

use std::sync::{LazyLock, PoisonError, RwLock};

use regex_lite::Regex;

pub const HIDDEN: &str = "[redacted]";

/// A shorter value is hidden only beside its name, since it would match inside ordinary words.
const SHORTEST: usize = 6;

static KNOWN: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Keys that nobody told us of, by what stands before them.
static LABELLED: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"(?:api[_-]?keys?|authorization|secret|password|(?:hf|access|auth|api)[_-]token)";
    let labelled = format!(r#"{name}["']?\s*[=:]\s*(?:\[?["'])?(?:bearer |basic )?|--{name}["']?,? +["']?|bearer "#);
    Regex::new(&format!(r#"(?i)({labelled})[^\s"',\[\]&]+|(://)[^\s/@]+(@)"#)).expect("a fixed pattern")
});

/// Whether a variable, header or flag of this name holds a key.
pub fn is_secret_name(name: &str) -> bool {
    const WORDS: [&str; 11] = [
        "key",
        "keys",
        "apikey",
        "token",
        "secret",
        "password",
        "passwd",
        "auth",
        "authorization",
        "cookie",
        "credentials",
    ];
    let name = name.to_lowercase();
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    WORDS.contains(&last_word) || name.contains("secret")
}

pub fn remember(value: &str) {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    for part in [value].into_iter().chain(value.split([' ', ','])) {
        let is_scheme = part.eq_ignore_ascii_case("bearer");
        if part.len() >= SHORTEST && !is_scheme && !known.iter().any(|secret| secret == part) {
            known.push(part.to_owned());
        }
    }
    known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
}

/// The value of a variable or header as it may be stored.
pub fn redact_named(name: &str, value: &str) -> String {
    if !is_secret_name(name) {
        return redact(value);
    }
    remember(value);
    HIDDEN.to_owned()
}

/// A command line as it may be stored, whether a key follows `--flag`, `--flag=` or `NAME=`.
pub fn redact_command(words: &[String]) -> Vec<String> {
    let mut after_flag = false;
    let redact_word = |word: &String| {
        let is_value = std::mem::take(&mut after_flag) && !word.starts_with("--");
        match word.split_once('=') {
            _ if is_value => redact_named("key", word),
            Some((name, value)) if is_secret_name(name) || name.starts_with("request.headers") => {
                format!("{name}={}", redact_named("key", value.trim_matches(['"', '\''])))
            }
            _ => {
                after_flag = word.starts_with('-') && is_secret_name(word);
                redact(word)
            }
        }
    };
    words.iter().map(redact_word).collect()
}

pub fn redact(text: &str) -> String {
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    let text = known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
    LABELLED.replace_all(&text, format!("${{1}}${{2}}{HIDDEN}${{3}}")).into_owned()
}

/// Redacts every string in `value`, and whatever stands under a secret's name.
pub fn redact_json(value: &mut serde_json::Value) {
    use serde_json::Value;
    match value {
        Value::String(text) => *text = redact(text),
        Value::Array(items) => items.iter_mut().for_each(redact_json),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| match field {
            Value::String(text) => *text = redact_named(name, text),
            other => redact_json(other),
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_in_a_command_are_hidden_there_and_wherever_they_turn_up() {
        let words =
            ["env", "HF_TOKEN=hf_abcdef", "serve", "--api-key", "k1", "--hf-token=zz99zz99", "--max-tokens", "5"];
        let shown = redact_command(&words.map(String::from)).join(" ");
        assert_eq!(shown, "env HF_TOKEN=[redacted] serve --api-key [redacted] --hf-token=[redacted] --max-tokens 5");
        assert_eq!(redact("got zz99zz99!"), "got [redacted]!");
    }

    #[test]
    fn unknown_keys_are_found_by_their_label() {
        assert_eq!(redact("args: {'api_key': ['q7']}"), "args: {'api_key': ['[redacted]']}");
        assert_eq!(redact("Authorization: Bearer q7"), "Authorization: Bearer [redacted]");
        assert_eq!(redact("http://me:q7@host/v1"), "http://[redacted]@host/v1");
        assert_eq!(redact("max_tokens = 5, eos token: 2"), "max_tokens = 5, eos token: 2");
    }
}
