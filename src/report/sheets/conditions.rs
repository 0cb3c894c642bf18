//! The tables of how a run was measured.

use super::Sheet;
use crate::findings::Findings;
use crate::findings::fairness::Standing;

pub fn fairness(findings: &Findings) -> Sheet {
    let rows = findings.fairness.iter().map(|check| {
        let status = match check.status {
            Standing::Fair => "yes",
            Standing::Unfair => "no",
            Standing::Unknown => "unknown",
        };
        vec![check.check.title().to_owned(), status.to_owned(), check.detail.clone()]
    });
    Sheet::new("Fairness", ["<Check", "<Holds", "<Detail"]).with_rows(rows)
}

/// A cell may have several lines.
pub fn disclosure(findings: &Findings) -> Sheet {
    let engines = &findings.disclosure;
    let items = engines.first().into_iter().flat_map(|first| first.items.keys());
    let values = |item: &String| engines.iter().map(|engine| engine.items.get(item)?.as_str()).collect::<Vec<_>>();
    let (known, unknown): (Vec<&String>, Vec<&String>) =
        items.partition(|item| values(item).iter().any(Option::is_some));
    let row = |item: &String| {
        let cells = values(item).into_iter().map(|value| value.unwrap_or("unknown").to_owned());
        [title(item)].into_iter().chain(cells).collect()
    };
    let columns = ["<Item".to_owned()].into_iter().chain(engines.iter().map(|engine| format!("<{}", engine.engine)));
    let sheet = Sheet::new("Disclosure", columns).with_rows(known.into_iter().map(row));
    match crate::text::listed(unknown) {
        unknown if unknown.is_empty() => sheet,
        unknown => sheet.with_note(format!("Not seen: {unknown}. A lineup can state them under [engine.disclosure].")),
    }
}

fn title(item: &str) -> String {
    let word = |(position, word): (usize, &str)| match word {
        "cpu" | "gpu" | "kv" | "cuda" => word.to_uppercase(),
        "cpus" => "CPUs".into(),
        _ if position == 0 => word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect(),
        _ => word.to_owned(),
    };
    item.split('_').enumerate().map(word).collect::<Vec<_>>().join(" ")
}
