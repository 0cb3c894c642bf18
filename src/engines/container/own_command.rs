//! A `command` that is a container's client, such as `docker run`. What abreast launches is then not the engine.

use std::path::Path;

use crate::engines::{LaunchCommand, flag_value};
use crate::error::{Error, Exit, Result};
use crate::machine::Process;

const CLIENTS: [&str; 7] = ["docker", "docker-compose", "podman", "podman-remote", "nerdctl", "finch", "kubectl"];

const USE_IMAGE: &str = "to launch it in a container, give `image` in the lineup in place of `command`";

fn client_in(words: &[String]) -> Option<&'static str> {
    let is_run =
        |client: &&str| words.iter().any(|word| Path::new(word).file_name().is_some_and(|name| name == *client));
    CLIENTS.into_iter().find(is_run)
}

/// The client that one of these processes runs, which a wrapper script may hide from the lineup.
pub fn client_among(pids: &[u32]) -> Option<&'static str> {
    let mut commands = pids.iter().filter_map(|pid| Process(*pid).command());
    // A script is its interpreter's first argument.
    commands.find_map(|words| client_in(&words[..words.len().min(2)]))
}

/// Refuses a command that could never be reached: a published port does not lead to the container's own loopback.
pub fn check_own_command(command: &LaunchCommand) -> Result<()> {
    let has_flag = |spellings: &[&str]| flag_value(&command.program, spellings).is_some();
    let publishes = has_flag(&["-p", "--publish"]) && !has_flag(&["--network", "--net"]);
    let listens_on_loopback = flag_value(&command.args, &["--host"]).is_some_and(|host| host == "127.0.0.1");
    match client_in(&command.program) {
        Some(client) if publishes && listens_on_loopback => Err(Error::input(format!(
            "its `command` publishes a port with {client}, which cannot reach an engine with --host 127.0.0.1"
        ))
        .help(format!("{USE_IMAGE}; or add \"--host\", \"0.0.0.0\" to its `args`"))),
        _ => Ok(()),
    }
}

/// For a launch that failed. An image's entry point often holds part of the command already.
pub fn with_image_help(error: Error, command: &LaunchCommand) -> Error {
    if error.exit == Exit::Engine && client_in(&command.program).is_some() { error.help(USE_IMAGE) } else { error }
}
