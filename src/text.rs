//! Numbers and foreign text as people read them.

/// Three significant digits, without trailing zeros; whole numbers from 100 up.
pub fn figure(value: f64) -> String {
    let size = value.abs();
    if size >= 99.95 || size == 0.0 || !size.is_finite() {
        return count(value.round() as i64);
    }
    let decimals = (2.0 - size.log10().floor()).clamp(1.0, 6.0) as usize;
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// A whole number with its thousands set apart.
pub fn count(value: impl TryInto<i128>) -> String {
    let value = value.try_into().unwrap_or(i128::MAX);
    let digits = value.unsigned_abs().to_string();
    let mut shown = String::from(if value < 0 { "-" } else { "" });
    for (position, digit) in digits.chars().enumerate() {
        if position > 0 && (digits.len() - position).is_multiple_of(3) {
            shown.push(',');
        }
        shown.push(digit);
    }
    shown
}

pub fn percent(share: f64) -> String {
    match share * 100.0 {
        tiny if tiny > 0.0 && tiny < 0.05 => "<0.1%".to_owned(),
        value => format!("{}%", figure((value * 10.0).round() / 10.0)),
    }
}

/// A finite number with a decimal point or comma. `1,000` could be either of two, so it is none.
pub fn decimal(text: &str) -> Option<f64> {
    let text = text.trim();
    let number = match text.split_once(',') {
        Some((whole, part)) if part.len() == 3 && (1..=3).contains(&whole.len()) && whole != "0" => return None,
        Some((whole, part)) => format!("{whole}.{part}").parse(),
        None => text.parse::<f64>(),
    };
    number.ok().filter(|number| number.is_finite())
}

/// "1 request", "2 requests".
pub fn counted(number: impl TryInto<i128> + Copy, noun: &str) -> String {
    let shown = count(number);
    format!("{shown} {noun}{}", if shown == "1" { "" } else { "s" })
}

/// "a", "a and b", "a, b and c".
pub fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => String::new(),
    }
}

/// Untrusted text on one line, without control characters.
pub fn printable(text: &str) -> String {
    let tamed = |c: char| match c {
        '\n' | '\r' | '\t' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
        c if c.is_control() => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    text.chars().map(tamed).collect()
}

/// As [`printable`], keeping line breaks.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// At most `most` characters of `text`.
pub fn clipped(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A command as a POSIX shell would read it back.
pub fn shell_line(words: &[String]) -> String {
    let plain = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-./:=,@+%".contains(c));
    let quoted = |word: &String| if plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// A command's words in groups: the program with its operands, and then each flag with its values.
pub fn flags_with_values(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-') || next.parse::<f64>().is_ok())
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score > 0.78).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// An engine's fact without the note in brackets that says where it is from.
pub fn without_note(fact: &str) -> &str {
    fact.split_once(" (").map_or(fact, |(stated, _)| stated)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.01234, 1.0, 9.996, 12.34, 99.96, 1234.5, -2.5].map(figure);
        assert_eq!(shown, ["0", "0.0123", "1", "10", "12.3", "100", "1,235", "-2.5"]);
    }

    #[test]
    fn escape_sequences_are_disarmed() {
        assert_eq!(printable("a\x1b[2Jb\nc\u{9b}"), "a\u{fffd}[2Jb c\u{fffd}");
    }

    #[test]
    fn a_shell_line_quotes_what_a_shell_would_expand() {
        let words = ["run", "a b", "$(x)", "it's"].map(String::from);
        assert_eq!(shell_line(&words), r"run 'a b' '$(x)' 'it'\''s'");
    }
}
