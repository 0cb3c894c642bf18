//! Gives each native function its file and line, by the best evidence there is: debug info, else a source folder,
//! else the engine file's word and no line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::debug_info::{self, Declaration};
use super::plan::Target;
use super::revision;
use super::source::SourceTree;
use super::symbols::{Function, Module};
use crate::probe::arm::ProbeManifest;
use crate::probe::notes::Note;

pub struct Places {
    declared: BTreeMap<(usize, u64), Declaration>,
    /// The folder that the debug info's paths start with.
    built_in: Option<PathBuf>,
    source: Option<SourceTree>,
}

impl Places {
    pub fn new(manifest: &ProbeManifest, modules: &[Module], targets: &[Target]) -> Places {
        let defined = || targets.iter().flat_map(|target| target.functions.iter().map(move |found| (target, found)));
        let defined = || defined().filter(|(_, (_, function))| function.code.is_some());
        let mut declared = BTreeMap::new();
        for (at, module) in modules.iter().enumerate() {
            let addresses: Vec<u64> =
                defined().filter(|(_, found)| found.0 == at).map(|(_, found)| found.1.address).collect();
            let found = debug_info::declarations(&module.elf, &addresses);
            declared.extend(found.into_iter().map(|(address, declaration)| ((at, address), declaration)));
        }
        let built_in = defined().find_map(|(target, (at, function))| {
            let (path, file) = (&declared.get(&(*at, function.address))?.path, Path::new(target.file?));
            path.ancestors().nth(file.components().count()).filter(|_| path.ends_with(file)).map(Path::to_owned)
        });
        let files: Vec<&str> = targets.iter().filter_map(|target| target.file).collect();
        let source = manifest
            .source
            .clone()
            .map(SourceTree::named)
            .or_else(|| SourceTree::beside(&modules.iter().map(|module| module.path).collect::<Vec<_>>(), &files));
        Places { declared, built_in, source }
    }

    pub fn of(&self, module: usize, function: &Function, file: Option<&str>) -> (Option<String>, Option<u32>) {
        if let Some(Declaration { path, line }) = self.declared.get(&(module, function.address)) {
            let relative = self.built_in.as_ref().and_then(|root| path.strip_prefix(root).ok());
            return (relative.or(path.file_name().map(Path::new)).map(|path| path.display().to_string()), Some(*line));
        }
        let line = self.source.as_ref().zip(file).and_then(|(source, file)| source.line_of(file, &function.signature));
        (file.map(str::to_owned), line)
    }

    pub fn notes(&self, manifest: &ProbeManifest, modules: &[Module]) -> Vec<Note> {
        let remarks = [
            (
                !modules.iter().all(Module::can_be_hooked),
                "inline hooks need x86-64, so only calls of C libraries are seen",
            ),
            (
                modules.iter().any(Module::is_stripped),
                "the engine is stripped, so only exported functions are seen, and a batch may be tied to a request \
                 only while that is alone",
            ),
        ];
        let remarks =
            remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, remark)| Note::Remark(remark.to_owned()));
        let package = manifest.probes.package.as_deref().zip(modules.first());
        let version = package.and_then(|(package, program)| revision::conda_version(program.path, package));
        let commit = || revision::published_commit(self.source.as_ref()?.root());
        remarks.chain(version.map(Note::Version).or_else(|| commit().map(Note::Commit))).collect()
    }
}
