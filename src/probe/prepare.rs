//! Prepares a folder for an engine to record into, and the environment that makes it do so.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::environment::{Environment, ProbeSetup};
use super::files::notes_files;
use super::manifest::ProbeManifest;
use super::operators::create_control;
use super::table::{Mechanism, Probes};
use super::{native, python};
use crate::error::{Error, Result};

/// Makes `folder` ready for one engine, and drops the events of any earlier one.
///
/// `program` is the engine's command, and `env` is what it gets beyond this process's own environment. `source` is
/// the source of a native engine, to find lines in.
pub fn prepare(
    probes: &Probes,
    program: &[String],
    env: &BTreeMap<String, String>,
    folder: &Path,
    source: Option<&Path>,
) -> Result<ProbeSetup> {
    probes.validate().map_err(Error::input)?;
    let source = source.map(canonical_folder).transpose()?;
    let folder = remove_old_events(folder).map_err(|error| Error::file("prepare", folder, error))?;
    let folder_name = folder.to_str().filter(|name| !name.contains([':', ';', '$'])).ok_or_else(|| {
        Error::input(format!("{} cannot go on a search path, as probes must", folder.display()))
            .help("choose a folder without `:`, `;` or `$` in its path")
    })?;
    create_control(&folder)?;
    let mut setup = match probes.mechanism {
        Mechanism::Python => python::prepare(probes, &Environment(env), folder_name)?,
        Mechanism::Native => native::prepare(probes, program, &Environment(env), folder_name)?,
    };
    if setup.obstacle.is_none() {
        setup.env.push((crate::model::FOLDER_VARIABLE.to_owned(), folder_name.to_owned()));
    }
    ProbeManifest { probes: probes.clone(), source, obstacle: setup.obstacle.clone() }.write(&folder)?;
    Ok(setup)
}

/// Why an engine would record nothing, as far as that can be told without starting it.
pub fn obstacle(
    probes: &Probes,
    program: &[String],
    env: &BTreeMap<String, String>,
    folder: &Path,
) -> Result<Option<String>> {
    let setup = prepare(probes, program, env, folder, None)?;
    if setup.obstacle.is_some() || probes.mechanism != Mechanism::Python {
        return Ok(setup.obstacle);
    }
    let script = program.first().and_then(|name| crate::machine::find_program(name, env));
    Ok(script.and_then(|script| python::too_old(&script)))
}

fn canonical_folder(path: &Path) -> Result<PathBuf> {
    fs::read_dir(path).and(path.canonicalize()).map_err(|error| Error::file("read", path, error))
}

/// Creates the folder if need be, and returns its canonical path.
fn remove_old_events(folder: &Path) -> std::io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    for notes in notes_files(folder)? {
        fs::remove_file(&notes)?;
        // A process that saw no request has no ring.
        let _ = fs::remove_file(notes.with_extension("ring"));
    }
    folder.canonicalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn python() -> Probes {
        Probes::planted("python", "{ name = 'f', file = 'a.py' }")
    }

    #[test]
    fn the_users_search_path_stays_behind_ours() {
        let folder = tempfile::tempdir().unwrap();
        let env = BTreeMap::from([("PYTHONPATH".to_owned(), "/theirs".to_owned())]);
        let setup = prepare(&python(), &[], &env, folder.path(), None).unwrap();
        let expected = format!("{}/python:/theirs", folder.path().canonicalize().unwrap().display());
        assert!(setup.env.contains(&("PYTHONPATH".to_owned(), expected)), "{setup:?}");
    }

    #[test]
    fn preparing_again_removes_old_events_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["0.notes", "0.ring", "my.notes", "my.ring"];
        names.iter().for_each(|name| fs::write(folder.path().join(name), "x").unwrap());
        prepare(&python(), &[], &BTreeMap::new(), folder.path(), None).unwrap();
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, false, true, true]);
    }

    #[test]
    fn a_folder_that_would_split_a_search_path_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let error = prepare(&python(), &[], &BTreeMap::new(), &folder.path().join("a:b"), None).unwrap_err();
        assert!(error.to_string().contains("without `:`"), "{error}");
    }
}
