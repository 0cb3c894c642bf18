//! The logs of agents, gateways and tracing tools. Each reader gives calls, which `calls.rs` links into sessions.

mod call;
mod claude_code;
mod codex;
mod corrections;
mod files;
mod langfuse;
mod litellm;
mod messages;
mod nested;
mod otel;
pub mod reader;
mod spans;
pub mod values;

pub use files::{detect, read_file, read_folder};
