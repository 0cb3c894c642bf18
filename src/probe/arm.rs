//! Prepares a folder for an engine to record into, and the environment that makes it do so.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::table::{Mechanism, Probes};
use super::{native, python};
use crate::error::{Error, Result};

/// What to start an engine with.
#[derive(Debug, Default, PartialEq)]
pub struct Armed {
    /// Variables to set on top of the engine's own. Search paths already hold what they held before.
    pub env: Vec<(String, String)>,
    /// Why the engine will record nothing, where that is known already. `env` is then empty.
    pub obstacle: Option<String>,
}

/// What the folder says of itself, so that reading it needs nothing else.
#[derive(Serialize, Deserialize)]
pub(super) struct ProbeManifest {
    pub probes: Probes,
    pub source: Option<PathBuf>,
    pub obstacle: Option<String>,
}

const MANIFEST: &str = "probes.json";

impl ProbeManifest {
    pub fn read(folder: &Path) -> Result<ProbeManifest> {
        let path = folder.join(MANIFEST);
        let help = "a probe folder is made by `abreast probe`";
        let text = fs::read(&path).map_err(|error| Error::file("read", &path, error).help(help))?;
        serde_json::from_slice(&text).map_err(|error| Error::file("understand", &path, error).help(help))
    }
}

/// Refuses a folder that [`arm`] did not prepare.
pub fn check_folder(folder: &Path) -> Result<()> {
    ProbeManifest::read(folder).map(drop)
}

/// The environment that an engine is about to get.
pub(super) struct Environment<'a>(pub &'a BTreeMap<String, String>);

impl Environment<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
    }

    pub fn prepended(&self, name: &str, entry: &str) -> (String, String) {
        (name.to_owned(), self.get(name).map_or_else(|| entry.to_owned(), |rest| format!("{entry}:{rest}")))
    }

    pub fn appended(&self, name: &str, entry: &str) -> (String, String) {
        (name.to_owned(), self.get(name).map_or_else(|| entry.to_owned(), |rest| format!("{rest}:{entry}")))
    }
}

/// Makes `folder` ready for one engine, and drops the events of any earlier one.
///
/// `program` is the engine's command, and `env` is what it gets beyond this process's own environment. `source` is
/// the source of a native engine, to find lines in.
pub fn arm(
    probes: &Probes,
    program: &[String],
    env: &BTreeMap<String, String>,
    folder: &Path,
    source: Option<&Path>,
) -> Result<Armed> {
    probes.validate().map_err(Error::input)?;
    let source = source
        .map(|path| fs::read_dir(path).and(path.canonicalize()).map_err(|error| Error::file("read", path, error)));
    let source = source.transpose()?;
    let folder = empty_of_events(folder).map_err(|error| Error::file("prepare", folder, error))?;
    let folder_name = folder.to_str().filter(|name| !name.contains([':', ';', '$'])).ok_or_else(|| {
        Error::input(format!("{} cannot go on a search path, as probes must", folder.display()))
            .help("choose a folder without `:`, `;` or `$` in its path")
    })?;
    let mut armed = match probes.mechanism {
        Mechanism::Python => python::arm(probes, &Environment(env), folder_name)?,
        Mechanism::Native => native::arm(probes, program, &Environment(env), folder_name)?,
    };
    if armed.obstacle.is_none() {
        armed.env.push((crate::model::FOLDER_VARIABLE.to_owned(), folder_name.to_owned()));
    }
    let manifest = ProbeManifest { probes: probes.clone(), source, obstacle: armed.obstacle.clone() };
    let path = folder.join(MANIFEST);
    replace(&path, &serde_json::to_vec(&manifest).map_err(|error| Error::file("write", &path, error))?)?;
    Ok(armed)
}

/// Why an engine would record nothing, as far as that can be told without starting it.
pub fn obstacle(
    probes: &Probes,
    program: &[String],
    env: &BTreeMap<String, String>,
    folder: &Path,
) -> Result<Option<String>> {
    let script = program.first().and_then(|name| crate::machine::find_program(name, env));
    let too_old =
        || script.filter(|_| matches!(probes.mechanism, Mechanism::Python)).and_then(|script| python::too_old(&script));
    Ok(arm(probes, program, env, folder, None)?.obstacle.or_else(too_old))
}

fn empty_of_events(folder: &Path) -> std::io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    for notes in notes_files(folder)? {
        fs::remove_file(&notes)?;
        // A process that saw no request has no ring.
        let _ = fs::remove_file(notes.with_extension("ring"));
    }
    folder.canonicalize()
}

/// Each process that was probed has a file `N.notes`, and its events beside it in `N.ring`.
pub(super) fn notes_files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let is_notes = |path: &PathBuf| {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".notes"));
        number.is_some_and(|number| number.parse::<u8>().is_ok())
    };
    let mut files: Vec<PathBuf> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(is_notes).collect();
    files.sort();
    Ok(files)
}

/// Writes a new file in place of the old, which a running engine may have mapped.
pub(super) fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, content)
        .and_then(|()| fs::rename(&draft, path))
        .map_err(|error| Error::file("write", path, error))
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
        let armed = arm(&python(), &[], &env, folder.path(), None).unwrap();
        let expected = format!("{}/python:/theirs", folder.path().canonicalize().unwrap().display());
        assert!(armed.env.contains(&("PYTHONPATH".to_owned(), expected)), "{armed:?}");
    }

    #[test]
    fn arming_again_drops_old_events_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["0.notes", "0.ring", "my.notes", "my.ring"];
        names.iter().for_each(|name| fs::write(folder.path().join(name), "x").unwrap());
        arm(&python(), &[], &BTreeMap::new(), folder.path(), None).unwrap();
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, false, true, true]);
    }

    #[test]
    fn a_folder_that_would_split_a_search_path_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let error = arm(&python(), &[], &BTreeMap::new(), &folder.path().join("a:b"), None).unwrap_err();
        assert!(error.to_string().contains("without `:`"), "{error}");
    }
}
