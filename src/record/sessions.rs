//! Finds conversations in traffic: a chat continues the earlier one whose messages it repeats, with an answer added.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::blocks::Salt;
use super::messages::message_text;
use crate::time::Nanos;

/// Past it, older turns are forgotten, and what continues them starts a new session.
const MAX_TURNS: usize = 2_000_000;

#[derive(Clone, Copy)]
pub struct Turn {
    pub id: u64,
    pub session: u64,
    pub end: Nanos,
}

#[derive(Default)]
pub struct SessionTracker {
    /// By the hash of a request's messages, and by that of its messages with its answer.
    turns: HashMap<u64, Turn>,
    pub count: u64,
}

impl SessionTracker {
    /// Gives a request's session, and the turn that it continues. `answer` is None if it failed.
    pub fn assign(
        &mut self,
        salt: &Salt,
        messages: &[Value],
        answer: Option<&str>,
        id: u64,
        end: Nanos,
    ) -> (u64, Option<Turn>) {
        let hashes = salt.chain(0, messages.iter().map(message_text));
        // The quoted answer tells apart two users who asked the same. A client may edit the answer, so the messages
        // before it are the fallback.
        let continued =
            |position: usize| self.turns.get(&answer_key(hashes[position])).or(self.turns.get(&hashes[position - 1]));
        let quoted = (1..messages.len()).rfind(|position| messages[*position]["role"] == "assistant");
        let parent = quoted.and_then(continued).copied();
        let session = parent.map_or(self.count, |parent| parent.session);
        self.count += u64::from(parent.is_none());
        if self.turns.len() > MAX_TURNS {
            self.turns.clear();
        }
        if let Some((asked, answer)) = hashes.last().zip(answer) {
            let with_answer =
                salt.hash(*asked, message_text(&json!({"role": "assistant", "content": answer})).as_bytes());
            let turn = Turn { id, session, end };
            self.turns.insert(*asked, turn);
            self.turns.insert(answer_key(with_answer), turn);
        }
        (session, parent)
    }
}

/// Differs from the key of a request whose last message is the same assistant message.
fn answer_key(hash: u64) -> u64 {
    !hash
}
