//! Which environment variables of a launched engine are settings. Any other may hold a secret, so only its name is stored.

use std::collections::BTreeMap;
use std::path::Path;

use super::kind::Kind;
use crate::model::EngineRecord;
use crate::secrets::{self, HIDDEN};

/// Settings of the libraries that engines share, and those that put probes into an engine.
const GENERAL_SETTINGS: &[&str] = &[
    "OMP_*",
    "GOMP_*",
    "KMP_*",
    "MKL_*",
    "OPENBLAS_*",
    "NCCL_*",
    "GLOO_SOCKET_IFNAME",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCHINDUCTOR_*",
    "TOKENIZERS_PARALLELISM",
    "HF_HUB_OFFLINE",
    "PYTHONPATH",
    "PYTHONNOUSERSITE",
    "PYTHONDONTWRITEBYTECODE",
    "LD_PRELOAD",
    "LD_LIBRARY_PATH",
    "ABREAST_PROBE_*",
];

/// A name with one of these words is not a setting, even if it starts like one.
const CREDENTIAL_WORDS: &str = "AUTH BEARER CERT COOKIE CRED CREDS CREDENTIAL CREDENTIALS DSN JWT KEYS PAT PW PWD SIG \
    SIGNATURE URI URL WEBHOOK";

/// The same for a word that ends in one of these, such as `ACCESSTOKEN`.
const CREDENTIAL_ENDINGS: [&str; 7] = ["KEY", "PASS", "PASSPHRASE", "PASSWD", "PASSWORD", "SECRET", "TOKEN"];

/// The variables that are settings for one kind of engine, beside the general ones.
pub struct KnownSettings {
    /// Names, and prefixes that end in `*`.
    pub patterns: Vec<String>,
}

impl KnownSettings {
    /// Those that the engine file lists, and those that it sets itself.
    pub fn of(kind: &Kind) -> KnownSettings {
        let names = kind.launch.iter().flat_map(|launch| launch.env_settings.iter().chain(launch.env.keys()));
        KnownSettings { patterns: names.cloned().collect() }
    }

    pub fn includes(&self, name: &str) -> bool {
        let matches = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix) && !names_a_credential(name),
            None => name == pattern && !secrets::is_secret_name(name),
        };
        GENERAL_SETTINGS.iter().copied().chain(self.patterns.iter().map(String::as_str)).any(matches)
    }

    /// The variables as they may be stored.
    pub fn redact_env(&self, env: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let stored = |name: &str, value: &str| if self.includes(name) { secrets::redact(value) } else { HIDDEN.into() };
        env.iter().map(|(name, value)| (name.clone(), stored(name, value))).collect()
    }

    /// The command as it may be stored. A wrapper such as `env` or `docker run -e` takes variables as words.
    pub fn redact_command(&self, words: &[String]) -> Vec<String> {
        let stored = |word: String| match assignment(&word) {
            Some((name, value)) if !self.includes(name) => format!("{}{HIDDEN}", &word[..word.len() - value.len()]),
            _ => word,
        };
        secrets::redact_command(words).into_iter().map(stored).collect()
    }

    /// The values that are not stored, for hiding them in the engine's log too.
    pub fn hidden_values(&self, env: &BTreeMap<String, String>, words: &[String]) -> HiddenValues {
        let mut values = Vec::new();
        for (name, value) in given_variables(env, words).filter(|(name, _)| !self.includes(name)) {
            // A short value would match inside ordinary words, and a log is hard to use without its paths.
            let is_path = value.starts_with('/') && Path::new(value).exists() && !names_a_credential(name);
            if value.len() >= secrets::MIN_SECRET_LENGTH && !is_path && value != HIDDEN {
                values.extend(value.lines().filter(|line| line.len() >= secrets::MIN_SECRET_LENGTH).map(str::to_owned));
            }
        }
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        HiddenValues(values)
    }
}

/// The longest first, since one may be part of another.
pub struct HiddenValues(Vec<String>);

impl HiddenValues {
    pub fn redact(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, value| text.replace(value, HIDDEN))
    }
}

/// Each name and value that a launch is given, in its environment or as a word of its command.
pub fn given_variables<'a>(
    env: &'a BTreeMap<String, String>,
    words: &'a [String],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let in_words = words.iter().filter_map(|word| assignment(word));
    env.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(in_words)
}

pub fn names_a_credential(name: &str) -> bool {
    let is_credential = |word: &str| {
        CREDENTIAL_WORDS.split(' ').any(|known| known == word)
            || CREDENTIAL_ENDINGS.iter().any(|end| word.ends_with(end))
    };
    secrets::is_secret_name(name) || name.to_uppercase().split('_').any(is_credential)
}

/// The name and the value in `NAME=value` or `--env=NAME=value`.
fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.strip_prefix("--env=").unwrap_or(word).split_once('=')?;
    let is_variable = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    is_variable.then_some((name, value))
}

impl EngineRecord {
    /// Redacts the variables that an older version stored although they are not settings, also where `notes` quote the
    /// engine's log.
    pub fn redact_variables(&mut self, notes: &mut [String]) {
        let settings = match &self.env_settings {
            Some(patterns) => KnownSettings { patterns: patterns.clone() },
            None => KnownSettings::of(&Kind::built_in(&self.kind).and_then(Result::ok).unwrap_or_default()),
        };
        for launch in &mut self.launches {
            let hidden = settings.hidden_values(&launch.env, &launch.command);
            for text in self.died.iter_mut().chain(notes.iter_mut()) {
                *text = hidden.redact(text);
            }
            launch.env = settings.redact_env(&launch.env);
            launch.command = settings.redact_command(&launch.command);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_the_variables_of_other_engines_are_not_settings() {
        let vllm = KnownSettings::of(&Kind::built_in("vllm").unwrap().unwrap());
        let names = ["VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS", "VLLM_API_KEY", "VLLM_DB_PASS", "LLAMA_ARG_BATCH"];
        assert_eq!(names.map(|name| vllm.includes(name)), [true, true, false, false, false]);
        for name in ["VLLM_ACCESSTOKEN", "VLLM_BEARER", "VLLM_JWT", "VLLM_CREDS", "VLLM_PAT", "VLLM_WEBHOOK"] {
            assert!(!vllm.includes(name), "{name}");
        }
    }
}
