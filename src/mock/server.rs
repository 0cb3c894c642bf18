//! The mock's OpenAI-compatible HTTP server.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::scheduler::{KV_CACHE_FULL, Scheduler, Sequence, SequenceEvent};
use super::{FaultKind, Hidden, Settings, model};
use crate::error::Result;
use crate::interrupt::Interrupt;
use crate::listen::{self, Body};
use crate::model::Tokens;
use crate::replay::Timer;
use crate::time::monotonic;
use crate::workload::MAX_TOKENS;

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
        let key = head.headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        if self.settings.api_key.as_deref().is_some_and(|wanted| key != Some(wanted)) && head.uri.path() != "/health" {
            return error_reply(401, &format!("the key {} is wrong", key.unwrap_or("(none)")));
        }
        let body: Value =
            listen::collect(body).await.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        match (head.uri.path(), model::prompt(&body)) {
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
            ("/v1/completions" | "/v1/chat/completions", prompt) => match prompt.filter(|prompt| !prompt.is_empty()) {
                Some(prompt) => self.complete(prompt, &body, head.headers.contains_key("x-request-id")),
                None => error_reply(400, "the body needs a `prompt` or `messages`"),
            },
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

    fn complete(self: Rc<Self>, prompt: Vec<u64>, body: &Value, has_id: bool) -> Response<Body> {
        if body["stream"] != true {
            return error_reply(400, "the mock only streams; send \"stream\": true");
        }
        let input = prompt.len() as u64;
        let Some(max_output @ 1..) = u64::from(self.longest_request()).checked_sub(input) else {
            return error_reply(400, &format!("the prompt of {input} tokens is longer than the context"));
        };
        let asked = body["max_completion_tokens"].as_u64().or(body["max_tokens"].as_u64()).unwrap_or(16);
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
            is_chat: body["messages"].is_array(),
            continuous_usage: body["stream_options"]["continuous_usage_stats"] == true,
            include_usage: body["stream_options"]["include_usage"] == true,
            fault: fault.map(|kind| (kind, max_tokens / 2)),
            server: self,
            receiver,
            input,
            cached: 0,
            generated: 0,
            pending_text: String::new(),
            is_over: false,
        };
        listen::streamed("text/event-stream", stream)
    }
}

struct ResponseStream {
    server: Rc<Server>,
    receiver: UnboundedReceiver<SequenceEvent>,
    is_chat: bool,
    continuous_usage: bool,
    include_usage: bool,
    /// The fault to inject, and after how many tokens.
    fault: Option<(FaultKind, Tokens)>,
    input: u64,
    cached: Tokens,
    generated: Tokens,
    /// Text for the next event.
    pending_text: String,
    is_over: bool,
}

impl ResponseStream {
    fn due_fault(&self) -> Option<FaultKind> {
        let (kind, after) = self.fault?;
        (self.generated >= after).then_some(kind)
    }

    fn event(&mut self, finish_reason: Option<&str>) -> String {
        let text = std::mem::take(&mut self.pending_text);
        let output =
            if self.is_chat { format!(r#""delta":{{"content":"{text}"}}"#) } else { format!(r#""text":"{text}""#) };
        let reason = json!(finish_reason);
        let counts = format!(r#""prompt_tokens":{},"completion_tokens":{}"#, self.input, self.generated);
        let shows_usage = self.server.shows(Hidden::Usage);
        let usage =
            if self.continuous_usage && shows_usage { format!(r#","usage":{{{counts}}}"#) } else { String::new() };
        let mut events = format!(
            "data: {{\"id\":\"mock\",\"choices\":[{{\"index\":0,{output},\"finish_reason\":{reason}}}]{usage}}}\n\n"
        );
        self.is_over = finish_reason.is_some();
        if self.is_over && self.include_usage && shows_usage {
            let cached = format!(r#","prompt_tokens_details":{{"cached_tokens":{}}}"#, self.cached);
            let cached = if self.server.shows(Hidden::Cached) { &cached } else { "" };
            events += &format!("data: {{\"id\":\"mock\",\"choices\":[],\"usage\":{{{counts}{cached}}}}}\n\n");
        }
        events + if self.is_over { "data: [DONE]\n\n" } else { "" }
    }

    fn error(&mut self, message: &str) -> String {
        self.is_over = true;
        format!("data: {}\n\n", json!({"error": {"message": message}}))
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
                    self.generated += 1;
                    self.cached = cached;
                    if is_last || self.generated.is_multiple_of(self.server.settings.tokens_per_event) {
                        break self.event(is_last.then_some("length"));
                    }
                }
            }
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}
