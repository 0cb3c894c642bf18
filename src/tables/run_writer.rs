//! Writes the tables of a run that has no journal, because it is simulated.

use std::rc::Rc;

use super::{Folder, TokenRow, Writer, ideal};
use crate::error::Result;
use crate::model::{Manifest, MetricRow, PassRow, RequestRow};
use crate::time::Nanos;

pub struct RunWriter {
    passes: Writer<PassRow>,
    requests: Writer<RequestRow>,
    tokens: Writer<TokenRow>,
    metrics: Writer<MetricRow>,
}

impl RunWriter {
    pub fn create(folder: &Folder, manifest: &Manifest) -> Result<RunWriter> {
        Ok(RunWriter {
            passes: Writer::of_run(folder, manifest)?,
            requests: Writer::of_run(folder, manifest)?,
            tokens: Writer::of_run(folder, manifest)?,
            metrics: Writer::of_run(folder, manifest)?,
        })
    }

    /// One token at each of these times.
    pub fn add_tokens(&mut self, request: &RequestRow, times: &[Nanos]) -> Result<()> {
        let (engine, request_id) = (Rc::from(&*request.engine), Rc::from(&*request.request_id));
        let token = TokenRow { engine, request_id, tokens: 1, ..TokenRow::default() };
        self.tokens.add(times.iter().map(|time| TokenRow { time_ns: *time, ..token.clone() }))
    }

    pub fn add_metrics(&mut self, rows: impl IntoIterator<Item = MetricRow>) -> Result<()> {
        self.metrics.add(rows)
    }

    /// It sorts the requests, and fills in their ideal reuse.
    pub fn add_pass(&mut self, pass: &PassRow, requests: &mut [RequestRow]) -> Result<()> {
        ideal::sort_and_fill(requests, std::slice::from_ref(pass));
        self.passes.add([pass.clone()])?;
        requests.iter().try_for_each(|request| self.requests.add([request.clone()]))?;
        // The same pass is simulated again for its intervals, which needs the memory.
        self.tokens.flush_if_large()?;
        self.metrics.flush_if_large()?;
        self.requests.flush_if_large()
    }

    pub fn finish(self) -> Result<()> {
        self.tokens.finish()?;
        self.metrics.finish()?;
        self.passes.finish()?;
        self.requests.finish()
    }
}
