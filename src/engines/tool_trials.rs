//! Finds, by trial requests, whether an engine takes tools and earlier reasoning, and how many tokens they add.

use serde_json::Value;

use super::identity::RATE_LIMIT_HELP;
use super::preflight::{TRIAL_TOOL_WORDS, TrialFailure, is_about_the_body, planned_tokens};
use super::template::ToolTokens;
use super::{Identity, RequestEncoder};
use crate::error::{Error, Result};
use crate::model::{RequestChange, Tokens};
use crate::plan::Demand;
use crate::workload::Role;

impl Identity {
    /// Sets how `encoder` sends tools. Where the engine refuses them, or its chat template would drop them, they go as
    /// the text of ordinary messages, so that the prompt keeps its length. `given_choice` is the workload's own.
    pub(super) fn try_tools(
        &self,
        encoder: &mut RequestEncoder,
        demand: &Demand,
        given_choice: Option<&Value>,
    ) -> Result<Option<RequestChange>> {
        // With `none` an answer is plain text, which needs no tool parser. Some engines then leave the tools out.
        let choices = match given_choice {
            Some(given) => vec![Some(given.clone())],
            None => vec![Some(encoder.protocol.no_tool_choice()), None],
        };
        let mut change = RequestChange::ToolsRefused;
        for choice in choices {
            let mut candidate = encoder.clone();
            candidate.tool_choice = choice;
            candidate.template.tools = Some(ToolTokens::default());
            match self.tool_tokens(&candidate, demand) {
                Ok(Some(tokens)) => {
                    candidate.template.tools = Some(tokens);
                    *encoder = candidate;
                    return Ok(None);
                }
                Ok(None) => change = RequestChange::ToolsNotRendered,
                Err(failure) if is_about_the_body(&failure) && given_choice.is_none() => {}
                Err(failure) => return Err(trial_error("tools", failure)),
            }
        }
        Ok(Some(change))
    }

    /// What the template adds, from the counts of trials that each have one part more. None if a part added less than
    /// its own words, which shows that the template leaves them out.
    fn tool_tokens(
        &self,
        encoder: &RequestEncoder,
        demand: &Demand,
    ) -> std::result::Result<Option<ToolTokens>, TrialFailure> {
        let system: &[Role] = if demand.has_system_prompts { &[Role::System] } else { &[] };
        // An engine that gives no count is believed.
        let excess = |tools: usize, rounds: usize| {
            let rounds = [Role::ToolCall, Role::ToolResult].repeat(rounds);
            let roles = [system, &[Role::Tools].repeat(tools), &[Role::User], &rounds].concat();
            let planned = planned_tokens(encoder, &roles);
            let counted = self.trial(encoder, &roles)?.input_tokens.unwrap_or(planned);
            Ok(i64::from(counted) - i64::from(planned))
        };
        let one_tool = excess(1, 0)?;
        let further_tool = excess(2, 0)? - one_tool;
        let (first_round, later_round) = if demand.has_tool_calls {
            let one_round = excess(1, 1)?;
            (one_round - one_tool, excess(1, 2)? - one_round)
        } else {
            (0, 0)
        };
        // A few tokens less may come from a tokenizer that could not be asked.
        let is_dropped = |added: i64| added < -i64::from(TRIAL_TOOL_WORDS / 8);
        if [further_tool, first_round, later_round].into_iter().any(is_dropped) {
            return Ok(None);
        }
        let tokens = |added: i64| added.clamp(0, 100_000) as Tokens;
        Ok(Some(ToolTokens {
            first_tool: tokens(one_tool),
            further_tool: tokens(further_tool),
            first_round: tokens(first_round),
            later_round: tokens(later_round),
        }))
    }

    /// Earlier reasoning is sent as such, and the chat template decides what it keeps. Some hosts take only their own.
    pub(super) fn try_reasoning(&self, encoder: &mut RequestEncoder, demand: &Demand) -> Result<Option<RequestChange>> {
        let roles: &[Role] = if demand.has_tool_calls {
            &[Role::Tools, Role::User, Role::Reasoning, Role::ToolCall, Role::ToolResult]
        } else {
            &[Role::User, Role::Reasoning, Role::Assistant, Role::User]
        };
        encoder.sends_reasoning = true;
        match self.trial(encoder, roles) {
            Ok(_) => Ok(None),
            Err(failure) if is_about_the_body(&failure) => {
                encoder.sends_reasoning = false;
                Ok(Some(RequestChange::ReasoningRefused))
            }
            Err(failure) => Err(trial_error("earlier reasoning", failure)),
        }
    }
}

fn trial_error(what: &str, (status, result): TrialFailure) -> Error {
    let help = match status {
        Some(429) => RATE_LIMIT_HELP,
        Some(400 | 422 | 500) => "check request.body.tool_choice; without it, tools need no parser in the engine",
        _ => "its log may say more",
    };
    Error::engine(format!("a trial request with {what} failed: {}", result.error.unwrap_or_default())).help(help)
}
