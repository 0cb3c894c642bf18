//! The `[build]` table of an engine file: the handicaps that this kind of engine can have, and how each shows.

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::Result;
use crate::input::Document;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildRules {
    /// A regular expression over a command line, which tells the engine's process from a proxy or a tunnel.
    pub process: Option<String>,
    /// A regular expression over the paths of loaded files, which chooses those that `function` and `text` read.
    pub code: Option<String>,
    /// Without it, the engine is taken to compute on the CPU.
    pub gpu: Option<GpuRule>,
    pub vector_instructions: Option<VectorRule>,
    pub handicap: Vec<HandicapRule>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GpuRule {
    /// Shows whether the engine computes on a GPU.
    pub evidence: Vec<Evidence>,
    /// For an engine that leaves the machine's GPU unused.
    pub remedy: String,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VectorRule {
    pub set: Vec<InstructionSet>,
    pub remedy: String,
    /// How the user can make it detectable, shown if no evidence is conclusive.
    pub hint: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InstructionSet {
    pub name: String,
    /// Its name in /proc/cpuinfo.
    pub cpu_flag: String,
    /// Shows whether the build uses it.
    pub evidence: Vec<Evidence>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HandicapRule {
    /// A noun, such as "eager mode".
    pub name: String,
    /// What follows the engine's name when it has the handicap, such as "runs in eager mode".
    pub phrase: String,
    pub remedy: String,
    /// How the user can make it detectable, shown if no evidence is conclusive.
    pub hint: Option<String>,
    /// It is no handicap for an engine that computes on the CPU alone.
    #[serde(default)]
    pub only_on_gpu: bool,
    /// With it, the CPU computes part of the model, so that its vector instructions matter.
    #[serde(default)]
    pub computes_on_cpu: bool,
    /// Shows whether the engine has the handicap.
    pub evidence: Vec<Evidence>,
}

/// One source to read, and what its value means. In a list, the first conclusive one is used.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Evidence {
    /// A path to GET, with `pointer` into its JSON.
    pub path: Option<String>,
    pub pointer: Option<String>,
    /// A flag in any of its spellings, or a variable.
    pub flag: Option<String>,
    /// A regular expression over the command line, whose first group is the value.
    pub command: Option<String>,
    /// The same over a launched engine's log.
    pub log: Option<String>,
    /// The same over the path of each file that its processes have mapped.
    pub mapped: Option<String>,
    /// A function in its code that only returns a number, which is the value.
    pub function: Option<String>,
    /// The value is `true` if its code holds this text, and otherwise `false`.
    pub text: Option<String>,
    /// The value if the source could be read and had no match.
    pub default: Option<String>,
    /// The answer is yes if this regular expression matches the whole value.
    pub yes: Option<String>,
    /// The answer is no if this one does.
    pub no: Option<String>,
    /// A number is a count of layers on the GPU, and the answer is whether the model has more.
    pub counts_gpu_layers: bool,
}

impl BuildRules {
    pub fn validate(&self, document: &Document) -> Result<()> {
        check_pattern(document, "build.process", &self.process)?;
        check_pattern(document, "build.code", &self.code)?;
        let mut lists = Vec::new();
        lists.extend(self.gpu.iter().map(|gpu| ("build.gpu".to_owned(), &gpu.evidence)));
        for (index, set) in self.vector_instructions.iter().flat_map(|rule| &rule.set).enumerate() {
            lists.push((format!("build.vector_instructions.set.{index}"), &set.evidence));
        }
        for (index, rule) in self.handicap.iter().enumerate() {
            if rule.only_on_gpu && self.gpu.is_none() {
                let key = format!("build.handicap.{index}.only_on_gpu");
                let error = document.error_at(&key, "nothing says when this engine is on a GPU");
                return Err(error.help("add a [build.gpu] table with its evidence"));
            }
            lists.push((format!("build.handicap.{index}"), &rule.evidence));
        }
        for (key, list) in lists {
            for (index, evidence) in list.iter().enumerate() {
                evidence.validate(self, document, &format!("{key}.evidence.{index}"))?;
            }
        }
        if self.vector_instructions.is_some() && self.process.is_none() {
            let cause = "the CPU is known only for an engine whose process is found on this machine";
            return Err(document.error_at("build.vector_instructions", cause).help("add `process` to [build]"));
        }
        Ok(())
    }
}

impl Evidence {
    fn validate(&self, rules: &BuildRules, document: &Document, key: &str) -> Result<()> {
        let refuse = |cause: &str, help: &str| Err(document.error_at(key, cause).help(help));
        let sources = [&self.path, &self.flag, &self.command, &self.log, &self.mapped, &self.function, &self.text];
        if sources.into_iter().flatten().count() != 1 || self.path.is_some() != self.pointer.is_some() {
            let help = "give one of `path` with `pointer`, `flag`, `command`, `log`, `mapped`, `function` and `text`";
            return refuse("evidence needs exactly one source", help);
        }
        if [&self.path, &self.pointer].into_iter().flatten().any(|text| !text.starts_with('/')) {
            return refuse("a path or a pointer starts with a slash", "put \"/\" before it");
        }
        if self.yes.is_none() && self.no.is_none() && !self.counts_gpu_layers {
            return refuse("this evidence can give no answer", "add `yes` or `no`, with the values that mean it");
        }
        let reads_code = self.function.is_some() || self.text.is_some();
        if reads_code && rules.code.is_none() {
            return refuse("nothing says which files hold the engine's code", "add `code` to [build]");
        }
        if (reads_code || self.mapped.is_some()) && rules.process.is_none() {
            return refuse("nothing says which process is the engine", "add `process` to [build]");
        }
        for (name, pattern) in [("command", &self.command), ("log", &self.log), ("mapped", &self.mapped)] {
            let regex = check_pattern(document, &format!("{key}.{name}"), pattern)?;
            if regex.is_some_and(|regex| regex.captures_len() < 2) {
                return refuse(&format!("`{name}` has no group"), "put brackets around the part that is the value");
            }
        }
        check_pattern(document, &format!("{key}.yes"), &self.yes)?;
        check_pattern(document, &format!("{key}.no"), &self.no)?;
        Ok(())
    }
}

fn check_pattern(document: &Document, key: &str, pattern: &Option<String>) -> Result<Option<Regex>> {
    pattern.as_deref().map(Regex::new).transpose().map_err(|cause| {
        document
            .error_at(key, format!("this is not a regular expression: {cause}"))
            .help("put a backslash before a character that stands for itself, such as \\(")
    })
}
