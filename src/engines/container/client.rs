//! The `docker` or `podman` program, and what it says of an image or does to a container. Both take the same commands.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::machine::{self, Process};
use crate::model::ContainerRuntime;
use crate::secrets;

/// A daemon that hangs must not hang the run, or keep a supervisor alive.
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// From SIGTERM to SIGKILL, as for an engine outside a container.
const GRACE_SECONDS: &str = "3";

#[derive(Clone, Debug)]
pub struct Client {
    pub runtime: ContainerRuntime,
}

pub struct Image {
    pub id: String,
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InspectedImage {
    id: String,
    config: Option<ImageConfig>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ImageConfig {
    entrypoint: Option<Vec<String>>,
    env: Option<Vec<String>>,
}

impl Client {
    /// The first runtime that has the image, among those that are installed and that the lineup allows.
    pub fn with_image(asked: Option<ContainerRuntime>, name: &str) -> Result<(Client, Image)> {
        let mut first_error = None;
        for runtime in asked.map_or(ContainerRuntime::ALL.into(), |runtime| vec![runtime]) {
            if machine::find_program(runtime.program(), &BTreeMap::new()).is_none() {
                continue;
            }
            let client = Client { runtime };
            match client.image(name) {
                Ok(image) => return Ok((client, image)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| match asked {
            Some(runtime) => Error::engine(format!("the program `{}` was not found", runtime.program()))
                .help("install it, or change `container` in the lineup"),
            None => Error::engine("it has an `image`, and neither `docker` nor `podman` was found")
                .help("install one of them"),
        }))
    }

    /// An image is never pulled here, since that would count as the engine's start.
    fn image(&self, name: &str) -> Result<Image> {
        let program = self.runtime.program();
        let failed = |cause: String| {
            Error::engine(format!("`{program} image inspect {name}` failed: {cause}"))
                .help(format!("check that `{program} images` works, and get the image with `{program} pull {name}`"))
        };
        let text = self.output(&["image", "inspect", name]).map_err(failed)?;
        let images: Vec<InspectedImage> = serde_json::from_str(&text).map_err(|cause| failed(cause.to_string()))?;
        let image = images.into_iter().next().ok_or_else(|| failed("it listed no image".into()))?;
        let config = image.config.unwrap_or_default();
        let variables = config.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        Ok(Image {
            id: image.id.trim_start_matches("sha256:").to_owned(),
            env: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            entrypoint: config.entrypoint.unwrap_or_default(),
        })
    }

    /// What a command prints, or why it failed.
    pub fn output(&self, args: &[impl AsRef<std::ffi::OsStr>]) -> std::result::Result<String, String> {
        let mut command = Command::new(self.runtime.program());
        // In a process group of its own, Ctrl-C does not end a command that removes a container.
        command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().map_err(|cause| cause.to_string())?;
        let stdout = read_in_background(child.stdout.take());
        let stderr = read_in_background(child.stderr.take());
        let deadline = Instant::now() + TIMEOUT;
        let status = loop {
            match child.try_wait().map_err(|cause| cause.to_string())? {
                Some(status) => break status,
                None if Instant::now() > deadline => {
                    let _ = child.kill().and_then(|()| child.wait());
                    return Err(format!("it did not end in {} s", TIMEOUT.as_secs()));
                }
                None => std::thread::sleep(POLL_INTERVAL),
            }
        };
        let text = |pipe: std::sync::mpsc::Receiver<String>| pipe.recv_timeout(TIMEOUT).unwrap_or_default();
        if status.success() { Ok(text(stdout)) } else { Err(secrets::excerpt(text(stderr).trim(), 400)) }
    }
}

fn read_in_background(pipe: Option<impl Read + Send + 'static>) -> std::sync::mpsc::Receiver<String> {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        let _ = sender.send(String::from_utf8_lossy(&bytes).into_owned());
    });
    receiver
}

/// One container that abreast started, by its name.
#[derive(Clone, Debug)]
pub struct ContainerHandle {
    pub(super) client: Client,
    pub(super) name: String,
}

impl ContainerHandle {
    /// As one argument for the supervisor.
    pub fn to_word(&self) -> String {
        format!("{}:{}", self.client.runtime.program(), self.name)
    }

    pub fn from_word(word: &str) -> Option<ContainerHandle> {
        let (program, name) = word.split_once(':')?;
        let runtime = ContainerRuntime::ALL.into_iter().find(|runtime| runtime.program() == program)?;
        Some(ContainerHandle { client: Client { runtime }, name: name.to_owned() })
    }

    /// Its first process. None where that is not one of this machine's, as when the daemon runs in a virtual machine.
    pub fn pid(&self) -> Option<u32> {
        let text =
            self.client.output(&["container", "inspect", "--format", "{{.Id}} {{.State.Pid}}", &self.name]).ok()?;
        let (id, pid) = text.trim().split_once(' ')?;
        pid.parse().ok().filter(|pid| Process(*pid).is_in_container(id))
    }

    /// Stops and removes it. False if it could not be stopped, which it cannot before it has been created.
    pub fn remove(&self) -> bool {
        let was_stopped = self.client.output(&["stop", "-t", GRACE_SECONDS, &self.name]).is_ok();
        let _ = self.client.output(&["rm", "--force", &self.name]);
        was_stopped
    }
}
