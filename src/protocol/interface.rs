//! What a protocol implements, and the protocol-neutral types that it translates from and to.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::answer::Answer;
use super::json::Raw;
use super::outgoing::{OutgoingRequest, PromptPosition};
use super::usage::Usage;
use crate::model::{OutputKind, Tokens};
use crate::time::Nanos;
use crate::workload::chat_form::ChatForm;

/// Fields besides the messages that a chat template writes into the prompt.
const TEMPLATE_FIELDS: [&str; 6] =
    ["tools", "tool_choice", "documents", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"];

/// An API whose requests and responses abreast can read. That is all that `record` needs.
pub trait Protocol: Sync {
    /// Such as `/v1/completions`.
    fn path(&self) -> &'static str;

    /// Reads the body of a request that a client sent. None unless it has exactly one prompt.
    fn decode_request(&self, body: &Value) -> Option<ClientRequest>;

    /// Reads the data of one server-sent event. A replay calls this for every token, so for an event that holds only a
    /// token it must not allocate.
    fn decode_event<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>>;

    /// Reads a response that was not streamed.
    fn decode_body<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>>;

    /// Adds what an event, or a response that was not streamed, says of the answer. A replay does not call this.
    fn add_to_answer(&self, event: &Value, answer: &mut Answer);
}

/// A protocol in which abreast can also send requests.
pub trait Replayable: Protocol {
    /// Whether a prompt is a list of messages, to which the engine applies its chat template.
    fn takes_messages(&self) -> bool;

    /// Fields that every request should have, such as the one that asks for token counts. A host may refuse them.
    fn usual_fields(&self) -> Vec<(String, Value)>;

    /// The `tool_choice` with which the model sees its tools and calls none.
    fn no_tool_choice(&self) -> Value {
        "none".into()
    }

    /// Appends the token limit and the prompt to `body`, which holds an unclosed JSON object with the other fields, and
    /// closes the object.
    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> PromptPosition;
}

/// A request that a client sent.
#[derive(Debug, PartialEq)]
pub struct ClientRequest {
    /// Empty if it names none.
    pub model: String,
    pub prompt: ClientPrompt,
    pub max_tokens: Option<Tokens>,
    /// The response that it continues. The server has the turns up to that one, and `prompt` only the later ones.
    pub previous_response_id: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum ClientPrompt {
    Ids(Vec<u64>),
    Text(String),
    /// In the form of Chat Completions, which is what engines' tokenizers take.
    Chat {
        messages: Vec<Value>,
        template_fields: Map<String, Value>,
    },
}

impl ClientRequest {
    /// The token limit is the first of `limit_fields` that `body` has.
    pub fn new(body: &Value, prompt: ClientPrompt, limit_fields: &[&str]) -> ClientRequest {
        let limit = limit_fields.iter().find_map(|field| body[field].as_u64());
        ClientRequest {
            model: body["model"].as_str().unwrap_or_default().to_owned(),
            prompt,
            max_tokens: limit.and_then(|limit| limit.try_into().ok()),
            previous_response_id: None,
        }
    }
}

impl ClientPrompt {
    /// `messages`, with the other fields of `body` that a chat template uses.
    pub fn chat(messages: Vec<Value>, body: &Value) -> ClientPrompt {
        let given = TEMPLATE_FIELDS.into_iter().filter(|name| !body[name].is_null());
        let template_fields = given.map(|name| (name.to_owned(), body[name].clone())).collect();
        ClientPrompt::Chat { messages, template_fields }
    }

    /// For a `body` of another protocol, whose messages, tools and `tool_choice` have been translated.
    pub fn translated(form: ChatForm, tool_choice: Value, body: &Value) -> ClientPrompt {
        let arguments = &body["chat_template_kwargs"];
        let fields = json!({"tools": form.tools, "tool_choice": tool_choice, "chat_template_kwargs": arguments});
        ClientPrompt::chat(form.messages, &fields)
    }
}

/// What one streamed event, or one whole response, says. The default says nothing.
#[derive(Default)]
pub struct ResponseUpdate<'a> {
    /// The JSON of an error that ends the response.
    pub error: Option<&'a str>,
    /// It reports the progress of prefill, so the request has left the engine's queue.
    pub is_prefill_progress: bool,
    /// It looks like a router's message that the model is loading.
    pub is_router_status: bool,
    pub output: Option<(OutputKind, OutputText<'a>)>,
    /// The number of token ids that it lists, if it lists any.
    pub listed_tokens: Option<Tokens>,
    /// An event of this type can stand for tokens without any text, such as part of a character.
    pub may_hold_tokens: bool,
    pub counts: ServerCounts,
    /// In the words of Chat Completions, such as `stop` and `length`.
    pub finish_reason: Option<String>,
}

pub enum OutputText<'a> {
    /// Decoded only if the text is kept.
    Json(Raw<'a>),
    Decoded(String),
}

impl OutputText<'_> {
    pub fn decode(self) -> String {
        match self {
            OutputText::Json(json) => json.text(),
            OutputText::Decoded(text) => text,
        }
    }
}

/// What speculative decoding guessed for a request, and how much of that the model kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftTokens {
    pub drafted: Tokens,
    pub accepted: Tokens,
}

/// The server's own counts and times for the request so far.
#[derive(Default)]
pub struct ServerCounts {
    pub input_tokens: Option<Tokens>,
    /// Used only if no earlier event has given a count of input tokens.
    pub fallback_input_tokens: Option<Tokens>,
    pub cached_tokens: Option<Tokens>,
    pub output_tokens: Option<Tokens>,
    /// A part of `output_tokens`.
    pub reasoning_tokens: Option<Tokens>,
    pub draft: Option<DraftTokens>,
    pub queue: Option<Nanos>,
    pub prefill: Option<Nanos>,
    pub decode: Option<Nanos>,
}

impl ServerCounts {
    /// Takes the counts of a `usage` object. Some servers send zeros where they have no counts, and those are ignored.
    pub fn add_usage(&mut self, usage: Usage) {
        let input = usage.input.filter(|tokens| *tokens > 0);
        let output = usage.output.filter(|tokens| *tokens > 0);
        if input.is_some() || output.is_some() {
            self.input_tokens = input.or(self.input_tokens);
            self.cached_tokens = usage.cached.or(self.cached_tokens);
            self.output_tokens = output.or(self.output_tokens);
            self.reasoning_tokens = usage.reasoning;
        }
    }
}
