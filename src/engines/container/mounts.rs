//! The files of this machine that a container is given. Each keeps its path, so that one command and one set of facts
//! hold inside and outside.

use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result};

/// A model's folder has at most a level or two of folders in it.
const MAX_DEPTH: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    source: PathBuf,
    target: PathBuf,
    is_writable: bool,
}

impl Mount {
    pub fn read_only(path: &Path) -> Mount {
        let source = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Mount { source, target: without_dots(path), is_writable: false }
    }

    pub fn writable(path: &Path) -> Mount {
        Mount { is_writable: true, ..Mount::read_only(path) }
    }

    pub fn flag(&self) -> Result<String> {
        let text = |path: &Path| {
            let usable = path.to_str().filter(|text| !text.contains([',', '"', '\n']));
            usable.map(str::to_owned).ok_or_else(|| {
                Error::file("mount", path, "a container's mount cannot have a comma or a quote in its path")
                    .help("move it, or rename it")
            })
        };
        let access = if self.is_writable { "" } else { ",readonly" };
        Ok(format!("--mount=type=bind,source={},target={}{access}", text(&self.source)?, text(&self.target)?))
    }
}

/// A model's file with the other parts of a split GGUF, or its folder with what the links in that lead to.
pub fn of_model(model: &Path) -> Vec<Mount> {
    let mut mounts = vec![Mount::read_only(model)];
    if model.is_dir() {
        add_link_targets(model, model, MAX_DEPTH, &mut mounts);
    } else {
        mounts.extend(later_parts(model).iter().map(|part| Mount::read_only(part)));
    }
    mounts
}

/// The files that follow `NAME-00001-of-00003.gguf`.
fn later_parts(first: &Path) -> Vec<PathBuf> {
    let name = first.file_name().unwrap_or_default().to_string_lossy();
    let Some((stem, ending)) = name.rsplit_once("-00001-of-") else { return Vec::new() };
    let parts = (2..).map(|number| first.with_file_name(format!("{stem}-{number:05}-of-{ending}")));
    parts.take_while(|part| part.exists()).collect()
}

/// In Hugging Face's cache, every file of a model's folder is a link to a file outside it.
fn add_link_targets(model: &Path, folder: &Path, depth: usize, mounts: &mut Vec<Mount>) {
    let mut paths: Vec<PathBuf> =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        if let (Ok(link), Ok(source)) = (path.read_link(), path.canonicalize()) {
            let mount = Mount { source, target: without_dots(&folder.join(link)), is_writable: false };
            if !mount.target.starts_with(model) && !mounts.contains(&mount) {
                mounts.push(mount);
            }
        } else if depth > 0 && path.is_dir() {
            add_link_targets(model, &path, depth - 1, mounts);
        }
    }
}

/// Resolves `..` as the container will, where the folders above a mount are plain ones.
pub fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(root: &Path, model: &str) -> Vec<String> {
        let relative = |mount: &Mount| mount.target.strip_prefix(root).unwrap().display().to_string();
        of_model(&root.join(model)).iter().map(relative).collect()
    }

    #[test]
    fn a_split_gguf_brings_its_other_parts_and_no_other_file() {
        let root = tempfile::tempdir().unwrap();
        let names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "other-00002-of-00002.gguf"];
        names.iter().for_each(|name| std::fs::write(root.path().join(name), "").unwrap());
        assert_eq!(targets(root.path(), names[0]), names[..2]);
    }

    #[test]
    fn a_folder_brings_the_files_outside_it_that_its_links_lead_to() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        ["blobs", "snapshots/a"].iter().for_each(|name| std::fs::create_dir_all(path(name)).unwrap());
        ["blobs/1", "blobs/2", "snapshots/a/own"].iter().for_each(|name| std::fs::write(path(name), "").unwrap());
        for (name, target) in [("weights", "../../blobs/1"), ("again", "../../blobs/1"), ("inside", "own")] {
            std::os::unix::fs::symlink(target, path("snapshots/a").join(name)).unwrap();
        }
        assert_eq!(targets(root.path(), "snapshots/a"), ["snapshots/a", "blobs/1"]);
    }

    #[test]
    fn a_path_that_would_split_the_flag_is_refused() {
        assert!(Mount::read_only(Path::new("/a,readonly=false")).flag().unwrap_err().to_string().contains("comma"));
    }
}
