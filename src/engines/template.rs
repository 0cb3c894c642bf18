//! How many tokens an engine puts around and between messages, so that they can be counted into a prompt's length.

use serde_json::json;

use super::Identity;
use super::vocabulary::{Vocabulary, tokenize_chat};
use crate::model::Tokens;
use crate::workload::Role;

/// The first word of every generated message, which is counted as part of the template. Many templates trim a message,
/// and a word that has lost its leading space may be several tokens.
pub const FIRST_WORD: &str = "So";

/// The tokens before a message, by its role and the role before it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Template {
    pub before_user: Tokens,
    pub before_system: Tokens,
    pub system_to_user: Tokens,
    pub user_to_assistant: Tokens,
    pub assistant_to_user: Tokens,
    /// After the last message.
    pub close: Tokens,
    /// None where tools are sent as the text of ordinary messages.
    pub tools: Option<ToolTokens>,
}

/// The tokens that generated tools add beside their words. A round is a call with its result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ToolTokens {
    pub first_tool: Tokens,
    pub further_tool: Tokens,
    /// After a user's message.
    pub first_round: Tokens,
    pub later_round: Tokens,
}

impl Template {
    pub fn gap(&self, before: Option<Role>, role: Role) -> Tokens {
        match (before.map(Role::plain), role.plain()) {
            (None, Role::System) => self.before_system,
            (None, _) => self.before_user,
            (Some(Role::System), _) => self.system_to_user,
            (Some(Role::User), _) => self.user_to_assistant,
            (Some(_), _) => self.assistant_to_user,
        }
    }

    /// Renders chats of known words and counts what stands between them. A template may refuse a system message,
    /// which leaves those gaps to be measured by requests.
    pub fn from_tokenizer(identity: &Identity, vocabulary: &Vocabulary) -> Option<Template> {
        let gaps = |roles: &[Role]| {
            let markers: Vec<(&str, u64)> = vocabulary.markers().take(roles.len() * 3).collect();
            let message = |(role, words): (&Role, &[(&str, u64)])| {
                let content = words.iter().fold(FIRST_WORD.to_owned(), |text, (word, _)| format!("{text} {word}"));
                json!({"role": role.name(), "content": content})
            };
            let ids = tokenize_chat(identity, roles.iter().zip(markers.chunks(3)).map(message).collect())?;
            let mut rest = &ids[..];
            let mut gaps = Vec::new();
            for words in markers.chunks(3) {
                let gap = rest.windows(3).position(|window| window.iter().eq(words.iter().map(|(_, id)| id)))?;
                gaps.push(gap as Tokens);
                rest = &rest[gap + 3..];
            }
            gaps.push(rest.len() as Tokens);
            Some(gaps)
        };
        let [before_user, user_to_assistant, assistant_to_user, close] =
            gaps(&[Role::User, Role::Assistant, Role::User])?[..]
        else {
            return None;
        };
        let [before_system, system_to_user, _] = gaps(&[Role::System, Role::User]).unwrap_or(vec![0; 3])[..] else {
            return None;
        };
        Some(Template {
            before_user,
            before_system,
            system_to_user,
            user_to_assistant,
            assistant_to_user,
            close,
            tools: None,
        })
    }
}
