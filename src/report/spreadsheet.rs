//! `results.csv`: one row for each engine and level. Unknown is an empty cell.

use std::io;

use crate::findings::{Distribution, Estimate, LevelResult};
use crate::model::Run;
use crate::text::printable;

pub const FILE: &str = "results.csv";

pub fn write(run: &Run, results: &[LevelResult], out: &mut dyn io::Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let has_speculation = results.iter().any(|result| result.speculation.is_some());
    for (position, result) in results.iter().enumerate() {
        let mut row = CsvRow::of(run, result);
        if has_speculation {
            row.value("acceptance_rate", result.speculation.as_ref().and_then(|found| found.acceptance_rate));
            row.value("tokens_per_step", result.speculation.as_ref().and_then(|found| found.tokens_per_step));
        }
        let CsvRow(cells) = row;
        if position == 0 {
            writer.write_record(cells.iter().map(|(name, _)| name))?;
        }
        writer.write_record(cells.iter().map(|(_, value)| value))?;
    }
    writer.flush()
}

/// Each cell with its column's name.
struct CsvRow(Vec<(String, String)>);

impl CsvRow {
    fn of(run: &Run, result: &LevelResult) -> CsvRow {
        let (engine, level) = (run.manifest.engine(&result.engine), run.manifest.level(result.level));
        let mut row = CsvRow(Vec::new());
        row.text("engine", &result.engine);
        row.text("model", engine.map_or("", |engine| &engine.model));
        row.value("simulated", engine.map(|engine| engine.simulated));
        row.text("experiment", level.map_or("", |level| &level.experiment));
        row.value("level", Some(result.level));
        row.text("label", &result.label);
        row.value("users", result.users);
        row.value("rate", result.rate);
        row.value("valid", Some(result.valid));
        row.value("repeats", Some(result.repeats.len()));
        row.value("window_s", Some(result.window_s));
        let counts = &result.requests;
        for (name, count) in [
            ("started", counts.started),
            ("completed", counts.completed),
            ("short", counts.short),
            ("failed", counts.failed),
        ] {
            row.value(name, Some(count));
        }
        row.estimate("requests_per_s", result.requests_per_s.as_ref());
        row.estimate("input_tokens_per_s", result.input_tokens_per_s.as_ref());
        row.estimate("output_tokens_per_s", result.output_tokens_per_s.as_ref());
        row.value("output_tokens_basis", serde_json::json!(result.output_tokens_basis).as_str());
        let latencies = [
            ("ttft_ms", result.ttft_ms.as_ref()),
            ("tpot_ms", result.tpot_ms.as_ref()),
            ("event_gap_ms", result.event_gap_ms.as_ref()),
            ("token_gap_ms", result.token_gap_ms.as_ref()),
            ("end_to_end_ms", result.end_to_end_ms.as_ref()),
        ];
        for (name, distribution) in latencies {
            row.distribution(name, distribution);
        }
        row.value("cached_share", result.cached_share);
        row.value("ideal_cached_share", result.ideal_cached_share);
        row.value("slo_passed", result.slo.as_ref().map(|slo| slo.passed));
        row.value("goodput_requests_per_s", result.slo.as_ref().and_then(|slo| slo.goodput_requests_per_s));
        row.value("speed", result.speed);
        row.value("duration_s", Some(result.totals.duration_s));
        row.value("total_input_tokens", Some(result.totals.input_tokens));
        row.value("total_output_tokens", Some(result.totals.output_tokens));
        for (name, distribution) in latencies {
            row.other_percentiles(name, distribution, &run.manifest.percentiles);
        }
        row
    }

    fn value(&mut self, name: &str, value: Option<impl ToString>) {
        self.0.push((name.to_owned(), value.map_or(String::new(), |value| value.to_string())));
    }

    /// A spreadsheet would run text that starts like a formula, unless an apostrophe comes first. Where it splits
    /// lines at semicolons, a cell starts after each of those too.
    fn text(&mut self, name: &str, text: &str) {
        let disarmed = |part: &str| {
            let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
            format!("{}{part}", if is_formula { "'" } else { "" })
        };
        self.value(name, Some(printable(text).split(';').map(disarmed).collect::<Vec<_>>().join(";")));
    }

    fn estimate(&mut self, name: &str, estimate: Option<&Estimate>) {
        let interval = estimate.and_then(|estimate| estimate.interval);
        self.value(name, estimate.map(|estimate| estimate.value));
        self.value(&format!("{name}_low"), interval.map(|(low, _)| low));
        self.value(&format!("{name}_high"), interval.map(|(_, high)| high));
    }

    fn distribution(&mut self, name: &str, distribution: Option<&Distribution>) {
        self.value(&format!("{name}_n"), distribution.map(|of| of.n));
        self.value(&format!("{name}_mean"), distribution.map(|of| of.mean));
        self.value(&format!("{name}_p50"), distribution.map(|of| of.p50.value));
        self.value(&format!("{name}_p90"), distribution.map(|of| of.p90.value));
        self.value(&format!("{name}_p99"), distribution.map(|of| of.p99.value));
    }

    /// These come after the columns of earlier releases, which so keep their positions.
    fn other_percentiles(&mut self, name: &str, distribution: Option<&Distribution>, percents: &[f64]) {
        self.value(&format!("{name}_p95"), distribution.map(|of| of.p95.value));
        for (position, percent) in percents.iter().enumerate() {
            if ![50.0, 90.0, 95.0, 99.0].contains(percent) {
                self.value(&format!("{name}_p{percent}"), distribution.map(|of| of.percentiles[position].value));
            }
        }
    }
}
