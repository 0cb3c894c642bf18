//! Errors: a message, an optional remedy and source location, and an exit code.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::text::printable_lines;

pub type Result<T> = std::result::Result<T, Error>;

/// The exit codes that scripts rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    GateFailed = 1,
    BadInput = 2,
    Engine = 3,
    Interrupted = 130,
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    message: String,
    help: Option<String>,
    location: Option<Box<Location>>,
}

/// The line of input that an error is about.
#[derive(Debug)]
struct Location {
    origin: String,
    line_number: usize,
    line: String,
    span: Range<usize>,
}

impl Error {
    fn new(exit: Exit, message: String) -> Self {
        Error { exit, message, help: None, location: None }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Error::new(Exit::BadInput, message.into())
    }

    pub fn engine(message: impl Into<String>) -> Self {
        Error::new(Exit::Engine, message.into())
    }

    pub fn interrupted() -> Self {
        Error::new(Exit::Interrupted, "interrupted".into())
    }

    /// A failure to `verb` a file, as in "cannot read chat.toml: …".
    pub fn file(verb: &str, path: &Path, cause: impl fmt::Display) -> Self {
        Error::input(format!("cannot {verb} {}: {cause}", path.display()))
    }

    /// Sets the help text unless there is one already.
    pub fn or_help(self, help: &str) -> Self {
        if self.help.is_some() { self } else { self.help(help) }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Prefixes the message with what it is about, such as an engine or a file.
    pub fn about(mut self, subject: &str) -> Self {
        self.message = format!("{subject}: {}", self.message);
        self
    }

    /// Points at `span` of the text `source`. `origin` is its file name, or a label such as `--set`.
    pub fn at(mut self, origin: &str, source: &str, span: Range<usize>) -> Self {
        let start = source.floor_char_boundary(span.start);
        let line_start = source[..start].rfind('\n').map_or(0, |at| at + 1);
        let line_end = source[start..].find('\n').map_or(source.len(), |at| start + at);
        let end = source.floor_char_boundary(span.end).clamp(start, line_end);
        // Redacted now, since rendering may cut a long line between a key and the name that identifies it.
        let line = crate::secrets::redact(&source[line_start..line_end]);
        let is_as_written = line == source[line_start..line_end];
        self.location = Some(Box::new(Location {
            origin: origin.to_owned(),
            line_number: source[..line_start].matches('\n').count() + 1,
            span: if is_as_written { start - line_start..end - line_start } else { 0..line.len() },
            line,
        }));
        self
    }

    /// The error as a terminal shows it, in colour.
    pub fn render(&self) -> String {
        let message = printable_lines(&self.message);
        let mut group = Group::with_title(Level::ERROR.primary_title(&message));
        if let Some(location) = &self.location {
            let snippet = Snippet::source(&location.line).path(&location.origin).line_start(location.line_number);
            group = group.element(snippet.annotation(AnnotationKind::Primary.span(location.span.clone())));
        }
        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(printable_lines(help)));
        }
        Renderer::styled().render(&[group])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(f, "{}:{}: ", location.origin, location.line_number)?;
        }
        f.write_str(&self.message)?;
        if let Some(help) = &self.help {
            write!(f, " ({help})")?;
        }
        Ok(())
    }
}
