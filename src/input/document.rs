//! A TOML file merged with `--set` values. Each key keeps its source location.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};
use crate::text::closest;

/// Tables whose keys are passed on as they are, so that their letter case matters.
const CASE_SENSITIVE_TABLES: [&str; 5] = ["body", "headers", "env", "disclosure", "vary"];

/// Keys whose value is one of a few words.
const ENUM_KEYS: [&str; 8] = ["dist", "endpoint", "format", "history", "kv_pool", "popularity", "process", "time_unit"];

const MAX_VARIANTS: usize = 100;

#[derive(Clone)]
pub struct Document {
    /// Their spans do not overlap: each source starts where the one before it ends.
    sources: Vec<Rc<TomlSource>>,
    table: DeTable<'static>,
    aliases: KeyPairs,
}

/// Pairs of dotted keys, such as `arrival.users`.
pub type KeyPairs = &'static [(&'static str, &'static str)];

/// A `KEY=VALUE` from the command line.
pub struct Override {
    /// The flag that gave it, for errors to name.
    pub flag: &'static str,
    pub text: String,
}

impl Override {
    /// From the values of `--set`.
    pub fn all(texts: &[String]) -> Vec<Override> {
        texts.iter().map(|text| Override { flag: "--set", text: text.clone() }).collect()
    }
}

struct TomlSource {
    origin: String,
    folder: PathBuf,
    start: usize,
    text: String,
}

impl Document {
    pub fn open(path: &Path) -> Result<Document> {
        let text = super::read_text(path, super::MAX_SETTINGS_BYTES)?;
        Document::parse(&path.display().to_string(), path.parent().unwrap_or(Path::new("")), text)
    }

    pub fn built_in(name: &str, text: &str) -> Result<Document> {
        Document::parse(name, Path::new(""), text.to_owned())
    }

    fn parse(origin: &str, folder: &Path, text: String) -> Result<Document> {
        let mut document = Document { sources: Vec::new(), table: DeTable::new(), aliases: &[] };
        document.table = document.add_source(origin, folder, text)?;
        Ok(document)
    }

    fn add_source(&mut self, origin: &str, folder: &Path, text: String) -> Result<DeTable<'static>> {
        let start = self.sources.last().map_or(0, |last| last.start + last.text.len() + 1);
        // Leaked because the parsed table borrows it. A process reads only a few such files.
        let padded = (" ".repeat(start) + &text).leak();
        self.sources.push(Rc::new(TomlSource { origin: origin.to_owned(), folder: folder.to_owned(), start, text }));
        DeTable::parse(padded).map(Spanned::into_inner).map_err(|error| self.explain(&error))
    }

    /// Reads keys and choices in any letter case, and `-` as `_`.
    pub fn ignoring_case(mut self) -> Result<Document> {
        self.table = self.lowercased(self.table.clone())?;
        Ok(self)
    }

    /// Reads the first key of each pair as the second, here and in everything that is merged in later.
    pub fn with_aliases(mut self, aliases: KeyPairs) -> Result<Document> {
        self.aliases = aliases;
        self.table = self.without_aliases(self.table.clone())?;
        Ok(self)
    }

    /// See [`Document::overlay`] for `conflicts`.
    pub fn set(&mut self, overrides: &[Override], conflicts: KeyPairs) -> Result<()> {
        let mut layer = DeTable::new();
        for Override { flag, text: setting } in overrides {
            let Some((key, value)) = setting.split_once('=') else {
                let error = Error::input(format!("--set {setting} has no value"));
                return Err(error.help("write --set KEY=VALUE, as in --set arrival.users=8"));
            };
            let is_toml = DeValue::parse(value.trim()).is_ok() || value.starts_with(['[', '{', '"']);
            let value = if is_toml { value.to_owned() } else { toml::Value::from(value).to_string() };
            let table = self.add_source(flag, Path::new(""), format!("{key}={value}"))?;
            merge(&mut layer, self.without_aliases(self.lowercased(table)?)?);
        }
        self.overlay(layer, conflicts);
        Ok(())
    }

    /// One document for each table of the array `key`, merged over the other keys. Without the array, just this
    /// document.
    pub fn variants(mut self, key: &str, conflicts: KeyPairs) -> Result<Vec<Document>> {
        let Some(list) = self.table.remove(key) else { return Ok(vec![self]) };
        let not_tables = || self.locate(Error::input(format!("write each one as a [[{key}]] table")), list.span());
        let items = list.get_ref().as_array().filter(|items| !items.is_empty()).ok_or_else(not_tables)?;
        if items.len() > MAX_VARIANTS {
            let error = Error::input(format!("there are more [[{key}]] tables than the limit of {MAX_VARIANTS}"));
            return Err(self.locate(error, items[MAX_VARIANTS].span()));
        }
        let variant = |item: &Spanned<DeValue<'static>>| {
            let mut variant = self.clone();
            let layer = item.get_ref().as_table().ok_or_else(not_tables)?.clone();
            variant.overlay(self.without_aliases(layer)?, conflicts);
            Ok(variant)
        };
        items.iter().map(variant).collect()
    }

    /// Merges `layer` in. Where it has the first key of a pair of `conflicts`, the document's second key is removed.
    fn overlay(&mut self, layer: DeTable<'static>, conflicts: KeyPairs) {
        for (_, dropped) in conflicts.iter().filter(|(kept, _)| find(&layer, kept).is_some()) {
            remove(&mut self.table, dropped);
        }
        merge(&mut self.table, layer);
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let table = Spanned::new(0..0, self.table.clone());
        T::deserialize(toml::de::Deserializer::from(table)).map_err(|error| self.explain(&error))
    }

    pub fn has(&self, key: &str) -> bool {
        find(&self.table, key).is_some()
    }

    /// Whether the command line gave this key.
    pub fn is_overridden(&self, key: &str) -> bool {
        let first_override = self.sources.get(1).map_or(usize::MAX, |source| source.start);
        find(&self.table, key).is_some_and(|value| value.span().start >= first_override)
    }

    /// An error at `key`, a dotted path such as `engine.1.model`, or at the nearest table around it.
    pub fn error_at(&self, key: &str, message: impl Into<String>) -> Error {
        let mut keys = std::iter::successors(Some(key), |key| key.rsplit_once('.').map(|(outer, _)| outer));
        self.locate(Error::input(message), keys.find_map(|key| find(&self.table, key)).map_or(0..0, Spanned::span))
    }

    /// A path given at `key`, taken from the folder of the file that gave it.
    pub fn path_at(&self, key: &str, path: &Path) -> PathBuf {
        let start = find(&self.table, key).map_or(0, |value| value.span().start);
        super::resolve_path(self.source_at(start).map_or(Path::new(""), |source| &source.folder), path)
    }

    fn source_at(&self, offset: usize) -> Option<&Rc<TomlSource>> {
        self.sources.iter().rfind(|source| source.start <= offset)
    }

    fn locate(&self, error: Error, span: Range<usize>) -> Error {
        match self.source_at(span.start) {
            Some(source) if span.end == 0 => error.about(&source.origin),
            Some(source) => error.at(&source.origin, &source.text, span.start - source.start..span.end - source.start),
            None => error,
        }
    }

    /// Rewords serde's message for someone who writes TOML, not Rust.
    fn explain(&self, error: &toml::de::Error) -> Error {
        let mut message = error.message().trim().to_owned();
        for (serde, plain) in [
            ("unknown field", "unknown key"),
            ("unknown variant", "unknown choice"),
            ("missing field", "missing key"),
            ("expected u32", "expected a whole number from 0 to 4,294,967,295"),
            ("expected u64", "expected a whole number, 0 or more"),
            ("expected f64", "expected a number"),
            ("expected a sequence", "expected a list"),
        ] {
            message = message.replace(serde, plain);
        }
        if let Some((before, _)) = message.split_once("expected struct ") {
            message = format!("{before}expected a table");
        }
        let explained = match message.split_once(", expected ").filter(|_| message.starts_with("unknown ")) {
            Some((unknown, known)) => {
                let known: Vec<&str> = known.split('`').skip(1).step_by(2).collect();
                let guess = closest(unknown.split('`').nth(1).unwrap_or_default(), known.iter().copied());
                Error::input(unknown).help(match guess {
                    Some(guess) => format!("did you mean `{guess}`?"),
                    None => format!("the choices here are {}", known.join(", ")),
                })
            }
            None if self.is_at_comma(error) => Error::input(message).help("write a list in brackets, as in [1, 4, 16]"),
            None => Error::input(message),
        };
        self.locate(explained, error.span().unwrap_or(0..0))
    }

    fn is_at_comma(&self, error: &toml::de::Error) -> bool {
        let rest = |span: Range<usize>| {
            let source = self.source_at(span.start)?;
            source.text.get(span.start - source.start..)
        };
        error.span().and_then(rest).is_some_and(|rest| rest.starts_with(','))
    }

    fn without_aliases(&self, mut table: DeTable<'static>) -> Result<DeTable<'static>> {
        for (alias, key) in self.aliases {
            let Some((value, (outer, inner))) = remove(&mut table, alias).zip(key.split_once('.')) else { continue };
            let span = value.span();
            if find(&table, key).is_some() {
                let error = Error::input(format!("`{alias}` is another name for `{key}`, which is given too"));
                return Err(self.locate(error.help("remove one of them"), span));
            }
            let table_of =
                |name: &'static str, value| DeTable::from_iter([(Spanned::new(span.clone(), name.into()), value)]);
            let inner = Spanned::new(span.clone(), DeValue::Table(table_of(inner, value)));
            merge(&mut table, table_of(outer, inner));
        }
        Ok(table)
    }

    fn lowercased(&self, table: DeTable<'static>) -> Result<DeTable<'static>> {
        let mut lowercased = DeTable::new();
        for (key, mut value) in table {
            let name = key.get_ref().to_lowercase().replace('-', "_");
            if !CASE_SENSITIVE_TABLES.contains(&name.as_str()) {
                self.lowercase_value(&name, value.get_mut())?;
            }
            if lowercased.insert(Spanned::new(key.span(), name.clone().into()), value).is_some() {
                return Err(self.locate(Error::input(format!("`{name}` is given twice, in two spellings")), key.span()));
            }
        }
        Ok(lowercased)
    }

    fn lowercase_value(&self, key: &str, value: &mut DeValue<'static>) -> Result<()> {
        match value {
            DeValue::String(text) if ENUM_KEYS.contains(&key) => *text = text.trim().to_lowercase().into(),
            DeValue::Table(table) => *table = self.lowercased(std::mem::take(table))?,
            DeValue::Array(items) => items.iter_mut().try_for_each(|item| self.lowercase_value(key, item.get_mut()))?,
            _ => {}
        }
        Ok(())
    }
}

fn find<'a>(table: &'a DeTable<'static>, key: &str) -> Option<&'a Spanned<DeValue<'static>>> {
    let mut parts = key.split('.');
    let first = table.get(parts.next()?)?;
    parts.try_fold(first, |value, part| match value.get_ref() {
        DeValue::Table(table) => table.get(part),
        DeValue::Array(items) => items.get(part.parse::<usize>().ok()?),
        _ => None,
    })
}

fn remove(table: &mut DeTable<'static>, key: &str) -> Option<Spanned<DeValue<'static>>> {
    let Some((outer, inner)) = key.split_once('.') else { return table.remove(key) };
    match table.get_mut(outer)?.get_mut() {
        DeValue::Table(outer) => remove(outer, inner),
        _ => None,
    }
}

/// Tables merge key by key, except that one naming a `dist` is a whole new distribution.
fn merge(base: &mut DeTable<'static>, layer: DeTable<'static>) {
    for (key, value) in layer {
        match (base.get_mut(key.get_ref().as_ref()).map(Spanned::get_mut), value.get_ref()) {
            (Some(DeValue::Table(below)), DeValue::Table(above)) if !above.contains_key("dist") => {
                merge(below, above.clone());
            }
            _ => {
                base.remove(key.get_ref().as_ref());
                base.insert(key, value);
            }
        }
    }
}
