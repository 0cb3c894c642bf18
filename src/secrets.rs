//! Keeps keys out of run folders and off the screen.
//!
//! Code that reads a key calls [`remember`]. Code that stores or shows text from outside calls [`redact`].

use std::sync::{LazyLock, PoisonError, RwLock};

use regex_lite::Regex;

use crate::text::clipped;

pub const HIDDEN: &str = "[redacted]";

/// A shorter value is hidden only beside its name, since it would match inside ordinary words.
pub const MIN_SECRET_LENGTH: usize = 6;

static KNOWN_SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Redacting is slow, so only this much past the end of an excerpt is searched for a key that the cut would split.
const MAX_SECRET_LENGTH: usize = 4096;

/// Matches keys that were not remembered: after a name such as `api_key`, with a known issuer's prefix, or as the
/// credentials in a URL.
static SECRET_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"(?:[_-]keys?|apikey|authorization|secret|password|(?:hf|hub|access|auth|api)[_-]token)";
    let assigned = format!(r#"{name}["']?\s*[=:]\s*(?:\[?["'])?(?:bearer |basic )?"#);
    let labelled = format!(r#"{assigned}|--[a-z-]*{name}["']?,? +["']?|bearer |[?&](?:key|token)="#);
    let issued = r"\b(?:hf_|sk-)[a-z0-9_-]{20,}";
    let credentials = r#"(://)[^\s/]+(@)|(^|[\s"'`=])[\w.%-]+:[^\s/"']+(@)"#;
    Regex::new(&format!(r#"(?i)({labelled})[^\s"',\[\]&]+|{credentials}|{issued}"#)).expect("a fixed pattern")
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
    let mut words = name.rsplit(['_', '-', '.']);
    let is_last_word = words.next().is_some_and(|word| WORDS.contains(&word));
    let is_models_token = matches!(words.next(), Some("per" | "eos" | "bos" | "pad"));
    (is_last_word && !is_models_token) || name.contains("secret") || name == "-hft"
}

pub fn remember(value: &str) {
    let mut known = KNOWN_SECRETS.write().unwrap_or_else(PoisonError::into_inner);
    for part in [value].into_iter().chain(value.split([' ', ','])) {
        let is_scheme = part.eq_ignore_ascii_case("bearer");
        if part.len() >= MIN_SECRET_LENGTH && !is_scheme && !known.iter().any(|secret| secret == part) {
            known.push(part.to_owned());
        }
    }
    known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
}

/// Remembers the secrets in the environment, which a launched engine inherits and may log. Short values and paths are
/// skipped, since they are rarely keys.
pub fn remember_environment() {
    for (name, value) in std::env::vars_os() {
        let value = value.to_string_lossy();
        if is_secret_name(&name.to_string_lossy()) && value.len() >= 2 * MIN_SECRET_LENGTH && !value.starts_with('/') {
            remember(&value);
        }
    }
}

/// The value of a variable or header as it may be stored.
pub fn redact_named(name: &str, value: &str) -> String {
    if !is_secret_name(name) {
        return redact(value);
    }
    remember(value);
    HIDDEN.to_owned()
}

/// A command line as it may be stored, whether a key follows `--flag`, `--flag=` or `NAME=`, or stands in a URL.
/// vLLM takes several keys after one flag.
pub fn redact_command(words: &[String]) -> Vec<String> {
    let mut keys_seen = None;
    let redact_word = |word: &String| {
        keys_seen = keys_seen.filter(|seen| !word.starts_with(if *seen == 0 { "--" } else { "-" }));
        match (&mut keys_seen, word.split_once('=')) {
            (Some(seen), _) => {
                *seen += 1;
                redact_named("key", word)
            }
            (_, Some(("--set", setting))) => format!("--set={}", redact_command(&[setting.to_owned()]).concat()),
            (_, Some((name, value))) if is_secret_name(name) || sets_headers(name, value) => {
                format!("{name}={}", redact_named("key", value.trim_matches(['"', '\''])))
            }
            _ => {
                keys_seen = (word.starts_with('-') && is_secret_name(word)).then_some(0);
                redact(word)
            }
        }
    };
    words.iter().map(redact_word).collect()
}

/// Whether a `--set` gives the value of a header, under any spelling of its key, as in a study's
/// `scaling.request.headers.X=…` or in `request={headers={…}}`.
fn sets_headers(key: &str, value: &str) -> bool {
    let (key, value) = (key.to_lowercase(), value.to_lowercase());
    key.contains("request")
        && (key.contains("headers") || (key.trim().ends_with("request") && value.contains("headers")))
}

/// At most `max_chars` characters of text from outside. It is redacted before it is cut, since part of a key would not
/// be recognized.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    clipped(&redact(&clipped(text, max_chars + MAX_SECRET_LENGTH)), max_chars)
}

pub fn redact(text: &str) -> String {
    let known = KNOWN_SECRETS.read().unwrap_or_else(PoisonError::into_inner);
    let text = known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
    SECRET_PATTERN.replace_all(&text, format!("${{1}}${{2}}${{4}}{HIDDEN}${{3}}${{5}}")).into_owned()
}

/// Redacts every string in `value`, and whatever stands under a secret's name. The strings under `identifiers` are
/// read back by abreast, so they stay as they are even if a key happens to be part of one.
pub fn redact_json(value: &mut serde_json::Value, identifiers: &[&str]) {
    use serde_json::Value;
    match value {
        Value::String(text) => *text = redact(text),
        Value::Array(items) => items.iter_mut().for_each(|item| redact_json(item, identifiers)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| match field {
            Value::String(_) if identifiers.contains(&name.as_str()) => {}
            Value::String(text) => *text = redact_named(name, text),
            other => redact_json(other, identifiers),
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
    fn a_command_keeps_all_but_its_keys() {
        let shown = |line: &str| redact_command(&line.split(' ').map(String::from).collect::<Vec<_>>()).join(" ");
        assert_eq!(shown("--api-key k1 k2 -t 1 -hft k3"), "--api-key [redacted] [redacted] -t 1 -hft [redacted]");
        assert_eq!(shown("--engine a=me:pw@box:80?key=k"), "--engine a=[redacted]@box:80?key=[redacted]");
        for setting in
            ["scaling.request.headers.X-Team=t1", "Request.Headers={X='t2'}", "--set=request={headers={X='t3'}}"]
        {
            assert!(shown(setting).ends_with("=[redacted]"), "{setting}");
        }
        let harmless = "--prefill-per-token 0.05ms run org/image:1@sha256:ab";
        assert_eq!(shown(harmless), harmless);
    }

    #[test]
    fn an_excerpt_never_ends_in_half_a_key() {
        remember("cut-through-here");
        assert_eq!(excerpt("sent cut-through-here twice", 16), "sent [redacted] …");
    }

    #[test]
    fn unknown_keys_are_found_by_their_label() {
        assert_eq!(redact("args: {'api_key': ['q7']}"), "args: {'api_key': ['[redacted]']}");
        assert_eq!(redact("Authorization: Bearer q7"), "Authorization: Bearer [redacted]");
        assert_eq!(redact("http://me:q7@host/v1"), "http://[redacted]@host/v1");
        assert_eq!(redact("{ MY_KEY = \"q7\" } hf_aB3dE6gH9jK2mN5pQ8sT"), "{ MY_KEY = \"[redacted]\" } [redacted]");
        assert_eq!(redact("max_tokens = 5, eos token: 2"), "max_tokens = 5, eos token: 2");
    }
}
