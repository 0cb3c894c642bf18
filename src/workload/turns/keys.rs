//! The keys under which a turn is filed, and those under which a later request looks for it.

use super::outline::{Message, Outline, hash, text};
use crate::model::mix;
use crate::workload::Segment;

/// Many users write a shorter message alike, such as "go on", so it does not identify a conversation.
const MIN_DISTINCT_BYTES: usize = 48;

/// A summary that replaces a history says so within this many characters.
const SUMMARY_HEAD_CHARS: usize = 200;
const SUMMARY_LABELS: [&str; 4] = ["summary:", "<summary>", "[summary", "# summary"];
const SUMMARY_WORDS: [&str; 5] = ["summary", "summarized", "summarised", "compacted", "continued from"];
const HISTORY_WORDS: [&str; 8] =
    ["conversation", "session", "so far", "earlier", "previous", "prior", "history", "another language model"];

/// Before the word for a summary, these ask for one.
const REQUEST_WORDS: [&str; 12] =
    ["write", "give", "create", "provide", "generate", "make", "produce", "draft", "prepare", "please", "need", "want"];

/// What a key is made of. The values keep the keys of different kinds apart.
#[derive(Clone, Copy)]
enum KeyKind {
    PromptAndAnswer = 1,
    HistoryAndAnswer,
    Prompt,
    History,
    LastMessageAndAnswer,
    LastTwoMessages,
    Answer,
    LastMessage,
    AllButLastMessage,
    AgentAndTask,
    System,
    Tools,
}

pub struct Keys<'a> {
    outline: &'a Outline,
    /// Turns are matched only within one scope.
    scope: u64,
    pub system: u64,
    /// For each count of messages, a hash of that many.
    histories: Vec<u64>,
}

impl<'a> Keys<'a> {
    pub fn new(outline: &'a Outline, scope: u64) -> Keys<'a> {
        let mut histories = vec![0];
        for message in &outline.messages {
            histories.push(mix(histories[histories.len() - 1], message.key));
        }
        Keys { outline, scope, system: hash_of_texts(outline.system()), histories }
    }

    fn key(&self, kind: KeyKind, first: u64, second: u64) -> u64 {
        mix(mix(mix(self.scope, kind as u64), first), second)
    }

    /// All that this prompt's turn is filed under.
    pub fn of_turn(&self, answer: Option<&Message>, has_changing_system: bool) -> Vec<u64> {
        let asked = self.outline.messages.len();
        let mut keys = self.of_whole_history(asked, answer);
        keys.extend(self.of_latest_messages(asked, answer));
        keys.extend(self.of_earlier_messages(asked));
        keys.extend(self.of_agent(has_changing_system));
        keys
    }

    /// For the turn that sent exactly the first `asked` messages, the best first. The answer tells apart two users who
    /// asked the same. A client may edit the answer or the system prompt, so there are keys without them.
    pub fn of_whole_history(&self, asked: usize, answer: Option<&Message>) -> Vec<u64> {
        let history = self.histories[asked];
        let prompt = mix(self.system, history);
        let keys = [
            answer.map(|answer| self.key(KeyKind::PromptAndAnswer, prompt, answer.key)),
            answer.map(|answer| self.key(KeyKind::HistoryAndAnswer, history, answer.key)),
            Some(self.key(KeyKind::Prompt, prompt, 0)),
            Some(self.key(KeyKind::History, history, 0)),
        ];
        keys.into_iter().flatten().collect()
    }

    /// For a turn that ended as the first `asked` messages do, whatever came before.
    pub fn of_latest_messages(&self, asked: usize, answer: Option<&Message>) -> Vec<u64> {
        let mut latest = self.outline.messages[..asked].iter().rev();
        let last = latest.next();
        let before_last = latest.next();
        let pair = |kind, first: Option<&Message>, second: Option<&Message>| {
            let (first, second) = first.zip(second)?;
            (first.bytes + second.bytes >= MIN_DISTINCT_BYTES).then(|| self.key(kind, first.key, second.key))
        };
        let single = |kind, message: Option<&Message>, system| {
            message
                .filter(|message| message.bytes >= MIN_DISTINCT_BYTES)
                .map(|message| self.key(kind, message.key, system))
        };
        let keys = [
            pair(KeyKind::LastMessageAndAnswer, last, answer),
            pair(KeyKind::LastTwoMessages, before_last, last),
            single(KeyKind::Answer, answer, 0),
            single(KeyKind::LastMessage, last, self.system),
        ];
        keys.into_iter().flatten().collect()
    }

    /// For a turn that sent the first `asked` messages, but another last one.
    pub fn of_earlier_messages(&self, asked: usize) -> Option<u64> {
        (asked > 1).then(|| self.key(KeyKind::AllButLastMessage, self.histories[asked - 1], 0))
    }

    /// For any turn of the same agent, the best first. One whose system prompt changes is known only by its tools.
    pub fn of_agent(&self, by_tools: bool) -> Vec<u64> {
        let system = hash_of_texts(&self.outline.system()[..self.outline.system().len().min(1)]);
        let tools = self.outline.tools();
        let keys = [
            self.outline.messages.first().map(|task| self.key(KeyKind::AgentAndTask, system, task.key)),
            Some(self.key(KeyKind::System, system, 0)),
            (by_tools && !tools.is_empty()).then(|| self.key(KeyKind::Tools, hash_of_texts(tools), 0)),
        ];
        keys.into_iter().flatten().collect()
    }
}

fn hash_of_texts(segments: &[Segment]) -> u64 {
    segments.iter().fold(0, |before, segment| mix(before, hash(text(segment).trim())))
}

/// Whether one of its first messages calls itself a summary of an earlier conversation, in English.
pub fn announces_summary(outline: &Outline) -> bool {
    let later_system = outline.system().iter().skip(1);
    let first_messages = outline.messages.iter().take(2).flat_map(|message| outline.parts(message));
    later_system.chain(first_messages).any(|segment| {
        let head = text(segment).chars().take(SUMMARY_HEAD_CHARS).collect::<String>().to_lowercase();
        let has_any = |words: &[&str]| words.iter().any(|word| head.contains(word));
        let is_labelled = SUMMARY_LABELS.iter().any(|label| head.trim_start().starts_with(label));
        let Some(first) = SUMMARY_WORDS.iter().filter_map(|word| head.find(word)).min() else { return false };
        let sentence = head[..first].rsplit(['.', '\n']).next().unwrap_or_default();
        let is_request = sentence.split(|c: char| !c.is_alphabetic()).any(|word| REQUEST_WORDS.contains(&word));
        is_labelled || (has_any(&HISTORY_WORDS) && !is_request)
    })
}
