//! Planned requests, and the sessions that group them.

use std::sync::Arc;

use crate::model::{ContentId, FollowUp, Tokens};
use crate::time::Nanos;
use crate::workload::{Prompt, total_tokens};

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// Counts up from 0 in the window, and down from -1 outside it.
    pub index: i64,
    /// The number of its conversation, and its turn in that.
    pub turn: Option<(u64, u32)>,
    /// The earliest send time: from the start of its phase or, in a closed loop, from when its user becomes free.
    pub at: Nanos,
    pub after: Option<After>,
    pub prompt: Prompt,
    pub output_tokens: Tokens,
    /// The content id by which later prompts refer to the engine's own answer.
    pub answer: Option<ContentId>,
    pub cancel_after: Option<Tokens>,
    /// For a recorded turn that was compared with the one before it.
    pub follow_up: Option<Arc<FollowUp>>,
}

/// Holds a request back until another has ended, and a pause has passed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct After {
    pub index: i64,
    pub pause: Nanos,
}

impl Request {
    pub fn new(index: i64, prompt: Prompt, output_tokens: Tokens) -> Request {
        Request {
            index,
            turn: None,
            at: Nanos::ZERO,
            after: None,
            prompt,
            output_tokens,
            answer: None,
            cancel_after: None,
            follow_up: None,
        }
    }

    pub fn input_tokens(&self) -> Tokens {
        total_tokens(&self.prompt)
    }

    pub fn is_sendable(&self) -> bool {
        self.output_tokens > 0 && self.prompt.iter().any(|segment| segment.tokens > 0)
    }
}

/// Requests that are handed out together: a single one, or a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    /// Counts up from 0. In a closed loop, sessions go to the users round-robin by this number.
    pub number: u64,
    pub requests: Vec<Request>,
    /// In a closed loop, the user's pause after it.
    pub think_time: Nanos,
}

pub type Sessions = Box<dyn Iterator<Item = Session> + Send>;
