//! One request, from its encoding to the last byte of its response.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, ready};

use super::connection::{Connection, is_local_resource_error};
use super::dispatch::Release;
use super::events::{Ended, JournalEvent, Released, request_id};
use super::socket::Timestamps;
use super::transfer::Transfer;
use super::worker::Worker;
use crate::engines::{LiveAnswers, root_cause};
use crate::model::{Outcome, Tokens};
use crate::protocol::{Output, RequestStatus, ResponseDecoder, StreamEnd};
use crate::time::Nanos;
use crate::wire::ResponseParser;
use crate::workload::Segment;

/// The stall timeout after a finish reason or an error status, when no further token can come.
const TRAILER_TIMEOUT: Nanos = Nanos::secs(5);
const MAX_ERROR_BODY_BYTES: usize = 1 << 16;

/// A stream that runs this far past its `max_tokens` is taken to be endless.
const MAX_EXCESS_TOKENS: Tokens = 16_384;

/// The limit for an answer whose text is kept, for the tables or for its next turn.
const MAX_TEXT_BYTES: usize = 64 << 20;

static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

/// The engine's earlier answers in a conversation, which later prompts quote.
pub type SharedAnswers = Rc<RefCell<LiveAnswers>>;

pub struct Finished {
    pub end: Nanos,
    pub outcome: Outcome,
}

/// Records its own cancellation if it is dropped while open.
struct Exchange<'a> {
    worker: &'a Rc<Worker>,
    release: &'a Release<SharedAnswers>,
    key: u64,
    /// Held until the request is due, so that one which never becomes due leaves no row.
    released_event: Option<Box<Released>>,
    state: SendState,
    http: ResponseParser,
    decoder: ResponseDecoder,
    text: String,
    error_body: Vec<u8>,
    /// The number of the socket read that the decoder was last fed from.
    last_read: u64,
    first_output: Option<Nanos>,
    /// When the request was sent, or its latest token came. The stall timeout counts from here.
    last_progress: Nanos,
    /// Another request will need a connection as soon as this one ends.
    needs_spare_connection: bool,
}

enum SendState {
    Unsent,
    Sending { connecting: Nanos, connected: Nanos, timestamps: Rc<Timestamps> },
    Sent,
    Recorded,
}

/// How the stream ended, or a failure that decides the outcome whatever the stream held.
type ExchangeEnd = Result<StreamEnd, RequestStatus>;

/// Encodes the request and connects shortly before it is due, sends it when it is due, and reads the response.
pub async fn run(worker: &Rc<Worker>, release: &Release<SharedAnswers>) -> Finished {
    let clock = &worker.clock;
    let rank = release.request.index;
    let prepare_at = release.due - worker.destination.lead_time();
    if prepare_at > clock.now() {
        worker.timer.until(clock.monotonic(prepare_at), rank).await;
    }
    let (mut exchange, request) = Exchange::prepare(worker, release);
    if worker.spare_connections.borrow().is_empty() {
        worker.yield_to_streams().await;
    }
    let mut early_connection = worker.spare_connections.borrow_mut().pop();
    if early_connection.is_none() && clock.now() < release.due {
        early_connection = worker.destination.connect(clock).await.ok();
    }
    worker.timer.until(clock.monotonic(release.due), rank).await;
    exchange.record_release();
    let connection = match early_connection.filter(|connection| connection.is_usable(clock.now())) {
        Some(connection) => Ok(connection),
        None => worker.destination.connect(clock).await,
    };
    let end = match connection {
        Ok(connection) => exchange.send_and_read(connection, request).await,
        Err(cause) if is_local_resource_error(&cause) => {
            Err(RequestStatus::new(Outcome::NotSent, format!("this machine could not open a connection: {cause}")))
        }
        Err(cause) => Err(RequestStatus::new(Outcome::ConnectError, cause.to_string())),
    };
    exchange.record_end(end)
}

impl<'a> Exchange<'a> {
    /// Also returns the bytes of the HTTP request.
    fn prepare(worker: &'a Rc<Worker>, release: &'a Release<SharedAnswers>) -> (Exchange<'a>, Vec<u8>) {
        let request = &release.request;
        let pass = &worker.pass;
        let encoder = &worker.destination.encoder;
        let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
        let keep_text = pass.level.workload.keep_text;
        let encoded = encoder.encode(request, &release.conversation.borrow());
        let released = Box::new(Released {
            key,
            engine: worker.engine,
            level: pass.ordinal,
            repeat: pass.repeat,
            index: request.index,
            id: request_id(worker.engine, pass.ordinal, pass.repeat, request.index),
            phase: release.phase,
            user: release.user,
            turn: request.turn,
            due: release.due,
            input_tokens: request.prompt.iter().all(Segment::is_exact).then(|| request.input_tokens()),
            estimated_input_tokens: request.input_tokens(),
            output_tokens: request.output_tokens,
            cancel_after: request.cancel_after,
            pieces: encoded.pieces,
            answer: request.answer,
            prompt: keep_text.then(|| encoded.prompt.json(&encoded.body)),
        });
        let http_request = worker.destination.http_request(&released.id, &encoded.body);
        let exchange = Exchange {
            worker,
            release,
            key,
            released_event: Some(released),
            state: SendState::Unsent,
            http: ResponseParser::default(),
            decoder: ResponseDecoder::new(encoder.protocol, keep_text || request.answer.is_some())
                .with_repeat_limit(encoder.repeat_limit),
            text: String::new(),
            error_body: Vec::new(),
            last_read: 0,
            first_output: None,
            last_progress: release.due,
            needs_spare_connection: release.pause_after.is_some_and(|pause| pause < worker.destination.lead_time()),
        };
        (exchange, http_request)
    }

    fn record_release(&mut self) {
        if let Some(released) = self.released_event.take() {
            self.worker.record(JournalEvent::Released(released));
        }
    }

    /// Does nothing before the first byte is written, or after it has been recorded.
    fn record_send(&mut self) {
        if let SendState::Sending { connecting, connected, ref timestamps } = self.state
            && let Some(sent) = timestamps.first_write.get()
        {
            self.worker.record(JournalEvent::Sent { key: self.key, connecting, connected, sent });
            self.state = SendState::Sent;
        }
    }

    async fn send_and_read(&mut self, connection: Connection, request: Vec<u8>) -> ExchangeEnd {
        let worker = self.worker;
        let Connection { transport, timestamps, connecting, connected } = connection;
        let mut transfer = Transfer::new(transport, request);
        self.state = SendState::Sending { connecting, connected, timestamps: timestamps.clone() };
        self.last_progress = worker.clock.now();
        // The timer is reset only when it fires, which is cheaper than resetting it at every token.
        let mut stall_timer = pin!(tokio::time::sleep(self.stall_timeout().min(TRAILER_TIMEOUT).to_duration()));
        poll_fn(|context| {
            let mut buffer = worker.read_buffer.borrow_mut();
            loop {
                let read = transfer.poll(context, &mut buffer);
                self.record_send();
                let end = match read {
                    Poll::Ready(Ok([])) if self.http.may_close() => Some(Ok(StreamEnd::Closed)),
                    Poll::Ready(Ok([])) => Some(Ok(StreamEnd::Broken("the server closed it".into()))),
                    Poll::Ready(Ok(bytes)) => self.on_read(bytes, &timestamps).transpose(),
                    Poll::Ready(Err(cause)) => Some(Ok(StreamEnd::Broken(root_cause(&cause)))),
                    Poll::Pending => break,
                };
                if let Some(end) = end {
                    return Poll::Ready(end);
                }
            }
            loop {
                let left = self.last_progress + self.current_timeout() - worker.clock.now();
                if left <= Nanos::ZERO {
                    return Poll::Ready(Ok(StreamEnd::Stalled(self.stall_timeout())));
                }
                ready!(stall_timer.as_mut().poll(context));
                stall_timer.as_mut().reset(tokio::time::Instant::now() + left.min(TRAILER_TIMEOUT).to_duration());
            }
        })
        .await
    }

    fn stall_timeout(&self) -> Nanos {
        self.worker.pass.level.workload.stall_timeout.0
    }

    fn current_timeout(&self) -> Nanos {
        let expects_tokens = !self.decoder.has_finish_reason() && self.error_status().is_none();
        if expects_tokens { self.stall_timeout() } else { self.stall_timeout().min(TRAILER_TIMEOUT) }
    }

    fn error_status(&self) -> Option<u16> {
        self.http.status().filter(|status| *status != 200)
    }

    /// Handles the bytes of one socket read. Returns `Ok(None)` if the response goes on.
    fn on_read(&mut self, mut bytes: &[u8], timestamps: &Timestamps) -> Result<Option<StreamEnd>, RequestStatus> {
        let time = timestamps.last_read.get();
        let read_number = timestamps.reads.get();
        loop {
            let body = match self.http.next_body_part(&mut bytes) {
                Ok(Some(body)) => body,
                Ok(None) => return Ok(self.http.is_over().then_some(StreamEnd::Closed)),
                Err(cause) if self.http.status().is_some() => return Ok(Some(StreamEnd::Broken(cause))),
                Err(cause) => {
                    return Err(RequestStatus::new(Outcome::ProtocolError, format!("the answer is not HTTP: {cause}")));
                }
            };
            let end = if self.error_status().is_some() {
                self.error_body.extend_from_slice(body);
                self.last_progress = *self.first_output.get_or_insert(time);
                (self.error_body.len() >= MAX_ERROR_BODY_BYTES).then_some(StreamEnd::Closed)
            } else {
                let is_same_read = self.last_read == read_number;
                self.last_read = read_number;
                self.on_stream_bytes(time, is_same_read, body)?
            };
            if end.is_some() {
                return Ok(end);
            }
        }
    }

    fn on_stream_bytes(
        &mut self,
        time: Nanos,
        is_same_read: bool,
        bytes: &[u8],
    ) -> Result<Option<StreamEnd>, RequestStatus> {
        let tokens_before = self.decoder.tokens();
        self.decoder.feed(time, is_same_read, bytes, |output| {
            record_output(self.worker, self.key, &mut self.text, output);
        });
        if self.decoder.is_over() {
            return Ok(Some(StreamEnd::Closed));
        }
        let tokens = self.decoder.tokens();
        if tokens > tokens_before {
            self.last_progress = time;
            let first_output = *self.first_output.get_or_insert(time);
            if self.needs_spare_connection && self.is_about_to_end(time - first_output) {
                self.needs_spare_connection = false;
                tokio::task::spawn_local(self.worker.clone().open_spare_connection());
            }
        }
        let user_cancels = self.release.request.cancel_after.is_some_and(|limit| tokens >= limit);
        if user_cancels && !self.decoder.has_finish_reason() {
            return Ok(Some(StreamEnd::Cancelled));
        }
        self.check_limits()?;
        Ok(None)
    }

    /// Whether the remaining tokens will take less time than opening a connection does.
    fn is_about_to_end(&self, decode_time: Nanos) -> bool {
        let request = &self.release.request;
        let tokens = self.decoder.tokens();
        let tokens_left = request.cancel_after.unwrap_or(request.output_tokens).saturating_sub(tokens);
        let tpot = decode_time.times(1.0 / f64::from(tokens));
        let time_left = tpot.times(tokens_left.into());
        tokens_left <= 1 || (tpot > Nanos::ZERO && time_left < self.worker.destination.connect_time)
    }

    fn check_limits(&self) -> Result<(), RequestStatus> {
        let excess = if self.decoder.tokens() > self.release.request.output_tokens.saturating_add(MAX_EXCESS_TOKENS) {
            format!("{MAX_EXCESS_TOKENS} tokens past max_tokens")
        } else if self.text.len() > MAX_TEXT_BYTES {
            format!("past the limit of {} MiB of text", MAX_TEXT_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(RequestStatus::new(Outcome::ProtocolError, format!("the stream ran {excess}, so abreast closed it")))
    }

    fn record_end(&mut self, end: ExchangeEnd) -> Finished {
        self.record_release();
        self.record_send();
        let was_sent = matches!(self.state, SendState::Sent);
        self.state = SendState::Recorded;
        let end = match (self.error_status(), end) {
            (Some(status), _) => Err(RequestStatus::http_error(status, &String::from_utf8_lossy(&self.error_body))),
            (_, Ok(StreamEnd::Broken(cause))) if !was_sent => Err(RequestStatus::new(Outcome::ConnectError, cause)),
            (_, Ok(_)) if !was_sent => Err(RequestStatus::new(Outcome::NotSent, "the run stopped before it was sent")),
            (_, end) => end,
        };
        let (stream_end, failure) = match end {
            Ok(stream_end) => (stream_end, None),
            Err(failure) => (StreamEnd::Closed, Some(failure)),
        };
        let now = self.worker.clock.now();
        let (stream_status, reported) = self.decoder.finish(now, stream_end, |output| {
            record_output(self.worker, self.key, &mut self.text, output);
        });
        let RequestStatus { outcome, error } = failure.unwrap_or(stream_status);
        let was_ended_by_engine = matches!(outcome, Outcome::Ok | Outcome::EngineError);
        let end = self.decoder.last_event().filter(|_| was_ended_by_engine).unwrap_or(now);
        if let Some(answer_id) = self.release.request.answer {
            self.release.conversation.borrow_mut().insert(answer_id, std::mem::take(&mut self.text));
        }
        let ended = Ended { key: self.key, end, outcome, error, http_status: self.http.status(), reported };
        self.worker.record(JournalEvent::Ended(Box::new(ended)));
        Finished { end, outcome }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if !matches!(self.state, SendState::Recorded) && self.worker.clock.now() >= self.release.due {
            self.record_end(Ok(StreamEnd::Cancelled));
        }
    }
}

fn record_output(worker: &Worker, key: u64, answer: &mut String, mut output: Output) {
    if let Some(text) = &output.text {
        answer.push_str(text);
        if !worker.pass.level.workload.keep_text {
            output.text = None;
        }
    }
    worker.record(JournalEvent::Output { key, output });
}
