//! The answer about prefix reuse.

use super::Writer;
use crate::findings::reuse::ReuseResult;
use crate::model::CachedSource;
use crate::text::{counted, figure, listed, percent};

/// Shares of the ideal that are closer than this count as equal.
pub const CLOSE: f64 = 0.05;

/// An engine's levels that have a figure for cached tokens.
pub struct Total<'a> {
    pub engine: &'a str,
    results: Vec<&'a ReuseResult>,
}

impl<'a> Total<'a> {
    /// The best first.
    pub fn all(writer: &Writer<'a>) -> Vec<Total<'a>> {
        let of = |engine| {
            let ours = writer.findings.reuse.iter().filter(|result| result.engine == engine);
            Total { engine, results: ours.filter(|result| result.cached_tokens.is_some()).collect() }
        };
        let mut totals: Vec<Total> =
            writer.engines().map(of).filter(|total| total.sum(|result| result.ideal_tokens) > 0.0).collect();
        totals.sort_by(|a, b| b.share().total_cmp(&a.share()));
        totals
    }

    fn sum(&self, of: impl Fn(&ReuseResult) -> u64) -> f64 {
        self.results.iter().map(|result| of(result) as f64).sum()
    }

    /// Of the ideal.
    pub fn share(&self) -> f64 {
        self.sum(planned_hits) / self.sum(|result| result.ideal_tokens)
    }
}

fn planned_hits(result: &ReuseResult) -> u64 {
    result.cached_tokens.unwrap_or(0).saturating_sub(result.unplanned_tokens)
}

pub fn write(writer: &mut Writer) {
    let totals = Total::all(writer);
    if let [best, rest @ ..] = &totals[..] {
        let others = listed(rest.iter().map(|total| format!("{} {}", total.engine, percent(total.share()))));
        let others = if rest.is_empty() { others } else { format!(", and {others}") };
        writer.say(format!(
            "{} reused {} of the tokens that an ideal cache would have{others}.",
            best.engine,
            percent(best.share())
        ));
    }
    writer.sentences.extend(totals.iter().filter_map(misses));
    widest_gap(writer, &totals);
    saving(writer, &totals);
    for result in &writer.findings.reuse {
        let how = match result.cached_tokens_source {
            Some(CachedSource::Server | CachedSource::Probes) => continue,
            Some(CachedSource::Counters) => "estimated from its counters",
            Some(CachedSource::Timing) => "estimated from timing",
            None => "unknown where timing does not show it",
        };
        writer.caveat(format!("{} reports no cached tokens, so its reuse is {how}.", result.engine));
    }
}

fn misses(total: &Total) -> Option<String> {
    let (first, ideal) = (total.results.first()?, total.sum(|result| result.ideal_tokens));
    let block = first.granularity.block_tokens;
    let phrases = [
        if block > 1 {
            format!("fell outside its {block}-token blocks")
        } else {
            "was the last token, which is always computed".into()
        },
        "was still being computed for another request".into(),
        "had been evicted".into(),
        "was held in another slot".into(),
        "is unexplained".into(),
    ];
    let share = |cause: usize| total.sum(|result| result.missed_tokens.named()[cause].1) / ideal;
    let mut causes: Vec<(f64, String)> =
        (0..).map(share).take(phrases.len()).zip(phrases).filter(|(share, _)| *share >= 0.005).collect();
    causes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let causes = listed(causes.iter().map(|(share, phrase)| format!("{} {phrase}", percent(*share))));
    (!causes.is_empty()).then(|| format!("For {}, {causes}.", total.engine))
}

fn widest_gap(writer: &mut Writer, totals: &[Total]) {
    let share = |result: &ReuseResult| planned_hits(result) as f64 / result.prompt_tokens.max(1) as f64;
    let all = || totals.iter().flat_map(|total| &total.results);
    let pairs = all().flat_map(|a| all().filter(move |b| b.level == a.level).map(move |b| (a, b, share(a) - share(b))));
    let has_several = all().any(|a| all().any(|b| a.level != b.level));
    if let Some((a, b, _)) =
        pairs.max_by(|x, y| x.2.total_cmp(&y.2)).filter(|(.., gap)| *gap > 2.0 * CLOSE && has_several)
    {
        let (ours, theirs) = (percent(share(a)), percent(share(b)));
        let label = writer.label(a.level);
        writer.say(format!(
            "They differ most in “{label}”: {} found {ours} of the prompts cached, and {} {theirs}.",
            a.engine, b.engine
        ));
    }
}

fn saving(writer: &mut Writer, totals: &[Total]) {
    let best = |total: &Total| {
        let known = total.results.iter().filter_map(|result| Some((result, result.ttft_saved_ms?)));
        let (result, saved) = known.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, saved)| *saved > 0.0)?;
        let tokens = counted(planned_hits(result) / result.requests.max(1) as u64, "token");
        Some(format!("{} ms on {} (for {tokens})", figure(saved), total.engine))
    };
    let savings = listed(totals.iter().filter_map(best));
    if !savings.is_empty() {
        writer.say(format!("At best, reuse took an estimated {savings} off a request's TTFT."));
    }
}
