//! `abreast probe`.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::output::Done;
use crate::engines::flag_value;
use crate::engines::kind::Kind;
use crate::error::{Error, Result};
use crate::probe::{self, Probes};
use crate::text::{listed, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// A built-in kind, or the path of an engine file [default: detected from the command]
    #[arg(long)]
    kind: Option<String>,
    /// Where to write its events, for a lineup's `probe_dir`
    /// [default: a folder that runs on this machine find by the engine's address]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// A compiled engine's source folder, in which its functions' lines are looked up
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    /// The engine's command line
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// Replaces this process with the engine, so that it gets the signals and gives the exit code.
pub fn main(Arguments { kind, dir, source, command }: Arguments) -> Result<Done> {
    let kind = kind.map_or_else(|| kind_of(&command), |name| named_kind(&name))?;
    let probes = kind.probes.as_ref().ok_or_else(|| {
        Error::input(format!("the engine file of {} has no [probes] table", kind.name))
            .help("docs/engine-files.md describes it")
    })?;
    let (folder, next) = match dir {
        Some(folder) => (folder, "name that folder as its `probe_dir` in a lineup".to_owned()),
        None => match port(&kind, probes, &command)? {
            Some(port) => (probe::folder_for_port(port)?, format!("try `abreast trace --engine localhost:{port}`")),
            None => (probe::folder_for_this_process()?, "try `abreast trace --engine` with its address".to_owned()),
        },
    };
    if probe::is_in_use(&folder) {
        let error = Error::input(format!("a running engine already records into {}", folder.display()));
        return Err(error.help("stop it, or give this one another --port or --dir"));
    }
    let setup = probe::prepare(probes, &command, &BTreeMap::new(), &folder, source.as_deref())?;
    let message = match setup.obstacle {
        Some(obstacle) => format!("starting {} without probes: {obstacle}", kind.name),
        None => format!("probing {} into {}; {next}", kind.name, folder.display()),
    };
    let _ = writeln!(std::io::stderr(), "abreast: {}", printable(&message));
    let cause = std::process::Command::new(&command[0]).args(&command[1..]).envs(setup.env).exec();
    Err(Error::engine(format!("cannot start {}: {cause}", command[0])))
}

/// None if it shows only once the engine listens, as behind a wrapper script. On Linux a run does not need it.
fn port(kind: &Kind, probes: &Probes, command: &[String]) -> Result<Option<u16>> {
    let from_variable = || {
        let name = probes.port_env.as_ref()?;
        let assigned = command.iter().rev().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        assigned.map(str::to_owned).or_else(|| std::env::var(name).ok())
    };
    let given = flag_value(command, &["--port"]).or_else(from_variable);
    let port = match &given {
        Some(text) => text.parse().ok().filter(|port| *port > 0),
        None => probes.port.filter(|_| command.iter().any(|word| names_program(kind, word))),
    };
    if port.is_none() && (given.is_some() || !cfg!(target_os = "linux")) {
        let error = Error::input("cannot tell the engine's port, by which a run finds its events");
        return Err(error.help("give the engine a number with --port, or name a folder with --dir"));
    }
    Ok(port)
}

/// Whether a word is the kind's program, or a module of it as in `python -m`.
fn names_program(kind: &Kind, word: &str) -> bool {
    let program = word.rsplit('/').next().and_then(|name| name.split('.').next());
    kind.launch.iter().any(|launch| launch.command.first().is_some_and(|known| Some(known.as_str()) == program))
}

fn named_kind(name: &str) -> Result<Arc<Kind>> {
    Kind::built_in(name).or_else(|| Path::new(name).is_file().then(|| Kind::open(Path::new(name)))).unwrap_or_else(
        || {
            let error = Error::input(format!("--kind {name} is neither a built-in kind nor an engine file"));
            Err(error.help(format!("the built-in kinds are {}", listed(Kind::built_in_names()))))
        },
    )
}

/// By the first word that names a kind's program.
fn kind_of(command: &[String]) -> Result<Arc<Kind>> {
    let mut kinds = Kind::built_in_names().filter_map(Kind::built_in).collect::<Result<Vec<_>>>()?;
    kinds.retain(|kind| kind.probes.is_some());
    let named_by = |word: &String| kinds.iter().find(|kind| names_program(kind, word));
    command.iter().find_map(named_by).cloned().ok_or_else(|| {
        let flags: Vec<String> = kinds.iter().map(|kind| format!("--kind {}", kind.name)).collect();
        Error::input("cannot tell from the command which engine it starts").help(format!("add {}", flags.join(" or ")))
    })
}
