//! The environment of each launched engine, kept beside the journal so that a resumed study can tell whether it changed.
//!
//! The manifest cannot tell: it has no inherited variables, and no values but those of settings.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::changes;
use crate::engines::{Deployment, KnownSettings, Lineup, LineupEntry, given_variables};
use crate::error::{Error, Result};
use crate::model::Manifest;
use crate::secrets;
use crate::tables::Folder;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Makes it slow to guess a password from its digest.
const DIGEST_ROUNDS: NonZeroU32 = NonZeroU32::new(20_000).expect("not zero");

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Variable {
    Setting(String),
    Digest(u32),
}

type Variables = BTreeMap<String, Variable>;

pub fn store(folder: &Folder, lineup: &Lineup, salt: u64) -> Result<()> {
    let engines: Vec<Variables> = lineup.entries.iter().map(|entry| variables(entry, salt)).collect();
    folder.write_private(Folder::ENVIRONMENT, serde_json::json!(engines).to_string().as_bytes())
}

/// A study that an older release began has no such file, and passes.
pub fn check(folder: &Folder, lineup: &Lineup, manifest: &Manifest) -> Result<()> {
    let path = folder.path.join(Folder::ENVIRONMENT);
    if !path.exists() {
        return Ok(());
    }
    let text = crate::input::read_text(&path, MAX_FILE_BYTES)?;
    let stored: Vec<Variables> = serde_json::from_str(&text)
        .map_err(|cause| Error::file("read", &path, cause).help("remove it to resume without this check"))?;
    for ((earlier, entry), record) in stored.iter().zip(&lineup.entries).zip(&manifest.engines) {
        let now = variables(entry, manifest.salt);
        let names: BTreeSet<&String> = earlier.keys().chain(now.keys()).collect();
        let changed: Vec<String> =
            names.into_iter().filter_map(|name| describe_change(name, earlier.get(name), now.get(name))).collect();
        changes::refuse(&changed).map_err(|error| error.about(&record.name))?;
    }
    Ok(())
}

fn describe_change(name: &str, earlier: Option<&Variable>, now: Option<&Variable>) -> Option<String> {
    let what = format!("its variable {name}");
    match (earlier, now) {
        _ if earlier == now => None,
        (Some(Variable::Setting(earlier)), Some(Variable::Setting(now))) => {
            changes::of_value(&what, Some(earlier), Some(now))
        }
        (None, _) => Some(format!("{what} is now set")),
        (_, None) => Some(format!("{what} is no longer set")),
        _ => Some(format!("{what} has another value")),
    }
}

/// The settings that the engine inherits, and all that the lineup gives it except keys, which may be replaced.
fn variables(entry: &LineupEntry, salt: u64) -> Variables {
    let (Deployment::Launched(launch_settings), Some(kind)) = (&entry.deployment, &entry.kind) else {
        return Variables::new();
    };
    let settings = KnownSettings::of(kind);
    let mut variables = Variables::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if settings.includes(&name) {
            variables.insert(name.into_owned(), Variable::Setting(secrets::redact(&value.to_string_lossy())));
        }
    }
    let words = [launch_settings.command.as_deref().unwrap_or_default(), &launch_settings.args].concat();
    for (name, value) in given_variables(&launch_settings.env, &words) {
        if settings.includes(name) {
            variables.insert(name.to_owned(), Variable::Setting(secrets::redact(value)));
        } else if !secrets::is_secret_name(name) {
            variables.insert(name.to_owned(), Variable::Digest(digest(value, salt)));
        }
    }
    variables
}

fn digest(value: &str, salt: u64) -> u32 {
    let mut digest = [0; 4];
    let algorithm = ring::pbkdf2::PBKDF2_HMAC_SHA256;
    ring::pbkdf2::derive(algorithm, DIGEST_ROUNDS, &salt.to_le_bytes(), value.as_bytes(), &mut digest);
    u32::from_le_bytes(digest)
}
