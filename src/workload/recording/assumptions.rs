//! What a reader had to assume about a row, because the file does not say it.

use crate::model::Tokens;
use crate::text::{count, counted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Assumption {
    DefaultOutput(Tokens),
    OutputFromLimit,
    OutputFromText,
    InputFromText,
    InputFromCount,
    PartialText,
    UnusableText,
    SurplusHashes { hashes: usize, blocks: Tokens },
    DeltaTurn,
    WholeTurn,
    SubagentTimesFromTrace,
    SubagentTimesFromSpawn,
    CachedAddedToInput,
    ReasoningAddedToOutput,
    ArrivalFromPreviousLine,
    ArrivalFromAnswer,
    ArrivalFromConversation,
    PromptExtendsPrevious,
    PrefixFromCachedTokens,
    PromptChanged { read: Tokens, stored: Tokens },
    SessionFromTrace,
    SessionFromText,
    InnermostSpan,
    RepeatedCall,
    Pages(Tokens),
    HistoryRewound,
    NotGenerated,
    FirstEngineOnly,
    TokenTimesAreDurations,
    TokenTimesOutOfOrder,
}

impl Assumption {
    /// Whether a count of the answer's tokens makes it needless.
    pub fn is_of_output(self) -> bool {
        use Assumption::*;
        matches!(self, DefaultOutput(_) | OutputFromLimit | OutputFromText | ReasoningAddedToOutput)
    }

    /// Whether a count of the prompt's tokens replaces it.
    pub fn is_of_input(self) -> bool {
        use Assumption::*;
        matches!(self, InputFromText | InputFromCount | PartialText | CachedAddedToInput)
    }

    /// `line` is that of the first of the requests, which this value is from.
    pub fn sentence(self, requests: u64, line: u64) -> String {
        let statement = match self {
            Assumption::DefaultOutput(tokens) => &format!(
                "no answer length is given, so it is {} tokens; recording.columns.output names a column that has it",
                count(tokens)
            ),
            Assumption::OutputFromLimit => "the answer is as long as the request's token limit",
            Assumption::OutputFromText => "the answer's length is estimated from its text, at 4 bytes a token",
            Assumption::InputFromText => "the prompt's length is estimated from its text, at 4 bytes a token",
            Assumption::InputFromCount => {
                "the prompt's text is sent as logged, and its length is the logged one; an engine's own count will differ"
            }
            Assumption::PartialText => {
                "the logged text is far shorter than the logged length, so unique words after it make up the rest"
            }
            Assumption::UnusableText => {
                "the logged text cannot be the prompt that was sent, so words of the logged length take its place"
            }
            Assumption::SurplusHashes { hashes, blocks } => &format!(
                "the length is right, and hashes past it are ignored, as on line {line}, with {} hashes where {} fit",
                count(hashes),
                count(blocks)
            ),
            Assumption::DeltaTurn => {
                "a later row holds only its new turn, and is sent after its session's earlier prompts and answers; \
                 recording.turns=whole sends it alone"
            }
            Assumption::WholeTurn => {
                "a later row holds its whole prompt, history included; recording.turns=delta puts its session's earlier \
                 turns before it"
            }
            Assumption::SubagentTimesFromTrace => "a sub-agent's `t` counts from the start of the trace",
            Assumption::SubagentTimesFromSpawn => "a sub-agent's `t` counts from its own start",
            Assumption::CachedAddedToInput => "the input count leaves out cache reads and writes, so they are added",
            Assumption::ReasoningAddedToOutput => "the output count leaves out reasoning, so it is added",
            Assumption::ArrivalFromPreviousLine => {
                "a request arrived when the message or tool result before it was logged"
            }
            Assumption::ArrivalFromAnswer => {
                "a request arrived at the time of its answer, the only time that is logged"
            }
            Assumption::ArrivalFromConversation => {
                "a later turn has its conversation's time, and follows the turn before it without a pause"
            }
            Assumption::PromptExtendsPrevious => "the prompt starts with the whole of its agent's previous prompt",
            Assumption::PrefixFromCachedTokens => "the prompt shares as many tokens with an earlier one as were cached",
            Assumption::PromptChanged { read, stored } => &format!(
                "the agent changed its prompt where less came from the cache than had just been stored, as on line \
                 {line}, with {} of {} tokens; `abreast record` names what changes",
                count(read),
                count(stored)
            ),
            Assumption::SessionFromTrace => "no session is named, so each trace is one",
            Assumption::SessionFromText => "no session id comes twice at the start, so the text decides the sessions",
            Assumption::InnermostSpan => "the span around a call's is the same call, and is not counted again",
            Assumption::RepeatedCall => "a call that is logged again with the same id and start is not counted again",
            Assumption::Pages(pages) => {
                &format!("the export has {} pages, and only those that were given are read", count(pages))
            }
            Assumption::HistoryRewound => "a call that goes back to an earlier answer starts with that answer's prompt",
            Assumption::NotGenerated => {
                "a call that generates no text, such as an embedding, or that a gateway's cache answered, is not sent"
            }
            Assumption::FirstEngineOnly => "of the exported run, only the first engine's measured requests are taken",
            Assumption::TokenTimesAreDurations => {
                "the times of the first and last token count from the request's arrival"
            }
            Assumption::TokenTimesOutOfOrder => {
                &format!("token times that are out of order or unreadable are ignored, as on line {line}")
            }
        };
        format!("{statement} ({})", counted(requests, "request"))
    }
}
