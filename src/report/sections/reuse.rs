//! Prefix reuse: what each engine took from its cache, what it could have, and why it did not.

use super::input::ReportInput;
use super::readings::{Levels, p50};
use crate::findings::reuse::ReuseResult;
use crate::model::CachedSource;
use crate::report::chart::{Axis, Bar, Bars, Chart, Colour, Group, Key, Part, PlottedValue, Swatch};
use crate::report::document::Block;
use crate::text::counted;

/// For the causes of misses, in the order in which the findings name them.
const CAUSES: [Swatch; 6] =
    [Swatch::Faint, Swatch::Striped, Swatch::Medium, Swatch::Dotted, Swatch::Light, Swatch::Outline];

pub fn blocks(source: ReportInput) -> Vec<Block> {
    let mut cases: Vec<&[ReuseResult]> = source.findings.reuse().chunk_by(|a, b| a.level == b.level).collect();
    cases.retain(|case| case.iter().any(|result| result.cached_tokens.is_some()));
    if cases.is_empty() {
        return Vec::new();
    }
    let group = |case: &&[ReuseResult]| Group {
        name: source.label(case[0].level),
        bars: case.iter().filter_map(|result| bar(source, result)).collect(),
    };
    let bars =
        Bars { axis: Axis::until("Prompt tokens reused", "%", 100.0), groups: cases.iter().map(group).collect() };
    let caption = "Each figure is a share of all prompt tokens. The rest of a bar, up to the \
                   ideal, is what was missed and why.";
    let is_estimated = |result: &ReuseResult| result.cached_tokens.is_some() && !is_counted(result);
    let estimates = if cases.iter().copied().flatten().any(is_estimated) { " ~ marks an estimate." } else { "" };
    let caption = format!("{caption}{estimates}");
    let shares = Chart::new("reuse", "Reuse, and the causes of misses", caption, bars.draw());
    // In a sweep it is the load that moves the TTFT.
    let levels = Some(Levels::of(source, cases.iter().map(|case| case[0].level))).filter(|levels| !levels.is_sweep());
    let ttft = levels
        .filter(|_| cases.len() > 1)
        .and_then(|levels| levels.draw("TTFT p50", "ms", |result| p50(result.ttft_ms.as_ref())));
    let ttft =
        ttft.map(|drawing| Chart::new("reuse-ttft", "Time to first token in each case", "Lower is better.", drawing));
    Vec::from_iter(Block::charts([shares].into_iter().chain(ttft)))
}

fn is_counted(result: &ReuseResult) -> bool {
    matches!(result.cached_tokens_source, Some(CachedSource::Server | CachedSource::Probes))
}

fn bar(source: ReportInput, result: &ReuseResult) -> Option<Bar> {
    let (colour, share) =
        (source.colour(&result.engine), |tokens: u64| 100.0 * tokens as f64 / result.prompt_tokens.max(1) as f64);
    let part =
        |colour, swatch, label: &str, tokens| Part { key: Key::new(colour, swatch, label), value: share(tokens) };
    let cached = result.cached_tokens?;
    // Rounding comes last, since it is what lies between the attainable and the ideal.
    let mut missed: Vec<Part> = result
        .missed_tokens
        .named()
        .into_iter()
        .zip(CAUSES)
        .map(|((cause, tokens), swatch)| part(colour, swatch, cause, tokens))
        .collect();
    missed.rotate_left(1);
    let label = format!("{}{:.0}% reused", if is_counted(result) { "" } else { "~" }, share(cached));
    let reading =
        PlottedValue { value: share(cached), basis: counted(result.requests, "request"), ..PlottedValue::default() };
    Some(Bar {
        label,
        parts: [part(colour, Swatch::Solid, "reused", cached)].into_iter().chain(missed).collect(),
        marks: vec![
            part(Colour::Plain, Swatch::Pointer, "attainable", result.attainable_tokens),
            part(Colour::Plain, Swatch::Tick, "ideal", result.ideal_tokens),
        ],
        ..Bar::new(&result.engine, colour, reading)
    })
}
