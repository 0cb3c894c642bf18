//! An engine's URL, as people paste it: with or without a scheme, `/v1` or a whole endpoint.

use std::fmt;

use url::{Host, Url};

use crate::error::{Error, Result};
use crate::secrets;
use crate::workload::Endpoint;

/// The longer ending comes first.
const ENDPOINTS: [(&str, Endpoint); 4] = [
    ("/chat/completions", Endpoint::Chat),
    ("/completions", Endpoint::Completions),
    ("/responses", Endpoint::Responses),
    ("/messages", Endpoint::Messages),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// The URL up to `/v1`, without a user name or password.
    root: Url,
    /// Whether `/v1` stands between the root and the API's paths.
    has_v1: bool,
    /// The endpoint that the URL ended in.
    endpoint: Option<Endpoint>,
    /// An `Authorization` value made of the URL's user name and password.
    pub basic_auth: Option<String>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Address> {
        let text = text.trim();
        let full = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let refuse = |cause: &str| {
            Error::input(format!(
                "`{}` is not an engine's URL: {cause}",
                secrets::redact(&full).trim_start_matches("http://")
            ))
            .help("write it like localhost:8000 or https://example.com/v1")
        };
        if text.parse::<u16>().is_ok() {
            return Err(refuse("it has no host"));
        }
        let mut root = Url::parse(&full).map_err(|cause| refuse(&cause.to_string()))?;
        // Any value in the query may be a key, and it may later appear decoded or as typed.
        root.query_pairs().for_each(|(_, value)| secrets::remember(&value));
        let as_typed = text.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
        as_typed.filter_map(|pair| Some(pair.split_once('=')?.1)).for_each(secrets::remember);
        if !matches!(root.scheme(), "http" | "https") {
            return Err(refuse("only http and https are supported"));
        }
        let basic_auth = take_credentials(&mut root);
        let mut path = root.path().trim_end_matches('/');
        let mut endpoint = None;
        if let Some((ending, named)) = ENDPOINTS.into_iter().find(|(ending, _)| path.ends_with(ending)) {
            path = &path[..path.len() - ending.len()];
            endpoint = Some(named);
        } else {
            path = path.strip_suffix("/models").or(path.strip_suffix("/metrics")).unwrap_or(path);
        }
        let has_v1 = endpoint.is_none() || path.ends_with("/v1");
        let path = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        root.set_path(&path);
        root.set_fragment(None);
        Ok(Address { root, has_v1, endpoint, basic_auth })
    }

    /// The endpoint that the URL ended in.
    pub fn endpoint(&self) -> Option<Endpoint> {
        self.endpoint
    }

    /// The endpoint of a whole URL outside `/v1`, where no other is known to exist.
    pub fn only_endpoint(&self) -> Option<Endpoint> {
        self.endpoint.filter(|_| !self.has_v1)
    }

    /// The other reading of a URL that names no endpoint: its path is the API's own, as Gemini's `/v1beta/openai` is.
    pub fn without_v1(&self) -> Option<Address> {
        (self.has_v1 && self.endpoint.is_none()).then(|| Address { has_v1: false, ..self.clone() })
    }

    /// The URL of `path` for messages: without the query, which may hold a key.
    pub fn shown(&self, path: &str) -> String {
        self.url(path)[..url::Position::AfterPath].to_owned()
    }

    pub fn loopback(port: u16) -> Result<Address> {
        Address::parse(&format!("127.0.0.1:{port}"))
    }

    /// `path` may have a query, which follows the address's own.
    pub fn url(&self, path: &str) -> Url {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let path = if !self.has_v1 && path.starts_with("/v1/") { &path["/v1".len()..] } else { path };
        let mut url = self.root.clone();
        if !query.is_empty() {
            url.set_query(Some(&self.root.query().map_or(query.to_owned(), |own| format!("{own}&{query}"))));
        }
        url.set_path(&format!("{}{path}", self.root.path().trim_end_matches('/')));
        url
    }

    /// The path and query that a request for `path` names.
    pub fn target(&self, path: &str) -> String {
        self.url(path)[url::Position::BeforePath..].to_owned()
    }

    pub fn authority(&self) -> &str {
        self.root.authority()
    }

    pub fn host(&self) -> &str {
        self.root.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.root.port_or_known_default().unwrap_or(80)
    }

    pub fn is_tls(&self) -> bool {
        self.root.scheme() == "https"
    }

    pub fn is_loopback(&self) -> bool {
        match self.root.host() {
            Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            _ => self.host() == "localhost",
        }
    }
}

/// Parses to the same paths again. It leaves out the query, which may hold a key.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let root = self.root[..url::Position::AfterPath].trim_end_matches('/');
        match ENDPOINTS.into_iter().find(|(_, endpoint)| Some(*endpoint) == self.endpoint) {
            Some((ending, _)) => f.pad(&format!("{root}{}{ending}", if self.has_v1 { "/v1" } else { "" })),
            None => f.pad(root),
        }
    }
}

fn take_credentials(url: &mut Url) -> Option<String> {
    use base64::Engine;
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let decoded = |part: &str| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
    let user = decoded(url.username());
    let password = decoded(url.password().unwrap_or_default());
    let encoded = base64::engine::general_purpose::STANDARD.encode(format!("{user}:{password}"));
    [url.password().unwrap_or(url.username()), &password, &encoded].into_iter().for_each(secrets::remember);
    url.set_username("").and(url.set_password(None)).ok()?;
    Some(format!("Basic {encoded}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v1_is_never_doubled() {
        for text in
            ["box:8000", "http://box:8000/", "box:8000/v1", "HTTP://box:8000/v1/", "box:8000/v1/chat/completions"]
        {
            assert_eq!(Address::parse(text).unwrap().url("/v1/models").as_str(), "http://box:8000/v1/models", "{text}");
        }
        assert_eq!(Address::parse("https://[::1]/llm/v1?v=2").unwrap().target("/v1/models"), "/llm/v1/models?v=2");
        assert_eq!(Address::parse("box?v=2").unwrap().target("/props?model=a"), "/props?v=2&model=a");
    }

    #[test]
    fn a_whole_url_is_used_and_stored_as_given() {
        for path in
            ["/api/chat/completions", "/v1beta/openai/chat/completions", "/chat/completions", "/a/v1/chat/completions"]
        {
            let address = Address::parse(&format!("https://box{path}?api-version=7")).unwrap();
            assert_eq!(address.target("/v1/chat/completions"), format!("{path}?api-version=7"));
            assert_eq!(address.to_string(), format!("https://box{path}"));
        }
    }

    #[test]
    fn credentials_become_a_header_and_are_never_shown() {
        let address = Address::parse("https://Aladdin:open%20sesame@box/v1?key=abcdefgh").unwrap();
        assert_eq!(address.basic_auth.as_deref(), Some("Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="));
        assert_eq!(address.to_string(), "https://box");
    }
}
