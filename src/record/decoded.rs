//! A copied request and its response, decoded by their protocol.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::cache_options::CacheOptions;
use super::relay::{CopiedExchange, UpstreamEnd};
use crate::model::{Outcome, UnsentPart};
use crate::protocol::{self, Answer, ClientRequest, Output, Protocol, Reported, ResponseDecoder, StreamEnd};
use crate::time::Nanos;
use crate::workload::recording::unsent_options;

pub struct DecodedExchange {
    pub request: ClientRequest,
    pub cache_options: CacheOptions,
    /// What a replay of its text leaves out, besides parts of the prompt.
    pub unsent_options: Vec<UnsentPart>,
    pub outcome: Outcome,
    pub reported: Reported,
    pub answer: Answer,
    /// A later request may name the answer's id in place of its history.
    pub can_be_stored: bool,
    /// The engine's own figure, or else the time to the first streamed token of a request that had the engine to itself.
    pub prefill: Option<Nanos>,
}

impl DecodedExchange {
    /// The error says why the exchange cannot be recorded.
    pub fn new(exchange: &CopiedExchange) -> Result<DecodedExchange, &'static str> {
        let protocol =
            protocol::for_path(&exchange.path).ok_or("only completions, chats, responses and messages are recorded")?;
        if let Some(reason) = exchange.discard_reason {
            return Err(reason);
        }
        let body: Value = serde_json::from_slice(&exchange.request).map_err(|_| "the request is not JSON")?;
        let mut decoded = DecodedExchange {
            request: protocol.decode_request(&body).ok_or("the request has no single prompt")?,
            cache_options: CacheOptions::of(&body),
            unsent_options: body.as_object().map(unsent_options).unwrap_or_default(),
            outcome: Outcome::HttpError,
            reported: Reported::default(),
            answer: Answer::default(),
            can_be_stored: protocol.path().ends_with("/responses") && body["store"] != false,
            prefill: None,
        };
        match (exchange.upstream_end, exchange.status) {
            (Some(UpstreamEnd::Unreachable), _) => decoded.outcome = Outcome::ConnectError,
            (_, Some(300..)) => {}
            (Some(UpstreamEnd::Complete), _) => decoded.read_response(protocol, exchange, StreamEnd::Closed),
            (Some(UpstreamEnd::Broken), _) => {
                decoded.read_response(protocol, exchange, StreamEnd::Broken(String::new()))
            }
            (None, _) => decoded.read_response(protocol, exchange, StreamEnd::Cancelled),
        }
        Ok(decoded)
    }

    /// Whether the engine got through the prompt, and a later turn can continue the answer.
    pub fn has_output(&self) -> bool {
        let has_tokens = self.reported.best_output_tokens() > Some(0) || self.reported.finish_reason.is_some();
        has_tokens && !self.outcome.is_failure()
    }

    fn read_response(&mut self, protocol: &'static dyn Protocol, exchange: &CopiedExchange, end: StreamEnd) {
        let mut first_token = None;
        let mut on_output = |output: Output| _ = first_token.get_or_insert(output.time);
        let mut decoder = ResponseDecoder::new(protocol, true).with_answer();
        let is_json = |body: &&str| serde_json::from_str::<IgnoredAny>(body).is_ok();
        match str::from_utf8(&exchange.response).ok().filter(is_json) {
            Some(body) => decoder.feed_body(Nanos::NEVER, body, &mut on_output),
            None => {
                let mut fed = 0;
                for (length, time) in exchange.undisturbed_chunks.iter().copied() {
                    decoder.feed(time, false, &exchange.response[fed..length], &mut on_output);
                    fed = length;
                }
                decoder.feed(Nanos::NEVER, false, &exchange.response[fed..], &mut on_output);
            }
        }
        let (status, reported) = decoder.finish(Nanos::NEVER, end, &mut on_output);
        let ttft = first_token.filter(|time| *time != Nanos::NEVER).map(|time| time - exchange.start);
        self.outcome = status.outcome;
        self.prefill = reported.prefill.or(ttft);
        self.reported = reported;
        self.answer = decoder.take_answer();
    }
}
