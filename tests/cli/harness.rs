//! Runs the binary in a scratch folder, starts mocks, and reads what a run wrote.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use std::time::{Duration, Instant};

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::installed;

pub const BINARY: &str = env!("CARGO_BIN_EXE_abreast");

/// A temporary folder, in which a test runs its commands.
pub struct Scratch {
    folder: tempfile::TempDir,
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Splits at spaces, except inside single quotes.
pub fn words(line: &str) -> Vec<String> {
    let mut quoted = false;
    let is_gap = |c: char| {
        quoted ^= c == '\'';
        c.is_whitespace() && !quoted
    };
    line.split(is_gap).filter(|word| !word.is_empty()).map(|word| word.replace('\'', "")).collect()
}

pub fn project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Polls until `has_happened`. The time limit only ends a hung test, and is far above what a loaded machine needs.
#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(400);
    while !has_happened() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Only for a process that the test started, or that one of those did.
pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A whole number from a table's row, or from JSON.
#[track_caller]
pub fn int(value: &Value) -> i64 {
    value.as_i64().unwrap_or_else(|| panic!("{value} is not a whole number"))
}

/// One column of a table, as a JSON list.
pub fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// A number from a table's row, or from JSON.
#[track_caller]
pub fn float(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// For two figures that are computed from the same rows, and may differ only by rounding.
#[track_caller]
pub fn assert_same_figure(found: &Value, expected: f64) {
    assert!((float(found) / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
}

/// Asserts that a message names each of `parts`, such as a place, a value or a flag, in whatever words.
#[track_caller]
pub fn assert_names(message: &Value, parts: &[&str]) {
    let text = message.as_str().map_or_else(|| message.to_string(), str::to_owned);
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in: {text}");
}

impl Scratch {
    pub fn new() -> Scratch {
        Scratch { folder: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// Writes `w.toml`: four requests of 40 tokens in and 10 out, from two users. Tests change it with `--set`.
    pub fn with_workload(self) -> Scratch {
        self.write("w.toml", "lengths = { input = 40, output = 10 }\narrival.users = 2\nwindow.requests = 4\n");
        self
    }

    /// Runs `w.toml` on one engine into the folder `run`.
    pub fn replay(&self, url: &str, flags: &str) -> Output {
        let _ = std::fs::remove_dir_all(self.path("run"));
        self.run(&format!("run w.toml --out run --engine {url} {flags}"))
    }

    /// Writes `mocks.toml`: a lineup that launches a mock of each name, with its flags.
    pub fn with_mocks(self, mocks: &[(&str, &str)]) -> Scratch {
        let entry = |(name, flags): &(&str, &str)| {
            format!("[[engine]]\nname = {name:?}\nkind = \"mock\"\nargs = {:?}\n", words(flags))
        };
        self.write("mocks.toml", mocks.iter().map(entry).collect::<String>());
        self
    }

    /// One list of `run/summary.json`.
    pub fn found(&self, key: &str) -> Vec<Value> {
        serde_json::from_value(self.json("run/summary.json")[key].take()).unwrap()
    }

    /// One engine's rows of `run/requests.parquet`, in order of level, repeat and index.
    pub fn requests(&self, engine: &str) -> Vec<Value> {
        let mut rows = self.table("run/requests.parquet");
        rows.retain(|row| row["engine"] == engine);
        rows.sort_by_key(|row| ["level", "repeat", "index"].map(|column| int(&row[column])));
        rows
    }

    /// The message of the warning with this code in `run/summary.json`, followed by its remedy.
    pub fn warning(&self, code: &str) -> Option<String> {
        let summary = self.json("run/summary.json");
        let found = summary["warnings"].as_array()?.iter().find(|warning| warning["code"] == code)?;
        Some(format!("{} {}", found["message"].as_str()?, found["remedy"].as_str()?))
    }

    /// Asserts that `run/summary.json` has a warning with this code that names each of `parts`, and returns it.
    #[track_caller]
    pub fn assert_warning(&self, code: &str, parts: &[&str]) -> Value {
        self.assert_warning_in("run", code, parts)
    }

    #[track_caller]
    pub fn assert_warning_in(&self, run: &str, code: &str, parts: &[&str]) -> Value {
        let warnings = self.json(&format!("{run}/summary.json"))["warnings"].take();
        let matches = |warning: &&Value| {
            let text = format!("{} {}", warning["message"], warning["remedy"]);
            warning["code"] == code && parts.iter().all(|part| text.contains(part))
        };
        match warnings.as_array().unwrap().iter().find(matches) {
            Some(warning) => warning.clone(),
            None => panic!("no warning `{code}` names {parts:?}: {warnings:#}"),
        }
    }

    /// The fairness check of this name in `run/summary.json`.
    pub fn check(&self, name: &str) -> Value {
        self.found("fairness").into_iter().find(|check| check["check"] == name).unwrap()
    }

    /// The answer to this question in `run/summary.json`.
    pub fn answer(&self, question: &str) -> Value {
        self.found("answers").into_iter().find(|answer| answer["question"] == question).unwrap()
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args(words(line)).current_dir(self.folder.path()).env_remove("ABREAST_API_KEY").env("NO_COLOR", "1");
        command
    }

    pub fn run(&self, line: &str) -> Output {
        Output::of(&mut self.command(line))
    }

    /// Runs a command that must exit with 0.
    #[track_caller]
    pub fn ok(&self, line: &str) -> Output {
        self.run(line).exits(0)
    }

    /// Runs a command under a shell's `ulimit`, such as `-n 64`.
    pub fn run_limited(&self, limit: &str, line: &str) -> Output {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh", BINARY]).args(words(line));
        Output::of(shell.current_dir(self.folder.path()).env_remove("ABREAST_API_KEY").env("NO_COLOR", "1"))
    }

    /// Starts a command and leaves it running.
    pub fn start(&self, line: &str) -> Started {
        Started::of(&mut self.command(line))
    }

    /// Waits until the journal in `run` holds `text` that many times. Outcomes are written as `"outcome":"ok"`.
    #[track_caller]
    pub fn await_journal(&self, run: &str, text: &str, times: usize) {
        let journal = || std::fs::read(self.path(run).join("journal.bin")).unwrap_or_default();
        eventually(text, || String::from_utf8_lossy(&journal()).matches(text).count() >= times);
    }

    /// Starts a command that prints its URL on its first line, such as `mock --port 0`.
    pub fn serve(&self, line: &str) -> Server {
        let mut child = self.command(line).stdout(Stdio::piped()).spawn().unwrap();
        let mut first = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut first).unwrap();
        let url = first.split_whitespace().find(|word| word.starts_with("http://")).map(str::to_owned);
        Server { child, url: url.unwrap_or_default() }
    }

    pub fn mock(&self, flags: &str) -> Server {
        self.serve(&format!("mock --port 0 {flags}"))
    }

    /// A Parquet table's rows, through the library's own row reader and not abreast's.
    pub fn table(&self, name: &str) -> Vec<Value> {
        fn value(field: &Field) -> Value {
            match field {
                Field::Str(text) => text.as_str().into(),
                Field::Double(number) => (*number).into(),
                Field::ListInternal(list) => list.elements().iter().map(value).collect(),
                other => serde_json::from_str(&other.to_string()).unwrap(),
            }
        }
        let rows = SerializedFileReader::try_from(self.path(name).as_path()).unwrap().into_iter();
        rows.map(|row| row.unwrap().get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect())
            .collect()
    }

    /// Runs Python with pyarrow, duckdb and openai in the scratch folder.
    #[track_caller]
    pub fn python(&self, code: &str) -> String {
        Output::of(
            Command::new(installed::variable("ABREAST_TEST_PYTHON")).args(["-c", code]).current_dir(self.folder.path()),
        )
        .exits(0)
        .stdout
    }

    /// Opens a report's file or address in Chromium, which must find no problem, and returns what it saw.
    #[track_caller]
    pub fn browse(&self, report: &str, flags: &[&str]) -> Value {
        let mut command = Command::new(project_path("scripts/report-check"));
        Output::of(command.arg(report).args(flags).current_dir(self.folder.path())).exits(0).json()
    }

    /// Imports a trace into the real Perfetto, which must find no error, and returns each query's rows.
    #[track_caller]
    pub fn perfetto(&self, trace: &str, queries: &[&str]) -> Vec<Vec<Value>> {
        let mut command = Command::new(project_path("scripts/perfetto-check"));
        command.arg(self.path(trace)).args(queries.iter().flat_map(|query| ["--sql", query]));
        let found: Value = serde_json::from_str(&Output::of(&mut command).exits(0).stdout).unwrap();
        serde_json::from_value(found["sql"].clone()).unwrap_or_default()
    }
}

impl Output {
    pub fn of(command: &mut Command) -> Output {
        Output::from(command.output().unwrap())
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        assert_eq!(self.code, code, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stdout or stderr contains `text`, however it is wrapped. Use it for a place, a value or a flag;
    /// findings are asserted on `summary.json` or `--json`, so that a sentence can be reworded.
    #[track_caller]
    pub fn says(self, text: &str) -> Output {
        let unwrapped = format!("{} {}", self.stdout, self.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(unwrapped.contains(text), "no `{text}` in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the screen has a sentence from `summary.json` or `--json`, whatever its wording.
    #[track_caller]
    pub fn shows(self, sentence: &Value) -> Output {
        self.says(sentence.as_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Output {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Output { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

/// Killed when it is dropped.
pub struct Server {
    pub child: Child,
    pub url: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A command that is running. Killed when it is dropped.
pub struct Started(Option<Child>);

impl Started {
    pub fn of(command: &mut Command) -> Started {
        Started(Some(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    pub fn pid(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    /// Every process below it, each with its command line.
    pub fn descendants(&self) -> Vec<(u32, String)> {
        let listing = Output::of(Command::new("ps").args(["-Aww", "-o", "pid=,ppid=,args="])).exits(0).stdout;
        let mut found = vec![(self.pid(), String::new())];
        let mut visited = 0;
        while let Some(parent) = found.get(visited).map(|(pid, _)| pid.to_string()) {
            for words in listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
                found.extend((words[1] == parent).then(|| (words[0].parse().unwrap(), words[2..].join(" "))));
            }
            visited += 1;
        }
        found.split_off(1)
    }

    pub fn wait(mut self) -> Output {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }

    pub fn end_with(self, end: Signal) -> Output {
        signal(self.pid(), end);
        self.wait()
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = (child.kill(), child.wait()));
    }
}

/// A zombie counts as ended.
pub fn is_alive(pid: u32) -> bool {
    let state = Output::of(Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()])).stdout;
    !state.trim().is_empty() && !state.trim().starts_with('Z')
}
