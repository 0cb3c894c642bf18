//! A server in which each token's text is the time at which it was written, so that abreast can check its own clock.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use tokio::time::Interval;

use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::listen::{self, Body};
use crate::time::monotonic;

const ITL: Duration = Duration::from_millis(20);

struct TokenStream {
    left: u64,
    /// None for a short answer, which is written without pauses.
    interval: Option<Interval>,
}

/// Serves from a thread of its own for as long as the process lives, and gives the port.
pub fn start(interrupt: Interrupt) -> Result<u16> {
    let (port_sender, port_receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || listen::serve(0, interrupt, |port| _ = port_sender.send(port), answer));
    port_receiver.recv().map_err(|_| Error::input("cannot listen on loopback").help("check the limit on open files"))
}

async fn answer(request: Request<Incoming>) -> Response<Body> {
    match request.uri().path() {
        "/v1/models" => listen::whole(200, "application/json", r#"{"data": [{"id": "clock"}]}"#),
        "/v1/completions" => {
            #[derive(serde::Deserialize)]
            struct CompletionRequest {
                max_tokens: u64,
            }
            let request =
                listen::collect(request.into_body()).await.and_then(|body| serde_json::from_slice(&body).ok());
            let left = request.map_or(1, |CompletionRequest { max_tokens }| max_tokens.clamp(1, 1000));
            listen::streamed(
                "text/event-stream",
                TokenStream { left, interval: (left > 8).then(|| tokio::time::interval(ITL)) },
            )
        }
        _ => listen::whole(404, "text/plain", ""),
    }
}

impl hyper::body::Body for TokenStream {
    type Data = Bytes;
    type Error = io::Error;

    /// hyper writes a frame as soon as the next one is pending, a few microseconds after its time was read.
    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.left == 0 {
            return Poll::Ready(None);
        }
        if let Some(interval) = &mut self.interval {
            ready!(interval.poll_tick(context));
        }
        self.left -= 1;
        let (reason, end) = if self.left == 0 { ("\"length\"", "data: [DONE]\n\n") } else { ("null", "") };
        let event = format!(
            "data: {{\"choices\":[{{\"text\":\"{}\",\"finish_reason\":{reason}}}]}}\n\n{end}",
            i64::from(monotonic())
        );
        Poll::Ready(Some(Ok(Frame::data(event.into()))))
    }
}
