//! Identifies the server at an address: its kind, its model and its limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::header::AUTHORIZATION;
use serde_json::{Value, json};

use super::facts::{FactReader, LaunchInfo};
use super::http::Reply;
use super::kind::Kind;
use super::lineup::KEY_VARIABLE;
use super::{Http, LineupEntry};
use crate::error::{Error, Result};
use crate::model::Capacity;
use crate::protocol::error_message;
use crate::text::{closest, listed};

#[derive(Clone)]
pub struct Identity {
    pub http: Http,
    pub kind: Arc<Kind>,
    pub model: String,
    pub facts: BTreeMap<String, String>,
    pub capacity: Capacity,
}

impl Identity {
    pub fn find(entry: &LineupEntry, http: Http, launched: Option<&LaunchInfo>) -> Result<Identity> {
        let (http, reply) = ask_for_models(http)?;
        let models = listed_models(&reply);
        // A host may allow a key nothing but the one endpoint that its URL names.
        let may_lack_list = matches!(reply.status, 200 | 404 | 405)
            || (http.address.endpoint().is_some() && matches!(reply.status, 400 | 403 | 501));
        let model_entry = match (models, launched, &entry.model) {
            // This kind cannot be given an alias, so only the model with the expected name is accepted.
            (Some(models), Some(launched), _)
                if entry.kind.iter().flat_map(|kind| &kind.launch).any(|launch| launch.served_model.is_some()) =>
            {
                choose_model(&models, Some(&launched.command.alias))?
            }
            (Some(models), Some(launched), _) => {
                choose_model(&models, Some(&launched.command.alias)).or_else(|_| choose_model(&models, None))?
            }
            (Some(models), None, wanted) if !models.is_empty() || wanted.is_none() => {
                choose_model(&models, wanted.as_deref())?
            }
            (_, None, Some(wanted)) if may_lack_list => json!({"id": wanted}),
            _ => return Err(no_models_error(&http, &reply)),
        };
        let kind = match &entry.kind {
            Some(kind) => kind.clone(),
            None => Kind::detect(model_entry["owned_by"].as_str().unwrap_or_default(), reply.header("server"))?,
        };
        let model = model_entry["id"].as_str().unwrap_or_default().to_owned();
        let mut facts =
            FactReader { http: &http, kind: &kind, model: &model, model_entry: &model_entry, launched }.facts();
        facts.extend(entry.disclosure.clone());
        let capacity = Capacity::from_facts(&facts, &kind);
        facts.extend(
            entry.disclosure.iter().map(|(fact, value)| (fact.clone(), format!("{value} (as the user states)"))),
        );
        Ok(Identity { http, kind, model, facts, capacity })
    }
}

pub const RATE_LIMIT_HELP: &str =
    "its host limits requests, and waiting did not lift that; check the key's quota and rate limit, or try later";

/// Also returns the address under which the list was found, which may be the one without `/v1`.
fn ask_for_models(http: Http) -> Result<(Http, Reply)> {
    let reply = http.get_patiently("/v1/models").map_err(|cause| unreachable_error(&http, &cause))?;
    let is_absent = matches!(reply.status, 200 | 404) && listed_models(&reply).is_none();
    if let Some(address) = http.address.without_v1().filter(|_| is_absent) {
        let other = http.at(address);
        if let Some(reply) = other.get_patiently("/v1/models").ok().filter(|reply| listed_models(reply).is_some()) {
            return Ok((other, reply));
        }
    }
    Ok((http, reply))
}

/// The entries of a list that is under `data`, under `models` or bare, each with its name as `id`.
fn listed_models(reply: &Reply) -> Option<Vec<Value>> {
    let json = reply.json()?;
    let entries = match json.get("data").or(json.get("models")).unwrap_or(&json) {
        Value::Array(entries) => entries,
        Value::Null if json.is_object() => return Some(Vec::new()),
        _ => return None,
    };
    let with_id = |entry: &Value| {
        let id = [entry, &entry["id"], &entry["model"], &entry["name"]].into_iter().find_map(Value::as_str)?;
        let mut fields = entry.as_object().cloned().unwrap_or_default();
        fields.insert("id".into(), id.into());
        Some(Value::Object(fields))
    };
    Some(entries.iter().filter_map(with_id).collect())
}

pub fn key_help() -> String {
    format!("put its key in {KEY_VARIABLE}, or name another variable with --api-key-env or `api_key_env`")
}

fn unreachable_error(http: &Http, cause: &str) -> Error {
    let help = match cause {
        _ if cause.contains("certificate") => "name the certificate of its authority in SSL_CERT_FILE",
        _ if http.address.is_tls() => "check that it is running and speaks HTTPS on that port",
        _ => "check that it is running and has finished loading, and the URL's scheme and port",
    };
    Error::engine(format!("cannot reach {}: {cause}", http.address)).help(help)
}

fn no_models_error(http: &Http, reply: &Reply) -> Error {
    let help = match reply.status {
        401 | 403 => key_help(),
        429 => RATE_LIMIT_HELP.into(),
        500 if !http.headers.contains_key(AUTHORIZATION) => {
            format!("some gateways answer so when a key is missing; {}", key_help())
        }
        503 => "wait until it has loaded its model".into(),
        300..=399 => format!("redirects are not followed; it points to {}", reply.header("location")),
        _ => "check that the URL is an OpenAI-compatible server's; \
                 if it only lacks that list, name the model with --model"
            .into(),
    };
    let message = crate::text::printable(&crate::secrets::excerpt(&error_message(&reply.body), 200));
    Error::engine(format!(
        "{} gave no list of models: HTTP {}: {message}",
        http.address.shown("/v1/models"),
        reply.status
    ))
    .help(help)
}

fn choose_model(models: &[Value], wanted: Option<&str>) -> Result<Value> {
    let ids = || models.iter().filter_map(|model| model["id"].as_str());
    let served = || format!("it serves {}", listed(ids().take(20).map(|id| format!("`{id}`"))));
    let are_aliases = models.windows(2).all(|pair| pair[0]["root"].is_string() && pair[0]["root"] == pair[1]["root"]);
    match wanted {
        Some(wanted) => {
            let named = |id: &str| id == wanted || id.strip_suffix(":latest") == Some(wanted);
            let entry = models.iter().find(|model| model["id"].as_str().is_some_and(named)).cloned();
            // Gemini lists `models/NAME` for NAME, and LiteLLM lists patterns such as `openai/*`.
            let covers = |id: &str| {
                id.strip_prefix("models/") == Some(wanted)
                    || id.strip_suffix('*').is_some_and(|start| wanted.starts_with(start))
            };
            entry.or_else(|| ids().any(covers).then(|| json!({"id": wanted}))).ok_or_else(|| {
                let help = closest(wanted, ids()).map_or_else(served, |guess| format!("did you mean `{guess}`?"));
                Error::input(format!("it has no model `{wanted}`")).help(help)
            })
        }
        None if !are_aliases => {
            Err(Error::input(served()).help("choose one with --model, or with `model` in a lineup"))
        }
        None => models.first().cloned().ok_or_else(|| {
            Error::engine("it lists no model").help("load one first, or name the one to ask for with --model")
        }),
    }
}
