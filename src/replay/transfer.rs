//! One request's bytes going out, and its response's bytes coming in.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Transport;

pub struct Transfer {
    transport: Box<dyn Transport>,
    /// The request and how many of its bytes are written. None once all are.
    request: Option<(Vec<u8>, usize)>,
}

impl Transfer {
    pub fn new(transport: Box<dyn Transport>, request: Vec<u8>) -> Transfer {
        Transfer { transport, request: Some((request, 0)) }
    }

    /// Writes what is left of the request, and gives the next read: an empty one once the connection has closed.
    /// A server may refuse a request before it has read it all, so a write that waits or fails holds up no read.
    pub fn poll<'a>(&mut self, context: &mut Context, buffer: &'a mut [u8]) -> Poll<io::Result<&'a [u8]>> {
        if self.poll_write(context).is_ready() {
            self.request = None;
        }
        let mut filling = ReadBuf::new(buffer);
        ready!(Pin::new(&mut self.transport).poll_read(context, &mut filling))?;
        let count = filling.filled().len();
        Poll::Ready(Ok(&buffer[..count]))
    }

    fn poll_write(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let Some((request, written)) = &mut self.request else { return Poll::Ready(Ok(())) };
        while *written < request.len() {
            match ready!(Pin::new(&mut self.transport).poll_write(context, &request[*written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => *written += count,
            }
        }
        Pin::new(&mut self.transport).poll_flush(context)
    }
}
