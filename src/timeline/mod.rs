//! A run, or one request with its neighbours, as a trace for Perfetto. `otlp` writes a run for OpenTelemetry.

mod batches;
mod calls;
mod counters;
mod lanes;
mod layout;
mod levels;
pub mod link;
mod operators;
pub mod otlp;
mod probed;
mod requests;
mod selection;
mod setbacks;
mod tokens;
mod trace;

use std::borrow::Cow;
use std::io::{self, Write};

use serde_json::json;

use self::layout::Layout;
use self::selection::Selection;
pub use self::selection::window_around;
use self::setbacks::Setbacks;
pub use self::trace::Format;
use self::trace::Trace;
use crate::error::Result;
use crate::findings::Findings;
use crate::findings::pass_series::{self, PassSeries};
use crate::model::Run;
use crate::time::Nanos;

pub const FILE: &str = "timeline.json";

pub struct Timeline<'a> {
    run: &'a Run,
    /// Those of the run's passes.
    series: Cow<'a, [PassSeries]>,
    selection: Selection,
    setbacks: Setbacks,
}

impl<'a> Timeline<'a> {
    /// However large the run is, it has the requests at the positions `named`. The first get the most detail.
    pub fn of_run(findings: &'a Findings, named: &[usize]) -> Result<Timeline<'a>> {
        let selection = Selection::within_budget(findings, named);
        let setbacks = Setbacks::of(findings, &selection);
        let run = findings.run.as_measured();
        let series = match findings.run.is_retimed() {
            true => pass_series::within(run, Nanos(i64::MIN)..=Nanos::NEVER)?.into(),
            false => Cow::Borrowed(&findings.measurements.tokens.passes[..]),
        };
        Ok(Timeline { run, series, selection, setbacks })
    }

    /// The request at `position`, with its neighbours.
    pub fn of_request(findings: &'a Findings, position: usize) -> Result<Timeline<'a>> {
        let timeline = Timeline::of_request_without_findings(&findings.run, position)?;
        Ok(Timeline { setbacks: Setbacks::of(findings, &timeline.selection), ..timeline })
    }

    /// Needs only the part of the run in [`window_around`] the request. What can only be inferred from a whole pass is
    /// missing: a wait for KV cache room is then a wait, and a preemption that no probe saw is a stall.
    pub fn of_request_without_findings(run: &'a Run, position: usize) -> Result<Timeline<'a>> {
        let run = run.as_measured();
        let selection = Selection::around(run, position);
        let series = pass_series::within(run, selection.window.start..=selection.window.end)?;
        Ok(Timeline { run, series: series.into(), selection, setbacks: Setbacks::default() })
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let _span = tracing::info_span!("write timeline").entered();
        let Timeline { run, series, selection, setbacks } = self;
        let about =
            json!({"title": run.manifest.title, "selection": selection.note.as_deref().unwrap_or("everything")});
        let mut trace = Trace::begin(format, out, selection.window, &about)?;
        let layout = Layout::write(run, selection, &mut trace)?;
        requests::write(run, &layout, setbacks, &mut trace)?;
        let resumptions = probed::write(run, selection, &layout, &mut trace)?;
        tokens::write(run, selection, &layout, setbacks, &resumptions, &mut trace)?;
        for engine in &layout.engines {
            levels::write(run, selection, engine, &mut trace)?;
            counters::write(run, series, selection.window, engine, &mut trace)?;
        }
        trace.end()
    }
}
