//! How a request ended, and the message in an error response.

use super::json::parse_small;
use crate::model::Outcome;
use crate::secrets::excerpt;

const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct RequestStatus {
    pub outcome: Outcome,
    pub error: Option<String>,
}

impl RequestStatus {
    pub fn new(outcome: Outcome, error: impl AsRef<str>) -> RequestStatus {
        RequestStatus { outcome, error: Some(excerpt(error.as_ref(), MAX_MESSAGE_CHARS)) }
    }

    pub fn http_error(status: u16, body: &str) -> RequestStatus {
        RequestStatus::new(Outcome::HttpError, format!("HTTP {status}: {}", error_message(body)))
    }

    /// For a response with status 200 whose body is not server-sent events.
    pub(super) fn not_a_stream(body: &str) -> RequestStatus {
        let is_error = parse_small(body).is_some_and(|json| !json["error"].is_null() || json["object"] == "error");
        if is_error {
            return RequestStatus::new(Outcome::EngineError, error_message(body));
        }
        RequestStatus::new(Outcome::ProtocolError, format!("the answer is not an event stream: {}", excerpt(body, 200)))
    }
}

/// The message in an error body of any usual shape, followed by the numbers that came with it.
pub fn error_message(body: &str) -> String {
    let Some(json) = parse_small(body) else { return excerpt(body.trim(), 300) };
    let error = [&json["error"], &json["detail"]].into_iter().find(|error| !error.is_null()).unwrap_or(&json);
    let Some(message) = error["message"].as_str().or(error.as_str()) else { return error.to_string() };
    let mut numbers = Vec::new();
    for (name, value) in error.as_object().into_iter().flatten() {
        if value.is_number() && name != "code" {
            numbers.push(format!("{name} = {value}"));
        }
    }
    if numbers.is_empty() { message.to_owned() } else { format!("{message} ({})", numbers.join(", ")) }
}
