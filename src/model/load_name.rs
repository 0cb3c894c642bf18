//! What a level's load is called.

/// The label of a recording's own pace.
pub const AS_RECORDED: &str = "as recorded";

/// A level's label, in words that can follow "at".
pub fn load_name(label: &str) -> &str {
    if label == AS_RECORDED { "the recorded load" } else { label }
}
