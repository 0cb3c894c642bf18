//! A copied request and its response, decoded by their protocol.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::relay::{CopiedExchange, UpstreamEnd};
use crate::model::{Outcome, OutputKind};
use crate::protocol::{self, ClientRequest, Output, Protocol, Reported, ResponseDecoder, StreamEnd};
use crate::time::Nanos;

pub struct DecodedExchange {
    pub request: ClientRequest,
    pub outcome: Outcome,
    pub reported: Reported,
    /// The answer's text, without reasoning and tool calls.
    pub answer: String,
}

impl DecodedExchange {
    /// The error says why the exchange cannot be recorded.
    pub fn new(exchange: &CopiedExchange) -> Result<DecodedExchange, &'static str> {
        let protocol =
            protocol::for_path(&exchange.path).ok_or("only completions, chats and responses are recorded")?;
        if let Some(reason) = exchange.discard_reason {
            return Err(reason);
        }
        let body: Value = serde_json::from_slice(&exchange.request).map_err(|_| "the request is not JSON")?;
        let request = protocol.decode_request(&body).ok_or("the request has no single prompt")?;
        let mut answer = String::new();
        let (outcome, reported) = decode_response(protocol, exchange, &mut answer);
        Ok(DecodedExchange { request, outcome, reported, answer })
    }
}

fn decode_response(
    protocol: &'static dyn Protocol,
    exchange: &CopiedExchange,
    answer: &mut String,
) -> (Outcome, Reported) {
    let end = match (exchange.upstream_end, exchange.status) {
        (Some(UpstreamEnd::Unreachable), _) => return (Outcome::ConnectError, Reported::default()),
        (_, Some(300..)) => return (Outcome::HttpError, Reported::default()),
        (Some(UpstreamEnd::Complete), _) => StreamEnd::Closed,
        (Some(UpstreamEnd::Broken), _) => StreamEnd::Broken(String::new()),
        (None, _) => StreamEnd::Cancelled,
    };
    let mut on_output = |output: Output| {
        if output.kind == OutputKind::Content {
            answer.extend(output.text);
        }
    };
    let mut decoder = ResponseDecoder::new(protocol, true);
    let is_json = |body: &&str| serde_json::from_str::<IgnoredAny>(body).is_ok();
    match str::from_utf8(&exchange.response).ok().filter(is_json) {
        Some(body) => decoder.feed_body(Nanos::ZERO, body, &mut on_output),
        None => decoder.feed(Nanos::ZERO, false, &exchange.response, &mut on_output),
    }
    let (status, reported) = decoder.finish(Nanos::ZERO, end, &mut on_output);
    (status.outcome, reported)
}
