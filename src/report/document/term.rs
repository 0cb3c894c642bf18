//! A term that a document explains, and where a text uses it.

pub struct Term {
    pub name: &'static str,
    /// Whole words or phrases in lower case. `#` stands for a number, and a `*` at the end for any ending.
    pub spellings: &'static [&'static str],
    pub meaning: &'static str,
}

/// The terms that a reader has not met yet. A renderer shows it each text in reading order.
#[derive(Clone)]
pub struct UnexplainedTerms(Vec<&'static Term>);

impl UnexplainedTerms {
    pub fn new(terms: &'static [Term]) -> UnexplainedTerms {
        UnexplainedTerms(terms.iter().collect())
    }

    /// Removes and returns those that `text` uses, in its order, and then those that their meanings use.
    pub fn take_used_in(&mut self, text: &str) -> Vec<&'static Term> {
        let mut used = self.take_directly_used_in(text);
        let mut checked = 0;
        while let Some(meaning) = used.get(checked).map(|term| term.meaning) {
            used.extend(self.take_directly_used_in(meaning));
            checked += 1;
        }
        used
    }

    fn take_directly_used_in(&mut self, text: &str) -> Vec<&'static Term> {
        let text = text.to_lowercase();
        let mut used = Vec::new();
        let mut is_inside_word = false;
        for (at, character) in text.char_indices() {
            let continues_word = is_inside_word && is_word_character(character);
            is_inside_word = is_word_character(character) || character == '-';
            if continues_word || character.is_whitespace() || character.is_ascii_punctuation() {
                continue;
            }
            let rest = &text[at..];
            used.extend(self.0.extract_if(.., |term| term.spellings.iter().any(|spelling| opens_with(rest, spelling))));
        }
        used
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn opens_with(text: &str, spelling: &str) -> bool {
    // Most calls end here, which keeps a long page quick.
    if text.as_bytes().first() != spelling.as_bytes().first() {
        return false;
    }
    let mut rest = text;
    for expected in spelling.chars() {
        let after = match expected {
            '*' => return true,
            '#' => Some(rest.trim_start_matches(|c: char| c.is_ascii_digit())).filter(|after| after.len() < rest.len()),
            _ => rest.strip_prefix(expected),
        };
        let Some(after) = after else { return false };
        rest = after;
    }
    let ends_in_word = spelling.ends_with(|c| is_word_character(c) || c == '#');
    !(ends_in_word && rest.starts_with(is_word_character))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: [Term; 5] = [
        Term { name: "slot", spellings: &["slot"], meaning: "room for a request" },
        Term { name: "pool", spellings: &["split pool"], meaning: "a share for each slot" },
        Term { name: "percentile", spellings: &["p#"], meaning: "" },
        Term { name: "preemption", spellings: &["preempt*"], meaning: "" },
        Term { name: "brackets", spellings: &["× ("], meaning: "" },
    ];

    fn names(unexplained: &mut UnexplainedTerms, text: &str) -> Vec<&'static str> {
        unexplained.take_used_in(text).iter().map(|term| term.name).collect()
    }

    #[test]
    fn a_term_is_taken_at_its_first_use_with_the_terms_of_its_meaning() {
        let mut unexplained = UnexplainedTerms::new(&TERMS);
        assert_eq!(names(&mut unexplained, "Preempted in a split pool"), ["preemption", "pool", "slot"]);
        assert_eq!(names(&mut unexplained, "a slot is 2× (1 to 3) at p99.9"), ["brackets", "percentile"]);
    }

    #[test]
    fn part_of_a_word_is_no_use_of_a_term() {
        let found = names(&mut UnexplainedTerms::new(&TERMS), "update_slot, per-slot, slotted, p, p9x, top99, é×");
        assert_eq!(found, [""; 0]);
    }
}
