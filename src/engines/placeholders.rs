//! The `{name}` placeholders in an engine file's launch command.

pub const PLACEHOLDERS: [&str; 13] = [
    "abreast",
    "model",
    "alias",
    "port",
    "slots",
    "http_threads",
    "context_tokens",
    "kv_tokens",
    "pool_tokens",
    "block_tokens",
    "kv_blocks",
    "if_unified",
    "if_fixed_messages",
];

pub fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    let names = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names.filter(|name| !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c == '_'))
}

/// None if a placeholder in `text` has no value.
pub fn fill(text: &str, value: &impl Fn(&str) -> Option<String>) -> Option<String> {
    placeholders(text)
        .try_fold(text.to_owned(), |text, name| Some(text.replacen(&format!("{{{name}}}"), &value(name)?, 1)))
}
