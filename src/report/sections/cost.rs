//! The table of what a token costs at each level.

use crate::findings::cost::LevelCost;
use crate::findings::{Basis, Findings};
use crate::report::document::{NONE, Table};
use crate::text::figure;

pub fn table(findings: &Findings) -> Table {
    let costs = findings.costs();
    let has_cases = costs.levels.iter().any(|cost| cost.name != costs.levels[0].name);
    let row = |cost: &LevelCost| {
        let mark = if cost.power.is_some_and(|power| power.basis == Basis::Estimated) { "~" } else { "" };
        let energy = |value: Option<f64>| value.map_or(NONE.into(), |value| format!("{mark}{}", figure(value)));
        let money = |value: Option<f64>| value.map_or(NONE.into(), figure);
        vec![
            if has_cases { cost.name.clone() } else { NONE.into() },
            findings.run.manifest.level(cost.level).map_or(NONE, |level| level.load_label()).to_owned(),
            cost.engine.clone(),
            energy(cost.power.map(|power| power.watts)),
            energy(cost.joules_per_output_token),
            energy(cost.joules_per_total_token),
            money(cost.cost_per_million_output_tokens),
            money(cost.cost_per_million_total_tokens),
        ]
    };
    let has_figure = |cost: &&LevelCost| cost.power.is_some() || cost.cost_per_million_output_tokens.is_some();
    Table::titled("Energy and cost")
        .text(["Workload", "Load", "Engine"])
        .figures(["Watts", "J/output token", "J/token", "Cost/M output", "Cost/M tokens"])
        .with_rows(costs.levels.iter().filter(has_figure).map(row))
        .without_empty_columns()
        .with_note(
            "Each figure spreads the whole over the output tokens, or over prompt and output tokens together. Tokens of \
             failed requests do not count. M is a million, and a cost is in the currency of `price_per_hour`.",
        )
}
