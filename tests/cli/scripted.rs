//! A server that answers as a test scripts it, byte by byte, and remembers what it was asked. It shares no code with
//! abreast, so it is also the independent witness of what goes over the wire.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Asked {
    /// With its query.
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: Value,
}

impl Asked {
    /// Part of a level, and not of the preflight.
    pub fn is_load(&self) -> bool {
        self.headers.contains_key("x-request-id")
    }

    /// The `index` of a request that is part of a level.
    pub fn index(&self) -> Option<usize> {
        self.headers.get("x-request-id")?.rsplit('.').next()?.parse().ok()
    }
}

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

/// The client's end. Writing fails once it has hung up.
pub struct Peer {
    stream: Box<dyn Duplex>,
    is_answered: bool,
}

impl Peer {
    pub fn raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.is_answered = true;
        self.stream.write_all(bytes).and_then(|()| self.stream.flush())
    }

    pub fn begin(&mut self, status: u64) -> io::Result<()> {
        self.raw(format!("HTTP/1.1 {status} Scripted\r\ntransfer-encoding: chunked\r\n\r\n").as_bytes())
    }

    /// An empty one ends the body.
    pub fn chunk(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        let bytes = bytes.as_ref();
        self.raw(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    pub fn whole(&mut self, status: u64, body: impl ToString) -> io::Result<()> {
        self.begin(status).and_then(|()| self.chunk(body.to_string())).and_then(|()| self.chunk(""))
    }

    pub fn token(&mut self, text: &str) -> io::Result<()> {
        self.chunk(format!("data: {}\n\n", json!({"choices": [{"index": 0, "text": text}]})))
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.chunk("data: {\"choices\":[{\"index\":0,\"finish_reason\":\"length\"}]}\n\ndata: [DONE]\n\n")?;
        self.chunk("")
    }

    /// Says nothing more until the client hangs up.
    pub fn hang(&mut self) -> io::Result<()> {
        self.is_answered = true;
        io::copy(&mut self.stream, &mut io::sink()).map(drop)
    }

    /// As a bare OpenAI-compatible server would.
    fn answer_as_usual(&mut self, asked: &Asked) -> io::Result<()> {
        if asked.path.contains("/v1/models") {
            return self.whole(200, json!({"data": [{"id": "scripted"}]}));
        }
        let Some(tokens) = asked.body["max_tokens"].as_u64() else { return self.whole(404, "no such path") };
        self.begin(200)?;
        (0..tokens).try_for_each(|_| self.token(" a"))?;
        self.finish()
    }
}

pub struct Scripted {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

pub trait Script: Fn(&Asked, &mut Peer) -> io::Result<()> + Send + Sync + 'static {}
impl<T: Fn(&Asked, &mut Peer) -> io::Result<()> + Send + Sync + 'static> Script for T {}

impl Scripted {
    /// What `script` leaves unanswered gets the usual answer.
    pub fn start(script: impl Fn(&Asked, &mut Peer) -> io::Result<()> + Send + Sync + 'static) -> Scripted {
        Scripted::listen(None, script)
    }

    pub fn plain() -> Scripted {
        Scripted::start(|_, _| Ok(()))
    }

    pub fn over_tls(config: ServerConfig) -> Scripted {
        Scripted::listen(Some(Arc::new(config)), |_: &Asked, _: &mut Peer| Ok(()))
    }

    fn listen(tls: Option<Arc<ServerConfig>>, script: impl Script) -> Scripted {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let (asked, script) = (Arc::<Mutex<Vec<Asked>>>::default(), Arc::new(script));
        let log = asked.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (tls, log, script) = (tls.clone(), log.clone(), script.clone());
                std::thread::spawn(move || serve(socket, tls, &log, &*script));
            }
        });
        Scripted { url, asked }
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().unwrap().clone()
    }

    pub fn load(&self) -> Vec<Asked> {
        self.asked().into_iter().filter(Asked::is_load).collect()
    }
}

fn serve(
    socket: TcpStream,
    tls: Option<Arc<ServerConfig>>,
    log: &Mutex<Vec<Asked>>,
    script: &impl Script,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut stream: Box<dyn Duplex> = match tls {
        Some(config) => Box::new(StreamOwned::new(ServerConnection::new(config).unwrap(), socket)),
        None => Box::new(socket),
    };
    let Some(asked) = read_request(BufReader::new(&mut stream)) else { return Ok(()) };
    log.lock().unwrap().push(asked.clone());
    let mut peer = Peer { stream, is_answered: false };
    script(&asked, &mut peer)?;
    if peer.is_answered { Ok(()) } else { peer.answer_as_usual(&asked) }
}

fn read_request(mut reader: impl BufRead) -> Option<Asked> {
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let fields = head.iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = fields.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let path = head.first()?.split(' ').nth(1)?.to_owned();
    Some(Asked { path, headers, body: serde_json::from_slice(&body).unwrap_or_default() })
}
