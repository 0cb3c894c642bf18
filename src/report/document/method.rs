//! What a reader needs to trust the figures, or to measure them again.

use super::{Block, Section, Source};
use crate::text::shell_line;

pub fn section(Source { run, .. }: Source) -> Section {
    let blocks = vec![Block::Heading("To repeat it".into()), Block::Command(shell_line(&run.manifest.command))];
    Section { id: "method", topic: "Method", title: "How this was measured", blocks }
}
