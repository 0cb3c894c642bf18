//! The prompt of a logged request, in any protocol, as segments.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::json::{Object, field};
use crate::model::{ContentId, Tokens, UnsentPart, mix};
use crate::workload::chat_form::{ENCRYPTED_REASONING, chat_tool, from_responses, push_message, system_text};
use crate::workload::{Role, Segment, TextSource, total_tokens};

/// Each turn repeats all earlier messages, so the text that is sent grows with the square of this.
pub const MAX_MESSAGES: usize = 2000;

/// A larger `n` is counted as this, since each answer takes an entry.
const MAX_ANSWERS: u64 = 1024;

/// Prompts that are given as token ids share their prefixes in blocks of this size.
const ID_BLOCK_TOKENS: usize = 16;

#[derive(Debug, Default)]
pub struct RequestPrompt {
    pub segments: Vec<Segment>,
    /// One entry for each part that the segments leave out.
    pub unsent: Vec<UnsentPart>,
}

/// The prompt in a request body of Completions, Chat Completions, Responses or Messages.
pub fn request_prompt(body: &Object) -> Result<RequestPrompt, String> {
    let mut prompt = prompt_of_body(body)?;
    prompt.unsent.extend(unsent_options(body));
    Ok(prompt)
}

/// What a replay of its text leaves out of a request's other fields.
pub fn unsent_options(body: &Object) -> Vec<UnsentPart> {
    let answers = field(body, "n").and_then(Value::as_u64).unwrap_or(1).clamp(1, MAX_ANSWERS);
    let mut unsent = vec![UnsentPart::FurtherAnswer; answers as usize - 1];
    let is_cache_off = field(body, "cache_prompt").is_some_and(|value| value == false);
    unsent.extend((is_cache_off || field(body, "cache_salt").is_some()).then_some(UnsentPart::CacheOption));
    unsent
}

fn prompt_of_body(body: &Object) -> Result<RequestPrompt, String> {
    let tools = field(body, "tools").or_else(|| field(body, "functions"));
    if let Some(list) = field(body, "messages") {
        return Ok(chat_prompt(list, tools)?.with_system(field(body, "system").unwrap_or(&Value::Null)));
    }
    if let Some(form) = from_responses(body) {
        let mut prompt = chat_prompt(&form.messages.into(), tools)?;
        if field(body, "previous_response_id").or_else(|| field(body, "conversation")).is_some() {
            prompt.unsent.push(UnsentPart::StoredHistory);
        }
        return Ok(prompt);
    }
    completion_prompt(field(body, "prompt").ok_or("it has no `messages`, `input` or `prompt`")?)
}

/// A list of OpenAI, Anthropic or ShareGPT messages without the empty ones, and the definitions of their tools.
pub fn chat_prompt(messages: &Value, tools: Option<&Value>) -> Result<RequestPrompt, String> {
    RequestPrompt::default().with_chat(messages, tools)
}

fn completion_prompt(prompt: &Value) -> Result<RequestPrompt, String> {
    let mut read = RequestPrompt::default();
    match prompt.as_array().map(Vec::as_slice) {
        Some([only @ Value::Array(_)]) => return completion_prompt(only),
        Some([Value::Array(_), ..]) => return Err("it holds several prompts".into()),
        Some(ids @ [Value::Number(_), ..]) => read.add_token_ids(ids)?,
        _ => {
            let text = read.text_of(prompt)?;
            read.segments.push(Segment::text(text, Role::User));
        }
    }
    Ok(read)
}

/// What a replay leaves out of a request that is in the form of Chat Completions.
pub fn unsent_parts(messages: &[Value], tools: Option<&Value>) -> Vec<UnsentPart> {
    let parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
    let hosted = tools.and_then(Value::as_array).into_iter().flatten().filter(|tool| !tool["function"].is_object());
    let other_parts = parts.filter(|part| part_text(part).is_none());
    other_parts.map(unsent_part).chain(hosted.map(|_| UnsentPart::HostedTool)).collect()
}

impl RequestPrompt {
    /// With the `system` that the Messages API has beside its messages.
    pub fn with_system(mut self, system: &Value) -> RequestPrompt {
        let text = system_text(system);
        if !text.trim().is_empty() {
            self.segments.insert(0, Segment::text(text, Role::System));
        }
        self
    }

    /// Removes what the assistant says after the last question, and returns its length.
    pub fn take_answer(&mut self) -> Option<Tokens> {
        let last_question = self.segments.iter().rposition(|segment| segment.role.plain() != Role::Assistant)?;
        let answer = self.segments.split_off(last_question + 1);
        (!answer.is_empty()).then(|| total_tokens(&answer))
    }

    fn with_chat(mut self, messages: &Value, tools: Option<&Value>) -> Result<RequestPrompt, String> {
        let messages = messages.as_array().ok_or("the messages are not a list")?;
        if messages.len() > MAX_MESSAGES {
            return Err("it is past the limit of 2,000 messages".into());
        }
        for message in messages {
            // A message whose content is a string is in chat form already, and need not be copied.
            let mut translated = Cow::Borrowed(std::slice::from_ref(message));
            if message["content"].is_array() {
                translated = Cow::Owned(Vec::new());
                push_message(translated.to_mut(), message);
            }
            for message in translated.iter() {
                self.add_message(message.as_object().ok_or("a message is not an object")?)?;
            }
        }
        self.add_tools(tools.and_then(Value::as_array).map_or(&[], Vec::as_slice));
        Ok(self)
    }

    fn add_message(&mut self, message: &Object) -> Result<(), String> {
        let either = |first, second| field(message, first).or_else(|| field(message, second));
        let is_at_start = self.segments.iter().all(|segment| segment.role == Role::System);
        let role = match either("role", "from").and_then(Value::as_str).map(str::to_lowercase).as_deref() {
            Some("system" | "developer") if is_at_start => Role::System,
            Some("assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model") => Role::Assistant,
            Some("tool" | "function") => Role::ToolResult,
            Some(_) => Role::User,
            None => return Err("a message has no role".into()),
        };
        let text = either("content", "value").map(|content| self.text_of(content)).transpose()?.unwrap_or_default();
        if role == Role::Assistant {
            let reasoning = either("reasoning_content", "reasoning").and_then(Value::as_str).unwrap_or_default();
            self.add_text(reasoning.to_owned(), Role::Reasoning);
        }
        // An empty result still answers its call.
        match role {
            Role::ToolResult => self.segments.push(Segment::text(text, role)),
            _ => self.add_text(text, role),
        }
        let calls = field(message, "tool_calls").and_then(Value::as_array).into_iter().flatten();
        for call in calls.map(|call| call.get("function").unwrap_or(call)).chain(field(message, "function_call")) {
            self.add_call(call);
        }
        Ok(())
    }

    fn add_text(&mut self, text: String, role: Role) {
        if !text.trim().is_empty() {
            self.segments.push(Segment::text(text, role));
        }
    }

    /// Messages takes only an object as arguments, so anything else is put into one.
    fn add_call(&mut self, function: &Value) {
        let given = function.get("arguments").unwrap_or(&function["args"]);
        let parsed = given.as_str().and_then(|text| serde_json::from_str(text).ok());
        let arguments = match parsed.unwrap_or_else(|| given.clone()) {
            object @ Value::Object(_) => object,
            Value::Null => json!({}),
            other => json!({"input": other}),
        };
        let call = json!({"name": function["name"], "arguments": arguments});
        self.segments.push(Segment::text(call.to_string(), Role::ToolCall));
    }

    /// The definitions go after the system prompt, where most chat templates write them.
    fn add_tools(&mut self, tools: &[Value]) {
        let mut definitions = Vec::new();
        for tool in tools.iter().map(chat_tool) {
            if tool["function"].is_object() {
                let definition = json!({"type": "function", "function": tool["function"]});
                definitions.push(Segment::text(definition.to_string(), Role::Tools));
            } else {
                self.unsent.push(UnsentPart::HostedTool);
            }
        }
        let position = self.segments.iter().take_while(|segment| segment.role == Role::System).count();
        self.segments.splice(position..position, definitions);
    }

    /// Ids are of one model's tokenizer, so generated words stand in for them.
    fn add_token_ids(&mut self, ids: &[Value]) -> Result<(), String> {
        let ids: Option<Vec<u64>> = ids.iter().map(Value::as_u64).collect();
        let mut content = ContentId(0);
        for block in ids.ok_or("a token id is not a whole number")?.chunks(ID_BLOCK_TOKENS) {
            content = ContentId::new(content.0, block.iter().fold(0, |hash, id| mix(hash, *id)));
            let tokens = block.len() as Tokens;
            self.segments.push(Segment { content, tokens, role: Role::User, source: TextSource::Block });
        }
        self.unsent.push(UnsentPart::TokenIds);
        Ok(())
    }

    /// The text of a string or of a list of parts. The other parts are counted as unsent.
    fn text_of(&mut self, content: &Value) -> Result<String, String> {
        let parts = match content {
            Value::String(text) => return Ok(text.clone()),
            Value::Array(parts) => parts,
            _ => return Err("a message's content is not text".into()),
        };
        let mut texts = Vec::new();
        for part in parts {
            match part_text(part) {
                Some(text) => texts.push(text),
                None => self.unsent.push(unsent_part(part)),
            }
        }
        Ok(texts.join("\n"))
    }
}

fn part_text(part: &Value) -> Option<&str> {
    part.as_str().or(part["text"].as_str()).or(part["refusal"].as_str())
}

/// What a part of a message in chat form is, if it is not text.
fn unsent_part(part: &Value) -> UnsentPart {
    match part["type"].as_str().unwrap_or_default() {
        ENCRYPTED_REASONING => UnsentPart::EncryptedReasoning,
        "item_reference" | "compaction" => UnsentPart::StoredHistory,
        name if name.ends_with("_call") || name.ends_with("_tool_use") || name.ends_with("_tool_result") => {
            UnsentPart::HostedTool
        }
        name if name.contains("image") => UnsentPart::Image,
        name if name.contains("audio") => UnsentPart::Audio,
        name if name.contains("video") => UnsentPart::Video,
        name if name.contains("file") || name == "document" => UnsentPart::File,
        _ => UnsentPart::Other,
    }
}
