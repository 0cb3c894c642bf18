//! A request as a client span with the GenAI attributes.
//!
//! It holds no text of a prompt or an answer. An engine's error message is left out too, since it may quote the prompt.

use serde_json::json;
use url::Url;

use super::batches::{OtlpSpan, SpanKind};
use crate::model::{EngineRecord, Manifest, Outcome, RequestRow, Run, TextScale, TraceSeed};
use crate::time::Nanos;

pub struct RequestSpans<'a> {
    manifest: &'a Manifest,
    engine: &'a EngineRecord,
    url: Option<Url>,
    seed: TraceSeed,
    scale: TextScale,
}

impl<'a> RequestSpans<'a> {
    pub fn new(run: &'a Run, engine: &'a EngineRecord) -> RequestSpans<'a> {
        let manifest = &run.manifest;
        let scale = TextScale::of(run.requests.iter().filter(|request| *request.engine == *engine.name));
        RequestSpans { manifest, engine, url: Url::parse(&engine.url).ok(), seed: TraceSeed::of(manifest), scale }
    }

    pub fn span(&self, request: &RequestRow) -> OtlpSpan {
        let RequestRow { level, repeat, .. } = request;
        let workload =
            self.manifest.levels.get(*level as usize).and_then(|level| self.manifest.workloads.get(level.workload));
        let is_completion = workload.is_some_and(|workload| workload["endpoint"] == "completions");
        let operation = if is_completion { "text_completion" } else { "chat" };
        let conversation = |session| format!("{}.{}.l{level}.r{repeat}.s{session}", self.seed.run_id(), request.engine);
        let error = match (request.outcome, request.http_status) {
            (Outcome::HttpError, Some(status)) => Some(status.to_string()),
            (outcome, _) => outcome.is_failure().then(|| outcome.name()),
        };
        let prefix: Vec<String> =
            self.scale.pieces(request).map(|(content, tokens)| format!("{:x}:{tokens}", content.0)).collect();
        let attributes = json!({
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": self.engine.kind,
            "gen_ai.request.model": self.engine.model,
            "gen_ai.request.max_tokens": request.planned_output_tokens,
            "gen_ai.request.stream": true,
            "gen_ai.conversation.id": request.session.map(conversation),
            "gen_ai.usage.input_tokens": request.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
            "gen_ai.usage.output_tokens": request.output_tokens,
            "gen_ai.response.finish_reasons": request.finish_reason.as_deref().map(|reason| [reason]),
            "gen_ai.response.time_to_first_chunk": request.ttft().map(Nanos::as_secs),
            "gen_ai.latency.time_in_queue": request.server_queue_ns.map(Nanos::as_secs),
            "gen_ai.latency.time_in_model_prefill": request.server_prefill_ns.map(Nanos::as_secs),
            "gen_ai.latency.time_in_model_decode": request.server_decode_ns.map(Nanos::as_secs),
            "server.address": self.url.as_ref().and_then(Url::host_str),
            "server.port": self.url.as_ref().and_then(Url::port_or_known_default),
            "http.response.status_code": request.http_status,
            "error.type": error,
            "abreast.request_id": request.request_id.as_str(),
            "abreast.engine": self.engine.name,
            "abreast.level": level,
            "abreast.repeat": repeat,
            "abreast.phase": request.phase,
            "abreast.turn": request.turn,
            "abreast.outcome": request.outcome,
            "abreast.planned_input_tokens": request.planned_input_tokens.unwrap_or(request.prompt_tokens()),
            "abreast.ideal_cached_tokens": request.ideal_cached_tokens,
            "abreast.time_to_last_token": request.last_token_ns.map(|last| (last - request.start()).as_secs()),
            "abreast.prefix": (!prefix.is_empty()).then(|| prefix.join(" ")),
        });
        OtlpSpan {
            ids: self.seed.ids(&request.request_id),
            number: 0,
            parent: None,
            name: format!("{operation} {}", self.engine.model),
            kind: SpanKind::Client,
            start: request.start(),
            end: request.last_seen(),
            attributes,
            has_failed: request.outcome.is_failure(),
        }
    }
}
