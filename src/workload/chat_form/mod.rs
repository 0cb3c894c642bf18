//! Requests of the other chat protocols, translated into the form of Chat Completions, as engines do before they apply
//! their chat template.

mod form;
mod messages;
mod responses;

pub use form::{ChatForm, ENCRYPTED_REASONING, chat_tool, tool_call};
pub use messages::{from_messages, push_message, system_text};
pub use responses::{from_responses, push_item};
