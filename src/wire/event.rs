//! The JSON of one streamed event, as far as it matters to a measurement. Unknown fields are passed over.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, SeqAccess};
use serde_json::value::RawValue;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event<'a> {
    pub id: Option<IgnoredAny>,
    #[serde(borrow)]
    pub object: Option<Raw<'a>>,
    #[serde(borrow, deserialize_with = "first_item")]
    pub choices: Option<Choice<'a>>,
    pub usage: Option<Usage>,
    #[serde(borrow)]
    pub timings: Option<Timings<'a>>,
    #[serde(borrow)]
    pub metrics: Option<Raw<'a>>,
    pub prompt_progress: Option<IgnoredAny>,
    #[serde(borrow)]
    pub error: Option<Raw<'a>>,
    // llama.cpp's own /completion has no choices.
    #[serde(borrow)]
    pub content: Option<Raw<'a>>,
    #[serde(borrow)]
    pub tokens: Option<Raw<'a>>,
    pub tokens_predicted: Option<Count>,
    #[serde(borrow)]
    pub stop: Option<Raw<'a>>,
    #[serde(borrow)]
    pub stop_type: Option<Raw<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choice<'a> {
    pub index: Option<IgnoredAny>,
    #[serde(borrow)]
    pub text: Option<Raw<'a>>,
    #[serde(borrow)]
    pub delta: Option<Delta<'a>>,
    #[serde(borrow)]
    pub token_ids: Option<Raw<'a>>,
    #[serde(borrow)]
    pub finish_reason: Option<Raw<'a>>,
    pub usage: Option<Usage>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Delta<'a> {
    pub role: Option<IgnoredAny>,
    #[serde(borrow)]
    pub content: Option<Raw<'a>>,
    #[serde(borrow)]
    pub refusal: Option<Raw<'a>>,
    #[serde(borrow)]
    pub reasoning: Option<Raw<'a>>,
    #[serde(borrow)]
    pub reasoning_content: Option<Raw<'a>>,
    #[serde(borrow)]
    pub tool_calls: Option<Raw<'a>>,
    #[serde(borrow)]
    pub function_call: Option<Raw<'a>>,
    #[serde(borrow)]
    pub token_ids: Option<Raw<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub prompt_tokens: Option<Count>,
    pub completion_tokens: Option<Count>,
    pub prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct PromptDetails {
    pub cached_tokens: Option<Count>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Timings<'a> {
    pub cache_n: Option<Count>,
    /// Leaves out `cache_n`.
    pub prompt_n: Option<Count>,
    pub predicted_n: Option<Count>,
    #[serde(borrow)]
    pub prompt_ms: Option<Raw<'a>>,
    #[serde(borrow)]
    pub predicted_ms: Option<Raw<'a>>,
}

/// A count however it is written. Servers put -1 and the like where they have none.
#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub struct Count(f64);

impl Count {
    pub fn get(self) -> Option<u32> {
        (0.0..=f64::from(i32::MAX)).contains(&self.0).then_some(self.0 as u32)
    }
}

/// A value left as its JSON text, since on most events only its being there matters.
#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub struct Raw<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> Raw<'a> {
    pub fn json(self) -> &'a str {
        self.0.get()
    }

    /// None for an empty string, list or object, and for `false`.
    pub fn filled(self) -> Option<Self> {
        let json = self.json();
        let hollow = json.starts_with(['[', '{']) && json[1..json.len() - 1].trim().is_empty();
        (!hollow && json != "\"\"" && json != "false").then_some(self)
    }

    pub fn text(self) -> String {
        serde_json::from_str(self.json()).unwrap_or_else(|_| self.json().to_owned())
    }

    pub fn items(self) -> u32 {
        serde_json::from_str::<Vec<IgnoredAny>>(self.json()).map_or(0, |items| items.len() as u32)
    }

    pub fn number(self) -> Option<f64> {
        self.json().parse().ok()
    }
}

fn first_item<'de: 'a, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Choice<'a>>, D::Error> {
    struct Visitor;
    impl<'de> de::Visitor<'de> for Visitor {
        type Value = Option<Choice<'de>>;
        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list of choices")
        }
        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }
        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let first = items.next_element()?;
            while items.next_element::<IgnoredAny>()?.is_some() {}
            Ok(first)
        }
    }
    deserializer.deserialize_any(Visitor)
}
