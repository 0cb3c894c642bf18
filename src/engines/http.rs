//! All HTTP that is not measured: the preflight, tokenizing and scrapes. It uses no proxy and follows no redirect.

use std::io::Read;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use rustls::ClientConfig;
use rustls_platform_verifier::BuilderVerifierExt;
use serde_json::Value;

use super::Address;
use crate::error::{Error, Result};
use crate::workload::{Endpoint, Workload};

const ANTHROPIC_VERSION: &str = "2023-06-01";
const MAX_REPLY_BYTES: u64 = 8 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// llama.cpp answers some paths only between two batches, and a long prefill is one batch.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a request that gets HTTP 429 is sent again, and the most that all its waits may take together.
const RATE_LIMIT_RETRIES: u32 = 5;
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(65);

#[derive(Clone)]
pub struct Http {
    client: Client,
    pub address: Address,
    /// The key and the workload's own headers.
    pub headers: HeaderMap,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// Why there was no HTTP response.
pub type TransportError = String;

impl Reply {
    /// The body of a 200.
    pub fn json(&self) -> Option<Value> {
        serde_json::from_str(&self.body).ok().filter(|_| self.status == 200)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }
}

/// Trusts what the system trusts, or what `SSL_CERT_FILE` names. Loading that takes time, so plain HTTP does not.
pub fn tls_config() -> Result<Arc<ClientConfig>> {
    static CONFIG: OnceLock<std::result::Result<Arc<ClientConfig>, rustls::Error>> = OnceLock::new();
    let config = CONFIG.get_or_init(|| Ok(Arc::new(tls_builder()?.with_platform_verifier()?.with_no_client_auth())));
    config.clone().map_err(|cause| {
        Error::engine(format!("cannot set up TLS: {cause}"))
            .help("install the system's CA certificates, or set SSL_CERT_FILE")
    })
}

#[allow(deprecated, reason = "ring builds with a plain C compiler, which the post-quantum provider does not")]
fn tls_builder() -> std::result::Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
}

/// What reqwest needs for this address, even where it is plain HTTP.
pub fn client_tls(address: &Address) -> Result<ClientConfig> {
    if address.is_tls() {
        return tls_config().map(Arc::unwrap_or_clone);
    }
    let builder = tls_builder().map_err(|cause| Error::engine(format!("cannot set up HTTP: {cause}")))?;
    Ok(builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth())
}

impl Http {
    pub fn new(address: Address, key: Option<&str>) -> Result<Http> {
        let mut headers = HeaderMap::new();
        if let Some(value) = key.map(|key| format!("Bearer {}", key.trim())).or(address.basic_auth.clone()) {
            let value = HeaderValue::try_from(value)
                .map_err(|_| Error::input("the API key holds a line break or another control character"))?;
            headers.insert(AUTHORIZATION, value);
        }
        let failed = |cause: &dyn std::fmt::Display| Error::engine(format!("cannot set up HTTP: {cause}"));
        let tls = client_tls(&address)?;
        let builder =
            Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).tls_backend_preconfigured(tls);
        let client = builder.connect_timeout(CONNECT_TIMEOUT).pool_max_idle_per_host(0).build();
        Ok(Http { client: client.map_err(|cause| failed(&cause))?, address, headers })
    }

    pub fn at(&self, address: Address) -> Http {
        Http { address, ..self.clone() }
    }

    /// With the workload's own headers, and those that its protocol needs.
    pub fn for_workload(&self, workload: &Workload) -> Http {
        let mut http = self.clone();
        if workload.endpoint == Endpoint::Messages || self.address.endpoint() == Some(Endpoint::Messages) {
            http.headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
            // Anthropic reads the key from here, and vLLM only from `Authorization`.
            let key = self.headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
            if let Some(key) = key.and_then(|key| HeaderValue::from_bytes(key).ok()) {
                http.headers.insert("x-api-key", key);
            }
        }
        let extra = &workload.request.headers;
        http.headers.extend(
            extra.iter().filter_map(|(name, value)| Some((HeaderName::try_from(name).ok()?, value.try_into().ok()?))),
        );
        http
    }

    pub fn get(&self, path: &str) -> std::result::Result<Reply, TransportError> {
        self.get_within(path, DEFAULT_TIMEOUT)
    }

    pub fn get_within(&self, path: &str, timeout: Duration) -> std::result::Result<Reply, TransportError> {
        self.send(self.client.get(self.address.url(path)).timeout(timeout)).and_then(read_reply)
    }

    /// Like `get`, but waits out a rate limit.
    pub fn get_patiently(&self, path: &str) -> std::result::Result<Reply, TransportError> {
        let send = || self.send(self.client.get(self.address.url(path)).timeout(DEFAULT_TIMEOUT));
        retry_rate_limited(send).and_then(read_reply)
    }

    pub fn post(&self, path: &str, body: Vec<u8>, timeout: Duration) -> std::result::Result<Response, TransportError> {
        self.send(
            self.client
                .post(self.address.url(path))
                .header(CONTENT_TYPE, "application/json")
                .body(body)
                .timeout(timeout),
        )
    }

    /// An idle connection would hold one of llama.cpp's HTTP threads, so none is kept.
    fn send(&self, request: RequestBuilder) -> std::result::Result<Response, TransportError> {
        let request = request.headers(self.headers.clone()).header(CONNECTION, "close");
        request.send().map_err(|error| root_cause(&error.without_url()))
    }
}

/// Calls `send` again while it gets HTTP 429, after the seconds in `Retry-After` or else after 1, 2, 4 and so on.
pub fn retry_rate_limited(
    mut send: impl FnMut() -> std::result::Result<Response, TransportError>,
) -> std::result::Result<Response, TransportError> {
    let mut time_left = MAX_RATE_LIMIT_WAIT;
    for retry in 0..RATE_LIMIT_RETRIES {
        let response = send()?;
        let wait = retry_after(response.headers()).unwrap_or(Duration::from_secs(1 << retry));
        if response.status() != 429 || wait > time_left {
            return Ok(response);
        }
        drop(response);
        std::thread::sleep(wait);
        time_left -= wait;
    }
    send()
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok()
}

/// An engine file's path, with the model's name as one part of it or as one value of its query.
pub fn path_for(path: &str, model: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    path.replace("{model}", &utf8_percent_encode(model, RESERVED).to_string())
}

pub fn read_reply(response: Response) -> std::result::Result<Reply, TransportError> {
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    let mut body = Vec::new();
    response.take(MAX_REPLY_BYTES).read_to_end(&mut body).map_err(|error| root_cause(&error))?;
    if body.len() as u64 == MAX_REPLY_BYTES {
        return Err(format!("its answer is past the limit of {} MiB", MAX_REPLY_BYTES >> 20));
    }
    Ok(Reply { status, headers, body: String::from_utf8_lossy(&body).into_owned() })
}

/// The innermost of an error's causes, which is the most specific.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}
