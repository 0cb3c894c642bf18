//! Checks of the machine's settings: its limits, its clock, and whether probes can be loaded.

use std::collections::BTreeMap;

use super::check::DoctorCheck;
use crate::engines::kind::Kind;
use crate::engines::{Deployment, Lineup};
use crate::error::Result;
use crate::machine;
use crate::probe::{self, TempProbeFolder};
use crate::text::count;

/// Enough for 10,000 streams.
const RECOMMENDED_LIMIT: u64 = 10_240;

/// How long Linux keeps the port of a connection that this side closed.
const TIME_WAIT_S: u64 = 60;

pub fn open_files() -> DoctorCheck {
    let limit = machine::raise_file_limit();
    DoctorCheck::new("Open files", format!("{}, of which each stream takes one", count(limit))).remedy_unless(
        limit >= RECOMMENDED_LIMIT,
        "for more streams than that, raise the hard limit: `ulimit -Hn`, or LimitNOFILE= in a service",
    )
}

pub fn ports() -> Option<DoctorCheck> {
    let ports = u64::from(machine::local_ports()?);
    let finding = format!(
        "{} for each engine: {} new connections a second, if none is reused early",
        count(ports),
        count(ports / TIME_WAIT_S)
    );
    Some(
        DoctorCheck::new("Local ports", finding)
            .remedy_unless(ports >= RECOMMENDED_LIMIT, "widen the sysctl net.ipv4.ip_local_port_range"),
    )
}

pub fn clock() -> Vec<DoctorCheck> {
    let source = machine::clock_source().map(|source| {
        let is_fine = !["jiffies", "hpet", "acpi_pm", "pit"].contains(&source.as_str());
        DoctorCheck::new("Clock source", source)
            .remedy_unless(is_fine, "it is coarse or slow to read; choose tsc, if the kernel offers it")
    });
    let error = machine::wall_clock().error_ns;
    let finding =
        error.map_or("not known to be synchronized".into(), |error| format!("synchronized to within {error}"));
    let wall = DoctorCheck::new("Wall clock", finding)
        .remedy_unless(error.is_some(), "that matters only for shards on several machines: run chrony on each");
    source.into_iter().chain([wall]).collect()
}

pub fn probes(lineup: Option<&Lineup>) -> Result<Vec<DoctorCheck>> {
    let mut checks = Vec::new();
    match lineup {
        Some(lineup) => {
            for entry in &lineup.entries {
                if let (Deployment::Launched(launch_settings), Some(kind)) = (&entry.deployment, &entry.kind) {
                    let name = entry.name.as_ref().unwrap_or(&kind.name);
                    checks.push(probe_check(name, kind, launch_settings.command.as_deref(), &launch_settings.env));
                }
            }
        }
        None => {
            for kind in Kind::built_in_names().filter_map(Kind::built_in) {
                let kind = kind?;
                if kind.probes.is_some() {
                    checks.push(probe_check(&kind.name, &kind, None, &BTreeMap::new()));
                }
            }
        }
    }
    Ok(checks)
}

/// `command` and `env` are what the lineup would launch the engine with.
fn probe_check(name: &str, kind: &Kind, command: Option<&[String]>, env: &BTreeMap<String, String>) -> DoctorCheck {
    let title = format!("Probes for {name}");
    let Some((probes, launch)) = kind.probes.as_ref().zip(kind.launch.as_ref()) else {
        return DoctorCheck::new(&title, "its engine file has none".into());
    };
    let program = command.unwrap_or(&launch.command);
    if program.first().is_none_or(|name| machine::find_program(name, env).is_none()) {
        return DoctorCheck::new(
            &title,
            format!("not checked: `{}` is not on PATH, and --lineup can name it", program.join(" ")),
        );
    }
    match TempProbeFolder::create().and_then(|folder| probe::obstacle(probes, program, env, folder.path())) {
        Ok(None) => DoctorCheck::new(&title, "they can be loaded; `abreast trace` lists each function found".into()),
        Ok(Some(obstacle)) => {
            DoctorCheck::new(&title, obstacle).remedy_unless(false, "docs/tracing.md says what probes need")
        }
        Err(error) => {
            DoctorCheck::new(&title, error.to_string()).remedy_unless(false, "set TMPDIR to a folder of your own")
        }
    }
}
