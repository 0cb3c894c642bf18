//! The `usage` object of a response, in the spellings of the usual hosts.

use serde::Deserialize;

use super::json::{Count, Raw};
use crate::model::Tokens;

/// `input` includes `cached`, and `output` includes `reasoning`, however the host counts them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub input: Option<Tokens>,
    pub cached: Option<Tokens>,
    pub output: Option<Tokens>,
    pub reasoning: Option<Tokens>,
}

/// Only OpenAI's own fields have types, so that a host's other use of a name fails no request.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Fields<'a> {
    prompt_tokens: Option<Count>,
    completion_tokens: Option<Count>,
    total_tokens: Option<Raw<'a>>,
    prompt_tokens_details: Option<Details<'a>>,
    completion_tokens_details: Option<Details<'a>>,
    // The Responses API, and Anthropic's.
    input_tokens: Option<Raw<'a>>,
    output_tokens: Option<Raw<'a>>,
    input_tokens_details: Option<Details<'a>>,
    output_tokens_details: Option<Details<'a>>,
    // Anthropic's, which gateways pass on.
    cache_read_input_tokens: Option<Raw<'a>>,
    cache_creation_input_tokens: Option<Raw<'a>>,
    /// DeepSeek's.
    prompt_cache_hit_tokens: Option<Raw<'a>>,
    cached_tokens: Option<Raw<'a>>,
    num_cached_tokens: Option<Raw<'a>>,
    reasoning_tokens: Option<Raw<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Details<'a> {
    cached_tokens: Option<Raw<'a>>,
    reasoning_tokens: Option<Raw<'a>>,
}

impl<'de> Deserialize<'de> for Usage {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Usage, D::Error> {
        Fields::deserialize(deserializer).map(|fields| fields.usage())
    }
}

/// A gateway may write 0 under one name beside the host's count under another.
fn largest<const N: usize>(spellings: [Option<Raw>; N]) -> Option<Tokens> {
    spellings.into_iter().flatten().filter_map(Raw::count).max()
}

impl Fields<'_> {
    fn usage(&self) -> Usage {
        let cached = largest([
            self.prompt_tokens_details.and_then(|details| details.cached_tokens),
            self.input_tokens_details.and_then(|details| details.cached_tokens),
            self.cache_read_input_tokens,
            self.prompt_cache_hit_tokens,
            self.cached_tokens,
            self.num_cached_tokens,
        ]);
        let mut reasoning = largest([
            self.completion_tokens_details.and_then(|details| details.reasoning_tokens),
            self.output_tokens_details.and_then(|details| details.reasoning_tokens),
            self.reasoning_tokens,
        ]);
        let input = self.input();
        let mut output = self.completion_tokens.and_then(Count::get).or(self.output_tokens.and_then(Raw::count));
        // Some hosts count reasoning in the total and not in the output, with or without a count of its own.
        let total = self.total_tokens.and_then(Raw::count);
        if let (Some(total), Some(input @ 1..), Some(answer)) = (total, input, output) {
            let rest = total.saturating_sub(input.saturating_add(answer));
            let is_reasoning = reasoning.map_or(self.anthropic_cache_tokens() == 0, |tokens| tokens == rest);
            if rest > 0 && is_reasoning {
                reasoning = Some(rest);
                output = Some(answer + rest);
            }
        }
        Usage { input, cached, output, reasoning }
    }

    /// Anthropic's `input_tokens` leaves out what was read from the cache or written to it. A gateway that only renames
    /// it gives a `prompt_tokens` that is too small to hold those.
    fn input(&self) -> Option<Tokens> {
        let in_cache = self.anthropic_cache_tokens();
        match self.prompt_tokens.and_then(Count::get) {
            Some(prompt) if prompt >= in_cache => Some(prompt),
            uncached => Some(uncached.or(self.input_tokens.and_then(Raw::count))?.saturating_add(in_cache)),
        }
    }

    fn anthropic_cache_tokens(&self) -> Tokens {
        let count = |field: Option<Raw>| field.and_then(Raw::count).unwrap_or(0);
        count(self.cache_read_input_tokens) + count(self.cache_creation_input_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::Usage;

    fn read(fields: &str) -> Usage {
        serde_json::from_str(&format!("{{{fields}}}")).unwrap()
    }

    #[test]
    fn every_spelling_of_cached_tokens_gives_32_of_40() {
        for fields in [
            r#""prompt_tokens":40,"prompt_tokens_details":{"cached_tokens":32}"#,
            r#""prompt_tokens":40,"prompt_cache_hit_tokens":32,"prompt_cache_miss_tokens":8"#,
            r#""prompt_tokens":40,"cached_tokens":32"#,
            r#""prompt_tokens":40,"num_cached_tokens":32"#,
            r#""prompt_tokens":40,"cache_read_input_tokens":32,"prompt_tokens_details":{"cached_tokens":0}"#,
            r#""prompt_tokens":3,"cache_read_input_tokens":32,"cache_creation_input_tokens":5"#,
            r#""input_tokens":8,"cache_read_input_tokens":32"#,
            r#""input_tokens":40,"input_tokens_details":{"cached_tokens":32}"#,
        ] {
            assert_eq!((read(fields).input, read(fields).cached), (Some(40), Some(32)), "{fields}");
        }
    }

    #[test]
    fn every_way_to_count_reasoning_gives_30_of_37() {
        for fields in [
            r#""completion_tokens":37,"total_tokens":77,"completion_tokens_details":{"reasoning_tokens":30}"#,
            r#""completion_tokens":37,"reasoning_tokens":30"#,
            r#""output_tokens":37,"output_tokens_details":{"reasoning_tokens":30}"#,
            r#""completion_tokens":7,"total_tokens":77,"completion_tokens_details":{"reasoning_tokens":30}"#,
            r#""completion_tokens":7,"total_tokens":77"#,
        ] {
            let usage = read(&format!(r#""prompt_tokens":40,{fields}"#));
            assert_eq!((usage.output, usage.reasoning), (Some(37), Some(30)), "{fields}");
        }
    }

    #[test]
    fn a_total_with_cache_tokens_in_it_and_a_field_that_is_no_count_add_nothing() {
        let usage = read(r#""prompt_tokens":40,"completion_tokens":7,"total_tokens":77,"cache_read_input_tokens":30"#);
        assert_eq!((usage.output, usage.reasoning), (Some(7), None));
        let usage = read(r#""prompt_tokens":40,"cached_tokens":{"a":1},"reasoning_tokens":-1,"total_tokens":"many""#);
        assert_eq!(usage, Usage { input: Some(40), cached: None, output: None, reasoning: None });
    }
}
