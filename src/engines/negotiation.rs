//! Finds the request that an engine accepts and that is closest to the usual one, by trial requests.

use serde_json::{Map, Value};

use super::identity::RATE_LIMIT_HELP;
use super::kind::{EndpointFields, RequestFields};
use super::layout::PromptForm;
use super::preflight::{TRIAL_OUTPUT, TrialFailure, is_about_the_body};
use super::template::Template;
use super::{Identity, RequestEncoder, Vocabulary, key_help};
use crate::error::{Error, Result};
use crate::model::{RequestChange, Trial};
use crate::plan::Demand;
use crate::protocol::{self, LimitField};
use crate::time::Nanos;
use crate::workload::{Endpoint, History, Role, Workload};

/// A model may be loaded, or kernels compiled, on the first request. So it gets twice the workload's
/// `stall_timeout`, and at least this.
const MIN_TIMEOUT: Nanos = Nanos::secs(10);

const TOOL_CHOICE: &str = "tool_choice";

/// A request field that may be left out, with its value.
type RequestOption = (String, Value);

pub struct Negotiated {
    pub encoder: RequestEncoder,
    /// The result of the request that it accepted.
    pub trial: Trial,
    pub refused_options: Vec<String>,
    pub changes: Vec<RequestChange>,
}

/// What varies between trial requests to one endpoint.
#[derive(Clone)]
struct RequestShape {
    form: PromptForm,
    limit_field: LimitField,
    options: Vec<RequestOption>,
}

struct Accepted {
    shape: RequestShape,
    encoder: RequestEncoder,
    trial: Trial,
}

/// The trials on one endpoint.
struct Negotiation<'a> {
    identity: &'a Identity,
    vocabulary: &'a Vocabulary,
    workload: &'a Workload,
    endpoint: Endpoint,
    template: Template,
    usual: RequestShape,
    /// The encoder writes the tools, and `tool_choice` with them.
    plans_tools: bool,
}

impl Identity {
    /// Finds which endpoint and which request fields the engine accepts, and how many tokens its chat template adds.
    pub fn negotiate(&self, vocabulary: &Vocabulary, workload: &Workload, demand: &Demand) -> Result<Negotiated> {
        let address = &self.http.address;
        let on = |endpoint| Negotiation::new(self, vocabulary, workload, demand, endpoint);
        let mut negotiation = on(address.only_endpoint().unwrap_or(workload.endpoint));
        let mut outcome = negotiation.run();
        if let Some(named) = address.endpoint().filter(|named| *named != negotiation.endpoint)
            && matches!(outcome, Err((Some(400 | 404 | 405 | 501), _)))
        {
            negotiation = on(named);
            outcome = negotiation.run();
        }
        let mut negotiated = outcome.map_err(|failure| negotiation.error(failure))?;
        self.calibrate(&mut negotiated.encoder, &negotiated.trial, demand)?;
        let Negotiated { encoder, changes, .. } = &mut negotiated;
        if encoder.form == PromptForm::Chat && demand.has_tools {
            // The workload's own `tools` take that field.
            let change = match workload.request.body.contains_key("tools") {
                true => None,
                false => self.try_tools(encoder, demand, workload.request.body.get(TOOL_CHOICE))?,
            };
            changes.extend(change);
        }
        if encoder.form == PromptForm::Chat && demand.has_reasoning {
            changes.extend(self.try_reasoning(encoder, demand)?);
        }
        Ok(negotiated)
    }
}

impl<'a> Negotiation<'a> {
    fn new(
        identity: &'a Identity,
        vocabulary: &'a Vocabulary,
        workload: &'a Workload,
        demand: &Demand,
        endpoint: Endpoint,
    ) -> Negotiation<'a> {
        let protocol = protocol::for_endpoint(endpoint);
        let RequestFields { token_ids, fixed_length, reporting, responses, messages, .. } =
            identity.kind.request.clone();
        let own_fields = match endpoint {
            Endpoint::Responses => responses,
            Endpoint::Messages => messages,
            Endpoint::Completions | Endpoint::Chat => EndpointFields::default(),
        };
        let fixed_length = own_fields.fixed_length.unwrap_or(fixed_length);
        let reporting = own_fields.reporting.unwrap_or(reporting);
        let needs_text = demand.has_text || workload.history() == History::Live;
        let form = if protocol.takes_messages() {
            PromptForm::Chat
        } else if token_ids && vocabulary.is_exact && !needs_text {
            PromptForm::Ids
        } else {
            PromptForm::Text
        };
        let template = (form == PromptForm::Chat && vocabulary.is_exact)
            .then(|| Template::from_tokenizer(identity, vocabulary))
            .flatten()
            .unwrap_or_default();
        let mut options = vec![("temperature".to_owned(), 0.into())];
        options.extend(protocol.usual_fields());
        options.extend(fixed_length.into_iter().filter(|_| workload.request.fixed_length));
        options.extend(reporting);
        let usual = RequestShape { form, limit_field: LimitField::MaxTokens, options };
        let plans_tools = demand.has_tools && !workload.request.body.contains_key("tools");
        Negotiation { identity, vocabulary, workload, endpoint, template, usual, plans_tools }
    }

    fn run(&self) -> std::result::Result<Negotiated, TrialFailure> {
        let mut refused_options = Vec::new();
        let mut accepted = match self.attempt(self.usual.clone()) {
            Ok(accepted) => accepted,
            Err(failure) if is_about_the_body(&failure) => {
                self.add_options(self.bare_request()?, &mut refused_options)?
            }
            Err(failure) => return Err(failure),
        };
        let mut changes = Vec::new();
        if self.endpoint != self.workload.endpoint {
            changes.push(match self.endpoint {
                Endpoint::Chat => RequestChange::ChatEndpoint,
                Endpoint::Completions => RequestChange::CompletionsEndpoint,
                Endpoint::Responses => RequestChange::ResponsesEndpoint,
                Endpoint::Messages => RequestChange::MessagesEndpoint,
            });
        }
        if accepted.shape.limit_field != LimitField::MaxTokens {
            changes.push(RequestChange::MaxTokensRefused);
        } else if self.has_two_limit_fields() && ignores_limit(&accepted.trial) {
            let shape = RequestShape { limit_field: LimitField::MaxCompletionTokens, ..accepted.shape.clone() };
            // Only an answer of just that length shows that this field ended it, and not chance.
            if let Some(limited) = self.attempt(shape).ok().filter(|it| it.trial.output_tokens == Some(TRIAL_OUTPUT)) {
                accepted = limited;
                changes.push(RequestChange::MaxTokensIgnored);
            }
        }
        Ok(Negotiated { encoder: accepted.encoder, trial: accepted.trial, refused_options, changes })
    }

    fn has_two_limit_fields(&self) -> bool {
        matches!(self.endpoint, Endpoint::Completions | Endpoint::Chat)
    }

    /// A request without any option, in the first form and with the first limit field that the engine accepts.
    fn bare_request(&self) -> std::result::Result<Accepted, TrialFailure> {
        let bare = |form, limit_field| self.attempt(RequestShape { form, limit_field, options: Vec::new() });
        let in_form = |form| match bare(form, LimitField::MaxTokens) {
            Err(first) if self.has_two_limit_fields() && is_about_the_body(&first) => {
                bare(form, LimitField::MaxCompletionTokens).map_err(|second| {
                    // Where the first error is about the limit field, the second names what else is wrong.
                    let names_limit =
                        first.1.error.as_ref().is_some_and(|error| error.contains("max_completion_tokens"));
                    if names_limit || is_rate_limited(&second) { second } else { first }
                })
            }
            other => other,
        };
        match in_form(self.usual.form) {
            Err(failure) if self.usual.form == PromptForm::Ids && !is_rate_limited(&failure) => {
                in_form(PromptForm::Text)
            }
            other => other,
        }
    }

    /// Adds the options one at a time, so that a server that refuses one still gets the others.
    fn add_options(
        &self,
        mut accepted: Accepted,
        refused: &mut Vec<String>,
    ) -> std::result::Result<Accepted, TrialFailure> {
        for option in &self.usual.options {
            let mut shape = accepted.shape.clone();
            shape.options.push(option.clone());
            match self.attempt(shape) {
                Ok(with_option) => accepted = with_option,
                Err(failure) if is_rate_limited(&failure) => return Err(failure),
                Err(_) => refused.push(option_name(option)),
            }
        }
        Ok(accepted)
    }

    fn attempt(&self, shape: RequestShape) -> std::result::Result<Accepted, TrialFailure> {
        let mut encoder = RequestEncoder::new(
            protocol::for_endpoint(self.endpoint),
            shape.form,
            shape.limit_field,
            self.vocabulary.clone(),
            self.template,
            &self.fields(&shape.options),
            self.workload.stall_timeout.0.times(2.0).max(MIN_TIMEOUT),
        );
        encoder.repeat_limit = self.identity.kind.request.repeat_limit;
        let trial = self.identity.trial(&encoder, &[Role::User])?;
        Ok(Accepted { shape, encoder, trial })
    }

    fn fields(&self, options: &[RequestOption]) -> Map<String, Value> {
        let mut fields =
            Map::from_iter([("model".into(), self.identity.model.as_str().into()), ("stream".into(), true.into())]);
        for (name, value) in options.iter().map(|(name, value)| (name, value)).chain(&self.workload.request.body) {
            match (fields.get_mut(name), value) {
                (Some(Value::Object(existing)), Value::Object(more)) => existing.extend(more.clone()),
                _ => _ = fields.insert(name.clone(), value.clone()),
            }
        }
        if self.plans_tools {
            fields.shift_remove(TOOL_CHOICE);
        }
        fields
    }

    fn error(&self, (status, result): TrialFailure) -> Error {
        let cause = result.error.unwrap_or_default();
        let address = &self.identity.http.address;
        let known_remedy = self.identity.kind.guide().explain(&cause).map(|known| known.remedy.clone());
        let help = match status {
            Some(401 | 403) => key_help(),
            Some(429) => known_remedy.unwrap_or(RATE_LIMIT_HELP.into()),
            Some(400 | 422) if !self.workload.request.body.is_empty() => "check the fields under [request.body]".into(),
            Some(400 | 404 | 405 | 422 | 501) if address.only_endpoint().is_some() => {
                "a whole URL is used as given; check its path, and the model's name".into()
            }
            Some(400 | 404 | 405 | 422 | 501) if self.endpoint == Endpoint::Chat => {
                "if it has no chat endpoint or template, add --set endpoint=completions".into()
            }
            Some(400 | 404 | 405 | 422 | 501) if !self.has_two_limit_fields() => {
                "if it does not have this API, add --set endpoint=chat".into()
            }
            Some(400 | 404 | 405 | 422 | 501) => "if it has only a chat endpoint, add --set endpoint=chat".into(),
            _ => known_remedy.unwrap_or("its log may say more".into()),
        };
        let url = address.shown(protocol::for_endpoint(self.endpoint).path());
        Error::engine(format!("a trial request to {url} failed: {cause}")).help(help)
    }
}

fn is_rate_limited((status, _): &TrialFailure) -> bool {
    *status == Some(429)
}

/// A few tokens more may be a last speculated step, or another tokenizer's count.
fn ignores_limit(trial: &Trial) -> bool {
    trial.output_tokens > Some(TRIAL_OUTPUT + 8)
}

/// As in `ignore_eos`, or `stream_options.include_usage`.
fn option_name((name, value): &RequestOption) -> String {
    value.as_object().and_then(|inner| inner.keys().next()).map_or(name.clone(), |inner| format!("{name}.{inner}"))
}
