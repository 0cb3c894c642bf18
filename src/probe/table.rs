//! The `[probes]` table of an engine file: which functions to time, and how to tell whose request each call serves.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::native::Operand;
use super::operators::OperatorRules;
use crate::model::{Mark, Work};

/// How to follow a request through one kind of engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Probes {
    pub mechanism: Mechanism,
    /// The engine's name as a Python or conda package, whose metadata gives its version.
    pub package: Option<String>,
    /// Native: the engine's program and libraries are those with one of these words in their file name.
    #[serde(default)]
    pub modules: Vec<String>,
    /// The size of each process's event buffer, in MiB. When it is full, the oldest events go.
    #[serde(default = "default_buffer_mib")]
    pub buffer_mib: u16,
    /// The port that it serves on unless it is given one. Left out if that differs between versions.
    pub port: Option<u16>,
    /// The variable that sets its port where `--port` does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_env: Option<String>,
    pub upstream: Option<Upstream>,
    #[serde(rename = "point")]
    pub points: Vec<ProbePoint>,
    /// Without it, operators are not timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operators: Option<OperatorRules>,
}

fn default_buffer_mib() -> u16 {
    128
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mechanism {
    Python,
    Native,
}

/// Where the engine's source can be read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    /// What goes before a file's path. `{revision}` stands for a tag or a commit.
    pub url: String,
    /// The tag of a release. `{version}` stands for the package's version.
    pub tag: String,
    /// Only files that start with this are in the repository.
    #[serde(default)]
    pub within: String,
}

/// One function to time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Point")]
pub struct ProbePoint {
    /// Its qualified name. A C++ name may go on with the start of its parameters, to choose an overload.
    pub name: String,
    /// Where it is defined. For Python this also names the module.
    pub file: Option<String>,
    /// Its names or files in other versions. Every one that is found is probed.
    #[serde(default)]
    pub also: Vec<Alternative>,
    /// Only some versions or configurations have it, so its absence is expected.
    #[serde(default)]
    pub optional: bool,
    #[serde(default)]
    pub stage: Work,
    /// The point in which this function blocks. If that one never fires, this one's time counts as waiting.
    pub waits_in: Option<String>,
    pub mark: Option<Mark>,
    /// Marks that replace `mark` when `value` is one of these numbers.
    #[serde(default)]
    pub mark_by_value: BTreeMap<String, Mark>,
    /// Where a call's requests come from, if it reads no id itself.
    pub ids: Option<Relation>,
    /// Python: the client's request id, which becomes the context of every call that this function starts.
    pub request: Option<String>,
    /// The engine's own id for the request; in Python it may be a list. If it is read in a request's context, it is
    /// linked to that request.
    pub task: Option<String>,
    /// Native: the slot's number. If it is read together with `task`, it is linked to that task.
    pub slot: Option<String>,
    /// Python: the batch, as a list of (task, tokens, position, is prefill).
    pub batch: Option<String>,
    /// Python: the function runs one step of a PyTorch model, whose operators may be timed. This is a list of each
    /// request's tokens in it, or None in a process that is to be left alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operators: Option<String>,
    /// A number to keep with the call.
    pub value: Option<String>,
    /// Native: a built-in routine that reads the ids.
    pub action: Option<Action>,
    /// The channel through which it passes the request on while it runs.
    pub sends: Option<String>,
    /// The channel through which its caller passes the request on after it returns.
    pub then_sends: Option<String>,
    /// The channel through which it receives the request.
    pub receives: Option<String>,
    /// The role of a process that runs it. The first such point in the file decides.
    pub process: Option<String>,
    /// The role of a thread that runs it. The first such point in the file decides.
    pub thread: Option<String>,
}

/// Another name or file for a point. An omitted key has the value from the point.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alternative {
    pub name: Option<String>,
    pub file: Option<String>,
}

/// Where a call's requests are taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    /// The HTTP request that the thread or coroutine is serving.
    Context,
    /// The probed calls inside it.
    Children,
    /// The probed call around it, if that serves one request.
    Parent,
    /// The probed call before it under the same caller, or else the one around it.
    Previous,
    /// The next call with a request under the same caller.
    Next,
    /// The thread's latest batch.
    Batch,
}

/// The numbers are those of `enum action` in preload.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Returns a new connection, as `accept` does.
    Accept = 1,
    /// Reads from a connection, as `recv` does. The head of a request sets the thread's context.
    ReadHttp = 2,
    /// Runs the `llama_batch` that it is passed.
    RunBatchStruct = 3,
    /// Runs the batch that the next three have built on this thread.
    RunBuiltBatch = 4,
    ClearBatch = 5,
    /// Adds one token for `slot`.
    AddToBatch = 6,
    /// Its third argument points to the position of the token just added.
    SetPosition = 7,
    /// Computes a graph on the ggml scheduler that it is passed. In a sampled step, its nodes are timed.
    ComputeGraph = 8,
}

impl Probes {
    /// What is wrong with the table, beyond what its types rule out.
    pub fn validate(&self) -> Result<(), String> {
        if self.buffer_mib == 0 {
            return Err("`buffer_mib` must be at least 1".to_owned());
        }
        self.operators.iter().try_for_each(OperatorRules::validate)?;
        let check =
            |point: &ProbePoint| self.validate_point(point).map_err(|why| format!("probe `{}`: {why}", point.name));
        self.points.iter().try_for_each(check)
    }

    fn validate_point(&self, point: &ProbePoint) -> Result<(), String> {
        if let Some(name) = point.waits_in.as_ref().filter(|name| self.points.iter().all(|other| other.name != **name))
        {
            return Err(format!("`waits_in` names `{name}`, which is not a point"));
        }
        if let Some(value) = point.mark_by_value.keys().find(|value| value.parse::<i64>().is_err()) {
            return Err(format!("`{value}` in `mark_by_value` is not a whole number"));
        }
        if point.sends.is_some() && point.then_sends.is_some() {
            return Err("give `sends` or `then_sends`, not both".to_owned());
        }
        match self.mechanism {
            Mechanism::Python if point.slot.is_some() || point.action.is_some() => {
                Err("`slot` and `action` are for native engines".to_owned())
            }
            Mechanism::Python if point.names().any(|(_, file)| !file.is_some_and(|file| file.ends_with(".py"))) => {
                Err("`file` must name its module, as in \"package/module.py\"".to_owned())
            }
            Mechanism::Python => Ok(()),
            Mechanism::Native if point.request.is_some() || point.batch.is_some() || point.operators.is_some() => {
                Err("`request`, `batch` and `operators` are for Python engines".to_owned())
            }
            Mechanism::Native => {
                point.operands().into_iter().flatten().try_for_each(|text| text.parse::<Operand>().map(drop))
            }
        }
    }

    pub(super) fn buffer_bytes(&self) -> u64 {
        u64::from(self.buffer_mib) << 20
    }
}

impl ProbePoint {
    /// Each name that the function may have, with its file.
    pub(super) fn names(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let name = self.name.as_str();
        let file = self.file.as_deref();
        let others =
            self.also.iter().map(move |other| (other.name.as_deref().unwrap_or(name), other.file.as_deref().or(file)));
        std::iter::once((name, file)).chain(others)
    }

    /// In the order of `struct site` in preload.h.
    pub(super) fn operands(&self) -> [Option<&str>; 3] {
        [&self.task, &self.slot, &self.value].map(Option::as_deref)
    }

    pub(super) fn mark_for(&self, value: Option<i64>) -> Option<Mark> {
        let replaced = self.mark_by_value.iter().find(|(number, _)| value.is_some() && number.parse().ok() == value);
        replaced.map(|(_, mark)| *mark).or(self.mark)
    }
}

#[cfg(test)]
impl Probes {
    /// A table whose points are given as TOML inline tables.
    pub(super) fn planted(mechanism: &str, points: &str) -> Probes {
        toml::from_str(&format!("mechanism = '{mechanism}'\nbuffer_mib = 1\npoint = [{points}]")).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_cannot_work_says_why() {
        for (mechanism, point, expected) in [
            ("native", "{ name = 'f', task = 'arg9' }", "`arg9`"),
            ("native", "{ name = 'f', waits_in = 'g' }", "`g`, which is not a point"),
            ("native", "{ name = 'f', mark_by_value = { one = 'failed' } }", "`one`"),
            ("native", "{ name = 'f', request = 'x' }", "for Python"),
            ("python", "{ name = 'f' }", "must name its module"),
        ] {
            let problem = Probes::planted(mechanism, point).validate().unwrap_err();
            assert!(problem.starts_with("probe `f`") && problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn an_alternative_keeps_what_it_does_not_change() {
        let probes =
            Probes::planted("python", "{ name = 'f', file = 'a.py', also = [{ name = 'g' }, { file = 'b.py' }] }");
        let names: Vec<_> = probes.points[0].names().collect();
        assert_eq!(names, [("f", Some("a.py")), ("g", Some("a.py")), ("f", Some("b.py"))]);
    }
}
