//! The history behind a `previous_response_id`, which the engine has and the request leaves out.

use serde_json::{Value, json};

use crate::protocol::{Answer, ClientPrompt};

pub struct StoredResponse {
    /// Without the instructions, which do not carry over.
    messages: Vec<Value>,
    answer: Value,
}

impl StoredResponse {
    pub fn new(messages: &[Value], answer: &Answer) -> StoredResponse {
        let history = messages.iter().filter(|message| message["role"] != "system");
        StoredResponse { messages: history.cloned().collect(), answer: answer.message() }
    }

    /// The whole prompt as the engine may have made it. vLLM carries over only the text of an answer.
    pub fn whole_prompts(&self, new: &ClientPrompt) -> Vec<ClientPrompt> {
        let ClientPrompt::Chat { messages, template_fields } = new else { return Vec::new() };
        let (system, new) =
            messages.split_at(messages.iter().take_while(|message| message["role"] == "system").count());
        let text = self.answer["content"].as_str().filter(|text| !text.is_empty());
        let only_text = Vec::from_iter(text.map(|text| json!({"role": "assistant", "content": text})));
        let mut answers = vec![vec![self.answer.clone()], only_text];
        answers.dedup();
        let with_answer = |answer: Vec<Value>| ClientPrompt::Chat {
            messages: [system, &self.messages, &answer, new].concat(),
            template_fields: template_fields.clone(),
        };
        answers.into_iter().map(with_answer).collect()
    }
}
