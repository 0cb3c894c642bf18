//! A figure of each engine at each level, as a chart: lines where the levels are a sweep of load, and otherwise bars.

use super::input::ReportInput;
use crate::findings::stats::{NoInterval, Percentile};
use crate::findings::{Distribution, Estimate, LevelResult};
use crate::report::chart::{Axis, Bar, Bars, Drawing, Group, Line, Lines, PlottedValue, Point};
use crate::text::counted;

pub fn of_estimate(estimate: &Estimate) -> PlottedValue {
    let basis = counted(estimate.n, "repeat");
    PlottedValue { value: estimate.value, interval: estimate.interval, basis, ..PlottedValue::default() }
}

pub fn of_percentile(distribution: &Distribution, percentile: Percentile) -> PlottedValue {
    let Percentile { value, interval, no_interval, .. } = percentile;
    let no_interval = no_interval.map(|reason| match reason {
        NoInterval::TooFewSamples => "too few samples",
        NoInterval::Correlated => "too few independent samples",
        NoInterval::QueueGrowing => "the queue was growing",
    });
    PlottedValue { value, interval, no_interval, failed: 0, basis: counted(distribution.n, "sample") }
}

pub fn plain(value: f64) -> PlottedValue {
    PlottedValue { value, ..PlottedValue::default() }
}

pub fn p50(distribution: Option<&Distribution>) -> Option<PlottedValue> {
    distribution.map(|distribution| of_percentile(distribution, distribution.p50))
}

/// Results that belong in one chart, by level and then by engine.
pub struct Levels<'a> {
    pub source: ReportInput<'a>,
    pub results: Vec<&'a LevelResult>,
}

impl<'a> Levels<'a> {
    pub fn of(source: ReportInput<'a>, levels: impl IntoIterator<Item = u32>) -> Levels<'a> {
        let at = |level: u32| source.findings.results().iter().filter(move |result| result.level == level);
        Levels { source, results: levels.into_iter().flat_map(at).collect() }
    }

    pub fn by_level(&self) -> impl Iterator<Item = &[&'a LevelResult]> {
        self.results.chunk_by(|a, b| a.level == b.level)
    }

    /// Whether the levels differ in nothing but one kind of load.
    pub fn is_sweep(&self) -> bool {
        let mut loads: Vec<f64> = self.by_level().filter_map(|level| level[0].load()).collect();
        loads.sort_by(f64::total_cmp);
        loads.dedup();
        let kind = |result: &LevelResult| {
            (result.users.is_some(), self.source.run.manifest.level(result.level).map(|level| &level.case))
        };
        loads.len() > 1
            && loads.len() == self.by_level().count()
            && self.results.windows(2).all(|pair| kind(pair[0]) == kind(pair[1]))
    }

    pub fn load_axis(&self) -> Axis {
        let loads = self.results.iter().copied().filter_map(LevelResult::load);
        if self.results.iter().any(|result| result.users.is_some()) {
            Axis::of_steps("Users", "", loads)
        } else if self.results.iter().any(|result| result.speed.is_some()) {
            Axis::of_steps("Replay speed", "×", loads)
        } else {
            Axis::of_steps("Offered load", "requests/s", loads)
        }
    }

    /// Each engine that has a point, with its points in order of load.
    pub fn series(&self, point: impl Fn(&LevelResult) -> Option<Point>) -> Vec<Line> {
        let mut by_load = self.results.clone();
        by_load.sort_by(|a, b| a.load().unwrap_or(0.0).total_cmp(&b.load().unwrap_or(0.0)));
        let series = self.source.run.manifest.engines.iter().map(|engine| Line {
            name: engine.name.clone(),
            colour: self.source.colour(&engine.name),
            points: by_load
                .iter()
                .filter(|result| result.engine == engine.name)
                .filter_map(|result| point(result))
                .collect(),
            curve: Vec::new(),
        });
        series.filter(|series| !series.points.is_empty()).collect()
    }

    /// None where no engine has the figure. Each reading carries its level's failed requests.
    pub fn draw(&self, name: &str, unit: &str, read: impl Fn(&LevelResult) -> Option<PlottedValue>) -> Option<Drawing> {
        let read = |result: &LevelResult| Some(PlottedValue { failed: result.requests.failed, ..read(result)? });
        let extent: Vec<f64> = self.results.iter().filter_map(|result| read(result)).flat_map(|y| y.extent()).collect();
        if extent.is_empty() {
            return None;
        }
        if self.is_sweep() {
            // Latencies grow by orders of magnitude past the knee; rates and shares are read from zero.
            let scale: fn(&str, &str, Vec<f64>) -> Axis = if unit == "ms" { Axis::fitting } else { Axis::linear };
            let point = |result: &LevelResult| {
                let label = self.source.label_on(&result.engine, result.level);
                Some(Point { x: result.load()?, y: read(result)?, label, tag: None })
            };
            return Some(
                Lines { x: self.load_axis(), y: scale(name, unit, extent), series: self.series(point), mark: None }
                    .draw(),
            );
        }
        let bar =
            |result: &&LevelResult| Some(Bar::new(&result.engine, self.source.colour(&result.engine), read(result)?));
        let groups = self.by_level().map(|level| Group {
            name: self.source.label(level[0].level),
            bars: level.iter().filter_map(bar).collect(),
        });
        let groups = groups.filter(|group| !group.bars.is_empty()).collect();
        Some(Bars { axis: Axis::linear(name, unit, extent), groups }.draw())
    }
}
