//! Parsers for the formats that engines send: HTTP/1.1 responses, server-sent events and Prometheus pages.

mod http;
pub mod prometheus;
pub mod sse;

pub use http::ResponseParser;
