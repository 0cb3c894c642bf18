//! Tool definitions and calls for a request, from recorded JSON or around generated words.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::vocabulary::escaped;
use crate::protocol::{Item, ToolDefinition};

/// Generated tools are numbered with one digit, so that every name has the same number of tokens.
pub const MAX_GENERATED_TOOLS: usize = 10;

const GENERATED_PARAMETERS: &str = r#"{"type":"object","properties":{"input":{"type":"string"}}}"#;
const NO_PARAMETERS: &str = r#"{"type":"object","properties":{}}"#;

#[derive(Deserialize)]
struct RecordedTool<'a> {
    #[serde(borrow)]
    function: RecordedFunction<'a>,
}

#[derive(Deserialize)]
struct RecordedFunction<'a> {
    name: String,
    description: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct RecordedCall<'a> {
    name: String,
    #[serde(borrow)]
    arguments: &'a RawValue,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", escaped(text))
}

/// `description` is escaped for a JSON string.
pub fn generated_tool(number: usize, description: &str) -> ToolDefinition {
    ToolDefinition {
        name: format!("\"tool_{number}\""),
        description: format!("\"{description}\""),
        parameters: GENERATED_PARAMETERS.to_owned(),
    }
}

/// `salt` is escaped, and goes before the description. JSON that `recording.length_scale` has cut short becomes the
/// description of a generated tool.
pub fn recorded_tool(number: usize, salt: &str, json: &str) -> ToolDefinition {
    let separator = if salt.is_empty() { "" } else { " " };
    let Ok(RecordedTool { function }) = serde_json::from_str(json) else {
        return generated_tool(number, &format!("{salt}{separator}{}", escaped(json)));
    };
    ToolDefinition {
        name: quoted(&function.name),
        description: format!("\"{salt}{separator}{}\"", escaped(&function.description.unwrap_or_default())),
        parameters: function.parameters.map_or(NO_PARAMETERS, RawValue::get).to_owned(),
    }
}

/// `input` is escaped for a JSON string.
pub fn generated_call(call: usize, input: &str) -> Item {
    Item::Call { call, name: "\"tool_0\"".to_owned(), arguments: format!("{{\"input\":\"{input}\"}}") }
}

pub fn recorded_call(call: usize, json: &str) -> Item {
    match serde_json::from_str(json) {
        Ok(RecordedCall { name, arguments }) => {
            Item::Call { call, name: quoted(&name), arguments: arguments.get().to_owned() }
        }
        Err(_) => generated_call(call, &escaped(json)),
    }
}
