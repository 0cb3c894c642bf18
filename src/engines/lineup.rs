//! Lineups: the engines of a run, from a file or from `--engine` flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Address;
use super::container::ContainerSettings;
use super::kind::Kind;
use super::matrix::{Combination, Vary, VaryError};
use crate::error::{Error, Result};
use crate::input::Document;
use crate::model::{ContainerRuntime, KvPool, Published, Tokens};
use crate::secrets;
use crate::text::{closest, listed};
use crate::time::{Nanos, Period};

/// Holds the key for engines that name no other variable.
pub const KEY_VARIABLE: &str = "ABREAST_API_KEY";

const MAX_ENGINES: usize = 64;
const MAX_NAME_CHARS: usize = 60;

/// The engines of a run. The same kind may appear twice, with other settings, another model or another build.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Lineup")]
pub struct LineupFile {
    /// The KV cache of each launched engine. abreast sets its slots and its longest request to fit.
    kv_tokens: Option<Tokens>,
    #[serde(default)]
    kv_pool: KvPool,
    /// Only one launched engine is up at a time. By default true if two would share a GPU.
    exclusive: Option<bool>,
    /// The memory bandwidth of the device, in GB/s, which sets a ceiling on one user's speed.
    memory_bandwidth_gb_s: Option<f64>,
    /// The arithmetic peak of the device at the model's precision, in TFLOP/s, for the roofline.
    peak_tflop_s: Option<f64>,
    /// The price of one engine's machine for an hour, in any currency, which gives the cost of a million tokens.
    price_per_hour: Option<f64>,
    /// Published figures, to show beside the measured ones.
    #[serde(default)]
    published: Vec<Published>,
    engine: Vec<EngineTable>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EngineTable {
    /// By default its kind.
    name: Option<String>,
    /// A built-in kind, or the path of an engine file. Detected for an attached engine.
    kind: Option<String>,
    /// Attach here, and launch nothing.
    url: Option<String>,
    /// The weights to launch with, or the model to ask an attached engine for.
    model: Option<String>,
    /// Launch it in a container from this image, which must be on this machine.
    image: Option<String>,
    /// What runs the image. By default the first of the two that has it.
    container: Option<ContainerRuntime>,
    /// Further flags for `docker run` or `podman run`.
    #[serde(default)]
    container_args: Vec<StringOrNumber>,
    /// The program, or a wrapper around it. With `image`, the one inside the container.
    command: Option<Vec<String>>,
    /// Added last. A flag given here replaces abreast's own.
    #[serde(default)]
    args: Vec<StringOrNumber>,
    #[serde(default)]
    env: BTreeMap<String, StringOrNumber>,
    /// Flags or variables, each with a list of values. There is one entry for each combination.
    #[serde(default)]
    vary: Vary,
    /// The CPUs to pin it to, as in "0-3,8".
    cpus: Option<StringOrNumber>,
    /// The environment variable that holds its API key.
    api_key_env: Option<String>,
    /// The longest wait until it is ready. By default 15 minutes.
    ready_timeout: Option<Period>,
    /// Its source folder, in which probed functions are looked up.
    source: Option<PathBuf>,
    /// The folder that it was given as `abreast probe --dir`, if it runs under that.
    probe_dir: Option<PathBuf>,
    /// The price of its machine for an hour, in place of the lineup's.
    price_per_hour: Option<f64>,
    /// Facts that abreast cannot see, such as a remote machine's `gpu` or its `kv_tokens`.
    #[serde(default)]
    disclosure: BTreeMap<String, StringOrNumber>,
}

/// A string, or a number written without its quotes.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a number")]
#[schemars(rename = "Word")]
enum StringOrNumber {
    Text(String),
    Number(serde_json::Number),
}

impl StringOrNumber {
    fn text(&self) -> String {
        match self {
            StringOrNumber::Text(text) => text.clone(),
            StringOrNumber::Number(number) => number.to_string(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Lineup {
    pub kv_tokens: Option<Tokens>,
    pub kv_pool: KvPool,
    pub exclusive: Option<bool>,
    pub memory_bandwidth_gb_s: Option<f64>,
    pub peak_tflop_s: Option<f64>,
    pub price_per_hour: Option<f64>,
    pub published: Vec<Published>,
    pub entries: Vec<LineupEntry>,
    /// For each `[[engine]]` with `vary`, the names of its entries.
    pub matrices: Vec<Vec<String>>,
}

#[derive(Clone)]
pub struct LineupEntry {
    /// None if the user gave none. The engine is then named after its kind, once that is known.
    pub name: Option<String>,
    pub kind: Option<Arc<Kind>>,
    pub deployment: Deployment,
    pub model: Option<String>,
    pub key: Option<String>,
    /// The lineup's `api_key_env`.
    pub key_variable: Option<String>,
    pub source: Option<PathBuf>,
    pub probe_dir: Option<PathBuf>,
    pub price_per_hour: Option<f64>,
    pub disclosure: BTreeMap<String, String>,
    pub varied_from: Option<Arc<VariedEntry>>,
}

/// An `[[engine]]` with `vary`, before it was expanded.
pub struct VariedEntry {
    pub base: LineupEntry,
    pub vary: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone)]
pub enum Deployment {
    Attached(Address),
    Launched(LaunchSettings),
}

/// How a lineup entry says to launch its engine.
#[derive(Clone)]
pub struct LaunchSettings {
    pub container: Option<ContainerSettings>,
    pub command: Option<Vec<String>>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cpus: Option<Vec<usize>>,
    pub ready_timeout: Nanos,
}

impl LaunchSettings {
    pub const DEFAULT_READY_TIMEOUT: Nanos = Nanos::secs(900);
}

impl Lineup {
    pub fn launched_count(&self) -> usize {
        self.entries.iter().filter(|entry| matches!(entry.deployment, Deployment::Launched(_))).count()
    }

    /// From `[NAME=]URL` values.
    pub fn attach(engines: &[String], model: Option<&str>, key_variable: Option<&str>) -> Result<Lineup> {
        let key = key_from_variable(key_variable).map_err(Error::input)?;
        let entry = |text: &String| {
            let named = text.split_once('=').filter(|(name, _)| !name.contains([':', '/', '?', '@']));
            let (name, url) = named.map_or((None, text.as_str()), |(name, url)| (Some(name), url));
            name.map(check_name).transpose().map_err(Error::input)?;
            Ok(LineupEntry {
                name: name.map(str::to_owned),
                kind: None,
                deployment: Deployment::Attached(Address::parse(url)?),
                model: model.map(str::to_owned),
                key: key.clone(),
                key_variable: key_variable.map(str::to_owned),
                source: None,
                probe_dir: None,
                price_per_hour: None,
                disclosure: BTreeMap::new(),
                varied_from: None,
            })
        };
        let entries = engines.iter().map(entry).collect::<Result<Vec<_>>>()?;
        check_names(&entries).map_err(|(_, why)| Error::input(why))?;
        Ok(Lineup { entries, ..Lineup::default() })
    }

    pub fn open(path: &Path) -> Result<Lineup> {
        let document = Document::open(path)?.ignoring_case()?;
        let file: LineupFile = document.read()?;
        let (mut entries, mut matrices) = (Vec::new(), Vec::new());
        // For each entry, the position of its table.
        let mut tables = Vec::new();
        for (position, table) in file.engine.iter().enumerate().take(MAX_ENGINES + 1) {
            let key = format!("engine.{position}");
            let entry = table.entry(&document, &key)?;
            if table.vary.is_empty() {
                entries.push(entry);
            } else {
                let matrix = table.matrix(&entry, (file.engine.len() > 1).then_some(&entries), &document, &key)?;
                matrices.push(matrix.iter().filter_map(|entry| entry.name.clone()).collect());
                entries.extend(matrix);
            }
            tables.resize(entries.len(), position);
        }
        check_names(&entries).map_err(|(position, why)| {
            document.error_at(&format!("engine.{}.name", tables.get(position).unwrap_or(&0)), why)
        })?;
        Lineup::of_file(file, entries, matrices, &document)
    }

    /// Each `[[engine]]` as one launched entry with a name, and its `vary`, which has at most `limit` combinations.
    pub fn open_for_tuning(path: &Path, limit: usize) -> Result<(Lineup, Vec<Vary>)> {
        let document = Document::open(path)?.ignoring_case()?;
        let file: LineupFile = document.read()?;
        let mut entries: Vec<LineupEntry> = Vec::new();
        for (position, table) in file.engine.iter().enumerate().take(MAX_ENGINES + 1) {
            let key = format!("engine.{position}");
            if table.url.is_some() {
                let error = document.error_at(&format!("{key}.url"), "a running engine cannot be given other flags");
                return Err(error.help("give its `kind`, `model` and `args` in place of `url`, so that it is launched"));
            }
            let mut entry = table.entry(&document, &key)?;
            table.vary.check(limit).map_err(|VaryError { key: flag, message, help }| {
                document.error_at(&format!("{key}.vary.{flag}"), message).help(help)
            })?;
            let given = file.engine.iter().map(|table| &table.name).chain(entries.iter().map(|entry| &entry.name));
            let is_taken = |name: &str| given.clone().any(|other| other.as_deref() == Some(name));
            entry.name = entry.name.or_else(|| Some(unused_name(&entry.kind.as_ref()?.name, is_taken)));
            entries.push(entry);
        }
        check_names(&entries).map_err(|(position, why)| document.error_at(&format!("engine.{position}.name"), why))?;
        let varies = file.engine.iter().map(|table| table.vary.clone()).collect();
        Ok((Lineup::of_file(file, entries, Vec::new(), &document)?, varies))
    }

    fn of_file(
        file: LineupFile,
        entries: Vec<LineupEntry>,
        matrices: Vec<Vec<String>>,
        document: &Document,
    ) -> Result<Lineup> {
        if file.kv_tokens.is_some_and(|tokens| tokens < 256) {
            return Err(document.error_at("kv_tokens", "a KV cache holds at least 256 tokens"));
        }
        if file.memory_bandwidth_gb_s.is_some_and(|bandwidth| !(1e-3..1e9).contains(&bandwidth)) {
            return Err(document.error_at("memory_bandwidth_gb_s", "give the bandwidth in GB/s, as in 3350"));
        }
        if file.peak_tflop_s.is_some_and(|peak| !(1e-6..1e9).contains(&peak)) {
            return Err(document.error_at("peak_tflop_s", "give the peak in TFLOP/s, as in 989"));
        }
        let price_per_hour = checked_price(file.price_per_hour, document, "price_per_hour")?;
        let LineupFile { kv_tokens, kv_pool, exclusive, memory_bandwidth_gb_s, peak_tflop_s, published, .. } = file;
        Ok(Lineup {
            kv_tokens,
            kv_pool,
            exclusive,
            memory_bandwidth_gb_s,
            peak_tflop_s,
            price_per_hour,
            published,
            entries,
            matrices,
        })
    }
}

impl EngineTable {
    fn entry(&self, document: &Document, table: &str) -> Result<LineupEntry> {
        let error_at = |key: &str, message: String| document.error_at(&format!("{table}.{key}"), message);
        let path_at = |key: &str, path: &Path| document.path_at(&format!("{table}.{key}"), path);
        self.name.as_deref().map(check_name).transpose().map_err(|why| error_at("name", why))?;
        let kind = self.kind.as_deref().map(|name| find_kind(name, document, &format!("{table}.kind"))).transpose()?;
        let (deployment, model, key) = match &self.url {
            Some(url) => {
                let launch_keys = [
                    ("image", self.image.is_some()),
                    ("container", self.container.is_some()),
                    ("container_args", !self.container_args.is_empty()),
                    ("command", self.command.is_some()),
                    ("args", !self.args.is_empty()),
                    ("env", !self.env.is_empty()),
                    ("vary", !self.vary.is_empty()),
                    ("cpus", self.cpus.is_some()),
                ];
                if let Some((key, _)) = launch_keys.iter().find(|(_, given)| *given) {
                    return Err(error_at(
                        key,
                        format!("`{key}` is for launching an engine, and `url` attaches to a running one"),
                    )
                    .help("remove one of them"));
                }
                if self.source.is_some() {
                    let error = error_at(
                        "source",
                        "`source` is read when an engine is launched, and `url` attaches to a running one".into(),
                    );
                    return Err(error.help("start it as `abreast probe --source DIR -- COMMAND`"));
                }
                let address = Address::parse(url).map_err(|error| error_at("url", error.to_string()))?;
                (Deployment::Attached(address), self.model.clone(), key_from_variable(self.api_key_env.as_deref()))
            }
            None => {
                if kind.as_ref().is_none_or(|kind| kind.launch.is_none()) {
                    let error = error_at(
                        "kind",
                        "this engine has no `url` to attach to, and no `kind` that can be launched".into(),
                    );
                    return Err(error.help("add url = \"localhost:8000\", or kind = \"llama.cpp\" with a `model`"));
                }
                let own = self.key_from_launch_settings().filter(|_| self.api_key_env.is_none());
                let key = own.map_or_else(|| key_from_variable(self.api_key_env.as_deref()), |key| Ok(Some(key)));
                (Deployment::Launched(self.launch_settings(document, table)?), self.model_path(document, table)?, key)
            }
        };
        Ok(LineupEntry {
            name: self.name.clone(),
            kind,
            deployment,
            model,
            key: key.map_err(|why| error_at("api_key_env", why))?,
            key_variable: self.api_key_env.clone(),
            source: self.source.as_deref().map(|path| path_at("source", path)),
            probe_dir: self.probe_dir.as_deref().map(|path| path_at("probe_dir", path)),
            price_per_hour: checked_price(self.price_per_hour, document, &format!("{table}.price_per_hour"))?,
            disclosure: self.disclosure.iter().map(|(fact, value)| (fact.clone(), value.text())).collect(),
            varied_from: None,
        })
    }

    /// The entries that `vary` makes of `base`. Each is named after its values, or numbered if that is too long.
    /// `earlier` is None if this is the lineup's only table, whose kind the names then need not repeat.
    fn matrix(
        &self,
        base: &LineupEntry,
        earlier: Option<&[LineupEntry]>,
        document: &Document,
        table: &str,
    ) -> Result<Vec<LineupEntry>> {
        let error_at = |key: &str, message: String| document.error_at(&format!("{table}.vary.{key}"), message);
        let (Deployment::Launched(settings), Some(kind)) = (&base.deployment, &base.kind) else {
            return Ok(Vec::new());
        };
        let combinations = self.vary.combinations(MAX_ENGINES);
        let combinations =
            combinations.map_err(|VaryError { key, message, help }| error_at(&key, message).help(help))?;
        let is_fixed = |key: &&str| {
            let spellings = kind.launch.as_ref().map_or(vec![*key], |launch| launch.spellings_of(key));
            settings.env.contains_key(*key) || super::flag_value(&settings.args, &spellings).is_some()
        };
        if let Some(key) = self.vary.keys().find(is_fixed) {
            return Err(
                error_at(key, format!("`{key}` is varied, and `args` or `env` sets it too")).help("remove it there")
            );
        }
        let is_taken = |name: &str| {
            earlier
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.name.as_deref())
                .any(|other| other.split(' ').next() == Some(name))
        };
        let stem = base.name.clone().unwrap_or_else(|| unused_name(&kind.name, is_taken));
        let labelled = |Combination { labels, .. }: &Combination| {
            let needs_stem = earlier.is_some() || base.name.is_some() || labels.is_empty();
            needs_stem.then_some(&stem).into_iter().chain(labels).map(String::as_str).collect::<Vec<_>>().join(" ")
        };
        let labels_fit =
            combinations.iter().map(labelled).all(|name| check_name(&name).is_ok() && secrets::redact(&name) == name);
        let named = LineupEntry { name: earlier.map(|_| stem.clone()).or(base.name.clone()), ..base.clone() };
        let base = LineupEntry {
            varied_from: Some(Arc::new(VariedEntry { base: named, vary: self.vary.to_json() })),
            ..base.clone()
        };
        let entry = |(combination, number): (&Combination, u32)| {
            let mut settings = settings.clone();
            settings.args.extend(combination.args.iter().cloned());
            settings.env.extend(combination.env.iter().cloned());
            let name = if labels_fit { labelled(combination) } else { format!("{stem} #{number}") };
            LineupEntry { name: Some(name), deployment: Deployment::Launched(settings), ..base.clone() }
        };
        Ok(combinations.iter().zip(1..).map(entry).collect())
    }

    /// The key that its own flags or variables make a launched engine ask for.
    fn key_from_launch_settings(&self) -> Option<String> {
        let args: Vec<String> = self.args.iter().map(StringOrNumber::text).collect();
        let from_env = || self.env.iter().find(|(name, _)| name.ends_with("_API_KEY")).map(|(_, key)| key.text());
        let keys = super::flag_value(&args, &["--api-key"]).or_else(from_env)?;
        keys.split(',').next().map(str::to_owned)
    }

    fn launch_settings(&self, document: &Document, table: &str) -> Result<LaunchSettings> {
        let mut command = self.command.clone();
        match command.as_deref_mut() {
            Some([]) => return Err(document.error_at(&format!("{table}.command"), "the command is empty")),
            Some([program, ..]) if program.contains('/') && self.image.is_none() => {
                *program =
                    document.path_at(&format!("{table}.command"), Path::new(program)).to_string_lossy().into_owned();
            }
            _ => {}
        }
        let cpus = self.cpus.as_ref().map(|cpus| parse_cpus(&cpus.text())).transpose();
        let container_args = self.container_args.iter().map(StringOrNumber::text).collect();
        let launch_settings = LaunchSettings {
            container: ContainerSettings::from_keys(
                self.image.clone(),
                self.container,
                container_args,
                document,
                table,
            )?,
            command,
            args: self.args.iter().map(StringOrNumber::text).collect(),
            env: self.env.iter().map(|(name, value)| (name.clone(), value.text())).collect(),
            cpus: cpus.map_err(|why| document.error_at(&format!("{table}.cpus"), why))?,
            ready_timeout: self.ready_timeout.map_or(LaunchSettings::DEFAULT_READY_TIMEOUT, |timeout| timeout.0),
        };
        // Redacting remembers each key that it finds, so that the key is hidden wherever it appears later.
        secrets::redact_command(
            &[launch_settings.command.clone().unwrap_or_default(), launch_settings.args.clone()].concat(),
        );
        for (name, value) in &launch_settings.env {
            secrets::redact_named(name, value);
        }
        Ok(launch_settings)
    }

    /// A file or folder beside the lineup, or else a name that the engine or its wrapper resolves.
    fn model_path(&self, document: &Document, table: &str) -> Result<Option<String>> {
        let Some(model) = &self.model else { return Ok(None) };
        let key = format!("{table}.model");
        let path = document.path_at(&key, Path::new(model));
        // A container's own flags may mount it.
        let is_wrapped =
            self.command.as_ref().is_some_and(|command| command.len() > 1) || !self.container_args.is_empty();
        match std::path::absolute(&path) {
            Ok(path) if path.exists() => Ok(Some(path.to_string_lossy().into_owned())),
            _ if !is_wrapped && (model.starts_with(['/', '.', '~']) || model.ends_with(".gguf")) => Err(document
                .error_at(&key, format!("{} does not exist", path.display()))
                .help("paths are relative to the lineup's folder")),
            _ => Ok(Some(model.clone())),
        }
    }
}

fn checked_price(price: Option<f64>, document: &Document, key: &str) -> Result<Option<f64>> {
    if price.is_some_and(|price| !(1e-9..1e12).contains(&price)) {
        return Err(document.error_at(key, "give the price of one hour as a number above 0, as in 2.49"));
    }
    Ok(price)
}

fn find_kind(name: &str, document: &Document, key: &str) -> Result<Arc<Kind>> {
    let path = document.path_at(key, Path::new(name));
    Kind::built_in(name).or_else(|| path.is_file().then(|| Kind::open(&path))).unwrap_or_else(|| {
        let error = document.error_at(key, format!("`{name}` is neither a built-in kind nor an engine file"));
        Err(error.help(match closest(name, Kind::built_in_names()) {
            Some(guess) => format!("did you mean `{guess}`?"),
            None => format!("the built-in kinds are {}", listed(Kind::built_in_names())),
        }))
    })
}

fn key_from_variable(variable: Option<&str>) -> std::result::Result<Option<String>, String> {
    let key = std::env::var(variable.unwrap_or(KEY_VARIABLE)).ok().filter(|key| !key.trim().is_empty());
    if let Some(key) = &key {
        secrets::remember(key.trim());
    }
    match variable {
        Some(variable)
            if key.is_none() && variable.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') =>
        {
            Err(format!("the variable {variable} is not set; export it with the engine's key"))
        }
        Some(variable) if key.is_none() => {
            secrets::remember(variable);
            Err("no variable of this name is set; give the name of the variable that holds the key, not the key".into())
        }
        _ => Ok(key),
    }
}

/// What an engine is called where the user gave no name: its kind, with a number if that is taken.
pub fn unused_name(kind: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (1..).map(|number| if number == 1 { kind.to_owned() } else { format!("{kind}-{number}") });
    names.find(|name| !is_taken(name)).unwrap_or_default()
}

fn check_name(name: &str) -> std::result::Result<(), String> {
    let usable = !name.trim().is_empty() && name.chars().count() <= MAX_NAME_CHARS && !name.contains(char::is_control);
    if !usable {
        return Err("an engine's name has from 1 to 60 characters, none of them a control character".into());
    }
    Ok(())
}

fn check_names(entries: &[LineupEntry]) -> std::result::Result<(), (usize, String)> {
    if !(1..=MAX_ENGINES).contains(&entries.len()) {
        return Err((0, format!("a lineup has from 1 to {MAX_ENGINES} engines")));
    }
    for (position, entry) in entries.iter().enumerate() {
        if let Some(name) = &entry.name
            && entries[..position].iter().any(|earlier| earlier.name == entry.name)
        {
            return Err((position, format!("two engines are called `{name}`")));
        }
    }
    Ok(())
}

fn parse_cpus(text: &str) -> std::result::Result<Vec<usize>, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < 1024).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let cpus: Vec<usize> = ranges.ok_or("write CPUs like \"0\" or \"0-3,8\"")?.into_iter().flatten().collect();
    let allowed = crate::machine::allowed_cpus().ok_or("pinning to CPUs works only on Linux")?;
    match cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => Err(format!("CPU {cpu} is not one of the {} that this process may use", allowed.len())),
        None => Ok(cpus),
    }
}
