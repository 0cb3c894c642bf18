//! The Prometheus text format. A line that cannot be read is passed over, so one odd series costs no other.

use std::collections::BTreeMap;

/// vLLM has about 600 for each of its engines.
const MAX_SAMPLES: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
    /// It only grows, until its process restarts: a counter, or a part of a histogram or summary.
    pub is_counter: bool,
}

pub fn parse(page: &str) -> Vec<Sample> {
    let (mut samples, mut family) = (Vec::new(), ("", ""));
    for line in page.lines().map(str::trim) {
        if let Some(comment) = line.strip_prefix('#') {
            let mut words = comment.split_whitespace();
            if let (Some("TYPE"), Some(name), Some(kind)) = (words.next(), words.next(), words.next()) {
                family = (name, kind);
            }
        } else if samples.len() < MAX_SAMPLES
            && let Some(sample) = sample(line, family)
        {
            samples.push(sample);
        }
    }
    samples
}

fn sample(line: &str, (family, kind): (&str, &str)) -> Option<Sample> {
    let end = line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
    let (name, rest) = (&line[..end], line[end..].trim_start());
    let (labels, rest) = rest.strip_prefix('{').map_or(Some((BTreeMap::new(), rest)), labels)?;
    let value = rest.split_whitespace().next()?.parse().ok()?;
    let is_counter = match (kind, name.strip_prefix(family)) {
        ("counter", Some("" | "_total")) | ("histogram" | "summary", Some("_bucket" | "_sum" | "_count")) => true,
        ("gauge", Some("")) => false,
        _ => name.ends_with("_total"),
    };
    (!name.is_empty()).then(|| Sample { name: name.to_owned(), labels, value, is_counter })
}

fn labels(mut text: &str) -> Option<(BTreeMap<String, String>, &str)> {
    let mut labels = BTreeMap::new();
    loop {
        text = text.trim_start_matches([' ', '\t', ',']);
        if let Some(rest) = text.strip_prefix('}') {
            return Some((labels, rest));
        }
        let (name, rest) = text.split_once('=')?;
        let (mut chars, mut value) = (rest.trim_start().strip_prefix('"')?.chars(), String::new());
        loop {
            match chars.next()? {
                '"' => break,
                '\\' => value.push(chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?),
                other => value.push(other),
            }
        }
        labels.insert(name.trim().to_owned(), value);
        text = chars.as_str();
    }
}
