//! What a model's layers keep of the tokens before the current one.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// Every layer keeps every token.
    Full,
    /// Some layers keep only the latest tokens.
    SlidingWindow,
    /// Some layers keep one state for all tokens, as Mamba and linear attention do.
    Recurrent,
}

impl Attention {
    /// As the fact `attention` has it.
    pub fn name(self) -> &'static str {
        match self {
            Attention::Full => "full",
            Attention::SlidingWindow => "sliding window",
            Attention::Recurrent => "recurrent",
        }
    }

    pub fn from_facts(facts: &BTreeMap<String, String>) -> Option<Attention> {
        let stated = crate::text::without_note(facts.get("attention")?).replace(['-', '_'], " ");
        let all = [Attention::Full, Attention::SlidingWindow, Attention::Recurrent];
        all.into_iter().find(|attention| attention.name().eq_ignore_ascii_case(&stated))
    }
}
