//! The Prometheus text format. A line that cannot be read is skipped, and the other lines still count.

use std::collections::BTreeMap;

/// vLLM has about 600 for each of its engines.
const MAX_SAMPLES: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct PrometheusSample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
    /// It only grows, until its process restarts: a counter, or a part of a histogram or summary.
    pub is_counter: bool,
}

pub fn parse(page: &str) -> Vec<PrometheusSample> {
    let mut samples = Vec::new();
    // The name and the type in the latest `# TYPE` line.
    let mut family = ("", "");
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

fn sample(line: &str, (family, kind): (&str, &str)) -> Option<PrometheusSample> {
    let end = line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
    let name = &line[..end];
    let rest = line[end..].trim_start();
    let (labels, rest) = rest.strip_prefix('{').map_or(Some((BTreeMap::new(), rest)), labels)?;
    let value = rest.split_whitespace().next()?.parse().ok()?;
    let is_counter = match (kind, name.strip_prefix(family)) {
        ("counter", Some("" | "_total")) | ("histogram" | "summary", Some("_bucket" | "_sum" | "_count")) => true,
        ("gauge", Some("")) => false,
        _ => name.ends_with("_total"),
    };
    (!name.is_empty()).then(|| PrometheusSample { name: name.to_owned(), labels, value, is_counter })
}

fn labels(mut text: &str) -> Option<(BTreeMap<String, String>, &str)> {
    let mut labels = BTreeMap::new();
    loop {
        text = text.trim_start_matches([' ', '\t', ',']);
        if let Some(rest) = text.strip_prefix('}') {
            return Some((labels, rest));
        }
        let (name, rest) = text.split_once('=')?;
        let mut chars = rest.trim_start().strip_prefix('"')?.chars();
        let mut value = String::new();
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::parse;

    #[test]
    fn metrics_pages_keep_names_with_colons_and_their_types() {
        let page = include_str!("../../tests/fixtures/captures/vllm-0.32.0/metrics.prom");
        let samples = parse(page);
        assert_eq!(samples.len(), page.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).count());
        let find = |name| samples.iter().find(|sample| sample.name == name).unwrap();
        assert_eq!(find("vllm:cache_config_info").labels["block_size"], "128");
        assert!(find("vllm:generation_tokens_total").is_counter && !find("vllm:num_requests_running").is_counter);
        let odd = parse("a { x = \"}\\\"\\n,\", } -Inf 17\nbroken{x=\"\nb NaN\n");
        assert_eq!((odd.len(), odd[0].labels["x"].as_str(), odd[0].value), (2, "}\"\n,", f64::NEG_INFINITY));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_survives_any_page_before_it(value in prop::num::f64::NORMAL, page in r#"(?s)([a{}=", \\\n]|# TYPE |.){0,40}"#) {
            let samples = parse(&format!("{page}\nours {value:e} 1700000000"));
            prop_assert_eq!(samples.last().map(|sample| (sample.name.as_str(), sample.value)), Some(("ours", value)));
        }

        #[test]
        fn a_label_survives_its_escaping_after_any_line(value in any::<String>(), noise in r#"[a-c{}=", \\é#0-9]{0,20}"#) {
            let escaped = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let samples = parse(&format!("{noise}\nour:total{{label=\"{escaped}\"}} 2.5"));
            prop_assert_eq!(samples.last().map(|sample| (&sample.labels["label"], sample.value)), Some((&value, 2.5)));
        }
    }
}
