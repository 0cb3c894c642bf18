//! One call to a model as a log has it, and the row that it becomes.

use crate::model::Tokens;
use crate::time::Nanos;
use crate::workload::MAX_TOKENS;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::bodies::{self, DEFAULT_OUTPUT};
use crate::workload::recording::json::Object;
use crate::workload::recording::logged_text;
use crate::workload::recording::row::{CallContext, Detail, Row};

#[derive(Default)]
pub struct LoggedCall {
    pub start: Nanos,
    pub first_token: Option<Nanos>,
    pub end: Option<Nanos>,
    /// With the cached tokens.
    pub input: Option<Tokens>,
    /// With the reasoning tokens.
    pub output: Option<Tokens>,
    /// From the answer's text.
    pub estimated_output: Option<Tokens>,
    pub output_limit: Option<Tokens>,
    pub body: Option<Object>,
    pub has_failed: bool,
    pub session: Option<u64>,
    pub context: CallContext,
    pub assumed: Vec<Assumption>,
}

/// A row that is counted, and that no engine gets.
pub fn not_generated(line: u64, time: Nanos) -> Row {
    let detail = Detail { assumed: vec![Assumption::NotGenerated], ..Detail::default() };
    Row { line, time, input: 0, output: 0, detail: Some(Box::new(detail)) }
}

/// Some libraries log a call to such a model as a generation.
pub fn is_embedding_model(name: Option<&str>) -> bool {
    name.map(str::to_lowercase).is_some_and(|name| name.contains("embed") || name.contains("rerank"))
}

impl LoggedCall {
    /// Takes the session's id, or else the trace's.
    pub fn set_session(&mut self, session: Option<u64>, trace: Option<u64>) {
        self.session = session.or(trace);
        self.assumed.extend((session.is_none() && trace.is_some()).then_some(Assumption::SessionFromTrace));
    }

    pub fn into_row(self, line: u64) -> Result<Row, String> {
        let mut detail = Detail { session: self.session, assumed: self.assumed, ..Detail::default() };
        // Logs write 0 for a count that they did not get.
        let logged_input = self.input.filter(|tokens| *tokens > 0);
        let input = match (self.body.as_ref().map(bodies::request_prompt), logged_input) {
            (Some(Ok(prompt)), _) if !prompt.segments.is_empty() => {
                detail.unsent = prompt.unsent;
                logged_text::set_prompt(&mut detail, prompt.segments, logged_input)
            }
            (Some(Err(_)), Some(tokens)) => {
                detail.assumed.push(Assumption::UnusableText);
                tokens
            }
            (_, Some(tokens)) => tokens,
            _ if self.has_failed => 0,
            (Some(Err(reason)), None) => return Err(reason),
            (_, None) => return Err("it has neither a count of input tokens nor a prompt".into()),
        };
        let (output, assumed) = match (self.output.filter(|tokens| *tokens > 0), self.estimated_output) {
            _ if self.has_failed => (0, None),
            (Some(tokens), _) => (tokens, None),
            (None, Some(tokens)) => (tokens, Some(Assumption::OutputFromText)),
            (None, None) if self.output == Some(0) && logged_input.is_some() => (0, None),
            (None, None) => match self.output_limit {
                Some(limit) => (limit, Some(Assumption::OutputFromLimit)),
                None => (DEFAULT_OUTPUT, Some(Assumption::DefaultOutput(DEFAULT_OUTPUT))),
            },
        };
        if input.max(output) > MAX_TOKENS {
            return Err("it is past the limit of 10,000,000 tokens".into());
        }
        detail.assumed.extend(assumed);
        let since_start = |time: Nanos| time - self.start;
        detail.set_timing(self.first_token.map(since_start), self.end.map(since_start));
        detail.call = Some(Box::new(self.context));
        Ok(Row { line, time: self.start, input, output, detail: Some(Box::new(detail)) })
    }
}
