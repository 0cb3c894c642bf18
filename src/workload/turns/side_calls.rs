//! A side call sends an agent's history under a system prompt of its own, as for a title. The agent goes on without it.

use std::collections::HashSet;

use super::outline::{Outline, text};
use super::words::common_prefix_bytes;

/// Unrelated system prompts may open alike, as with "You are a".
const MAX_COMMON_BYTES: usize = 32;

/// Whether its system prompt is less than half as long as the turn's, and has next to nothing of it. One that is as
/// long may be a system prompt that is written anew for each turn, which is a break.
pub fn is_side_call(turn: &Outline, call: &Outline) -> bool {
    let bytes = |outline: &Outline| outline.system().iter().map(|part| text(part).len()).sum::<usize>();
    if bytes(call) * 2 >= bytes(turn) {
        return false;
    }
    let system = |outline: &Outline| outline.system().iter().map(text).collect::<Vec<_>>().join("\n");
    let (long, short) = (system(turn), system(call));
    let lines: HashSet<&str> = long.lines().filter(|line| !line.trim().is_empty()).collect();
    let common_end = long.bytes().rev().zip(short.bytes().rev()).take_while(|(a, b)| a == b).count();
    let common = common_prefix_bytes(&long, &short) + common_end;
    common <= MAX_COMMON_BYTES.min(short.len() / 2) && !short.lines().any(|line| lines.contains(line))
}
