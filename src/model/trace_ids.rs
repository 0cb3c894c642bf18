//! The W3C trace context of a request. The `traceparent` header and the OpenTelemetry export both derive it from here.

use super::{ContentId, Manifest, mix};

/// What the ids of one run's requests are derived from. It survives resuming, and is the same in all shards.
#[derive(Clone, Copy, Debug)]
pub struct TraceSeed(u64);

/// Each request is a trace of its own.
#[derive(Clone, Copy, Debug)]
pub struct TraceIds {
    high: u64,
    low: u64,
}

impl TraceSeed {
    /// Two runs may be given one salt, so the start is part of it.
    pub fn of(manifest: &Manifest) -> TraceSeed {
        let start = manifest.start_unix_ns.unwrap_or(manifest.epoch.unix_ns);
        TraceSeed(mix(manifest.salt, start.0 as u64))
    }

    /// In 16 hexadecimal digits.
    pub fn run_id(self) -> String {
        format!("{:016x}", self.0)
    }

    pub fn ids(self, request_id: &str) -> TraceIds {
        let request = ContentId::of_text(request_id).0;
        TraceIds { high: mix(self.0, request), low: mix(request, self.0) }
    }
}

impl TraceIds {
    pub fn trace_id(self) -> String {
        format!("{:016x}{:016x}", self.high, self.low)
    }

    /// Span 0 is the request itself. An id of all zeros would be invalid.
    pub fn span_id(self, number: u64) -> String {
        format!("{:016x}", mix(self.high, number).max(1))
    }

    /// Version 0, with the flag that says that it is sampled.
    pub fn traceparent(self) -> String {
        format!("00-{}-{}-01", self.trace_id(), self.span_id(0))
    }
}
