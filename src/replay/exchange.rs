//! One request, from being made ready to its last byte.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, ready};

use super::connection::{Connection, is_our_fault};
use super::socket::Stamps;
use super::transfer::Transfer;
use super::{Ended, JournalEvent, Released, Worker};
use crate::engines::{Answers, root_cause};
use crate::model::{Outcome, Phase, Tokens};
use crate::plan::Request;
use crate::time::Nanos;
use crate::wire::{Answer, Disposition, Ending, Output, Response};
use crate::workload::Segment;

/// After the finish reason only counts can follow, so a server that stays silent is not waited for long.
const AFTER_FINISH: Nanos = Nanos::secs(5);
const MAX_ERROR_BODY_BYTES: usize = 1 << 16;

/// A stream may run this far past its `max_tokens` before it is taken to be endless.
const OVERRUN: Tokens = 16_384;

/// Of an answer whose text is kept, for the tables or for its next turn.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Connections that a thread holds open for requests that will follow at once.
pub const MAX_SPARES: usize = 64;

static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

/// A request with all that the dispatcher has decided about it.
pub struct Job {
    pub request: Request,
    pub phase: Phase,
    pub user: Option<u32>,
    pub answers: Rc<RefCell<Answers>>,
}

pub struct Finished {
    pub end: Nanos,
    pub outcome: Outcome,
}

/// Records its own cancellation if it is dropped while open.
struct Exchange<'a> {
    worker: &'a Rc<Worker>,
    job: &'a Job,
    key: u64,
    due: Nanos,
    unannounced: Option<Box<Released>>,
    state: State,
    response: Response,
    answer: Answer,
    text: String,
    error_body: Vec<u8>,
    /// The number of the read that the answer was last fed from.
    last_read: u64,
    first_output: Option<Nanos>,
    /// When it was sent, or last gave a token.
    progress: Nanos,
    needs_spare: bool,
}

enum State {
    Unsent,
    Sending { connecting: Nanos, connected: Nanos, stamps: Rc<Stamps> },
    Sent,
    Recorded,
}

/// Why an exchange stopped: in the answer, or before there was one.
type Stop = Result<Ending, Disposition>;

/// `followed_at_once` says that another request will need a connection the moment that this one ends.
pub async fn run(worker: &Rc<Worker>, job: &Job, due: Nanos, followed_at_once: bool) -> Finished {
    let (clock, rank) = (&worker.clock, job.request.index);
    if due - worker.destination.lead() > clock.now() {
        worker.timer.until(clock.monotonic(due - worker.destination.lead()), rank).await;
    }
    let (mut exchange, request) = Exchange::prepare(worker, job, due, followed_at_once);
    if worker.spares.borrow().is_empty() {
        worker.give_way().await;
    }
    let spare = worker.spares.borrow_mut().pop();
    let early = match spare {
        None if clock.now() < due => worker.destination.connect(clock).await.ok(),
        spare => spare,
    };
    worker.timer.until(clock.monotonic(due), rank).await;
    exchange.announce();
    let connection = match early.filter(|early| early.is_fresh(clock.now())) {
        Some(early) => Ok(early),
        None => worker.destination.connect(clock).await,
    };
    let stop = match connection {
        Ok(connection) => exchange.converse(connection, request).await,
        Err(cause) if is_our_fault(&cause) => {
            Err(Disposition::new(Outcome::NotSent, format!("this machine could not open a connection: {cause}")))
        }
        Err(cause) => Err(Disposition::new(Outcome::ConnectError, cause.to_string())),
    };
    exchange.record(stop)
}

impl<'a> Exchange<'a> {
    fn prepare(worker: &'a Rc<Worker>, job: &'a Job, due: Nanos, needs_spare: bool) -> (Exchange<'a>, Vec<u8>) {
        let (request, pass, key) = (&job.request, &worker.pass, NEXT_KEY.fetch_add(1, Ordering::Relaxed));
        let keep_text = pass.level.workload.keep_text;
        let rendered = worker.destination.encoder.render(request, &job.answers.borrow());
        let number = if request.index < 0 { format!("w{}", -1 - request.index) } else { request.index.to_string() };
        let released = Box::new(Released {
            key,
            engine: worker.engine,
            level: pass.ordinal,
            repeat: pass.repeat,
            index: request.index,
            id: format!("e{}.l{}.r{}.{number}", worker.engine, pass.ordinal, pass.repeat),
            phase: job.phase,
            user: job.user,
            turn: request.turn,
            due,
            input_tokens: request.prompt.iter().all(Segment::is_exact).then(|| request.input_tokens()),
            estimated_input_tokens: request.input_tokens(),
            output_tokens: request.output_tokens,
            cancel_after: request.cancel_after,
            pieces: rendered.pieces,
            answer: request.answer,
            prompt: keep_text.then(|| String::from_utf8_lossy(&rendered.body[rendered.prompt]).into_owned()),
        });
        let http = worker.destination.request(&released.id, &rendered.body);
        let (answer, unannounced) = (Answer::new(keep_text || request.answer.is_some()), Some(released));
        (
            Exchange {
                worker,
                job,
                key,
                due,
                unannounced,
                state: State::Unsent,
                response: Response::default(),
                answer,
                text: String::new(),
                error_body: Vec::new(),
                last_read: 0,
                first_output: None,
                progress: due,
                needs_spare,
            },
            http,
        )
    }

    fn announce(&mut self) {
        if let Some(released) = self.unannounced.take() {
            self.worker.outbox.borrow_mut().push(JournalEvent::Released(released));
        }
    }

    fn note_sent(&mut self) {
        if let State::Sending { connecting, connected, stamps } = &self.state
            && let Some(sent) = stamps.first_write.get()
        {
            self.worker.outbox.borrow_mut().push(JournalEvent::Sent {
                key: self.key,
                connecting: *connecting,
                connected: *connected,
                sent,
            });
            self.state = State::Sent;
        }
    }

    async fn converse(&mut self, connection: Connection, request: Vec<u8>) -> Stop {
        let (worker, Connection { transport, stamps, connecting, opened }) = (self.worker, connection);
        let mut transfer = Transfer::new(transport, request);
        self.state = State::Sending { connecting, connected: opened, stamps: stamps.clone() };
        self.progress = worker.clock.now();
        // Set again only when it rings, and not at every token.
        let mut alarm = pin!(tokio::time::sleep(self.stall_timeout().min(AFTER_FINISH).to_duration()));
        poll_fn(|context| {
            let mut buffer = worker.buffer.borrow_mut();
            loop {
                let read = transfer.poll(context, &mut buffer);
                self.note_sent();
                let stop = match read {
                    Poll::Ready(Ok([])) if self.response.may_close() => Some(Ok(Ending::Closed)),
                    Poll::Ready(Ok([])) => Some(Ok(Ending::Broken("the server closed it".into()))),
                    Poll::Ready(Ok(bytes)) => self.take(bytes, &stamps).transpose(),
                    Poll::Ready(Err(cause)) => Some(Ok(Ending::Broken(root_cause(&cause)))),
                    Poll::Pending => break,
                };
                if let Some(stop) = stop {
                    return Poll::Ready(stop);
                }
            }
            loop {
                let left = self.progress + self.patience() - worker.clock.now();
                if left <= Nanos::ZERO {
                    return Poll::Ready(Ok(Ending::Stalled(self.stall_timeout())));
                }
                ready!(alarm.as_mut().poll(context));
                alarm.as_mut().reset(tokio::time::Instant::now() + left.min(AFTER_FINISH).to_duration());
            }
        })
        .await
    }

    fn stall_timeout(&self) -> Nanos {
        self.worker.pass.level.workload.stall_timeout.0
    }

    fn patience(&self) -> Nanos {
        let expects_little = self.answer.is_finished() || self.refusal().is_some();
        if expects_little { self.stall_timeout().min(AFTER_FINISH) } else { self.stall_timeout() }
    }

    fn refusal(&self) -> Option<u16> {
        self.response.status().filter(|status| *status != 200)
    }

    /// Takes one read, and says how the exchange ends if it does.
    fn take(&mut self, mut bytes: &[u8], stamps: &Stamps) -> Result<Option<Ending>, Disposition> {
        let (time, read) = (stamps.last_read.get(), stamps.reads.get());
        loop {
            let piece = match self.response.piece(&mut bytes) {
                Ok(Some(piece)) => piece,
                Ok(None) => return Ok(self.response.is_over().then_some(Ending::Closed)),
                Err(cause) if self.response.status().is_some() => return Ok(Some(Ending::Broken(cause))),
                Err(cause) => {
                    return Err(Disposition::new(Outcome::ProtocolError, format!("the answer is not HTTP: {cause}")));
                }
            };
            let ending = if self.refusal().is_some() {
                self.error_body.extend_from_slice(piece);
                self.progress = *self.first_output.get_or_insert(time);
                (self.error_body.len() >= MAX_ERROR_BODY_BYTES).then_some(Ending::Closed)
            } else {
                let is_same_read = std::mem::replace(&mut self.last_read, read) == read;
                self.take_answer(time, is_same_read, piece)?
            };
            if ending.is_some() {
                return Ok(ending);
            }
        }
    }

    fn take_answer(&mut self, time: Nanos, is_same_read: bool, piece: &[u8]) -> Result<Option<Ending>, Disposition> {
        let (worker, request, before) = (self.worker, &self.job.request, self.answer.tokens());
        let (key, text) = (self.key, &mut self.text);
        self.answer.feed(time, is_same_read, piece, |output| emit(worker, key, text, output));
        let tokens = self.answer.tokens();
        if self.answer.is_over() {
            return Ok(Some(Ending::Closed));
        }
        if tokens > before {
            self.progress = time;
            let pace = (time - *self.first_output.get_or_insert(time)).times(1.0 / f64::from(tokens));
            let left = request.cancel_after.unwrap_or(request.output_tokens).saturating_sub(tokens);
            let is_near_its_end =
                left <= 1 || (pace > Nanos::ZERO && pace.times(left.into()) < worker.destination.connect_time);
            if is_near_its_end && std::mem::take(&mut self.needs_spare) {
                tokio::task::spawn_local(open_spare(worker.clone()));
            }
        }
        if request.cancel_after.is_some_and(|limit| tokens >= limit) && !self.answer.is_finished() {
            return Ok(Some(Ending::Cancelled));
        }
        self.check_limits().map(|()| None)
    }

    fn check_limits(&self) -> Result<(), Disposition> {
        let excess = if self.answer.tokens() > self.job.request.output_tokens.saturating_add(OVERRUN) {
            format!("{OVERRUN} tokens past max_tokens")
        } else if self.text.len() > MAX_TEXT_BYTES {
            format!("past the limit of {} MiB of text", MAX_TEXT_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Disposition::new(Outcome::ProtocolError, format!("the stream ran {excess}, and was left")))
    }

    fn record(&mut self, stop: Stop) -> Finished {
        self.announce();
        self.note_sent();
        let refused =
            self.refusal().map(|status| Disposition::refused(status, &String::from_utf8_lossy(&self.error_body)));
        let stop = refused.map_or(stop, Err);
        let (worker, key, text, now) = (self.worker, self.key, &mut self.text, self.worker.clock.now());
        let was_sent = matches!(std::mem::replace(&mut self.state, State::Recorded), State::Sent);
        let (ending, overruling) = match stop {
            Ok(Ending::Broken(cause)) if !was_sent => {
                (Ending::Closed, Some(Disposition::new(Outcome::ConnectError, cause)))
            }
            Ok(_) if !was_sent => {
                (Ending::Closed, Some(Disposition::new(Outcome::NotSent, "the run stopped before it was sent")))
            }
            Ok(ending) => (ending, None),
            Err(verdict) => (Ending::Closed, Some(verdict)),
        };
        let (verdict, reported) = self.answer.finish(now, ending, |output| emit(worker, key, text, output));
        let Disposition { outcome, error } = overruling.unwrap_or(verdict);
        let said_its_end = matches!(outcome, Outcome::Ok | Outcome::EngineError);
        let end = self.answer.last_event().filter(|_| said_its_end).unwrap_or(now);
        self.job
            .answers
            .borrow_mut()
            .extend(self.job.request.answer.map(|answer| (answer, std::mem::take(&mut self.text))));
        worker.outbox.borrow_mut().push(JournalEvent::Ended(Box::new(Ended {
            key,
            end,
            outcome,
            error,
            http_status: self.response.status(),
            reported,
        })));
        Finished { end, outcome }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if !matches!(self.state, State::Recorded) && self.worker.clock.now() >= self.due {
            self.record(Ok(Ending::Cancelled));
        }
    }
}

fn emit(worker: &Worker, key: u64, answer: &mut String, mut output: Output) {
    if let Some(text) = &output.text {
        answer.push_str(text);
        output.text.take_if(|_| !worker.pass.level.workload.keep_text);
    }
    worker.outbox.borrow_mut().push(JournalEvent::Output { key, output });
}

async fn open_spare(worker: Rc<Worker>) {
    worker.give_way().await;
    if worker.spares.borrow().len() < MAX_SPARES
        && let Ok(spare) = worker.destination.connect(&worker.clock).await
    {
        worker.spares.borrow_mut().push(spare);
    }
}
