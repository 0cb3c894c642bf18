//! Which upstream revision a native engine was built from.
//!
//! Its `--version` is not used, since a packaged build may report the packager's commit.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;

#[derive(Deserialize)]
struct CondaPackage {
    name: String,
    version: String,
    files: Vec<String>,
}

/// The version of the conda package that installed `program`.
pub fn conda_version(program: &Path, package: &str) -> Option<String> {
    let prefix = program.parent()?.parent()?;
    let installed = program.strip_prefix(prefix).ok()?.to_str()?;
    let records = fs::read_dir(prefix.join("conda-meta")).ok()?.flatten();
    records
        .filter(|record| record.file_name().to_string_lossy().starts_with(package))
        .filter_map(|record| serde_json::from_slice::<CondaPackage>(&fs::read(record.path()).ok()?).ok())
        .find(|record| record.name == package && record.files.iter().any(|file| file == installed))
        .map(|record| record.version)
}

/// The commit checked out at `root`, if no file differs from it and it came from a remote.
pub fn published_commit(root: &Path) -> Option<String> {
    let git = |arguments: &[&str]| {
        let mut command = Command::new("git");
        command.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "-C"]).arg(root).args(arguments);
        let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
    };
    let prints_nothing = |arguments: &[&str]| git(arguments).is_some_and(|output| output.is_empty());
    let is_published = prints_nothing(&["rev-parse", "--show-prefix"])
        && prints_nothing(&["status", "--porcelain", "--untracked-files=no"])
        && prints_nothing(&["rev-list", "-n1", "--ignore-missing", "HEAD", "--not", "--remotes", "FETCH_HEAD"]);
    git(&["rev-parse", "HEAD"]).filter(|_| is_published)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_of_the_package_has_its_version() {
        let prefix = tempfile::tempdir().unwrap();
        fs::create_dir(prefix.path().join("conda-meta")).unwrap();
        let record = r#"{"name": "engine", "version": "9222", "files": ["bin/server"]}"#;
        fs::write(prefix.path().join("conda-meta/engine-9222-0.json"), record).unwrap();
        assert_eq!(conda_version(&prefix.path().join("bin/server"), "engine").as_deref(), Some("9222"));
        assert_eq!(conda_version(&prefix.path().join("bin/my-build"), "engine"), None);
    }
}
