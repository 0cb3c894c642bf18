//! Writes spans as OTLP JSON Lines: each line is a whole `ExportTraceServiceRequest` of one service.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::TraceIds;
use crate::time::Nanos;

/// A line ends once it is this long. Collectors read lines of up to 1 MiB by default.
const LINE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub enum SpanKind {
    Internal = 1,
    Client = 3,
}

pub struct OtlpSpan {
    pub ids: TraceIds,
    /// Within its trace.
    pub number: u64,
    pub parent: Option<u64>,
    pub name: String,
    pub kind: SpanKind,
    /// Since the start of the run.
    pub start: Nanos,
    pub end: Nanos,
    /// An object. Its nulls are left out.
    pub attributes: Value,
    pub has_failed: bool,
}

pub struct BatchWriter<'a> {
    out: &'a mut dyn Write,
    run_start_unix: Nanos,
    resource: Value,
    /// The spans of the current line, with commas between them.
    line: String,
    pub spans: u64,
}

impl<'a> BatchWriter<'a> {
    pub fn new(out: &'a mut dyn Write, run_start_unix: Nanos) -> BatchWriter<'a> {
        BatchWriter { out, run_start_unix, resource: Value::Null, line: String::new(), spans: 0 }
    }

    /// Sets the attributes of the service that the next spans are of.
    pub fn begin_resource(&mut self, attributes: &Value) -> io::Result<()> {
        self.end_line()?;
        self.resource = json!({"attributes": key_values(attributes)});
        Ok(())
    }

    /// Unlike in protobuf's own JSON, ids are hexadecimal and enums are numbers.
    pub fn add(&mut self, span: &OtlpSpan) -> io::Result<()> {
        let unix = |time: Nanos| i64::from(self.run_start_unix + time).to_string();
        let mut encoded = json!({
            "traceId": span.ids.trace_id(),
            "spanId": span.ids.span_id(span.number),
            "name": span.name,
            "kind": span.kind as u8,
            "startTimeUnixNano": unix(span.start),
            "endTimeUnixNano": unix(span.end.max(span.start)),
            "attributes": key_values(&span.attributes),
        });
        if let Some(parent) = span.parent {
            encoded["parentSpanId"] = span.ids.span_id(parent).into();
        }
        if span.has_failed {
            encoded["status"] = json!({"code": 2});
        }
        let encoded = encoded.to_string();
        if self.line.len() + encoded.len() > LINE_BYTES {
            self.end_line()?;
        }
        self.line.extend([if self.line.is_empty() { "" } else { "," }, &encoded]);
        self.spans += 1;
        Ok(())
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        if self.line.is_empty() {
            return Ok(());
        }
        let scope = json!({"name": "abreast", "version": env!("CARGO_PKG_VERSION")});
        let BatchWriter { out, resource, line, .. } = self;
        writeln!(
            out,
            r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{{"scope":{scope},"spans":[{line}]}}]}}]}}"#
        )?;
        line.clear();
        Ok(())
    }
}

fn key_values(attributes: &Value) -> Vec<Value> {
    let pairs = attributes.as_object().into_iter().flatten();
    pairs.filter_map(|(key, value)| Some(json!({"key": key, "value": any_value(value)?}))).collect()
}

fn any_value(value: &Value) -> Option<Value> {
    Some(match value {
        Value::String(text) => json!({"stringValue": text}),
        Value::Bool(flag) => json!({"boolValue": flag}),
        Value::Number(number) if number.is_i64() => json!({"intValue": number.to_string()}),
        Value::Number(number) => json!({"doubleValue": number}),
        Value::Array(items) => json!({"arrayValue": {"values": Vec::from_iter(items.iter().filter_map(any_value))}}),
        Value::Null | Value::Object(_) => return None,
    })
}
