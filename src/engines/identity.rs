//! Identifies the server at an address: its kind, its model and its limits.

use std::collections::BTreeMap;
use std::sync::Arc;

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
        let reply = http.get("/v1/models").map_err(|cause| unreachable_error(&http, &cause))?;
        let models = reply
            .json()
            .and_then(|mut json| json.get_mut("data").map(Value::take))
            .and_then(|data| serde_json::from_value::<Vec<Value>>(data).ok());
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
            (_, None, Some(wanted)) if matches!(reply.status, 200 | 404 | 405) => json!({"id": wanted}),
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
        503 => "wait until it has loaded its model".into(),
        300..=399 => format!("redirects are not followed; it points to {}", reply.header("location")),
        _ => "check that the URL is an OpenAI-compatible server's; \
                 if it only lacks /v1/models, name the model with --model"
            .into(),
    };
    let message = crate::text::printable(&crate::secrets::excerpt(&error_message(&reply.body), 200));
    Error::engine(format!("{}/v1/models gave no list of models: HTTP {}: {message}", http.address, reply.status))
        .help(help)
}

fn choose_model(models: &[Value], wanted: Option<&str>) -> Result<Value> {
    let ids = || models.iter().filter_map(|model| model["id"].as_str());
    let served = || format!("it serves {}", listed(ids().take(20).map(|id| format!("`{id}`"))));
    let are_aliases = models.windows(2).all(|pair| pair[0]["root"].is_string() && pair[0]["root"] == pair[1]["root"]);
    match wanted {
        Some(wanted) => {
            let named = |id: &str| id == wanted || id.strip_suffix(":latest") == Some(wanted);
            models.iter().find(|model| model["id"].as_str().is_some_and(named)).cloned().ok_or_else(|| {
                let help = closest(wanted, ids()).map_or_else(served, |guess| format!("did you mean `{guess}`?"));
                Error::input(format!("it has no model `{wanted}`")).help(help)
            })
        }
        None if !are_aliases => {
            Err(Error::input(served()).help("choose one with --model, or with `model` in a lineup"))
        }
        None => models
            .first()
            .filter(|model| model["id"].is_string())
            .cloned()
            .ok_or_else(|| Error::engine("it lists no model").help("load one first")),
    }
}
