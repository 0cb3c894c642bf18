//! One request, from being made ready to its last byte.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use super::connection::{Connection, is_our_fault};
use super::socket::Stamps;
use super::{Ended, Event, Released, Worker};
use crate::engines::{Answers, root_cause};
use crate::plan::{Phase, Request};
use crate::time::Nanos;
use crate::wire::{Answer, Ending, Outcome, Output, Verdict, error_message};
use crate::workload::{Segment, Tokens};

/// After the finish reason only counts can follow, so a server that stays silent is not waited for long.
const AFTER_FINISH: Nanos = Nanos::secs(5);
const LONGEST_ERROR_BODY: usize = 1 << 16;

/// A stream may run this far past its `max_tokens` before it is taken to be endless.
const OVERRUN: Tokens = 16_384;

/// Of an answer whose text is kept, for the tables or for its next turn.
const LONGEST_TEXT: usize = 64 << 20;

/// Connections that a thread holds open for requests that will follow at once.
pub const MOST_SPARES: usize = 64;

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
    worker: &'a Worker,
    job: &'a Job,
    key: u64,
    due: Nanos,
    unannounced: Option<Box<Released>>,
    state: State,
    answer: Answer,
    http_status: Option<u16>,
    text: String,
}

enum State {
    Unsent,
    Sending { connecting: Nanos, connected: Nanos, stamps: Rc<Stamps> },
    Sent,
    Recorded,
}

/// Why an exchange stopped: in the answer, or before there was one.
type Stop = Result<Ending, Verdict>;

/// `followed_at_once` says that another request will need a connection the moment that this one ends.
pub async fn run(worker: &Rc<Worker>, job: &Job, due: Nanos, followed_at_once: bool) -> Finished {
    let (clock, rank) = (&worker.clock, job.request.index);
    if due - worker.target.lead() > clock.now() {
        worker.timer.until(clock.monotonic(due - worker.target.lead()), rank).await;
    }
    let (mut exchange, request) = Exchange::prepare(worker, job, due);
    if worker.spares.borrow().is_empty() {
        worker.give_way().await;
    }
    let spare = worker.spares.borrow_mut().pop();
    let early = match spare {
        None if clock.now() < due => worker.target.connect(clock).await.ok(),
        spare => spare,
    };
    worker.timer.until(clock.monotonic(due), rank).await;
    exchange.announce();
    let connection = match early.filter(|early| early.is_fresh(clock.now())) {
        Some(early) => Ok(early),
        None => worker.target.connect(clock).await,
    };
    let stop = match connection {
        Ok(connection) => exchange.converse(connection, request, followed_at_once.then_some(worker)).await,
        Err(cause) if is_our_fault(&cause) => {
            Err(Verdict::new(Outcome::NotSent, format!("this machine could not open a connection: {cause}")))
        }
        Err(cause) => Err(Verdict::new(Outcome::ConnectError, cause.to_string())),
    };
    exchange.record(stop)
}

impl<'a> Exchange<'a> {
    fn prepare(worker: &'a Worker, job: &'a Job, due: Nanos) -> (Exchange<'a>, hyper::Request<Full<Bytes>>) {
        let (request, pass, key) = (&job.request, &worker.pass, NEXT_KEY.fetch_add(1, Ordering::Relaxed));
        let keep_text = pass.level.workload.keep_text;
        let rendered = worker.target.dialect.render(request, &job.answers.borrow());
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
        let http = worker.target.request(&released.id, rendered.body);
        let (answer, unannounced) = (Answer::new(keep_text || request.answer.is_some()), Some(released));
        (
            Exchange {
                worker,
                job,
                key,
                due,
                unannounced,
                state: State::Unsent,
                answer,
                http_status: None,
                text: String::new(),
            },
            http,
        )
    }

    fn announce(&mut self) {
        if let Some(released) = self.unannounced.take() {
            self.worker.outbox.borrow_mut().push(Event::Released(released));
        }
    }

    fn note_sent(&mut self) {
        if let State::Sending { connecting, connected, stamps } = &self.state
            && let Some(sent) = stamps.first_write.get()
        {
            self.worker.outbox.borrow_mut().push(Event::Sent {
                key: self.key,
                connecting: *connecting,
                connected: *connected,
                sent,
            });
            self.state = State::Sent;
        }
    }

    /// hyper's connection is driven in this same task, so a token costs one wake-up.
    async fn converse(
        &mut self,
        connection: Connection,
        request: hyper::Request<Full<Bytes>>,
        next: Option<&Rc<Worker>>,
    ) -> Stop {
        let Connection { transport, stamps, connecting, opened } = connection;
        let broken = |cause: hyper::Error| Verdict::new(Outcome::ConnectError, root_cause(&cause));
        let (mut sender, driver) =
            hyper::client::conn::http1::handshake(TokioIo::new(transport)).await.map_err(broken)?;
        self.state = State::Sending { connecting, connected: opened, stamps: stamps.clone() };
        let response = sender.send_request(request);
        let mut driver = pin!(async {
            let _ = driver.await;
            std::future::pending().await
        });
        let read = async {
            self.note_sent();
            let stall = self.worker.pass.level.workload.stall_timeout.0;
            let waiting_since = self.worker.clock.now();
            let response = match tokio::time::timeout(stall.to_duration(), response).await {
                Ok(Ok(response)) => response,
                Ok(Err(cause)) if cause.is_parse() => {
                    return Err(Verdict::new(Outcome::ProtocolError, format!("the answer is not HTTP: {cause}")));
                }
                Ok(Err(cause)) => return Ok(Ending::Broken(root_cause(&cause))),
                Err(_) => return Ok(Ending::Stalled(stall)),
            };
            self.note_sent();
            self.http_status = Some(response.status().as_u16());
            match response.status().as_u16() {
                200 => self.read_answer(response.into_body(), &stamps, waiting_since, next).await,
                status => Err(refusal(status, response.into_body(), stall.min(AFTER_FINISH)).await),
            }
        };
        tokio::select! {
            biased;
            never = &mut driver => never,
            stop = read => stop,
        }
    }

    async fn read_answer(
        &mut self,
        mut body: Incoming,
        stamps: &Stamps,
        mut progress: Nanos,
        mut next: Option<&Rc<Worker>>,
    ) -> Stop {
        let (worker, request) = (self.worker, &self.job.request);
        let stall = worker.pass.level.workload.stall_timeout.0;
        // Set again only when it rings, and not at every token.
        let mut alarm =
            pin!(tokio::time::sleep((progress + stall.min(AFTER_FINISH) - worker.clock.now()).to_duration()));
        let (mut last_read, mut first_token) = (0, None);
        loop {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = &mut alarm => Some(Ok(hyper::body::Frame::data(Bytes::new()))),
            };
            let bytes = match frame {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                Some(Err(cause)) => return Ok(Ending::Broken(root_cause(&cause))),
                None => return Ok(Ending::Closed),
            };
            let (time, read, before) = (stamps.last_read.get(), stamps.reads.get(), self.answer.tokens());
            let (key, text) = (self.key, &mut self.text);
            self.answer.feed(time, std::mem::replace(&mut last_read, read) == read, &bytes, |output| {
                emit(worker, key, text, output)
            });
            let tokens = self.answer.tokens();
            if self.answer.is_over() {
                return Ok(Ending::Closed);
            }
            if tokens > before {
                progress = time;
                let pace = (time - *first_token.get_or_insert(time)).times(1.0 / f64::from(tokens));
                let left = request.cancel_after.unwrap_or(request.output_tokens).saturating_sub(tokens);
                if let Some(worker) = next.take_if(|_| {
                    left <= 1 || (pace > Nanos::ZERO && pace.times(left.into()) < worker.target.connect_time)
                }) {
                    tokio::task::spawn_local(open_spare(worker.clone()));
                }
            }
            if request.cancel_after.is_some_and(|limit| tokens >= limit) && !self.answer.is_finished() {
                return Ok(Ending::Cancelled);
            }
            self.check_limits()?;
            if alarm.is_elapsed() || tokens == before {
                let patience = if self.answer.is_finished() { stall.min(AFTER_FINISH) } else { stall };
                let left = progress + patience - worker.clock.now();
                if left <= Nanos::ZERO {
                    return Ok(Ending::Stalled(stall));
                }
                if alarm.is_elapsed() {
                    alarm.as_mut().reset(tokio::time::Instant::now() + left.min(AFTER_FINISH).to_duration());
                }
            }
        }
    }

    fn check_limits(&self) -> Result<(), Verdict> {
        let excess = if self.answer.tokens() > self.job.request.output_tokens.saturating_add(OVERRUN) {
            format!("{OVERRUN} tokens past max_tokens")
        } else if self.text.len() > LONGEST_TEXT {
            format!("past the limit of {} MiB of text", LONGEST_TEXT >> 20)
        } else {
            return Ok(());
        };
        Err(Verdict::new(Outcome::ProtocolError, format!("the stream ran {excess}, and was left")))
    }

    fn record(&mut self, stop: Stop) -> Finished {
        self.announce();
        self.note_sent();
        let (worker, key, text, now) = (self.worker, self.key, &mut self.text, self.worker.clock.now());
        let was_sent = matches!(std::mem::replace(&mut self.state, State::Recorded), State::Sent);
        let (ending, overruling) = match stop {
            Ok(Ending::Broken(cause)) if !was_sent => {
                (Ending::Closed, Some(Verdict::new(Outcome::ConnectError, cause)))
            }
            Ok(_) if !was_sent => {
                (Ending::Closed, Some(Verdict::new(Outcome::NotSent, "the run stopped before it was sent")))
            }
            Ok(ending) => (ending, None),
            Err(verdict) => (Ending::Closed, Some(verdict)),
        };
        let (verdict, reported) = self.answer.finish(now, ending, |output| emit(worker, key, text, output));
        let Verdict { outcome, error } = overruling.unwrap_or(verdict);
        let said_its_end = matches!(outcome, Outcome::Ok | Outcome::EngineError);
        let end = self.answer.last_event().filter(|_| said_its_end).unwrap_or(now);
        self.job
            .answers
            .borrow_mut()
            .extend(self.job.request.answer.map(|answer| (answer, std::mem::take(&mut self.text))));
        worker.outbox.borrow_mut().push(Event::Ended(Box::new(Ended {
            key,
            end,
            outcome,
            error,
            http_status: self.http_status,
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
    worker.outbox.borrow_mut().push(Event::Output { key, output });
}

async fn open_spare(worker: Rc<Worker>) {
    worker.give_way().await;
    if worker.spares.borrow().len() < MOST_SPARES
        && let Ok(spare) = worker.target.connect(&worker.clock).await
    {
        worker.spares.borrow_mut().push(spare);
    }
}

async fn refusal(status: u16, mut body: Incoming, patience: Nanos) -> Verdict {
    let mut bytes = Vec::new();
    let read = async {
        while bytes.len() < LONGEST_ERROR_BODY
            && let Some(Ok(frame)) = body.frame().await
        {
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    };
    let _ = tokio::time::timeout(patience.to_duration(), read).await;
    Verdict::new(Outcome::HttpError, format!("HTTP {status}: {}", error_message(&String::from_utf8_lossy(&bytes))))
}
