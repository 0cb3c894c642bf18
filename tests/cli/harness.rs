//! Runs the binary in a scratch folder, starts mocks, and reads what a run wrote.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_abreast");

/// Real engines and browsers take every core, so they run while no other test does.
static MACHINE: RwLock<()> = RwLock::new(());

enum Share {
    Part { _guard: RwLockReadGuard<'static, ()> },
    Whole { _guard: RwLockWriteGuard<'static, ()> },
}

/// A test makes exactly one.
pub struct Scratch {
    folder: tempfile::TempDir,
    _share: Share,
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

/// A variable that `scripts/test` sets.
pub fn installed(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run this test through scripts/test"))
}

pub fn project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

impl Scratch {
    pub fn new() -> Scratch {
        Scratch::with(Share::Part { _guard: MACHINE.read().unwrap_or_else(PoisonError::into_inner) })
    }

    pub fn alone() -> Scratch {
        Scratch::with(Share::Whole { _guard: MACHINE.write().unwrap_or_else(PoisonError::into_inner) })
    }

    fn with(share: Share) -> Scratch {
        Scratch { folder: tempfile::tempdir().unwrap(), _share: share }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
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
        Output::of(Command::new(installed("ABREAST_TEST_PYTHON")).args(["-c", code]).current_dir(self.folder.path()))
            .exits(0)
            .stdout
    }

    /// Imports a trace into the real Perfetto, which must find no error, and gives each query's rows.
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

    /// Asserts that stdout or stderr holds `text`, however it is wrapped.
    #[track_caller]
    pub fn says(self, text: &str) -> Output {
        let unwrapped = format!("{} {}", self.stdout, self.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(unwrapped.contains(text), "no `{text}` in:\n{}\n{}", self.stdout, self.stderr);
        self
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
