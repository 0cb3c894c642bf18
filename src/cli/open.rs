//! `abreast open`: a run's report on loopback, with its timeline one click from Perfetto.
//!
//! The page and the timelines are made in memory from the run's tables. No file is served or written, so a page
//! that a stranger left in the folder never runs, and no address leads out of the run.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use hyper::header::{CACHE_CONTROL, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, Request, Response};
use url::Url;

use super::output::{Done, print};
use crate::error::{Exit, Result};
use crate::findings::Findings;
use crate::interrupt::Interrupt;
use crate::listen::{self, Body};
use crate::report::render::html;
use crate::report::{named, sections};
use crate::tables;
use crate::timeline::{self, Format, Timeline, link};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder
    #[arg(value_name = "RUN")]
    run: PathBuf,
    /// The port on 127.0.0.1; 0 picks a free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// The Perfetto UI that timelines open in
    #[arg(long, value_name = "URL", env = "ABREAST_PERFETTO", value_parser = web_address)]
    #[arg(default_value = "https://ui.perfetto.dev")]
    perfetto: Url,
}

struct Site {
    findings: Findings,
    page: bytes::Bytes,
    named_requests: Vec<usize>,
    perfetto: Url,
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let findings = Findings::of(tables::open_path(&arguments.run)?)?;
    let page = html::render(&sections::report(&findings), Some(&arguments.perfetto));
    let named_requests = named::requests(&findings, &page);
    let site = Site { findings, page: page.into(), named_requests, perfetto: arguments.perfetto };
    listen::serve(arguments.port, Interrupt::install(), announce, move |request| {
        let mut response = site.answer(&request);
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        std::future::ready(response)
    })?;
    Ok(Exit::Done.into())
}

fn web_address(text: &str) -> std::result::Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("it must start with http:// or https://, as in http://localhost:10000")
}

impl Site {
    fn answer<B>(&self, request: &Request<B>) -> Response<Body> {
        if !is_addressed_to_loopback(request) {
            return refusal(403, "This report answers only to localhost and 127.0.0.1.");
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return refusal(405, "This report can only be read.");
        }
        let query = request.uri().query().unwrap_or("");
        match request.uri().path().strip_prefix('/') {
            Some("" | html::FILE) => listen::whole(200, "text/html; charset=utf-8", self.page.clone()),
            Some(timeline::FILE) => self.with_request(query, |position| self.timeline(position, Format::Chrome)),
            Some("timeline.pftrace") => self.with_request(query, |position| self.timeline(position, Format::Protobuf)),
            Some("perfetto-link") => self.with_request(query, |position| self.link(position)),
            _ => refusal(404, "Only the report and its timeline are served."),
        }
    }

    /// Answers for the request that the query names, by its position, or for the whole run if it names none.
    fn with_request(&self, query: &str, answer: impl FnOnce(Option<usize>) -> Response<Body>) -> Response<Body> {
        let wanted = url::form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "request");
        match wanted.map(|(_, id)| self.findings.run.position_of(&id)) {
            Some(None) => refusal(404, "This run has no such request."),
            found => answer(found.flatten()),
        }
    }

    fn timeline(&self, position: Option<usize>, format: Format) -> Response<Body> {
        let timeline = match position {
            Some(position) => Timeline::of_request(&self.findings, position),
            None => Timeline::of_run(&self.findings, &self.named_requests),
        };
        let mut bytes = Vec::new();
        let written = match timeline {
            Ok(timeline) => timeline.write(format, &mut bytes).map_err(|cause| cause.to_string()),
            Err(cause) => Err(cause.to_string()),
        };
        match (written, format) {
            (Ok(()), Format::Chrome) => listen::whole(200, "application/json", bytes),
            (Ok(()), Format::Protobuf) => listen::whole(200, "application/octet-stream", bytes),
            (Err(cause), _) => refusal(500, &format!("The timeline could not be made: {cause}")),
        }
    }

    fn link(&self, position: Option<usize>) -> Response<Body> {
        let run = &self.findings.run;
        let link = match position {
            Some(position) => link::to_request(&self.perfetto, &run.requests[position]),
            None => link::to_run(&self.perfetto, run),
        };
        listen::whole(200, "text/plain; charset=utf-8", String::from(link))
    }
}

fn refusal(status: u16, reason: &str) -> Response<Body> {
    listen::whole(status, "text/plain; charset=utf-8", format!("{reason}\n"))
}

/// A web site can point its own name at 127.0.0.1, and could then read the report. The port is free, since a tunnel
/// may change it.
fn is_addressed_to_loopback<B>(request: &Request<B>) -> bool {
    let host = request.headers().get(HOST).and_then(|host| hyper::http::uri::Authority::try_from(host.as_bytes()).ok());
    host.is_some_and(|host| ["localhost", "127.0.0.1", "[::1]"].contains(&host.host().to_lowercase().as_str()))
}

fn announce(port: u16) {
    let url = format!("http://127.0.0.1:{port}/");
    let forwarding = std::env::var("SSH_CONNECTION").ok().map(|connection| forwarding(&connection, port));
    print(&format!("The report is at {url} until Ctrl-C.\n{}", forwarding.as_deref().unwrap_or("")));
    if forwarding.is_none() && std::io::stdout().is_terminal() {
        show_in_browser(&url);
    }
}

/// sshd gives the client's address and port, and then this machine's.
fn forwarding(connection: &str, port: u16) -> String {
    let fields: Vec<&str> = connection.split_whitespace().collect();
    let user = std::env::var("USER").map_or(String::new(), |user| user + "@");
    let mut command = ["ssh", "-N", "-L", &format!("{port}:127.0.0.1:{port}")].map(String::from).to_vec();
    command.extend(
        fields.get(3).filter(|port| **port != "22").into_iter().flat_map(|port| ["-p", port]).map(String::from),
    );
    command.push(user + fields.get(2).unwrap_or(&"HOST"));
    format!("Over SSH, first forward the port from your own machine:\n  {}\n", crate::text::shell_line(&command))
}

/// Without a desktop, xdg-open would start a browser inside this terminal. If none starts, the address is printed.
fn show_in_browser(url: &str) {
    let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    let Some(opener) = (if cfg!(target_os = "macos") { Some("open") } else { has_desktop.then_some("xdg-open") })
    else {
        return;
    };
    let mut command = Command::new(opener);
    // In a group of its own, the browser outlives our Ctrl-C.
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    std::thread::spawn(move || command.status());
}
