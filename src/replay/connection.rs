//! Connections to an engine. Each carries one request: llama.cpp closes it after every stream whatever it promised,
//! and a socket that is never reused can never be found stale in the middle of a send.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderValue, USER_AGENT};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::socket::{Clock, Socket, Timestamps};
use crate::engines::{Http, RequestEncoder, tls_config};
use crate::error::{Error, Result};
use crate::model::TraceSeed;
use crate::time::{Nanos, monotonic};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Where one engine's requests go, and how they are encoded.
pub struct Destination {
    pub(super) encoder: Arc<RequestEncoder>,
    address: SocketAddr,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    /// The request line, and the headers that all requests have.
    head: Vec<u8>,
    /// Set if requests carry `traceparent`.
    trace_seed: Option<TraceSeed>,
    /// How long opening a connection takes.
    pub(super) connect_time: Nanos,
}

impl Destination {
    /// Looks the host up once, and keeps the address that answers.
    pub fn new(http: &Http, encoder: Arc<RequestEncoder>, trace_seed: Option<TraceSeed>) -> Result<Destination> {
        let url = &http.address;
        let failed = |cause: &dyn std::fmt::Display| Error::engine(format!("cannot reach {url}: {cause}"));
        let addresses: Vec<SocketAddr> =
            (url.host(), url.port()).to_socket_addrs().map_err(|cause| failed(&cause))?.collect();
        let try_connect = |address: &SocketAddr| {
            let before = monotonic();
            std::net::TcpStream::connect_timeout(address, Duration::from_secs(5))
                .ok()
                .map(|_| (*address, monotonic() - before))
        };
        let first_address = addresses.first().map(|address| (*address, Nanos::ZERO));
        let (address, round_trip) =
            addresses.iter().find_map(try_connect).or(first_address).ok_or_else(|| failed(&"it has no address"))?;
        let name = || ServerName::try_from(url.host().to_owned()).map_err(|cause| failed(&cause));
        let tls = if url.is_tls() { Some((TlsConnector::from(tls_config()?), name()?)) } else { None };
        let mut headers = HeaderMap::from_iter([
            (HOST, HeaderValue::try_from(url.authority()).map_err(|cause| failed(&cause))?),
            (USER_AGENT, HeaderValue::from_static(concat!("abreast/", env!("CARGO_PKG_VERSION")))),
            (ACCEPT, HeaderValue::from_static("text/event-stream, */*")),
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (CONNECTION, HeaderValue::from_static("close")),
        ]);
        headers.extend(http.headers.clone());
        let mut head = format!("POST {} HTTP/1.1\r\n", url.target(encoder.protocol.path())).into_bytes();
        for (name, value) in &headers {
            head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        let connect_time = if tls.is_some() { round_trip.times(3.0) + Nanos::millis(5) } else { round_trip };
        Ok(Destination { encoder, address, tls, head, trace_seed, connect_time })
    }

    /// How long before it is due a request is encoded and connected. A much longer time would tie up the server's threads.
    pub(super) fn lead_time(&self) -> Nanos {
        self.connect_time.times(3.0).clamp(Nanos::millis(50), Nanos::secs(2))
    }

    pub(super) fn http_request(&self, id: &str, body: &[u8]) -> Vec<u8> {
        let own_headers = format!("x-request-id: {id}\r\ncontent-length: {}\r\n\r\n", body.len());
        let traceparent = self.trace_seed.map(|seed| format!("traceparent: {}\r\n", seed.ids(id).traceparent()));
        [&self.head, traceparent.unwrap_or_default().as_bytes(), own_headers.as_bytes(), body].concat()
    }

    pub(super) async fn connect(&self, clock: &Rc<Clock>) -> io::Result<Connection> {
        let timestamps = Rc::<Timestamps>::default();
        let connecting = clock.now();
        let open = async {
            let socket =
                Socket::new(tokio::net::TcpStream::connect(self.address).await?, clock.clone(), timestamps.clone())?;
            io::Result::<Box<dyn Transport>>::Ok(match &self.tls {
                Some((connector, name)) => Box::new(Box::pin(connector.connect(name.clone(), socket)).await?),
                None => Box::new(socket),
            })
        };
        let transport = tokio::time::timeout(CONNECT_TIMEOUT, open)
            .await
            .map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
        timestamps.first_write.set(None);
        Ok(Connection { transport, timestamps, connecting, connected: clock.now() })
    }
}

pub struct Connection {
    pub transport: Box<dyn Transport>,
    pub timestamps: Rc<Timestamps>,
    pub connecting: Nanos,
    pub connected: Nanos,
}

impl Connection {
    /// Both engines close an idle connection after 5 s, so one that is older than 3 s is not used.
    pub fn is_usable(&self, now: Nanos) -> bool {
        now - self.connected < Nanos::secs(3) && !self.transport.socket().is_stale()
    }
}

pub trait Transport: AsyncRead + AsyncWrite + Unpin {
    fn socket(&self) -> &Socket;
}

impl Transport for Socket {
    fn socket(&self) -> &Socket {
        self
    }
}

impl Transport for TlsStream<Socket> {
    fn socket(&self) -> &Socket {
        self.get_ref().0
    }
}

/// Whether this machine ran out of files, ports or memory, which is not the engine's fault.
pub fn is_local_resource_error(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL | libc::ENOBUFS | libc::ENOMEM)
    )
}
