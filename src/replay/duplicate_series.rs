//! Finds the series of a metrics page that would count something twice if a metric's series were added up.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::engines::kind::Metrics;
use crate::wire::prometheus::PrometheusSample;

/// A metric's name with some of its labels.
type SeriesKey<'a> = (&'a str, BTreeMap<&'a str, &'a str>);

/// Their positions in `samples`.
pub fn find(samples: &[PrometheusSample], metrics: &Metrics) -> HashSet<usize> {
    let mut duplicates = rank_copies(samples, &metrics.copy_labels);
    duplicates.extend(parts_of_totals(samples, &metrics.part_labels));
    duplicates
}

/// Of the series that differ only in `labels`, all but that of the lowest rank.
fn rank_copies(samples: &[PrometheusSample], labels: &[String]) -> HashSet<usize> {
    let rank = |position: usize| -> Vec<Option<u32>> {
        labels.iter().map(|label| samples[position].labels.get(label)?.parse().ok()).collect()
    };
    let mut lowest: HashMap<SeriesKey, usize> = HashMap::new();
    let mut copies = HashSet::new();
    for (position, sample) in samples.iter().enumerate() {
        if !labels.iter().any(|label| sample.labels.contains_key(label)) {
            continue;
        }
        let kept = lowest.entry(key_without(sample, labels)).or_insert(position);
        if rank(position) < rank(*kept) {
            copies.insert(std::mem::replace(kept, position));
        } else if *kept != position {
            copies.insert(position);
        }
    }
    copies
}

/// The gauges with a value in one of `labels`, where the page also has their total, in which those labels are empty.
/// A counter has no total: there an empty label is one more part.
fn parts_of_totals(samples: &[PrometheusSample], labels: &[String]) -> HashSet<usize> {
    let is_part = |sample: &PrometheusSample| {
        !sample.is_counter && labels.iter().filter_map(|label| sample.labels.get(label)).any(|value| !value.is_empty())
    };
    if !samples.iter().any(is_part) {
        return HashSet::new();
    }
    let totals: HashSet<SeriesKey> =
        samples.iter().filter(|sample| !is_part(sample)).map(|sample| key_without(sample, labels)).collect();
    let has_total = |sample| is_part(sample) && totals.contains(&key_without(sample, labels));
    (0..samples.len()).filter(|position| has_total(&samples[*position])).collect()
}

fn key_without<'a>(sample: &'a PrometheusSample, labels: &[String]) -> SeriesKey<'a> {
    let others = sample.labels.iter().filter(|(name, _)| !labels.contains(name));
    (&sample.name, others.map(|(name, value)| (name.as_str(), value.as_str())).collect())
}
