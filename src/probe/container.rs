//! Prepares a probe folder for an engine in a container, which has its image's environment and user.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::manifest::ProbeManifest;
use super::prepare::prepare;
use super::table::{Mechanism, Probes};
use crate::error::{Error, Result};

/// Probes add to these. This machine's values must not reach the container, and an empty value counts as none.
const SEARCH_PATHS: [&str; 3] = ["LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH"];

const CANNOT_RUN: &str = "native probes run abreast's own program inside the container, and it does not start there: \
    the image's C library must be the same as abreast's, and no older";

/// What the container must be given. Each file keeps its path.
#[derive(Default)]
pub struct ContainerProbes {
    pub env: Vec<(String, String)>,
    pub writable: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
}

/// `env` is the engine's whole environment. `can_run` tells whether a program of this machine starts in the image.
pub fn prepare_for_container(
    probes: &Probes,
    mut env: BTreeMap<String, String>,
    folder: &Path,
    source: Option<&Path>,
    can_run: impl FnOnce(&Path) -> bool,
) -> Result<ContainerProbes> {
    for name in SEARCH_PATHS {
        env.entry(name.into()).or_default();
    }
    let setup = prepare(probes, &[], &env, folder, source)?;
    let failed = |cause| Error::file("prepare", folder, cause);
    let folder = folder.canonicalize().map_err(failed)?;
    let mut manifest = ProbeManifest::read(&folder)?;
    let mut read_only = Vec::new();
    match probes.mechanism {
        _ if setup.obstacle.is_some() => return Ok(ContainerProbes::default()),
        // If the container's root made this folder, abreast could not empty it.
        Mechanism::Python => fs::create_dir_all(folder.join("python/__pycache__")).map_err(failed)?,
        Mechanism::Native => {
            let Some(abreast) = std::env::current_exe().ok().filter(|path| can_run(path)) else {
                manifest.obstacle = Some(CANNOT_RUN.into());
                return manifest.write(&folder).map(|()| ContainerProbes::default());
            };
            read_only.push(abreast);
            read_only.extend(manifest.source);
        }
    }
    // The image may run as any user. The folder above this one keeps out this machine's other users.
    let is_private = |above: &Path| fs::metadata(above).is_ok_and(|found| found.permissions().mode() & 0o077 == 0);
    if folder.parent().is_some_and(is_private) {
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).map_err(failed)?;
    }
    Ok(ContainerProbes { env: setup.env, writable: vec![folder], read_only })
}
