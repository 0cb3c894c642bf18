//! The mock's HTTP server, which speaks every protocol that abreast sends.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use clap::ValueEnum;
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::events::{Counts, EventFormat};
use super::scheduler::{KV_CACHE_FULL, Scheduler, Sequence, SequenceEvent};
use super::{FaultKind, Hidden, Settings, model};
use crate::error::Result;
use crate::interrupt::Interrupt;
use crate::listen::{self, Body};
use crate::model::Tokens;
use crate::protocol;
use crate::replay::Timer;
use crate::time::monotonic;
use crate::workload::{Endpoint, MAX_TOKENS};

struct Server {
    settings: Settings,
    scheduler: RefCell<Scheduler>,
    submitted: Notify,
    /// Counts the requests that have an X-Request-Id. Faults are injected only into those.
    requests_with_id: Cell<u64>,
}

pub fn serve(settings: Settings, interrupt: Interrupt, on_ready: impl FnOnce(u16)) -> Result<()> {
    let port = settings.port;
    let scheduler = RefCell::new(Scheduler::new(settings.clone()));
    let server = Rc::new(Server { settings, scheduler, submitted: Notify::new(), requests_with_id: Cell::new(0) });
    let clock = server.clone().drive_scheduler();
    let started = |port| {
        tokio::task::spawn_local(clock);
        on_ready(port);
    };
    listen::serve(port, interrupt, started, move |request| server.clone().handle(request))
}

fn reply(status: u16, body: Value) -> Response<Body> {
    listen::whole(status, "application/json", body.to_string())
}

fn error_reply(status: u16, message: &str) -> Response<Body> {
    reply(status, json!({"error": {"message": message, "code": status}}))
}

impl Server {
    async fn drive_scheduler(self: Rc<Self>) {
        let Ok(timer) = Timer::new() else { return };
        loop {
            self.scheduler.borrow_mut().advance(monotonic());
            // Lets the response streams run even if a token is always due.
            tokio::task::yield_now().await;
            let next = self.scheduler.borrow().next_time();
            tokio::select! {
                () = timer.until(next.unwrap_or_default(), 0), if next.is_some() => {}
                () = self.submitted.notified() => {}
            }
        }
    }

    fn shows(&self, what: Hidden) -> bool {
        !self.settings.hide.contains(&what)
    }

    async fn handle(self: Rc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let header = |name: &str| head.headers.get(name)?.to_str().ok();
        let has_path = |endpoint: &Endpoint| protocol::for_endpoint(*endpoint).path() == head.uri.path();
        let endpoint = Endpoint::value_variants().iter().copied().find(has_path);
        let key = match endpoint {
            Some(Endpoint::Messages) => header("x-api-key"),
            _ => header("authorization").and_then(|value| value.strip_prefix("Bearer ")).or(header("x-api-key")),
        };
        if self.settings.api_key.as_deref().is_some_and(|wanted| key != Some(wanted)) && head.uri.path() != "/health" {
            return error_reply(401, &format!("the key {} is wrong", key.unwrap_or("(none)")));
        }
        let body: Value =
            listen::collect(body).await.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        // The tokenizer takes the prompt of a completion or of a chat.
        let read_as =
            endpoint.unwrap_or(if body["messages"].is_array() { Endpoint::Chat } else { Endpoint::Completions });
        let request = protocol::for_endpoint(read_as).decode_request(&body);
        let max_tokens = request.as_ref().and_then(|request| request.max_tokens);
        let prompt = request.and_then(|request| model::prompt(request.prompt, self.shows(Hidden::Tools)));
        if let Some(endpoint) = endpoint {
            return match prompt.filter(|prompt| !prompt.is_empty()) {
                Some(prompt) => {
                    let format = self.event_format(endpoint, &body);
                    self.complete(prompt, max_tokens, format, &body, header("x-request-id").is_some())
                }
                None => error_reply(400, "the body needs a `prompt`, `messages` or `input`"),
            };
        }
        match (head.uri.path(), prompt) {
            ("/health", _) => reply(200, json!({})),
            ("/version", _) => reply(200, json!({"version": env!("CARGO_PKG_VERSION")})),
            ("/v1/models", _) => reply(200, json!({"object": "list", "data": [self.model_entry()]})),
            ("/metrics", _) if self.shows(Hidden::Metrics) => {
                tokio::time::sleep(self.settings.scrape_delay.0.to_duration()).await;
                listen::whole(200, "text/plain; version=0.0.4", self.scheduler.borrow().metrics_page())
            }
            ("/tokenize", Some(tokens)) if self.shows(Hidden::Tokenizer) => {
                reply(200, json!({"count": tokens.len(), "tokens": tokens}))
            }
            _ => error_reply(404, "no such path"),
        }
    }

    fn longest_request(&self) -> Tokens {
        self.settings
            .context_tokens
            .min(self.settings.kv_tokens / self.settings.block_tokens * self.settings.block_tokens)
    }

    fn model_entry(&self) -> Value {
        let Settings { model, slots, block_tokens, kv_tokens, .. } = &self.settings;
        if !self.shows(Hidden::Identity) {
            return json!({"id": model});
        }
        json!({"id": model, "owned_by": "abreast-mock", "max_model_len": self.longest_request(), "slots": slots,
               "block_tokens": block_tokens, "kv_blocks": kv_tokens / block_tokens})
    }

    fn event_format(&self, endpoint: Endpoint, body: &Value) -> EventFormat {
        let is_asked = |option: &str| body["stream_options"][option] == true;
        let always_counts = matches!(endpoint, Endpoint::Responses | Endpoint::Messages);
        EventFormat {
            endpoint,
            has_running_usage: self.shows(Hidden::Usage) && is_asked("continuous_usage_stats"),
            has_final_usage: self.shows(Hidden::Usage) && (always_counts || is_asked("include_usage")),
            has_cached_tokens: self.shows(Hidden::Cached),
        }
    }

    fn complete(
        self: Rc<Self>,
        prompt: Vec<u64>,
        limit: Option<Tokens>,
        format: EventFormat,
        body: &Value,
        has_id: bool,
    ) -> Response<Body> {
        if body["stream"] != true {
            return error_reply(400, "the mock only streams; send \"stream\": true");
        }
        let input = prompt.len() as u64;
        let Some(max_output @ 1..) = u64::from(self.longest_request()).checked_sub(input) else {
            return error_reply(400, &format!("the prompt of {input} tokens is longer than the context"));
        };
        let asked = u64::from(limit.unwrap_or(16));
        let max_tokens = asked.clamp(1, max_output.min(MAX_TOKENS.into())) as Tokens;
        self.requests_with_id.update(|count| count + u64::from(has_id));
        let fault = self
            .settings
            .fault
            .iter()
            .find(|fault| has_id && self.requests_with_id.get() % fault.every == 0)
            .map(|fault| fault.kind);
        if fault == Some(FaultKind::HttpError) {
            return error_reply(500, "a planted fault");
        }
        let (sender, receiver) = unbounded_channel();
        if !self.scheduler.borrow_mut().submit(Sequence::new(prompt, max_tokens, monotonic(), sender)) {
            return error_reply(503, KV_CACHE_FULL);
        }
        self.submitted.notify_one();
        let stream = ResponseStream {
            format,
            fault: fault.map(|kind| (kind, max_tokens / 2)),
            server: self,
            receiver,
            counts: Counts { input: input as Tokens, ..Counts::default() },
            has_started: false,
            pending_text: String::new(),
            is_over: false,
        };
        listen::streamed("text/event-stream", stream)
    }
}

struct ResponseStream {
    server: Rc<Server>,
    receiver: UnboundedReceiver<SequenceEvent>,
    format: EventFormat,
    /// The fault to inject, and after how many tokens.
    fault: Option<(FaultKind, Tokens)>,
    counts: Counts,
    has_started: bool,
    /// Text for the next event.
    pending_text: String,
    is_over: bool,
}

impl ResponseStream {
    fn due_fault(&self) -> Option<FaultKind> {
        let (kind, after) = self.fault?;
        (self.counts.output >= after).then_some(kind)
    }

    fn event(&mut self, finish_reason: Option<&str>) -> String {
        let start =
            if std::mem::replace(&mut self.has_started, true) { String::new() } else { self.format.start(self.counts) };
        self.is_over = finish_reason.is_some();
        start + &self.format.text(&std::mem::take(&mut self.pending_text), self.counts, finish_reason)
    }

    fn error(&mut self, message: &str) -> String {
        self.is_over = true;
        self.format.error(message)
    }
}

impl hyper::body::Body for ResponseStream {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
        let text = loop {
            if self.due_fault() == Some(FaultKind::Stall) && !self.is_over {
                self.receiver.close();
                return Poll::Pending;
            }
            if self.is_over {
                return Poll::Ready(None);
            }
            let Some(event) = ready!(self.receiver.poll_recv(context)) else { return Poll::Ready(None) };
            match (self.due_fault(), event) {
                (Some(FaultKind::Truncate), _) => return Poll::Ready(None),
                (Some(FaultKind::Reset), _) => {
                    return Poll::Ready(Some(Err(std::io::ErrorKind::ConnectionReset.into())));
                }
                (Some(FaultKind::Garbage), _) => break "data: {\"choices\": <garbage>\n\n".to_owned(),
                (Some(FaultKind::Short), _) => break self.event(Some("stop")),
                (Some(_), _) => break self.error("a planted fault"),
                (None, SequenceEvent::Failed) => break self.error(KV_CACHE_FULL),
                (None, SequenceEvent::Cut) => break self.event(Some("length")),
                (None, SequenceEvent::Token { word, cached, is_last }) => {
                    self.pending_text.push_str(word);
                    self.counts.output += 1;
                    self.counts.cached = cached;
                    if is_last || self.counts.output.is_multiple_of(self.server.settings.tokens_per_event) {
                        break self.event(is_last.then_some("length"));
                    }
                }
            }
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}
