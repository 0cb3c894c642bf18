//! Data sets of whole conversations: ShareGPT, WildChat and LMSYS, and MT-bench's questions and judged answers.

use serde_json::{Value, json};

use super::assumptions::Assumption;
use super::bodies::{self, DEFAULT_OUTPUT};
use super::json::{Object, field};
use super::logs::reader::RecordReader;
use super::logs::values::{self, LogClock};
use super::paths::{self, Found};
use super::row::{Detail, KnownPrompt, ReadResult, Row};
use super::settings::Settings;
use crate::model::{ContentId, Format, Reading};
use crate::time::Nanos;
use crate::workload::{Prompt, Role, Segment, total_tokens};

const TIME_KEYS: [&str; 2] = ["timestamp", "tstamp"];
const ANSWER: u64 = 11;

pub struct ConversationReader {
    format: Format,
    /// Where each object has its conversations.
    paths: Vec<String>,
    has_times: bool,
    sessions: u64,
}

fn list<'a>(object: &'a Object, path: &str) -> Option<&'a Value> {
    if let Found::Value(value) = paths::find(object, path, &[]) { Some(value) } else { None }
}

fn holds_messages(object: &Object, path: &str) -> bool {
    let first = list(object, path).and_then(|list| list.get(0)?.as_object());
    first.is_some_and(|first| field(first, "role").or_else(|| field(first, "from")).is_some())
}

impl ConversationReader {
    /// None if the sample is of no such data set.
    pub fn detect(settings: &Settings, sample: &[Object]) -> Option<(Reading, ConversationReader)> {
        let has = |name: &str| sample.iter().any(|object| field(object, name).is_some());
        let has_messages = |path: &str| sample.iter().any(|object| holds_messages(object, path));
        let has_turns = |object: &Object| field(object, "turns").is_some_and(Value::is_array);
        let has_questions = sample.iter().any(|object| has_turns(object) && !bodies::is_request(object));
        let named = settings.columns.text.as_deref();
        let found = [
            (Format::Wildchat, named.into_iter().collect(), named.is_some_and(has_messages)),
            (Format::Sharegpt, vec!["conversations"], has("conversations")),
            (Format::Wildchat, vec!["conversation"], has_messages("conversation")),
            (Format::Mtbench, vec!["conversation_a", "conversation_b"], has_messages("conversation_a")),
            (Format::Mtbench, vec!["turns"], has_questions),
        ];
        let is_allowed = |format: Format| settings.format.is_none_or(|given| given == format);
        let (format, paths, _) = found.into_iter().find(|(format, _, is_found)| *is_found && is_allowed(*format))?;
        let mut clock = LogClock::new(settings);
        let is_timed = |object: &&Object| !matches!(clock.optional(object, &TIME_KEYS), Ok(None));
        let has_times = format != Format::Sharegpt
            && settings.columns.time.is_none()
            && sample.iter().filter(is_timed).count() * 2 > sample.len();
        let reading = Reading { format, time_unit: clock.unit, block_tokens: None, has_times, has_messages: true };
        let paths = paths.into_iter().map(str::to_owned).collect();
        Some((reading, ConversationReader { format, paths, has_times, sessions: 0 }))
    }

    fn rows(&self, line: u64, object: &Object, messages: &Value, clock: &mut LogClock) -> Result<Vec<Row>, String> {
        let mut rows = match messages.as_array() {
            Some(questions) if self.format == Format::Mtbench && messages[0]["role"].is_null() => {
                unanswered(line, self.sessions, questions)?
            }
            _ => bodies::turns(line, self.sessions, messages, field(object, "tools"))?,
        };
        if !self.has_times {
            return Ok(rows);
        }
        let time = clock.required(object, &TIME_KEYS)?;
        let answers = messages.as_array().into_iter().flatten().filter(|message| message["role"] == "assistant");
        let answer_times: Vec<Nanos> =
            answers.filter_map(|answer| clock.optional(answer.as_object()?, &TIME_KEYS).ok()?).collect();
        let has_answer_times = answer_times.len() == rows.len() && answer_times.is_sorted();
        for (turn, row) in rows.iter_mut().enumerate() {
            row.time = if has_answer_times { answer_times[turn] } else { time };
            let assumed = &mut row.detail.get_or_insert_default().assumed;
            assumed.extend(has_answer_times.then_some(Assumption::ArrivalFromAnswer));
            assumed.extend((!has_answer_times && turn > 0).then_some(Assumption::ArrivalFromConversation));
        }
        Ok(rows)
    }
}

impl RecordReader for ConversationReader {
    fn read(&mut self, line: u64, object: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
        let conversations: Vec<&Value> = self.paths.iter().filter_map(|path| list(object, path)).collect();
        if conversations.is_empty() {
            return vec![ReadResult::of(line, Err(format!("it has no `{}`", self.paths[0])))];
        }
        let mut entries = Vec::new();
        for messages in conversations {
            match self.rows(line, object, &values::unpacked(messages), clock) {
                Ok(rows) => entries.extend(rows.into_iter().map(ReadResult::Row)),
                Err(reason) => entries.push(ReadResult::of(line, Err(reason))),
            }
            self.sessions += 1;
        }
        entries
    }
}

/// A request for each question. Words stand for the answers in between.
fn unanswered(line: u64, session: u64, questions: &[Value]) -> Result<Vec<Row>, String> {
    let message = |question: &Value| json!({"role": "user", "content": question.get("content").unwrap_or(question)});
    let questions = bodies::messages(&questions.iter().map(message).collect())?;
    let with_answer = |question: Segment| {
        let content = ContentId::new(ANSWER, question.content.0);
        [question, Segment::words(content, DEFAULT_OUTPUT, Role::Assistant)]
    };
    let transcript = Prompt::shared(questions.into_iter().flat_map(with_answer).collect());
    let row = |segments: usize| {
        let prompt = transcript.first_segments(segments);
        let input = total_tokens(&prompt);
        let detail = Detail {
            prompt: KnownPrompt::Segments(prompt),
            session: Some(session),
            assumed: vec![Assumption::InputFromText, Assumption::DefaultOutput(DEFAULT_OUTPUT)],
            ..Detail::default()
        };
        Row { line, time: Nanos::ZERO, input, output: DEFAULT_OUTPUT, detail: Some(Box::new(detail)) }
    };
    let rows: Vec<Row> = (1..transcript.len()).step_by(2).map(row).collect();
    if rows.is_empty() { Err("it has no question".into()) } else { Ok(rows) }
}
