//! Probes for a compiled engine: a small library, preloaded into it, that wraps chosen functions in memory.
//!
//! The library (`preload/`) cannot read symbols. Once it is loaded into an engine it runs this program, which reads the
//! engine's files and prints the plan of what to hook.

mod debug_info;
mod locations;
mod operand;
mod plan;
mod prologue;
mod revision;
mod source;
mod symbols;
mod target;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use object::{Object, ObjectSection};

pub use self::operand::Operand;
use super::environment::{Environment, ProbeSetup};
use super::files::replace_file;
use super::manifest::ProbeManifest;
use super::table::Probes;
use crate::error::Result;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const LIBRARY_NAME: &str = "libabreast-probe.so";

pub fn prepare(probes: &Probes, program: &[String], env: &Environment, folder: &str) -> Result<ProbeSetup> {
    let program = program.first().and_then(|name| crate::machine::find_program(name, env.0)?.canonicalize().ok());
    let blocked = |obstacle| Ok(ProbeSetup { env: Vec::new(), obstacle: Some(obstacle) });
    if let Some(obstacle) = obstacle(program.as_deref()) {
        return blocked(obstacle);
    }
    let Some(planner) = std::env::current_exe().ok().and_then(|path| path.into_os_string().into_string().ok()) else {
        return blocked("abreast cannot find its own program, which native probes need".to_owned());
    };
    let library = format!("{folder}/{LIBRARY_NAME}");
    replace_file(Path::new(&library), LIBRARY)?;
    // LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
    let mut variables = if library.contains(' ') {
        vec![env.appended("LD_PRELOAD", LIBRARY_NAME), env.appended("LD_LIBRARY_PATH", folder)]
    } else {
        vec![env.appended("LD_PRELOAD", &library)]
    };
    // The program is always a module, whatever its name.
    let program_name = program.as_deref().and_then(|path| path.file_name()?.to_str());
    let words: Vec<&str> = probes.modules.iter().map(String::as_str).chain(program_name).collect();
    variables.push(("ABREAST_PROBE_MODULES".to_owned(), words.join("/")));
    variables.push(("ABREAST_PROBE_PLANNER".to_owned(), planner));
    Ok(ProbeSetup { env: variables, obstacle: None })
}

/// Why `program` cannot load the library. None for a script, since the program that it starts is not known yet.
fn obstacle(program: Option<&Path>) -> Option<String> {
    if LIBRARY.is_empty() {
        return Some(
            "this build of abreast has no native probes: they need Linux on x86-64 or Arm, and a C compiler".into(),
        );
    }
    let program = program?;
    let files = object::ReadCache::new(fs::File::open(program).ok()?);
    let elf = object::File::parse(&files).ok()?;
    let loader = elf.section_by_name(".interp").and_then(|section| section.data().ok()).map(String::from_utf8_lossy);
    let reason = match loader {
        _ if elf.architecture() != object::File::parse(LIBRARY).ok()?.architecture() => "is built for another CPU",
        None if elf.section_by_name(".text").is_some() => "is statically linked",
        Some(loader) if loader.contains("musl") != cfg!(target_env = "musl") => "uses another C library than abreast",
        _ => return None,
    };
    Some(format!("{} {reason}, so probes cannot be loaded into it", program.display()))
}

/// If this process was started by the preloaded library, prints its plan and returns the exit code.
///
/// `main` must call this before it reads its arguments.
pub fn answer_preloaded_library() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == "--plan-probes")?;
    let folder = PathBuf::from(arguments.next()?);
    let modules: Vec<PathBuf> = arguments.map(PathBuf::from).collect();
    let plan = ProbeManifest::read(&folder).ok().and_then(|manifest| plan::make(&manifest, &modules));
    let printed = plan.is_some_and(|plan| std::io::stdout().write_all(plan.as_bytes()).is_ok());
    Some(if printed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests;
