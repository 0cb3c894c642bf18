//! What every kind of chart takes and gives: values with their intervals, and a drawing with its legend.

use maud::Markup;

use super::axis::Axis;
use super::marks::Key;
use crate::report::document::table::Table;
use crate::text::figure;

pub struct Drawing {
    pub legend: Vec<Key>,
    /// The room for labels to the left and to the right of the plot.
    pub margins: (f64, f64),
    /// What it needs between them, if it cannot shrink to a phone.
    pub least_width: Option<f64>,
    /// What stays in view while it scrolls.
    pub row_names: Option<RowNames>,
    /// All that it shows, as numbers.
    pub values: Table,
    pub(super) height: f64,
    pub(super) body: Markup,
}

/// A short name for each of a drawing's rows. Lengths are in pixels.
pub struct RowNames {
    pub top: f64,
    pub row_height: f64,
    pub names: Vec<String>,
}

/// A value as a chart shows it.
#[derive(Clone, Debug, Default)]
pub struct PlottedValue {
    pub value: f64,
    pub interval: Option<(f64, f64)>,
    /// Why a percentile has no interval.
    pub no_interval: Option<&'static str>,
    /// The requests that failed beside it.
    pub failed: u64,
    /// What it was computed from, such as "3 repeats".
    pub basis: String,
}

impl PlottedValue {
    pub(super) const COLUMNS: [&str; 3] = ["95% interval", "From", "Failed"];

    fn interval_text(&self) -> Option<String> {
        self.interval.map(|(low, high)| format!("{} to {}", figure(low), figure(high)))
    }

    /// Its value, and then what stands under [`PlottedValue::COLUMNS`].
    pub(super) fn cells(&self) -> [String; 4] {
        let missing = self.no_interval.unwrap_or_default();
        let failed = if self.failed > 0 { crate::text::count(self.failed) } else { String::new() };
        [figure(self.value), self.interval_text().unwrap_or(missing.into()), self.basis.clone(), failed]
    }

    pub(super) fn hover(&self, subject: &str, axis: &Axis) -> String {
        let mut lines = vec![subject.to_owned(), axis.quantity(self.value)];
        lines.extend(self.interval_text().map(|interval| format!("95% interval {interval}")));
        lines.extend(self.no_interval.map(|reason| format!("no interval: {reason}")));
        lines.extend((!self.basis.is_empty()).then(|| format!("from {}", self.basis)));
        lines.extend((self.failed > 0).then(|| crate::text::counted(self.failed, "request") + " failed"));
        lines.join("\n")
    }

    /// The values that an axis must cover. A very wide interval is cut, since it would make all others unreadable.
    pub fn extent(&self) -> [f64; 3] {
        let (low, high) = self.interval.unwrap_or((self.value, self.value));
        [low.max(self.value / 1.5), self.value, high.min(self.value * 1.5)]
    }
}
