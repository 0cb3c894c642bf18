//! The one HTTP server behind `mock`, `open` and `record`. It listens on loopback only, and runs until interrupted.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpSocket;

use crate::error::{Error, Result};
use crate::interrupt::Interrupt;

const MAX_REQUEST_BYTES: usize = 256 << 20;

pub type Body = Pin<Box<dyn hyper::body::Body<Data = Bytes, Error = io::Error>>>;

pub fn whole(status: u16, content_type: &'static str, bytes: impl Into<Bytes>) -> Response<Body> {
    let mut response = streamed(content_type, Full::new(bytes.into()).map_err(|never| match never {}));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or_default();
    response
}

pub fn streamed(
    content_type: &'static str,
    body: impl hyper::body::Body<Data = Bytes, Error = io::Error> + 'static,
) -> Response<Body> {
    let mut response = Response::new(Box::pin(body) as Body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// None if the connection closed early, or the body exceeds the limit.
pub async fn collect(body: Incoming) -> Option<Bytes> {
    Some(Limited::new(body, MAX_REQUEST_BYTES).collect().await.ok()?.to_bytes())
}

/// `on_ready` gets the port, which matters when 0 was asked for.
pub fn serve<F>(
    port: u16,
    interrupt: Interrupt,
    on_ready: impl FnOnce(u16),
    handler: impl Fn(Request<Incoming>) -> F + 'static,
) -> Result<()>
where
    F: Future<Output = Response<Body>> + 'static,
{
    let failed = |cause: io::Error| {
        Error::input(format!("cannot listen on port {port}: {cause}")).help("choose another --port; 0 picks a free one")
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    crate::machine::make_room_for_files();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let socket = TcpSocket::new_v4().map_err(failed)?;
        socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port))))
            .map_err(failed)?;
        let listener = socket.listen(16_384).map_err(failed)?;
        on_ready(listener.local_addr().map_err(failed)?.port());
        let handler = Rc::new(handler);
        while !interrupt.is_requested() {
            let Ok(accepted) = tokio::time::timeout(Duration::from_millis(50), listener.accept()).await else {
                continue;
            };
            let Ok((stream, _)) = accepted else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let handler = handler.clone();
            let service = hyper::service::service_fn(move |request| {
                let response = handler(request);
                async { Ok::<_, Infallible>(response.await) }
            });
            tokio::task::spawn_local(
                hyper::server::conn::http1::Builder::new()
                    .auto_date_header(false)
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
        Ok(())
    })
}
