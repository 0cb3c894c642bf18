//! Before any load: learn how to speak to the engine, and refuse what cannot work.

use std::io::Read;

use serde_json::{Map, Value};

use super::encoder::PromptForm;
use super::http::{Reply, read_reply, root_cause};
use super::kind::RequestFields;
use super::template::Template;
use super::vocabulary::Vocabulary;
use super::{Answers, Identity, RequestEncoder, key_help};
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

/// With the HTTP status, if it was not 200.
type Refusal = (Option<u16>, RequestStatus);

impl Identity {
    /// Finds the richest request that the engine accepts, and what its template adds. Gives what it refused, and
    /// how the accepted request went.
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
        let patience = workload.stall_timeout.0.times(2.0).max(MIN_TIMEOUT);
        let attempt = |form, options: &[(String, Value)]| {
            let encoder = RequestEncoder::new(
                protocol,
                form,
                vocabulary.clone(),
                template,
                &self.fields(options, workload),
                patience,
            );
            self.trial(&encoder, &[Role::User]).map(|trial| (encoder, trial))
        };
        let (mut accepted, mut refused) = (Vec::new(), Vec::new());
        let (mut encoder, mut trial) = match attempt(form, &self.options(workload)) {
            Ok(served) => served,
            Err(first) => {
                let forms = [form].into_iter().chain((form == PromptForm::Ids).then_some(PromptForm::Text));
                let is_about_the_body =
                    matches!(first.0, Some(400 | 422 | 500)) || first.1.outcome == Outcome::EngineError;
                let plain = forms.filter(|_| is_about_the_body).find_map(|form| attempt(form, &[]).ok());
                refused = self.options(workload);
                plain.ok_or_else(|| self.trial_failed(form, first, workload))?
            }
        };
        // Each option is put back by itself, so that a server that refuses one still gets the others.
        refused.retain(|option| {
            let served = attempt(encoder.form, &[&accepted[..], std::slice::from_ref(option)].concat());
            accepted.extend(served.is_ok().then(|| option.clone()));
            served.map(|served| (encoder, trial) = served).is_err()
        });
        self.calibrate(&mut encoder, &trial, demand)?;
        Ok((encoder, refused.iter().map(option_name).collect(), trial))
    }

    /// The fields that abreast would like to add, and can do without.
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
                (Some(Value::Object(ours)), Value::Object(more)) => ours.extend(more.clone()),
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
        let shapes = [
            (demand.has_system_prompts, &[Role::System, Role::User][..]),
            (demand.has_conversations, &[Role::User, Role::Assistant, Role::User]),
        ];
        for (_, roles) in
            shapes.into_iter().filter(|(needed, _)| *needed && encoder.form == PromptForm::Chat).collect::<Vec<_>>()
        {
            let trial = self.trial(encoder, roles).map_err(|(_, verdict)| {
                Error::engine(format!(
                    "it refused a chat with a {} message: {}",
                    roles[roles.len() - 2].name(),
                    verdict.error.unwrap_or_default()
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

    /// Sends one request that resembles no other, and throws its answer away.
    pub fn discard_request(&self, encoder: &RequestEncoder) -> Result<Trial> {
        self.trial(encoder, &[Role::User]).map_err(|(_, verdict)| {
            Error::engine(format!("a trial request failed: {}", verdict.error.unwrap_or_default()))
        })
    }

    /// Some builds fail an answer that happens not to be UTF-8, so an error inside a stream gets two more tries.
    fn trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, Refusal> {
        let mut tries = (0..2).map(|_| self.send_trial(encoder, roles));
        let settled = |outcome: &std::result::Result<Trial, Refusal>| match outcome {
            Err((status, verdict)) => verdict.outcome != Outcome::EngineError && *status != Some(500),
            Ok(_) => true,
        };
        tries.find(settled).unwrap_or_else(|| self.send_trial(encoder, roles))
    }

    fn send_trial(&self, encoder: &RequestEncoder, roles: &[Role]) -> std::result::Result<Trial, Refusal> {
        let body = encoder.encode(&trial_request(encoder, roles), &Answers::new()).body;
        let sent = monotonic();
        let unanswered = |cause| (None, RequestStatus::new(Outcome::ConnectError, cause));
        let mut response =
            self.http.post(encoder.protocol.path(), body, encoder.trial_timeout.to_duration()).map_err(unanswered)?;
        if response.status() != 200 {
            let Reply { status, body, .. } = read_reply(response).map_err(unanswered)?;
            return Err((Some(status), RequestStatus::http_error(status, &body)));
        }
        let (mut answer, mut times, mut buffer, mut total) =
            (ResponseDecoder::new(encoder.protocol, false), Vec::new(), vec![0; 1 << 14], 0);
        let ending = loop {
            match response.read(&mut buffer) {
                Ok(read @ 1..) if total < 64 << 20 && times.len() < 10_000 => {
                    answer.feed(monotonic(), false, &buffer[..read], |output| times.push(output.time));
                    total += read;
                }
                Ok(_) => break StreamEnd::Closed,
                Err(cause) => break StreamEnd::Broken(root_cause(&cause)),
            }
            if answer.is_over() {
                break StreamEnd::Closed;
            }
        };
        let (verdict, reported) = answer.finish(monotonic(), ending, |output| times.push(output.time));
        // An answer that began shows that the request is understood. How answers end is for the run to measure.
        if verdict.outcome != Outcome::Ok && times.is_empty() {
            return Err((None, verdict));
        }
        Ok(Trial {
            input_tokens: reported.input_tokens,
            output_tokens: reported.best_output_tokens(),
            ttft_ns: times.first().map(|first| *first - sent),
            decode_ns: times.first().zip(times.last()).map(|(first, last)| *last - *first),
            prefill_ns: reported.prefill,
        })
    }

    fn trial_failed(&self, form: PromptForm, (status, verdict): Refusal, workload: &Workload) -> Error {
        let cause = verdict.error.unwrap_or_default();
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

/// Each message has the same few words, whatever the template is thought to add.
fn trial_request(encoder: &RequestEncoder, roles: &[Role]) -> Request {
    let template = &encoder.template;
    let unrelated = unix().0 as u64;
    let befores = [None].into_iter().chain(roles.iter().copied().map(Some));
    let segment = |(position, (role, before)): (usize, (&Role, Option<Role>))| {
        let around = match (before, role) {
            (_, Role::Assistant) => 0,
            (_, Role::System) => template.before_system,
            (Some(Role::Assistant), Role::User) => {
                (template.assistant_to_user + template.user_to_assistant).max(template.close)
            }
            (_, Role::User) => template.gap(before, Role::User) + template.close,
        };
        Segment::words(ContentId::new(unrelated, unrelated + position as u64), TRIAL_WORDS + around, *role)
    };
    Request::new(0, roles.iter().zip(befores).enumerate().map(segment).collect(), TRIAL_OUTPUT)
}

fn planned_tokens(encoder: &RequestEncoder, roles: &[Role]) -> Tokens {
    trial_request(encoder, roles).input_tokens()
}

/// Refuses a request that cannot fit. A load that is merely too heavy is for the run to show.
pub fn check_fit(
    identity: &Identity,
    limit: Option<Tokens>,
    encoder: &RequestEncoder,
    workload: &Workload,
    demand: &Demand,
) -> Result<()> {
    let ((input, output), recorded) = (demand.longest, workload.recording.is_some());
    // The length of given text is an estimate, so only what is far too long is refused.
    let certain = if demand.has_text { input / 2 + output } else { demand.longest_tokens() };
    if let Some(limit) = limit.filter(|limit| certain > *limit && !workload.overload) {
        let ours = if recorded {
            "add --set recording.fit=true to scale the recording down"
        } else {
            "lower the lengths, or give them a `max`"
        };
        let theirs = identity.kind.advice.get("context").map(|advice| format!("; or {advice}")).unwrap_or_default();
        let sizes = format!("{} in and {} out, and its limit is {} tokens", count(input), count(output), count(limit));
        return Err(
            Error::input(format!("the longest request cannot fit: it has {sizes}")).help(format!("{ours}{theirs}"))
        );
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
