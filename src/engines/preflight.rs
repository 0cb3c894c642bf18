//! The preflight: finds out which requests an engine accepts, and refuses a workload that cannot work on it.

use std::io::Read;

use serde_json::{Map, Value};

use super::encoder::PromptForm;
use super::http::{Reply, read_reply, root_cause};
use super::kind::RequestFields;
use super::template::Template;
use super::vocabulary::Vocabulary;
use super::{Identity, LiveAnswers, RequestEncoder, key_help};
use crate::error::{Error, Result};
use crate::model::{ContentId, Outcome, Tokens, Trial};
use crate::plan::Demand;
use crate::plan::Request;
use crate::protocol::{self, RequestStatus, ResponseDecoder, StreamEnd};
use crate::text::count;
use crate::time::{Nanos, monotonic, unix};
use crate::workload::{History, Role, Segment, Workload};

/// The most that a preflight request asks for.
const TRIAL_OUTPUT: Tokens = 8;
const TRIAL_WORDS: Tokens = 16;

/// A model may be loaded, or kernels compiled, on the first request. So it gets twice the workload's
/// `stall_timeout`, and at least this.
const MIN_TIMEOUT: Nanos = Nanos::secs(10);

/// A failed trial request, with its HTTP status if that was not 200.
type TrialFailure = (Option<u16>, RequestStatus);

impl Identity {
    /// Finds which optional request fields the engine accepts, and how many tokens its chat template adds. Returns the
    /// encoder, the names of the refused fields, and the accepted trial's result.
    pub fn negotiate(
        &self,
        vocabulary: &Vocabulary,
        workload: &Workload,
        demand: &Demand,
    ) -> Result<(RequestEncoder, Vec<String>, Trial)> {
        let needs_text = demand.has_text || workload.history() == History::Live;
        let protocol = protocol::for_endpoint(workload.endpoint);
        let form = if protocol.takes_messages() {
            PromptForm::Chat
        } else if self.kind.request.token_ids && vocabulary.is_exact && !needs_text {
            PromptForm::Ids
        } else {
            PromptForm::Text
        };
        let template = (form == PromptForm::Chat && vocabulary.is_exact)
            .then(|| Template::from_tokenizer(self, vocabulary))
            .flatten()
            .unwrap_or_default();
        let trial_timeout = workload.stall_timeout.0.times(2.0).max(MIN_TIMEOUT);
        let attempt = |form, options: &[(String, Value)]| {
            let encoder = RequestEncoder::new(
                protocol,
                form,
                vocabulary.clone(),
                template,
                &self.fields(options, workload),
                trial_timeout,
            );
            self.trial(&encoder, &[Role::User]).map(|trial| (encoder, trial))
        };
        let mut untested = Vec::new();
        let (mut encoder, mut trial) = match attempt(form, &self.options(workload)) {
            Ok(served) => served,
            Err(first) => {
                let forms = [form].into_iter().chain((form == PromptForm::Ids).then_some(PromptForm::Text));
                let is_about_the_body =
                    matches!(first.0, Some(400 | 422 | 500)) || first.1.outcome == Outcome::EngineError;
                let plain = forms.filter(|_| is_about_the_body).find_map(|form| attempt(form, &[]).ok());
                untested = self.options(workload);
                plain.ok_or_else(|| self.trial_failed(form, first, workload))?
            }
        };
        // The options are added one at a time, so that a server that refuses one still gets the others.
        let mut accepted = Vec::new();
        let mut refused = Vec::new();
        for option in untested {
            accepted.push(option);
            match attempt(encoder.form, &accepted) {
                Ok(served) => (encoder, trial) = served,
                Err(_) => refused.extend(accepted.pop()),
            }
        }
        self.calibrate(&mut encoder, &trial, demand)?;
        Ok((encoder, refused.iter().map(option_name).collect(), trial))
    }

    /// The optional request fields: those for usage reports and for fixed-length output.
    fn options(&self, workload: &Workload) -> Vec<(String, Value)> {
        let RequestFields { fixed_length, reporting, .. } = self.kind.request.clone();
        let usage = protocol::for_endpoint(workload.endpoint).usage_field();
        let fixed_length = fixed_length.into_iter().filter(|_| workload.request.fixed_length);
        usage.into_iter().chain(fixed_length).chain(reporting).collect()
    }

    fn fields(&self, options: &[(String, Value)], workload: &Workload) -> Map<String, Value> {
        let mut fields = Map::from_iter([
            ("model".into(), self.model.as_str().into()),
            ("stream".into(), true.into()),
            ("temperature".into(), 0.into()),
        ]);
        for (name, value) in options.iter().map(|(name, value)| (name, value)).chain(&workload.request.body) {
            match (fields.get_mut(name), value) {
                (Some(Value::Object(existing)), Value::Object(more)) => existing.extend(more.clone()),
                _ => _ = fields.insert(name.clone(), value.clone()),
            }
        }
        fields
    }

    /// Corrects the template by what the engine counted: a tokenizer's answer may leave out a start token, or there
    /// may be no tokenizer to ask.
    fn calibrate(&self, encoder: &mut RequestEncoder, single: &Trial, demand: &Demand) -> Result<()> {
        let Some(counted) = single.input_tokens else { return Ok(()) };
        let corrected = |gap: Tokens, counted: Tokens, planned: Tokens| {
            gap.saturating_add(counted).saturating_sub(planned).min(100_000)
        };
        let planned = planned_tokens(encoder, &[Role::User]);
        encoder.template.before_user = corrected(encoder.template.before_user, counted, planned);
        let chats = [
            (demand.has_system_prompts, &[Role::System, Role::User][..]),
            (demand.has_conversations, &[Role::User, Role::Assistant, Role::User]),
        ];
        for (is_needed, roles) in chats {
            if !is_needed || encoder.form != PromptForm::Chat {
                continue;
            }
            let trial = self.trial(encoder, roles).map_err(|(_, result)| {
                Error::engine(format!(
                    "it refused a chat with a {} message: {}",
                    roles[roles.len() - 2].name(),
                    result.error.unwrap_or_default()
                ))
                .help("its chat template may not allow one; try endpoint = \"completions\"")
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
    fn trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, TrialFailure> {
        let mut tries = (0..2).map(|_| self.send_trial(encoder, roles));
        let is_final = |outcome: &std::result::Result<Trial, TrialFailure>| match outcome {
            Err((status, result)) => result.outcome != Outcome::EngineError && *status != Some(500),
            Ok(_) => true,
        };
        tries.find(is_final).unwrap_or_else(|| self.send_trial(encoder, roles))
    }

    fn send_trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, TrialFailure> {
        let body = encoder.encode(&trial_request(encoder, roles), &LiveAnswers::new()).body;
        let sent = monotonic();
        let unanswered = |cause| (None, RequestStatus::new(Outcome::ConnectError, cause));
        let mut response =
            self.http.post(encoder.protocol.path(), body, encoder.trial_timeout.to_duration()).map_err(unanswered)?;
        if response.status() != 200 {
            let Reply { status, body, .. } = read_reply(response).map_err(unanswered)?;
            return Err((Some(status), RequestStatus::http_error(status, &body)));
        }
        let mut decoder = ResponseDecoder::new(encoder.protocol, false);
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

    fn trial_failed(&self, form: PromptForm, (status, result): TrialFailure, workload: &Workload) -> Error {
        let cause = result.error.unwrap_or_default();
        let path = protocol::for_endpoint(workload.endpoint).path();
        let help = match status {
            Some(401 | 403) => key_help(),
            Some(400 | 422) if !workload.request.body.is_empty() => "check the fields under [request.body]".into(),
            Some(400 | 404 | 405 | 422 | 501) if form == PromptForm::Chat => {
                "if it has no chat endpoint or template, add --set endpoint=completions".into()
            }
            Some(400 | 404 | 405 | 422 | 501) => "if it has only a chat endpoint, add --set endpoint=chat".into(),
            _ => self.kind.guide().explain(&cause).map_or("its log may say more".into(), |known| known.remedy.clone()),
        };
        Error::engine(format!("a trial request to {}{} failed: {cause}", self.http.address, path)).help(help)
    }
}

/// As in `ignore_eos`, or `stream_options.include_usage`.
fn option_name((name, value): &(String, Value)) -> String {
    value.as_object().and_then(|inner| inner.keys().next()).map_or(name.clone(), |inner| format!("{name}.{inner}"))
}

/// Each message has `TRIAL_WORDS` words, plus the tokens that the template is currently believed to add.
fn trial_request(encoder: &RequestEncoder, roles: &[Role]) -> Request {
    let template = &encoder.template;
    let nonce = unix().0 as u64;
    let previous_roles = [None].into_iter().chain(roles.iter().copied().map(Some));
    let segment = |(position, (role, before)): (usize, (&Role, Option<Role>))| {
        let template_tokens = match (before, role) {
            (_, Role::Assistant) => 0,
            (_, Role::System) => template.before_system,
            (Some(Role::Assistant), Role::User) => {
                (template.assistant_to_user + template.user_to_assistant).max(template.close)
            }
            (_, Role::User) => template.gap(before, Role::User) + template.close,
        };
        Segment::words(ContentId::new(nonce, nonce + position as u64), TRIAL_WORDS + template_tokens, *role)
    };
    Request::new(0, roles.iter().zip(previous_roles).enumerate().map(segment).collect(), TRIAL_OUTPUT)
}

fn planned_tokens(encoder: &RequestEncoder, roles: &[Role]) -> Tokens {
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
    let min_tokens = if demand.has_text { input / 2 + output } else { demand.longest_tokens() };
    if let Some(limit) = limit.filter(|limit| min_tokens > *limit && !workload.overload) {
        let workload_fix = if workload.recording.is_some() {
            "add --set recording.fit=true to scale the recording down"
        } else {
            "lower the lengths, or give them a `max`"
        };
        let engine_fix = identity.kind.advice.get("context").map(|advice| format!("; or {advice}")).unwrap_or_default();
        let sizes = format!("{} in and {} out, and its limit is {} tokens", count(input), count(output), count(limit));
        return Err(Error::input(format!("the longest request cannot fit: it has {sizes}"))
            .help(format!("{workload_fix}{engine_fix}")));
    }
    let longest_input = demand.input.iter().last().map_or(0, |(tokens, _)| tokens);
    if encoder.vocabulary.is_exact
        && !demand.has_text
        && !demand.has_system_prompts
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
