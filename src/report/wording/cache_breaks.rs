//! Cache breaks in words, for `record`, `inspect` and a run's report.

use crate::model::{BreakKind, BreakTotal, CacheBreaks, ChangedWords, EngineMisses, PromptSection};
use crate::text::{count, counted, listed};
use crate::time::Nanos;

/// Positions this close together are given as one.
const SAME_POSITION_TOKENS: u32 = 16;

pub const COMPARE: &str = "--set recording.breaks=compare";

/// What changes, where, how often, and what that costs.
pub fn break_sentence(total: &BreakTotal, follow_ups: u64) -> String {
    let mut what = change(total.kind).to_owned();
    what[..1].make_ascii_uppercase();
    if total.kind.section() != PromptSection::Request {
        what += &format!(" {}", place(total));
    }
    let mut text = format!("{what} {}", how_often(total.requests, follow_ups));
    if let Some(ChangedWords { before, after }) = &total.words {
        let which = if has_one_place(total) { "as" } else { "in the first of them" };
        text += &format!(", {which} from “{before}” to “{after}”");
    }
    text += &match total.kind {
        BreakKind::CacheTurnedOff => format!(". Where that is heeded, as by llama.cpp, it costs {}.", cost(total)),
        BreakKind::CacheSaltChanged => format!(". Where that is heeded, as by vLLM, it costs {}.", cost(total)),
        _ => format!(". That costs {}.", cost(total)),
    };
    let later = total.also.iter().map(|(kind, requests)| format!("{} in {}", change(*kind), count(*requests)));
    if !total.also.is_empty() {
        text += &format!(" Further on in those prompts, {}; that would break the cache next.", listed(later));
    }
    text
}

fn change(kind: BreakKind) -> &'static str {
    match kind {
        BreakKind::SystemChanged => "the system prompt changes",
        BreakKind::TemplateOptionsChanged => "an option of the chat template changes the prompt",
        BreakKind::ToolsReordered => "the tools are reordered",
        BreakKind::ToolsChanged => "the tools change",
        BreakKind::ReasoningDropped => "earlier reasoning is dropped from the history",
        BreakKind::HistoryEdited => "the history is edited",
        BreakKind::HistoryCompacted => "the history is compacted",
        BreakKind::TemplateDroppedReasoning => "the chat template drops earlier reasoning from the history",
        BreakKind::TemplateRewroteHistory => "the chat template writes the same history differently",
        BreakKind::CacheTurnedOff => "the request turns the cache off",
        BreakKind::CacheSaltChanged => "the request's `cache_salt` changes",
    }
}

pub fn remedy(kind: BreakKind) -> &'static str {
    match kind {
        BreakKind::SystemChanged => "Move what changes to the end, into the newest message.",
        BreakKind::TemplateOptionsChanged => "Keep `chat_template_kwargs` and `tool_choice` the same within a session.",
        BreakKind::ToolsReordered => "Send the tools, and the keys of their schemas, in a fixed order.",
        BreakKind::ToolsChanged => {
            "Send the same tools on every turn, and say in the newest message which may be used."
        }
        BreakKind::ReasoningDropped => "Send earlier reasoning on every turn, or on none.",
        BreakKind::HistoryEdited => "Leave earlier messages as they were sent, and put what is new at the end.",
        BreakKind::HistoryCompacted => "Each compaction starts the cache anew, so compact seldom, and much at a time.",
        BreakKind::TemplateDroppedReasoning => {
            "Use a template or a template option that keeps earlier reasoning, or send none back."
        }
        BreakKind::TemplateRewroteHistory => "Use a chat template that writes a turn the same whatever follows it.",
        BreakKind::CacheTurnedOff => "Leave out `\"cache_prompt\": false`.",
        BreakKind::CacheSaltChanged => "Keep one `cache_salt` for each user or session.",
    }
}

fn has_one_place(total: &BreakTotal) -> bool {
    total.item.is_some() || total.max_position.saturating_sub(total.min_position) <= SAME_POSITION_TOKENS
}

fn place(total: &BreakTotal) -> String {
    let unit = match total.kind {
        BreakKind::SystemChanged => "line",
        BreakKind::ToolsReordered | BreakKind::ToolsChanged => "tool",
        _ => "message",
    };
    let item = total.item.map_or(String::new(), |item| format!(" ({unit} {})", count(item)));
    let (first, last) = (count(total.min_position), count(total.max_position));
    match total.max_position.saturating_sub(total.min_position) {
        0 if !total.is_estimated => format!("at token {first}{item}"),
        ..=SAME_POSITION_TOKENS => format!("at about token {first}{item}"),
        _ if !has_one_place(total) => format!("in different {unit}s between tokens {first} and {last}"),
        _ => format!("between tokens {first} and {last}{item}"),
    }
}

fn how_often(requests: u64, follow_ups: u64) -> String {
    match requests {
        1 if follow_ups == 1 => "on the only follow-up turn".into(),
        _ if requests == follow_ups => format!("on every one of {}", counted(follow_ups, "follow-up turn")),
        _ => format!("on {} of {}", count(requests), counted(follow_ups, "follow-up turn")),
    }
}

fn cost(total: &BreakTotal) -> String {
    let estimated = if total.is_estimated { "an estimated " } else { "" };
    let tokens = format!("{estimated}{}", counted(total.lost_tokens, "token"));
    let Some(time) = total.lost_ms.map(|ms| Nanos::from_secs(ms / 1e3)) else { return tokens };
    if total.timed_requests == total.requests {
        return format!("{tokens} and {time} of prefill on the recorded engine");
    }
    format!(
        "{tokens}, and {time} of prefill on the recorded engine in the {} timed",
        counted(total.timed_requests, "turn")
    )
}

pub fn no_break_sentence(breaks: &CacheBreaks) -> String {
    format!("The client breaks the cache on none of {}.", counted(breaks.follow_ups, "follow-up turn"))
}

pub fn engine_miss_sentence(misses: EngineMisses) -> String {
    format!(
        "On {} of {}, the recorded engine computed {} again that the client had sent unchanged.",
        count(misses.requests),
        counted(misses.reported_requests, "follow-up turn"),
        counted(misses.tokens, "token")
    )
}
