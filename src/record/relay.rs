//! Passes each request to the upstream and its answer back, chunk by chunk, and hands the writer a copy of both.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, EXPECT, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response};

use crate::engines::{Address, client_tls, root_cause};
use crate::error::{Error, Result};
use crate::listen::{self, Body};
use crate::time::{Nanos, monotonic};

/// The largest request or answer that is copied, and the most that may wait for the writer.
const MAX_COPY_BYTES: usize = 32 << 20;
const MAX_BACKLOG_BYTES: usize = 512 << 20;

/// The first token is looked for in this many chunks.
const MAX_TIMED_CHUNKS: usize = 1024;

/// Hop-by-hop headers, which a proxy must not forward.
const HOP_HEADERS: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding", "upgrade"];

/// One POST, as far as it got.
#[derive(Default)]
pub struct CopiedExchange {
    pub path: String,
    /// The client's, which the upstream's tokenizer may require.
    pub credentials: HeaderMap,
    pub start: Nanos,
    pub end: Nanos,
    pub request: Vec<u8>,
    pub status: Option<u16>,
    pub response: Vec<u8>,
    /// The response's length and the time at each of its first chunks, for as long as no other exchange had been open.
    pub undisturbed_chunks: Vec<(usize, Nanos)>,
    pub upstream_end: Option<UpstreamEnd>,
    /// Why the copies of the request and the response were discarded.
    pub discard_reason: Option<&'static str>,
}

/// How the upstream's response ended. An exchange has none if the client disconnected first.
#[derive(Clone, Copy)]
pub enum UpstreamEnd {
    Complete,
    Broken,
    Unreachable,
}

impl CopiedExchange {
    fn bytes(&self) -> usize {
        self.request.len() + self.response.len()
    }

    fn discard_copies(&mut self, reason: &'static str) {
        self.request = Vec::new();
        self.response = Vec::new();
        self.undisturbed_chunks = Vec::new();
        self.discard_reason = Some(reason);
    }
}

#[derive(Clone)]
pub struct ExchangeSender {
    sender: Sender<CopiedExchange>,
    backlog_bytes: Arc<AtomicUsize>,
}

/// A queue that is bounded in bytes and never blocks: past the bound, exchanges come without their copies.
pub fn queue() -> (ExchangeSender, impl Iterator<Item = CopiedExchange> + Send) {
    let (sender, receiver) = channel();
    let backlog_bytes = Arc::new(AtomicUsize::new(0));
    let exchange_sender = ExchangeSender { sender, backlog_bytes: backlog_bytes.clone() };
    let exchanges = receiver.into_iter().inspect(move |exchange| {
        backlog_bytes.fetch_sub(exchange.bytes(), Ordering::Relaxed);
    });
    (exchange_sender, exchanges)
}

/// An exchange under way, which is sent to the writer when it is dropped.
struct OpenExchange {
    exchange: Mutex<CopiedExchange>,
    sender: ExchangeSender,
    traffic: Arc<Traffic>,
    /// If no other was open when it began, the count of exchanges that had begun with it.
    alone_as_number: Option<usize>,
}

#[derive(Default)]
struct Traffic {
    begun: AtomicUsize,
    open: AtomicUsize,
}

impl OpenExchange {
    fn exchange(&self) -> MutexGuard<'_, CopiedExchange> {
        self.exchange.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_been_alone(&self) -> bool {
        self.alone_as_number == Some(self.traffic.begun.load(Ordering::Relaxed))
    }
}

impl Drop for OpenExchange {
    fn drop(&mut self) {
        let mut exchange = std::mem::take(&mut *self.exchange());
        let ExchangeSender { sender, backlog_bytes } = &self.sender;
        self.traffic.open.fetch_sub(1, Ordering::Relaxed);
        exchange.end = monotonic();
        if backlog_bytes.load(Ordering::Relaxed) > MAX_BACKLOG_BYTES {
            exchange.discard_copies("the recording had fallen 512 MiB behind the traffic");
        }
        backlog_bytes.fetch_add(exchange.bytes(), Ordering::Relaxed);
        let _ = sender.send(exchange);
    }
}

pub struct Relay {
    client: reqwest::Client,
    upstream: Address,
    exchange_sender: ExchangeSender,
    traffic: Arc<Traffic>,
}

impl Relay {
    pub fn new(upstream: Address, exchange_sender: ExchangeSender) -> Result<Relay> {
        // llama.cpp closes a connection after each stream whatever it promised, so none is used twice.
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = builder.pool_max_idle_per_host(0).tls_backend_preconfigured(client_tls(&upstream)?).build();
        let client = client.map_err(|cause| Error::engine(format!("cannot set up HTTP: {cause}")))?;
        Ok(Relay { client, upstream, exchange_sender, traffic: Arc::default() })
    }

    /// When the client hangs up, this future or the body that it gave is dropped, and the upstream's connection too.
    pub async fn forward(self: Rc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let headers = self.request_headers(head.headers);
        let open = (head.method == Method::POST).then(|| self.open(head.uri.path(), &headers));
        let mut url = self.upstream.url(head.uri.path());
        let query = url.query().into_iter().chain(head.uri.query()).collect::<Vec<_>>().join("&");
        url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
        let Ok(body) = request_body(CopyingBody::new(body, open.clone(), Direction::Request)).await else {
            return listen::whole(400, "text/plain", "the request broke off");
        };
        match self.client.request(head.method, url).headers(headers).body(body).send().await {
            Ok(response) => {
                let (mut head, body) = Response::<reqwest::Body>::from(response).into_parts();
                drop_hop_headers(&mut head.headers);
                if let Some(open) = &open {
                    open.exchange().status = Some(head.status.as_u16());
                }
                Response::from_parts(head, Box::pin(CopyingBody::new(body, open, Direction::Response)))
            }
            Err(cause) => {
                if let Some(open) = &open {
                    open.exchange().upstream_end = Some(UpstreamEnd::Unreachable);
                }
                let cause = root_cause(&cause.without_url());
                let message = format!("abreast record got no answer from {}: {cause}", self.upstream);
                listen::whole(502, "application/json", serde_json::json!({"error": {"message": message}}).to_string())
            }
        }
    }

    fn request_headers(&self, mut headers: HeaderMap) -> HeaderMap {
        drop_hop_headers(&mut headers);
        headers.remove(HOST);
        headers.remove(EXPECT);
        // A compressor holds tokens back, and its output could not be counted.
        headers.remove(ACCEPT_ENCODING);
        if let Some(ours) = self.upstream.basic_auth.as_ref().and_then(|value| HeaderValue::try_from(value).ok()) {
            headers.entry(AUTHORIZATION).or_insert(ours);
        }
        headers
    }

    fn open(&self, path: &str, headers: &HeaderMap) -> Arc<OpenExchange> {
        let secret = headers.iter().filter(|(name, _)| crate::secrets::is_secret_name(name.as_str()));
        let credentials = secret.map(|(name, value)| (name.clone(), value.clone())).collect();
        let exchange =
            CopiedExchange { path: path.to_owned(), credentials, start: monotonic(), ..CopiedExchange::default() };
        let number = self.traffic.begun.fetch_add(1, Ordering::Relaxed) + 1;
        let others = self.traffic.open.fetch_add(1, Ordering::Relaxed);
        Arc::new(OpenExchange {
            exchange: Mutex::new(exchange),
            sender: self.exchange_sender.clone(),
            traffic: self.traffic.clone(),
            alone_as_number: (others == 0).then_some(number),
        })
    }
}

/// Read whole if it is small enough to record, since an upstream that is down or refuses it would leave it unread.
async fn request_body(body: CopyingBody<Incoming>) -> io::Result<reqwest::Body> {
    match hyper::body::Body::size_hint(&body).exact() {
        Some(bytes) if bytes <= MAX_COPY_BYTES as u64 => Ok(body.collect().await?.to_bytes().into()),
        _ => Ok(reqwest::Body::wrap(body)),
    }
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<String> = listed.flat_map(|list| list.split(',')).map(|name| name.trim().to_lowercase()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_HEADERS) {
        headers.remove(name);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Request,
    Response,
}

/// A body that copies what passes through it.
struct CopyingBody<B> {
    body: B,
    open: Option<Arc<OpenExchange>>,
    direction: Direction,
    /// Held back for one poll, in which the chunks before it are flushed.
    error: Option<io::Error>,
}

impl<B> CopyingBody<B> {
    fn new(body: B, open: Option<Arc<OpenExchange>>, direction: Direction) -> CopyingBody<B> {
        CopyingBody { body, open, direction, error: None }
    }

    fn copy(&self, chunk: &[u8], end: Option<UpstreamEnd>) {
        let Some(open) = &self.open else { return };
        let mut exchange = open.exchange();
        if self.direction == Direction::Response {
            exchange.upstream_end = end;
        }
        if exchange.discard_reason.is_some() {
            return;
        }
        let copy = if self.direction == Direction::Request { &mut exchange.request } else { &mut exchange.response };
        copy.extend_from_slice(chunk);
        let length = copy.len();
        let is_timed = self.direction == Direction::Response && exchange.undisturbed_chunks.len() < MAX_TIMED_CHUNKS;
        if length > MAX_COPY_BYTES {
            exchange.discard_copies("the request or its answer is past the limit of 32 MiB");
        } else if is_timed && open.has_been_alone() {
            exchange.undisturbed_chunks.push((length, monotonic()));
        }
    }
}

impl<B> hyper::body::Body for CopyingBody<B>
where
    B: hyper::body::Body<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin,
{
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(context)) {
            Some(Ok(frame)) => {
                let chunk = frame.data_ref().map_or(&[][..], |chunk| chunk);
                self.copy(chunk, self.body.is_end_stream().then_some(UpstreamEnd::Complete));
                Poll::Ready(Some(Ok(frame)))
            }
            Some(Err(cause)) => {
                self.copy(&[], Some(UpstreamEnd::Broken));
                self.error = Some(io::Error::other(cause));
                context.waker().wake_by_ref();
                Poll::Pending
            }
            None => {
                self.copy(&[], Some(UpstreamEnd::Complete));
                Poll::Ready(None)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.error.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
