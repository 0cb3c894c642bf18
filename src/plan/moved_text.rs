//! The text that a turn has changed in its earlier parts, which a mended turn sends in its newest message.

use std::collections::{HashMap, HashSet};

use crate::model::ContentId;
use crate::workload::{Role, Segment, TextSource};

/// What `repeated` has and `previous` lacks. Tools that were only written in another order have nothing new.
pub fn new_text(previous: &[Segment], repeated: &[Segment], has_new_tools: bool) -> String {
    let known: HashSet<ContentId> = previous.iter().map(|segment| segment.content).collect();
    let mut by_role: HashMap<u8, Vec<&str>> = HashMap::new();
    for segment in previous.iter().rev() {
        by_role.entry(segment.role as u8).or_default().push(text(segment));
    }
    let mut lines = Vec::new();
    for segment in repeated {
        let counterpart = by_role.get_mut(&(segment.role as u8)).and_then(Vec::pop).unwrap_or_default();
        match segment.role {
            _ if known.contains(&segment.content) => {}
            Role::Tools => lines.extend(has_new_tools.then(|| text(segment))),
            _ => lines.extend(new_lines(counterpart, text(segment))),
        }
    }
    lines.join("\n")
}

fn text(segment: &Segment) -> &str {
    if let TextSource::Text(text) = &segment.source { text } else { "" }
}

/// The lines of `after` that `before` lacks, without the words that both texts start and end with.
fn new_lines<'a>(before: &str, after: &'a str) -> Vec<&'a str> {
    fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
        text.split_inclusive(char::is_whitespace)
    }
    let start = shared_bytes(words(before), words(after));
    let (old, new) = (before.get(start..).unwrap_or_default(), &after[start..]);
    let end = new.len() - shared_bytes(words(old).rev(), words(new).rev());
    let known: HashSet<&str> = before.lines().collect();
    new[..end].lines().filter(|line| !known.contains(line) && !line.trim().is_empty()).collect()
}

/// Of the leading words of `after` that are those of `before`, whatever space follows each.
fn shared_bytes<'a, 'b>(before: impl Iterator<Item = &'a str>, after: impl Iterator<Item = &'b str>) -> usize {
    before.zip(after).take_while(|(a, b)| a.trim_end() == b.trim_end()).map(|(_, word)| word.len()).sum()
}
