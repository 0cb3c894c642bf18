//! The cells of a row that describe its prompt: messages with their tools, text, or the hashes of its blocks.

use serde_json::Value;

use super::assumptions::Assumption;
use super::bodies::{self, DEFAULT_OUTPUT, RequestPrompt};
use super::cells::CellValue;
use super::logged_text;
use super::row::{Detail, KnownPrompt};
use crate::model::{Format, Reading, Tokens};
use crate::workload::{Role, Segment, total_tokens};

pub struct PromptCells<'a> {
    pub messages: Option<CellValue<'a>>,
    pub tools: Option<CellValue<'a>>,
    pub system: Option<CellValue<'a>>,
    pub text: Option<CellValue<'a>>,
    pub hashes: Option<CellValue<'a>>,
    pub reading: Reading,
}

impl PromptCells<'_> {
    /// Sets the prompt, and the lengths that follow from its text. The names are those of the columns, for errors.
    pub fn read(
        &self,
        [text_name, hashes_name]: [&str; 2],
        detail: &mut Detail,
        input: &mut Option<Tokens>,
        output: &mut Option<Tokens>,
    ) -> Result<(), String> {
        let Some(mut prompt) = self.text(text_name)? else {
            return self.add_hashes(hashes_name, detail, *input);
        };
        if output.is_none() {
            let answer = prompt.take_answer();
            detail
                .assumed
                .push(answer.map_or(Assumption::DefaultOutput(DEFAULT_OUTPUT), |_| Assumption::OutputFromText));
            *output = answer.or(Some(DEFAULT_OUTPUT));
        }
        detail.unsent = prompt.unsent;
        *input = Some(match *input {
            // `record` stores each request as it was sent, with the engine's own counts.
            Some(tokens) if self.reading.format == Format::Abreast => {
                logged_text::set_total_tokens(&mut prompt.segments, tokens);
                let tokens = total_tokens(&prompt.segments);
                detail.prompt = KnownPrompt::Segments(prompt.segments.into());
                tokens
            }
            logged => logged_text::set_prompt(detail, prompt.segments, logged),
        });
        Ok(())
    }

    fn text(&self, name: &str) -> Result<Option<RequestPrompt>, String> {
        let tools = self.tools.and_then(CellValue::json);
        let plain =
            |text: String| RequestPrompt { segments: vec![Segment::text(text, Role::User)], unsent: Vec::new() };
        let prompt = match (self.messages.and_then(CellValue::json), self.text) {
            (Some(messages), _) => {
                let system = match self.system {
                    Some(CellValue::Text(text)) => text.into(),
                    Some(CellValue::Json(blocks)) => blocks.clone(),
                    _ => Value::Null,
                };
                bodies::chat_prompt(&messages, tools.as_deref())?.with_system(&system)
            }
            (_, Some(CellValue::Json(messages @ Value::Array(_)))) if messages[0].is_object() => {
                bodies::chat_prompt(messages, tools.as_deref())?
            }
            (_, Some(CellValue::Json(ids @ Value::Array(_)))) => {
                bodies::request_prompt(&[("prompt".to_owned(), ids.clone())].into_iter().collect())?
            }
            (_, Some(CellValue::Json(_))) => return Err(format!("`{name}` is not text")),
            (_, Some(CellValue::Text(text))) => plain(text.to_owned()),
            (_, Some(CellValue::Undecodable(bytes))) => plain(String::from_utf8_lossy(bytes).into_owned()),
            (None, None) => return Ok(None),
        };
        Ok(Some(prompt))
    }

    fn add_hashes(&self, name: &str, detail: &mut Detail, input: Option<Tokens>) -> Result<(), String> {
        let Some(hashes) = self.hashes else { return Ok(()) };
        let ids = hashes.ids().ok_or_else(|| format!("`{name}` is not a list of ids"))?;
        let block_tokens = self.reading.block_tokens.unwrap_or(1);
        let blocks = input.unwrap_or(0).div_ceil(block_tokens.max(1));
        if blocks > 0 && ids.len() > blocks as usize {
            detail.assumed.push(Assumption::SurplusHashes { hashes: ids.len(), blocks });
        }
        detail.prompt = KnownPrompt::Hashes { scope: 0, ids: ids.into(), block_tokens };
        Ok(())
    }
}
