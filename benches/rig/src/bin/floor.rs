//! The least that any client must do: wait on epoll and read. It parses nothing, and keeps no time.

use std::error::Error;
use std::io::{ErrorKind, Read, Write};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [address, streams, requests, tokens] = &words[..] else {
        return Err("usage: floor HOST:PORT STREAMS REQUESTS TOKENS".into());
    };
    let (streams, requests): (usize, usize) = (streams.parse()?, requests.parse()?);
    let body = format!(r#"{{"prompt":{:?},"max_tokens":{tokens},"stream":true}}"#, [7; 32]);
    let request = format!("POST /v1/completions HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let (mut poll, mut events, mut buffer) = (Poll::new()?, Events::with_capacity(1024), vec![0; 1 << 16]);
    let mut sockets = Vec::new();
    for number in 0..streams.min(requests) {
        let mut socket = std::net::TcpStream::connect(address)?;
        socket.set_nodelay(true).and_then(|()| socket.write_all(request.as_bytes()))?;
        socket.set_nonblocking(true)?;
        sockets.push(TcpStream::from_std(socket));
        poll.registry().register(&mut sockets[number], Token(number), Interest::READABLE)?;
    }
    let (mut sent, mut answered) = (sockets.len(), 0);
    while answered < requests {
        poll.poll(&mut events, None)?;
        for event in &events {
            let socket = &mut sockets[event.token().0];
            let read = match socket.read(&mut buffer) {
                Ok(0) => return Err("the server closed a connection".into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                read => read?,
            };
            if buffer[..read].ends_with(LAST_CHUNK) {
                answered += 1;
                if sent < requests {
                    socket.write_all(request.as_bytes())?;
                    sent += 1;
                }
            }
        }
    }
    Ok(())
}
