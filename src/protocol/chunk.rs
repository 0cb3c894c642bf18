//! The response format that Completions and Chat Completions share, with the extensions of llama.cpp and vLLM. Fields
//! that do not matter to a measurement are ignored.

use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, SeqAccess};
use serde_json::{Value, json};

use super::answer::Answer;
use super::interface::{DraftTokens, OutputText, ResponseUpdate, ServerCounts};
use super::json::{Count, Raw, parse_small};
use super::usage::Usage;
use crate::model::OutputKind;
use crate::time::Nanos;

/// The request fields that limit the output, in order of precedence.
pub const LIMIT_FIELDS: [&str; 2] = ["max_completion_tokens", "max_tokens"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Chunk<'a> {
    id: Option<IgnoredAny>,
    #[serde(borrow)]
    object: Option<Raw<'a>>,
    #[serde(borrow, deserialize_with = "first_item")]
    choices: Option<Choice<'a>>,
    usage: Option<Usage>,
    #[serde(borrow)]
    timings: Option<Timings<'a>>,
    #[serde(borrow)]
    metrics: Option<Raw<'a>>,
    prompt_progress: Option<IgnoredAny>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
    // llama.cpp's own /completion has no choices.
    #[serde(borrow)]
    content: Option<Raw<'a>>,
    #[serde(borrow)]
    tokens: Option<Raw<'a>>,
    tokens_predicted: Option<Count>,
    #[serde(borrow)]
    stop: Option<Raw<'a>>,
    #[serde(borrow)]
    stop_type: Option<Raw<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice<'a> {
    index: Option<IgnoredAny>,
    #[serde(borrow)]
    text: Option<Raw<'a>>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    #[serde(borrow)]
    message: Option<Raw<'a>>,
    #[serde(borrow)]
    token_ids: Option<Raw<'a>>,
    #[serde(borrow)]
    finish_reason: Option<Raw<'a>>,
    usage: Option<Usage>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta<'a> {
    role: Option<IgnoredAny>,
    #[serde(borrow)]
    content: Option<Raw<'a>>,
    #[serde(borrow)]
    refusal: Option<Raw<'a>>,
    #[serde(borrow)]
    reasoning: Option<Raw<'a>>,
    #[serde(borrow)]
    reasoning_content: Option<Raw<'a>>,
    #[serde(borrow)]
    reasoning_text: Option<Raw<'a>>,
    #[serde(borrow)]
    thinking: Option<Raw<'a>>,
    #[serde(borrow)]
    reasoning_details: Option<Raw<'a>>,
    #[serde(borrow)]
    tool_calls: Option<Raw<'a>>,
    #[serde(borrow)]
    function_call: Option<Raw<'a>>,
    #[serde(borrow)]
    token_ids: Option<Raw<'a>>,
}

/// An item of `reasoning_details`, or of a `content` that is a list.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Part<'a> {
    text: Option<Raw<'a>>,
    summary: Option<Raw<'a>>,
    thinking: Option<Raw<'a>>,
}

/// llama.cpp's counts and times.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Timings<'a> {
    cache_n: Option<Count>,
    /// Leaves out `cache_n`.
    prompt_n: Option<Count>,
    predicted_n: Option<Count>,
    /// Both are left out until a token has been drafted.
    draft_n: Option<Count>,
    draft_n_accepted: Option<Count>,
    #[serde(borrow)]
    prompt_ms: Option<Raw<'a>>,
    #[serde(borrow)]
    predicted_ms: Option<Raw<'a>>,
}

pub fn usage_field() -> (String, Value) {
    ("stream_options".to_owned(), json!({"include_usage": true}))
}

pub fn decode_event(json: &str) -> serde_json::Result<ResponseUpdate<'_>> {
    let chunk: Chunk = serde_json::from_str(json)?;
    Ok(chunk.update(json))
}

/// A whole response has the form of a chunk, with `message` in place of `delta`.
pub fn decode_body(json: &str) -> serde_json::Result<ResponseUpdate<'_>> {
    let mut chunk: Chunk = serde_json::from_str(json)?;
    if let Some(choice) = &mut chunk.choices
        && let Some(message) = choice.message
    {
        choice.delta = Some(serde_json::from_str(message.json())?);
    }
    Ok(chunk.update(json))
}

pub fn add_to_answer(chunk: &Value, answer: &mut Answer) {
    let choice = &chunk["choices"][0];
    answer.set_id(&chunk["id"]);
    answer.text.extend(choice["text"].as_str());
    answer.add(choice.get("delta").unwrap_or(&choice["message"]));
}

fn positive(count: Option<Count>) -> Option<u32> {
    count?.get().filter(|count| *count > 0)
}

fn from_millis(ms: Option<f64>) -> Option<Nanos> {
    ms.filter(|ms| *ms >= 0.0).map(|ms| Nanos::from_secs(ms / 1e3))
}

impl Timings<'_> {
    pub fn counts(&self) -> ServerCounts {
        let cached = self.cache_n.and_then(Count::get);
        let input = self.prompt_n.and_then(Count::get).map(|computed| computed + cached.unwrap_or(0));
        let or_zero = |count: Option<Count>| count.and_then(Count::get).unwrap_or(0);
        ServerCounts {
            fallback_input_tokens: input.filter(|input| *input > 0),
            cached_tokens: cached,
            output_tokens: positive(self.predicted_n),
            draft: Some(DraftTokens { drafted: or_zero(self.draft_n), accepted: or_zero(self.draft_n_accepted) }),
            prefill: from_millis(self.prompt_ms.and_then(Raw::number)),
            decode: from_millis(self.predicted_ms.and_then(Raw::number)),
            ..ServerCounts::default()
        }
    }
}

impl<'a> Chunk<'a> {
    fn update(&self, json: &'a str) -> ResponseUpdate<'a> {
        let choice = self.choices.as_ref();
        let delta = choice.and_then(|choice| choice.delta.as_ref());
        let output = self.output();
        let is_error = self.error.and_then(Raw::non_empty).is_some()
            || self.object.is_some_and(|object| object.json() == "\"error\"");
        // llama-swap streams its own status as reasoning, in events without the ids that an engine sends.
        let has_no_ids =
            self.id.is_none() && self.object.is_none() && choice.is_some_and(|choice| choice.index.is_none());
        let token_ids =
            choice.and_then(|choice| choice.token_ids).or(delta.and_then(|delta| delta.token_ids)).or(self.tokens);
        let announces_role = delta.is_some_and(|delta| delta.role.is_some());
        ResponseUpdate {
            error: is_error.then_some(json),
            is_prefill_progress: self.prompt_progress.is_some(),
            is_router_status: has_no_ids && matches!(output, Some((OutputKind::Reasoning, _))),
            output: output.map(|(kind, text)| (kind, OutputText::Json(text))),
            listed_tokens: token_ids.map(Raw::item_count).filter(|count| *count > 0),
            may_hold_tokens: (choice.is_some() || self.content.is_some()) && !announces_role,
            counts: self.counts(),
            finish_reason: self.finish_reason(),
        }
    }

    fn output(&self) -> Option<(OutputKind, Raw<'a>)> {
        let of_kind = |kind, value: Option<Raw<'a>>| Some((kind, value?.non_empty()?));
        let Some(choice) = &self.choices else { return of_kind(OutputKind::Content, self.content) };
        let Some(delta) = &choice.delta else { return of_kind(OutputKind::Content, choice.text) };
        delta
            .content()
            .or_else(|| of_kind(OutputKind::Reasoning, delta.reasoning()))
            .or_else(|| of_kind(OutputKind::ToolCall, delta.tool_calls))
            .or_else(|| of_kind(OutputKind::ToolCall, delta.function_call))
            .or_else(|| of_kind(OutputKind::Content, delta.refusal))
            .or_else(|| of_kind(OutputKind::Content, choice.text))
    }

    /// Where two fields give the same figure, `usage` and `metrics` take precedence over llama.cpp's own fields.
    fn counts(&self) -> ServerCounts {
        let mut counts = self.timings.as_ref().map(Timings::counts).unwrap_or_default();
        counts.output_tokens = counts.output_tokens.or(positive(self.tokens_predicted));
        if let Some(usage) = self.usage.or(self.choices.as_ref().and_then(|choice| choice.usage)) {
            counts.add_usage(usage);
        }
        if let Some(metrics) = self.metrics.and_then(|metrics| parse_small(metrics.json())) {
            counts.queue = from_millis(metrics["queue_time_ms"].as_f64());
            counts.prefill = from_millis(metrics["time_to_first_token_ms"].as_f64()).or(counts.prefill);
            counts.decode = from_millis(metrics["generation_time_ms"].as_f64()).or(counts.decode);
        }
        counts
    }

    fn finish_reason(&self) -> Option<String> {
        if let Some(choice) = &self.choices {
            return Some(choice.finish_reason?.non_empty()?.text());
        }
        if self.stop?.json() != "true" {
            return None;
        }
        let is_at_limit = self.stop_type.is_some_and(|stop_type| stop_type.text() == "limit");
        Some(if is_at_limit { "length" } else { "stop" }.to_owned())
    }
}

impl<'a> Delta<'a> {
    /// Mistral sends a list of parts, in which reasoning is `thinking`.
    fn content(&self) -> Option<(OutputKind, Raw<'a>)> {
        let content = self.content?.non_empty()?;
        let thinking = first_part(content).and_then(|part| part.thinking);
        Some((if thinking.is_some() { OutputKind::Reasoning } else { OutputKind::Content }, content))
    }

    /// An item of `reasoning_details` without text is a signature or an encrypted block, and no token.
    fn reasoning(&self) -> Option<Raw<'a>> {
        let spellings = [self.reasoning_content, self.reasoning, self.reasoning_text, self.thinking];
        spellings.into_iter().flatten().find_map(Raw::non_empty).or_else(|| {
            let part = first_part(self.reasoning_details?)?;
            part.text.or(part.summary)?.non_empty()
        })
    }
}

fn first_part(list: Raw<'_>) -> Option<Part<'_>> {
    if !list.json().starts_with('[') {
        return None;
    }
    first_item(&mut serde_json::Deserializer::from_str(list.json())).ok()?
}

/// Reads the first item without allocating a list.
fn first_item<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    struct Visitor<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
        type Value = Option<T>;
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
    deserializer.deserialize_any(Visitor(PhantomData))
}
