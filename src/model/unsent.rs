//! What recorded requests hold that a replay cannot send.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::counted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnsentPart {
    Image,
    Audio,
    Video,
    File,
    EncryptedReasoning,
    /// The definition, call or result of a tool that the host runs, such as a web search.
    HostedTool,
    /// Earlier turns that the server kept, and that the request only refers to.
    StoredHistory,
    TokenIds,
    /// An answer after the first, which `n` asks for.
    FurtherAnswer,
    /// `"cache_prompt": false`, or a `cache_salt`.
    CacheOption,
    #[serde(other)]
    Other,
}

impl UnsentPart {
    /// Whether the server's count of the prompt may include it.
    pub fn is_in_prompt(&self) -> bool {
        !matches!(self, UnsentPart::FurtherAnswer | UnsentPart::CacheOption)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unsent(pub BTreeMap<UnsentPart, UnsentCount>);

/// A part that later turns repeat counts in each of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnsentCount {
    pub parts: u64,
    pub requests: u64,
}

impl Unsent {
    pub fn add_request(&mut self, parts: &[UnsentPart]) {
        let mut sorted = parts.to_vec();
        sorted.sort_unstable();
        for same in sorted.chunk_by(|a, b| a == b) {
            let count = self.0.entry(same[0]).or_default();
            count.parts += same.len() as u64;
            count.requests += 1;
        }
    }

    pub fn parts(&self) -> u64 {
        self.0.values().map(|count| count.parts).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(part, count)| {
            let parts = |noun| counted(count.parts, noun);
            let what = match part {
                UnsentPart::Image => parts("image"),
                UnsentPart::Audio => parts("audio clip"),
                UnsentPart::Video => parts("video"),
                UnsentPart::File => parts("file"),
                UnsentPart::EncryptedReasoning => parts("block") + " of encrypted reasoning",
                UnsentPart::HostedTool => parts("part") + " of tools that the host runs",
                UnsentPart::Other => parts("part") + " of an unknown type",
                UnsentPart::StoredHistory => "the earlier turns that the server stored".to_owned(),
                UnsentPart::TokenIds => "the token ids".to_owned(),
                UnsentPart::FurtherAnswer => parts("further answer") + " that `n` asks for",
                UnsentPart::CacheOption => "the `cache_prompt` or `cache_salt`".to_owned(),
            };
            let instead = match part {
                UnsentPart::TokenIds => ", so as many generated words stand in",
                UnsentPart::FurtherAnswer => ", so each gets one answer, of the output tokens that the engine reported",
                UnsentPart::CacheOption => ", so an engine may reuse more than the client allowed",
                _ => "",
            };
            format!("{what} in {} cannot be sent{instead}", counted(count.requests, "request"))
        })
    }
}
