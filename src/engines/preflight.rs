//! The preflight: sends trial requests, and refuses a workload that cannot work on an engine.

use std::io::Read;

use super::http::{Reply, read_reply, retry_rate_limited, root_cause};
use super::identity::RATE_LIMIT_HELP;
use super::layout::PromptForm;
use super::{Identity, LiveAnswers, RequestEncoder};
use crate::error::{Error, Result};
use crate::model::{ContentId, Outcome, Tokens, Trial};
use crate::plan::Demand;
use crate::plan::Request;
use crate::protocol::{RequestStatus, ResponseDecoder, StreamEnd};
use crate::text::count;
use crate::time::{monotonic, unix};
use crate::workload::recording::Breaks;
use crate::workload::{Role, Segment, Workload};

/// The most that a preflight request asks for.
/// Some hosts refuse a limit below 16.
pub(super) const TRIAL_OUTPUT: Tokens = 16;
const TRIAL_WORDS: Tokens = 16;
/// More than any template puts around a tool's definition, call or result.
pub(super) const TRIAL_TOOL_WORDS: Tokens = 64;

/// A failed trial request, with its HTTP status if that was not 200.
pub(super) type TrialFailure = (Option<u16>, RequestStatus);

pub(super) fn is_about_the_body((status, result): &TrialFailure) -> bool {
    matches!(status, Some(400 | 422 | 500)) || result.outcome == Outcome::EngineError
}

impl Identity {
    /// Corrects the template by what the engine counted: a tokenizer's answer may leave out a start token, or there
    /// may be no tokenizer to ask.
    pub(super) fn calibrate(&self, encoder: &mut RequestEncoder, single: &Trial, demand: &Demand) -> Result<()> {
        let Some(counted) = single.input_tokens else { return Ok(()) };
        let corrected = |gap: Tokens, counted: Tokens, planned: Tokens| {
            gap.saturating_add(counted).saturating_sub(planned).min(100_000)
        };
        let planned = planned_tokens(encoder, &[Role::User]);
        encoder.template.before_user = corrected(encoder.template.before_user, counted, planned);
        let chats = [
            // Tools that cannot be sent as such go into a system message.
            (demand.has_system_prompts || demand.has_tools, &[Role::System, Role::User][..]),
            (demand.has_conversations, &[Role::User, Role::Assistant, Role::User]),
        ];
        for (is_needed, roles) in chats {
            if !is_needed || encoder.form != PromptForm::Chat {
                continue;
            }
            let trial = self.trial(encoder, roles).map_err(|(status, result)| {
                let template_help = "its chat template may not allow one; try endpoint = \"completions\"";
                Error::engine(format!(
                    "it refused a chat with a {} message: {}",
                    roles[roles.len() - 2].name(),
                    result.error.unwrap_or_default()
                ))
                .help(if status == Some(429) { RATE_LIMIT_HELP } else { template_help })
            })?;
            let planned = planned_tokens(encoder, roles);
            let gap = if roles[0] == Role::System {
                &mut encoder.template.before_system
            } else {
                &mut encoder.template.assistant_to_user
            };
            *gap = corrected(*gap, trial.input_tokens.unwrap_or(planned), planned);
        }
        Ok(())
    }

    /// Sends one request that shares no prefix with any other, and discards its answer.
    pub fn discard_request(&self, encoder: &RequestEncoder) -> Result<Trial> {
        self.trial(encoder, &[Role::User]).map_err(|(_, result)| {
            Error::engine(format!("a trial request failed: {}", result.error.unwrap_or_default()))
        })
    }

    /// Some builds fail an answer that happens not to be UTF-8, so an error inside a stream gets two more tries.
    pub(super) fn trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, TrialFailure> {
        let mut tries = (0..2).map(|_| self.send_trial(encoder, roles));
        let is_final = |outcome: &std::result::Result<Trial, TrialFailure>| match outcome {
            Err((status, result)) => result.outcome != Outcome::EngineError && *status != Some(500),
            Ok(_) => true,
        };
        tries.find(is_final).unwrap_or_else(|| self.send_trial(encoder, roles))
    }

    fn send_trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, TrialFailure> {
        let body = encoder.encode(&trial_request(encoder, roles), &LiveAnswers::new()).body;
        let mut sent = monotonic();
        let unanswered = |cause| (None, RequestStatus::new(Outcome::ConnectError, cause));
        let send = || {
            sent = monotonic();
            self.http.post(encoder.protocol.path(), body.clone(), encoder.trial_timeout.to_duration())
        };
        let mut response = retry_rate_limited(send).map_err(unanswered)?;
        if response.status() != 200 {
            let Reply { status, body, .. } = read_reply(response).map_err(unanswered)?;
            return Err((Some(status), RequestStatus::http_error(status, &body)));
        }
        let mut decoder = ResponseDecoder::new(encoder.protocol, false).with_repeat_limit(encoder.repeat_limit);
        let mut times = Vec::new();
        let mut buffer = vec![0; 1 << 14];
        let mut total = 0;
        let ending = loop {
            match response.read(&mut buffer) {
                Ok(read @ 1..) if total < 64 << 20 && times.len() < 10_000 => {
                    decoder.feed(monotonic(), false, &buffer[..read], |output| times.push(output.time));
                    total += read;
                }
                Ok(_) => break StreamEnd::Closed,
                Err(cause) => break StreamEnd::Broken(root_cause(&cause)),
            }
            if decoder.is_over() {
                break StreamEnd::Closed;
            }
        };
        let (result, reported) = decoder.finish(monotonic(), ending, |output| times.push(output.time));
        // Any output shows that the engine accepts the request. Errors after that are measured by the run.
        if result.outcome != Outcome::Ok && times.is_empty() {
            return Err((None, result));
        }
        Ok(Trial {
            input_tokens: reported.input_tokens,
            output_tokens: reported.best_output_tokens(),
            ttft_ns: times.first().map(|first| *first - sent),
            decode_ns: times.first().zip(times.last()).map(|(first, last)| *last - *first),
            prefill_ns: reported.prefill,
        })
    }
}

/// Each message has `TRIAL_WORDS` words, plus the tokens that the template is currently believed to add.
fn trial_request(encoder: &RequestEncoder, roles: &[Role]) -> Request {
    let template = &encoder.template;
    let nonce = unix().0 as u64;
    let previous_roles = [None].into_iter().chain(roles.iter().copied().map(Some));
    let segment = |(position, (role, before)): (usize, (&Role, Option<Role>))| {
        let template_tokens = match (before, role) {
            (_, Role::Tools | Role::ToolCall | Role::ToolResult) => TRIAL_TOOL_WORDS - TRIAL_WORDS,
            (_, Role::Assistant | Role::Reasoning) => 0,
            (_, Role::System) => template.before_system,
            (Some(Role::Assistant), Role::User) => {
                (template.assistant_to_user + template.user_to_assistant).max(template.close)
            }
            _ => template.gap(before, Role::User) + template.close,
        };
        Segment::words(ContentId::new(nonce, nonce + position as u64), TRIAL_WORDS + template_tokens, *role)
    };
    Request::new(0, roles.iter().zip(previous_roles).enumerate().map(segment).collect(), TRIAL_OUTPUT)
}

pub(super) fn planned_tokens(encoder: &RequestEncoder, roles: &[Role]) -> Tokens {
    trial_request(encoder, roles).input_tokens()
}

/// Refuses a workload whose longest request exceeds the engine's limit, or whose prompts are all shorter than the chat
/// template.
pub fn check_fit(
    identity: &Identity,
    limit: Option<Tokens>,
    encoder: &RequestEncoder,
    workload: &Workload,
    demand: &Demand,
) -> Result<()> {
    let (input, output) = demand.longest;
    // The length of given text is an estimate, so only what is far too long is refused.
    // A mended prompt can outgrow the context that the recorded one fitted, so it gets no such benefit of the doubt.
    let is_mended = workload.recording.as_ref().is_some_and(|recording| recording.breaks == Breaks::Mend);
    let min_tokens = if demand.has_text && !is_mended { input / 2 + output } else { demand.longest_tokens() };
    if let Some(limit) = limit.filter(|limit| min_tokens > *limit && !workload.overload) {
        let workload_fix = if workload.recording.is_some() {
            "add --set recording.fit=true to scale the recording down"
        } else {
            "lower the lengths, or give them a `max`"
        };
        let engine_fix = identity.kind.advice.get("context").map(|advice| format!("; or {advice}")).unwrap_or_default();
        let sizes = format!("{} in and {} out, and its limit is {} tokens", count(input), count(output), count(limit));
        let mended = if is_mended { " with the cache breaks mended" } else { "" };
        let about = if demand.has_text { "about " } else { "" };
        return Err(Error::input(format!("the longest request cannot fit{mended}: it has {about}{sizes}"))
            .help(format!("{workload_fix}{engine_fix}")));
    }
    let longest_input = demand.input.iter().last().map_or(0, |(tokens, _)| tokens);
    if encoder.vocabulary.is_exact
        && !demand.has_text
        && !demand.has_system_prompts
        && !demand.has_tools
        && longest_input <= encoder.overhead()
        && encoder.form == PromptForm::Chat
    {
        let message = format!(
            "its chat template alone takes {} tokens, and no prompt is longer than {longest_input}",
            encoder.overhead()
        );
        return Err(Error::input(message)
            .help("lengths include the template: raise lengths.input, or add --set endpoint=completions"));
    }
    Ok(())
}
