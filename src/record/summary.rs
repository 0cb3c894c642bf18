//! What `record` says about the traffic: while it passes, and at the end.

use std::collections::BTreeMap;
use std::fmt;

use super::output::say;
use crate::model::{CacheBreaks, FollowUp, Tokens, Unsent};
use crate::report::document::Document;
use crate::report::render::terminal;
use crate::report::screens::cache_breaks::section;
use crate::report::wording::cache_breaks::{break_sentence, engine_miss_sentence, remedy};
use crate::text::{count, counted, percent};

#[derive(Default)]
pub struct RecordingSummary {
    pub rows: u64,
    pub(super) sessions: u64,
    pub(super) failed: u64,
    pub(super) cancelled: u64,
    pub(super) estimated: u64,
    pub(super) token_counts: u64,
    pub(super) unsent: Unsent,
    /// Requests that passed without a row, by reason.
    unrecorded: BTreeMap<String, u64>,
    cache_breaks: CacheBreaks,
    /// Of the requests for which the upstream reported its cached tokens.
    cached_tokens: u64,
    reported_prompt_tokens: u64,
    /// Why the file could not be written.
    pub write_error: Option<String>,
}

impl RecordingSummary {
    pub(super) fn add_unrecorded(&mut self, path: &str, reason: String) {
        let times = self.unrecorded.entry(reason.clone()).or_default();
        *times += 1;
        if *times == 1 {
            say(&format!("warning: a request to {path} passed without being recorded: {reason}"));
        }
    }

    pub(super) fn add_cached(&mut self, cached_tokens: Option<Tokens>, prompt_tokens: Tokens) {
        if let Some(cached) = cached_tokens {
            self.cached_tokens += u64::from(cached.min(prompt_tokens));
            self.reported_prompt_tokens += u64::from(prompt_tokens);
        }
    }

    /// Each kind is announced at once, and again whenever its count has doubled, so that a busy recorder stays readable.
    pub(super) fn add_follow_up(&mut self, follow_up: &FollowUp, prompt_tokens: Tokens) {
        let misses_before = self.cache_breaks.engine_misses.requests;
        self.cache_breaks.add(follow_up, prompt_tokens);
        let breaks = &self.cache_breaks;
        let kind = follow_up.cache_break.as_ref().map(|found| found.kind);
        if let Some(total) = breaks.kinds.iter().find(|total| Some(total.kind) == kind)
            && total.requests.is_power_of_two()
        {
            let advice = if total.requests == 1 { format!(" {}", remedy(total.kind)) } else { String::new() };
            say(&format!("cache break: {}{advice}", break_sentence(total, breaks.follow_ups)));
        }
        let misses = breaks.engine_misses;
        if misses.requests > misses_before && misses.requests.is_power_of_two() {
            say(&format!("engine miss: {}", engine_miss_sentence(misses)));
        }
    }
}

impl fmt::Display for RecordingSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let RecordingSummary { rows, sessions, failed, cancelled, estimated, token_counts, unrecorded, .. } = self;
        match rows {
            0 => writeln!(f, "No request was recorded, so no file is left.")?,
            _ => writeln!(
                f,
                "Recorded {} in {}: {} failed, {} cancelled.",
                counted(*rows, "request"),
                counted(*sessions, "session"),
                count(*failed),
                count(*cancelled)
            )?,
        }
        if self.reported_prompt_tokens > 0 {
            let share = percent(self.cached_tokens as f64 / self.reported_prompt_tokens as f64);
            writeln!(
                f,
                "The upstream had {share} of {} cached.",
                counted(self.reported_prompt_tokens, "prompt token")
            )?;
        } else if *rows > 0 {
            writeln!(f, "The upstream did not say how much it had cached.")?;
        }
        if *rows > 1 && self.cache_breaks.follow_ups == 0 {
            writeln!(f, "No request continues another's messages, so no cache breaks were sought.")?;
            writeln!(f, "They are not sought in completions, or in one message that grows.")?;
        }
        if *estimated > 0 {
            let why = "the upstream gave no count or no tokenizer; `estimated` names the fields";
            writeln!(f, "{} with estimates: {why}.", counted(*estimated, "row"))?;
        }
        if *token_counts > 0 {
            writeln!(f, "{} to count tokens passed. Such a call computes no prompt.", counted(*token_counts, "call"))?;
        }
        for sentence in self.unsent.sentences() {
            writeln!(f, "In a replay, {sentence}.")?;
        }
        for (reason, times) in unrecorded {
            writeln!(f, "{} passed without being recorded: {reason}.", counted(*times, "request"))?;
        }
        f.write_str(&terminal::render(&Document::new("", vec![section(&self.cache_breaks)])))
    }
}
