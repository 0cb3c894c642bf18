//! What can be read from one running engine, and whether an evidence rule matches that.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use regex_lite::Regex;
use serde_json::Value;

use super::binary;
use super::rules::{BuildRules, Evidence};
use crate::engines::{Identity, LaunchInfo, flag_value, path_for, weights};
use crate::machine::{self, Process};
use crate::secrets;

/// Each part is None, or empty, where it could not be read.
#[derive(Default)]
pub struct Observation<'a> {
    /// The flags of the engine's CPU. None unless its process was found on this machine.
    pub cpu_flags: Option<BTreeSet<String>>,
    pub command: Option<Vec<String>>,
    pub environment: BTreeMap<String, String>,
    pub spellings: &'a [Vec<String>],
    pub log: Option<&'a str>,
    pub mapped_files: Option<BTreeSet<String>>,
    /// The mapped files that hold its code.
    pub code: Vec<PathBuf>,
    /// The model's layers, the output layer included.
    pub layers: Option<u64>,
    pub server: Option<&'a Identity>,
    pub pages: RefCell<HashMap<String, Option<Value>>>,
}

pub struct Detection {
    pub is_detected: bool,
    /// Where it was seen, such as "its log".
    pub seen_in: String,
}

impl<'a> Observation<'a> {
    pub fn of(rules: &BuildRules, identity: &'a Identity, launched: Option<&'a LaunchInfo>) -> Observation<'a> {
        let mut observation = Observation {
            spellings: identity.kind.launch.as_ref().map_or(&[], |launch| &launch.spellings),
            server: Some(identity),
            ..Observation::default()
        };
        if let Some(launched) = launched {
            observation.log = Some(&launched.log);
            observation.command = Some(launched.command.words());
            observation.environment = launched.command.whole_env();
        }
        let is_engine = |process: &Process| {
            let command = process.command().map(|words| without_folders(&words));
            rules.process.as_ref().zip(command).is_some_and(|(pattern, command)| is_match(pattern, &command))
        };
        let address = &identity.http.address;
        let candidates = match launched {
            Some(launched) => launched.pids.iter().copied().map(Process).collect(),
            None if address.is_loopback() && rules.process.is_some() => {
                machine::listeners(address.host(), address.port())
            }
            None => Vec::new(),
        };
        let engine = candidates.into_iter().find(is_engine);
        if let Some(engine) = engine {
            let children: Vec<Process> = machine::descendants(engine.0).into_iter().map(Process).collect();
            observation.read_process(rules, engine, &children);
            // A router starts one engine for each model, with flags of its own.
            if children.iter().any(|child| is_engine(child) && child.command() != observation.command) {
                observation.command = None;
            }
        }
        let checkpoint = identity.facts.get("checkpoint").map(Path::new);
        let checkpoint = match engine {
            Some(engine) => checkpoint.map(|path| engine.resolve(path)),
            None => checkpoint.filter(|_| launched.is_some()).map(Path::to_owned),
        };
        observation.layers = checkpoint.and_then(|path| weights::gguf_layers(&path));
        observation
    }

    /// The process's own command and environment replace the lineup's, since a wrapper script may have added flags.
    fn read_process(&mut self, rules: &BuildRules, engine: Process, children: &[Process]) {
        self.cpu_flags = Some(machine::cpu_flags());
        if let Some(environment) = engine.environment() {
            self.command = engine.command();
            self.environment = environment;
        }
        let Some(mut files) = engine.mapped_files() else { return };
        files.extend(children.iter().filter_map(|child| child.mapped_files()).flatten());
        if let Some(code) = rules.code.as_ref().and_then(|pattern| Regex::new(pattern).ok()) {
            let paths = files.iter().filter(|path| code.is_match(path));
            self.code = paths.map(|path| engine.resolve(Path::new(path))).collect();
        }
        self.mapped_files = Some(files);
    }

    /// The result of the first evidence that is conclusive.
    pub fn detect(&self, evidence: &[Evidence]) -> Option<Detection> {
        evidence.iter().find_map(|evidence| {
            let (value, seen_in) = self.read(evidence)?;
            let is_detected = self.interpret(evidence, &value)?;
            Some(Detection { is_detected, seen_in: secrets::excerpt(&seen_in, 120) })
        })
    }

    fn interpret(&self, evidence: &Evidence, value: &str) -> Option<bool> {
        let matches = |pattern: &Option<String>| {
            pattern.as_ref().is_some_and(|pattern| is_match(&format!("^(?s:{pattern})$"), value))
        };
        if matches(&evidence.yes) {
            Some(true)
        } else if matches(&evidence.no) {
            Some(false)
        } else if evidence.counts_gpu_layers {
            Some(value.parse::<u64>().ok()? < self.layers?)
        } else {
            None
        }
    }

    /// The value from the evidence's source, and a description of that source.
    fn read(&self, evidence: &Evidence) -> Option<(String, String)> {
        let or_default = |found: Option<String>, source: &str| {
            found.or_else(|| evidence.default.clone()).map(|value| (value, source.to_owned()))
        };
        if let (Some(path), Some(pointer)) = (&evidence.path, &evidence.pointer) {
            let page = self.page(path)?;
            let value = page.pointer(pointer).filter(|value| !value.is_null());
            let text = value.map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
            return or_default(text, &format!("its {}", path.split('?').next()?));
        }
        if let Some(flag) = &evidence.flag {
            return match self.flag(self.command.as_ref()?, flag) {
                Some(value) if value == "true" => Some((value, format!("`{flag}`"))),
                Some(value) => Some((value.clone(), format!("`{flag}={value}`"))),
                None => or_default(None, "its command"),
            };
        }
        if let Some(pattern) = &evidence.command {
            let command = self.command.as_ref()?.join(" ");
            return or_default(first_group(&Regex::new(pattern).ok()?, &command), "its command");
        }
        if let Some(pattern) = &evidence.log {
            return or_default(first_group(&Regex::new(pattern).ok()?, self.log?), "its log");
        }
        if let Some(pattern) = &evidence.mapped {
            let regex = Regex::new(pattern).ok()?;
            let found = self.mapped_files.as_ref()?.iter().find_map(|path| first_group(&regex, path));
            return or_default(found, "the files that it loaded");
        }
        if let Some(function) = &evidence.function {
            // A build that chooses a library at run time may leave the ones that it tried in memory.
            let numbers = self.code.iter().filter_map(|path| Some((binary::returned_number(path, function)?, path)));
            return numbers.max().map(|(number, path)| (number.to_string(), file_name(path)));
        }
        let text = evidence.text.as_ref().filter(|_| !self.code.is_empty())?;
        for path in &self.code {
            if binary::contains_text(path, text)? {
                return Some(("true".into(), file_name(path)));
            }
        }
        Some(("false".into(), "its code".into()))
    }

    fn flag(&self, command: &[String], flag: &str) -> Option<String> {
        let group = self.spellings.iter().find(|group| group.iter().any(|spelling| spelling == flag));
        let spellings = group.map_or(vec![flag], |group| group.iter().map(String::as_str).collect());
        flag_value(command, &spellings).or_else(|| self.environment.get(flag).cloned())
    }

    fn page(&self, path: &str) -> Option<Value> {
        let get = || {
            let server = self.server?;
            server.http.get(&path_for(path, &server.model)).ok().filter(|reply| reply.status == 200)?.json()
        };
        self.pages.borrow_mut().entry(path.to_owned()).or_insert_with(get).clone()
    }
}

/// A command line in which the program, and the script that it may be running, have only their file names.
pub fn without_folders(words: &[String]) -> String {
    let (program, arguments) = words.split_at(words.len().min(2));
    let program = program.iter().map(|word| file_name(Path::new(word)));
    program.chain(arguments.iter().cloned()).collect::<Vec<_>>().join(" ")
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_match(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).is_ok_and(|regex| regex.is_match(text))
}

fn first_group(regex: &Regex, text: &str) -> Option<String> {
    Some(regex.captures(text)?.get(1)?.as_str().to_owned())
}
