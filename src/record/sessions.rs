//! Finds conversations in traffic: a chat continues the earlier one whose messages it repeats, with an answer added.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::blocks::Salt;
use super::call::said;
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
pub struct Sessions {
    /// By the hash of a request's messages, and by that of its messages with its answer.
    turns: HashMap<u64, Turn>,
    pub count: u64,
}

impl Sessions {
    /// Gives a request's session, and the turn that it continues. `answer` is None if it failed.
    pub fn place(
        &mut self,
        salt: &Salt,
        messages: &[Value],
        answer: Option<&str>,
        id: u64,
        end: Nanos,
    ) -> (u64, Option<Turn>) {
        let hashes = salt.chain(0, messages.iter().map(said));
        // Two users may ask the same, and their answers tell them apart. Clients also edit the answers they quote.
        let continued =
            |position: usize| self.turns.get(&answered(hashes[position])).or(self.turns.get(&hashes[position - 1]));
        let quoted = (1..messages.len()).rfind(|position| messages[*position]["role"] == "assistant");
        let parent = quoted.and_then(continued).copied();
        let session = parent.map_or(self.count, |parent| parent.session);
        self.count += u64::from(parent.is_none());
        if self.turns.len() > MAX_TURNS {
            self.turns.clear();
        }
        if let Some((asked, answer)) = hashes.last().zip(answer) {
            let with_answer = salt.hash(*asked, said(&json!({"role": "assistant", "content": answer})).as_bytes());
            self.turns.extend([*asked, answered(with_answer)].map(|key| (key, Turn { id, session, end })));
        }
        (session, parent)
    }
}

/// Apart from the key of a request that ends in the same assistant's message.
fn answered(hash: u64) -> u64 {
    !hash
}
