//! Connections to an engine. Each carries one request: llama.cpp closes it after every stream whatever it promised,
//! and a socket that is never reused can never be found stale in the middle of a send.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, USER_AGENT};
use hyper::{Method, Uri};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::socket::{Clock, Socket, Stamps};
use crate::engines::{Dialect, Http, tls_config};
use crate::error::{Error, Result};
use crate::time::{Nanos, monotonic};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Where one engine's requests go, and how they are worded.
pub struct Target {
    pub(super) dialect: Arc<Dialect>,
    address: SocketAddr,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    uri: Uri,
    headers: HeaderMap,
    /// What opening a connection takes.
    pub(super) connect_time: Nanos,
}

impl Target {
    /// Looks the host up once, and keeps the address that answers.
    pub fn new(http: &Http, dialect: Arc<Dialect>) -> Result<Target> {
        let url = &http.address;
        let failed = |cause: &dyn std::fmt::Display| Error::engine(format!("cannot reach {url}: {cause}"));
        let addresses: Vec<SocketAddr> =
            (url.host(), url.port()).to_socket_addrs().map_err(|cause| failed(&cause))?.collect();
        let answering = |address: &SocketAddr| {
            let before = monotonic();
            std::net::TcpStream::connect_timeout(address, Duration::from_secs(5))
                .ok()
                .map(|_| (*address, monotonic() - before))
        };
        let unanswered = addresses.first().map(|address| (*address, Nanos::ZERO));
        let (address, round_trip) =
            addresses.iter().find_map(answering).or(unanswered).ok_or_else(|| failed(&"it has no address"))?;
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
        let connect_time = if tls.is_some() { round_trip.times(3.0) + Nanos::millis(5) } else { round_trip };
        Ok(Target {
            uri: url.target(dialect.path()).parse().map_err(|cause| failed(&cause))?,
            dialect,
            address,
            tls,
            headers,
            connect_time,
        })
    }

    /// How long before its time a request is made ready. Much longer would tie up the server's threads.
    pub(super) fn lead(&self) -> Nanos {
        self.connect_time.times(3.0).clamp(Nanos::millis(50), Nanos::secs(2))
    }

    pub(super) fn request(&self, id: &str, body: Vec<u8>) -> hyper::Request<Full<Bytes>> {
        let mut request = hyper::Request::new(Full::new(Bytes::from(body)));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (Method::POST, self.uri.clone(), self.headers.clone());
        request
            .headers_mut()
            .extend(HeaderValue::try_from(id).ok().map(|id| (HeaderName::from_static("x-request-id"), id)));
        request
    }

    pub(super) async fn connect(&self, clock: &Rc<Clock>) -> io::Result<Connection> {
        let (stamps, connecting) = (Rc::<Stamps>::default(), clock.now());
        let open = async {
            let socket =
                Socket::new(tokio::net::TcpStream::connect(self.address).await?, clock.clone(), stamps.clone())?;
            io::Result::<Box<dyn Transport>>::Ok(match &self.tls {
                Some((connector, name)) => Box::new(Box::pin(connector.connect(name.clone(), socket)).await?),
                None => Box::new(socket),
            })
        };
        let transport = tokio::time::timeout(CONNECT_TIMEOUT, open)
            .await
            .map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
        stamps.first_write.set(None);
        Ok(Connection { transport, stamps, connecting, opened: clock.now() })
    }
}

pub struct Connection {
    pub transport: Box<dyn Transport>,
    pub stamps: Rc<Stamps>,
    pub connecting: Nanos,
    pub opened: Nanos,
}

impl Connection {
    /// Both engines close an idle connection after 5 s, so one near that age is not trusted either.
    pub fn is_fresh(&self, now: Nanos) -> bool {
        now - self.opened < Nanos::secs(3) && !self.transport.socket().is_stale()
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

/// Whether this machine ran out of files, ports or memory, which is not the engine's doing.
pub fn is_our_fault(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL | libc::ENOBUFS | libc::ENOMEM)
    )
}
