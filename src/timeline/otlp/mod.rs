//! A run as OpenTelemetry traces in OTLP JSON: one for each request, with the engine's calls where probes saw them.

mod batches;
mod calls;
mod requests;

use std::io::{self, Write};

use serde_json::json;

use self::batches::BatchWriter;
use self::requests::RequestSpans;
use crate::findings::path::Index;
use crate::model::{PassRow, Run, Span, TraceSeed};

pub const FILE: &str = "otlp.jsonl";

/// Holds one line, and one pass's probe spans, at a time. Gives the number of the engines' spans.
pub fn write(run: &Run, with_engine_spans: bool, out: &mut dyn Write) -> io::Result<u64> {
    let manifest = &run.manifest;
    let seed = TraceSeed::of(manifest);
    let mut writer = BatchWriter::new(out, manifest.epoch.unix_ns);
    writer.begin_resource(&json!({
        "service.name": "abreast",
        "service.version": manifest.abreast_version,
        "abreast.run": seed.run_id(),
        "abreast.title": manifest.title,
    }))?;
    for engine in &manifest.engines {
        let spans = RequestSpans::new(run, engine);
        for request in run.requests.iter().filter(|request| *request.engine == *engine.name) {
            writer.add(&spans.span(request))?;
        }
    }
    let requests = writer.spans;
    if with_engine_spans {
        let mut written = Ok(());
        let read = run.spans(|pass, spans| {
            if written.is_ok() {
                written = write_pass(run, pass, spans, &mut writer);
            }
        });
        written.and(read.map_err(|error| io::Error::other(error.to_string())))?;
    }
    writer.end_line()?;
    Ok(writer.spans - requests)
}

fn write_pass(run: &Run, pass: &PassRow, spans: &[Span], writer: &mut BatchWriter) -> io::Result<()> {
    let seed = TraceSeed::of(&run.manifest);
    writer.begin_resource(&json!({"service.name": &*pass.engine, "abreast.run": seed.run_id()}))?;
    let index = Index::new(spans);
    for request in run.requests_of(pass).1 {
        let id = request.request_id.as_str();
        calls::spans(&index, id, seed.ids(id)).try_for_each(|span| writer.add(&span))?;
    }
    Ok(())
}
