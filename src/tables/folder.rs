//! The files of a run folder. Each is written under another name and renamed into place, so none is ever incomplete,
//! and a symbolic link in an untrusted folder is replaced and not followed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lock::{Access, FolderLock};
use crate::error::{Error, Result};
use crate::model::{About, FORMAT, Manifest};

const MANIFEST: &str = "manifest.json";
const LOGS: &str = "logs";
const MAX_MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// Held until the last clone is dropped. None for a folder that is only read.
    lock: Option<Arc<FolderLock>>,
}

/// A file that is not yet in place. Dropping it removes it.
pub struct Draft {
    path: PathBuf,
    target: PathBuf,
}

impl Folder {
    pub const DEFAULT_PARENT: &str = "traces";

    /// What a resumed study checks its engines' environment against. It is removed with the journal.
    pub const ENVIRONMENT: &str = "journal-environment.json";

    /// A new or empty folder, or one in which an engine only failed to start. It is locked.
    pub fn create(path: &Path) -> Result<Folder> {
        fs::create_dir_all(path).map_err(|cause| Error::file("create", path, cause))?;
        let folder = Folder::unlocked(path.to_owned()).locked(Access::Exclusive)?;
        let mut entries = fs::read_dir(path).map_err(|cause| Error::file("read", path, cause))?.flatten();
        if entries.any(|entry| entry.file_name() != LOGS) {
            let what = if path.join(MANIFEST).exists() { "already holds a run" } else { "is not empty" };
            return Err(Error::input(format!("{} {what}, and nothing is ever overwritten", path.display()))
                .help("choose another --out"));
        }
        folder.draft(MANIFEST)?;
        Ok(folder)
    }

    /// `traces/<date>-<name>`, with a number after it if that is taken.
    pub fn create_dated(name: &str) -> Result<Folder> {
        let stem = format!("{}-{}", jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H%M%S"), file_name(name));
        let parent = Path::new(Folder::DEFAULT_PARENT);
        fs::create_dir_all(parent)
            .map_err(|cause| Error::file("create", parent, cause).help("name another place with --out"))?;
        let mut paths =
            (1..).map(|number| parent.join(if number == 1 { stem.clone() } else { format!("{stem}-{number}") }));
        let free =
            paths.find(|path| !fs::create_dir(path).is_err_and(|cause| cause.kind() == io::ErrorKind::AlreadyExists));
        Folder::create(&free.unwrap_or_default())
    }

    /// For reading. Whoever writes to it calls [`Folder::locked`] first.
    pub fn open(path: &Path) -> Result<Folder> {
        if !Folder::is_run(path) {
            let error = Error::input(format!("{} is not a run folder: it has no {MANIFEST}", path.display()));
            return Err(error.help("name a folder that `abreast run` wrote, such as one in traces/"));
        }
        Ok(Folder::unlocked(path.to_owned()))
    }

    /// Whether or not it holds a run.
    pub fn unlocked(path: PathBuf) -> Folder {
        Folder { path, lock: None }
    }

    /// The same folder with a lock on it, unless it has one already. Fails at once if another process holds it.
    pub fn locked(&self, access: Access) -> Result<Folder> {
        let lock = match &self.lock {
            Some(held) => held.clone(),
            None => Arc::new(FolderLock::take(&self.path, access)?),
        };
        Ok(Folder { path: self.path.clone(), lock: Some(lock) })
    }

    pub fn is_run(path: &Path) -> bool {
        path.join(MANIFEST).is_file()
    }

    /// Removes the folder if nothing was written to it.
    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(self.path.join(LOGS));
        let _ = fs::remove_dir(&self.path);
    }

    /// Where the run at `run` has the log of an engine, if it launched that.
    pub fn log_of(run: &Path, engine: usize, name: &str) -> PathBuf {
        run.join(LOGS).join(format!("{engine}-{}.log", file_name(name)))
    }

    pub fn log_path(&self, engine: usize, name: &str) -> Result<PathBuf> {
        let logs = self.path.join(LOGS);
        fs::create_dir_all(&logs).map_err(|cause| Error::file("create", &logs, cause))?;
        let path = Folder::log_of(&self.path, engine, name);
        if logs.is_symlink() || path.is_symlink() {
            return Err(Error::file("write", &path, "it is a link to somewhere else"));
        }
        Ok(path)
    }

    /// A folder inside this one. A link in its place is replaced, like one in a file's.
    pub fn inner(&self, name: &str) -> Result<Folder> {
        let path = self.path.join(name);
        if path.is_symlink() {
            fs::remove_file(&path).map_err(|cause| Error::file("replace", &path, cause))?;
        }
        fs::create_dir_all(&path).map_err(|cause| Error::file("create", &path, cause))?;
        Ok(Folder::unlocked(path))
    }

    /// A resumed study starts a journal of its own.
    pub fn journal_path(&self, resumes: usize) -> PathBuf {
        self.path.join(if resumes == 0 { "journal.bin".into() } else { format!("journal-{resumes}.bin") })
    }

    /// Holds what probes recorded, for as long as there is a journal.
    pub fn journal_spans(&self) -> PathBuf {
        self.path.join("journal-spans")
    }

    pub fn has_journal(&self) -> bool {
        self.journal_path(0).is_file()
    }

    /// Removes the first journal first, since the others are not read without it.
    pub fn remove_journals(&self, manifest: &Manifest) {
        (0..=manifest.resumes.len()).for_each(|resumes| _ = fs::remove_file(self.journal_path(resumes)));
        let _ = fs::remove_dir_all(self.journal_spans());
        let _ = fs::remove_file(self.path.join(Folder::ENVIRONMENT));
    }

    pub fn read_manifest(&self) -> Result<Manifest> {
        let path = self.path.join(MANIFEST);
        let text = crate::input::read_text(&path, MAX_MANIFEST_BYTES)?;
        let json: serde_json::Value = serde_json::from_str(&text).map_err(|cause| Error::file("read", &path, cause))?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            let error = Error::input(format!(
                "{} is in format {format}, and this abreast reads up to format {FORMAT}",
                self.path.display()
            ));
            return Err(error.help("upgrade abreast"));
        }
        let mut manifest: Manifest = serde_json::from_value(json).map_err(|cause| Error::file("read", &path, cause))?;
        let About { engines, notes, .. } = &mut manifest.about;
        for engine in engines.iter_mut().filter(|engine| !engine.launches.is_empty()) {
            engine.redact_variables(notes);
        }
        Ok(manifest)
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        let mut json = serde_json::to_value(manifest).map_err(|cause| Error::file("write", &self.path, cause))?;
        crate::secrets::redact_json(&mut json, &["status", "mode", "name", "kind", "engine", "reuse", "kv_pool"]);
        self.write(MANIFEST, |file| writeln!(file, "{json:#}"))
    }

    pub fn write(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let (draft, file) = self.draft(name)?;
        let mut file = BufWriter::with_capacity(1 << 16, file);
        fill(&mut file).and_then(|()| file.flush()).map_err(|cause| draft.failed(cause))?;
        draft.publish()
    }

    /// Writes a file that only its owner can read.
    pub fn write_private(&self, name: &str, content: &[u8]) -> Result<()> {
        let (draft, mut file) = self.draft(name)?;
        // A file system without permissions, such as FAT, refuses this.
        let _ = file.set_permissions(fs::Permissions::from_mode(0o600));
        file.write_all(content).map_err(|cause| draft.failed(cause))?;
        draft.publish()
    }

    pub fn draft(&self, name: &str) -> Result<(Draft, File)> {
        let draft = Draft { path: self.path.join(format!(".{name}.part")), target: self.path.join(name) };
        let _ = fs::remove_file(&draft.path);
        let file = File::create_new(&draft.path).map_err(|cause| draft.failed(cause))?;
        Ok((draft, file))
    }
}

impl Draft {
    pub fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::file("write", &self.target, cause)
    }

    pub fn publish(self) -> Result<()> {
        fs::rename(&self.path, &self.target).map_err(|cause| self.failed(cause))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A name from a user or a server, as a harmless part of a file's name.
pub fn file_name(name: &str) -> String {
    name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() || c == '.' || c == '_' { c } else { '-' }).collect()
}
