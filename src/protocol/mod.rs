//! The HTTP APIs that abreast speaks, one file each. Replay, the preflight and `record` all use them through the traits
//! in `interface`. Nothing here depends on an engine's kind.

mod answer;
mod chat;
mod chunk;
mod completions;
mod decoder;
mod interface;
mod json;
mod messages;
mod outgoing;
mod repeats;
mod responses;
mod status;
mod usage;

pub use answer::Answer;
pub use decoder::{Output, Reported, ResponseDecoder, StreamEnd};
pub use interface::{ClientPrompt, ClientRequest, Protocol, Replayable};
pub use json::content_text;
pub use outgoing::{Item, LimitField, OutgoingRequest, PromptPosition, ToolDefinition};
pub use status::{RequestStatus, error_message};

use crate::workload::Endpoint;

/// Every protocol. The first whose path matches is used, so `/chat/completions` comes before `/completions`.
const PROTOCOLS: &[&dyn Protocol] =
    &[&chat::Chat, &completions::Completions, &responses::Responses, &messages::Messages];

/// The protocol of a request that a client sent to `path`, under any prefix.
pub fn for_path(path: &str) -> Option<&'static dyn Protocol> {
    let path = path.trim_end_matches('/');
    PROTOCOLS.iter().copied().find(|protocol| path.ends_with(protocol.path().trim_start_matches("/v1")))
}

/// The protocol that a workload's `endpoint` names.
pub fn for_endpoint(endpoint: Endpoint) -> &'static dyn Replayable {
    match endpoint {
        Endpoint::Completions => &completions::Completions,
        Endpoint::Chat => &chat::Chat,
        Endpoint::Responses => &responses::Responses,
        Endpoint::Messages => &messages::Messages,
    }
}

#[cfg(test)]
mod tests;
