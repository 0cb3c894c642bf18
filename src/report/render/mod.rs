//! Writes a document for the terminal, as HTML or as Markdown. In each, text from users and servers stays text.

pub mod html;
pub mod markdown;
pub mod panel;
mod plain_text;
pub mod terminal;
#[cfg(test)]
mod tests;
