//! Finds the source file and line of each native function: from debug info, or else by searching a source folder.
//! Failing both, it has the file that the engine file names, and no line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::debug_info::{self, Declaration};
use super::revision;
use super::source::SourceTree;
use super::symbols::{Function, Module};
use super::target::ProbeTarget;
use crate::probe::manifest::ProbeManifest;
use crate::probe::notes::ProbeNote;

pub struct SourceLocations {
    declared: BTreeMap<(usize, u64), Declaration>,
    /// The folder that the debug info's paths start with.
    build_root: Option<PathBuf>,
    source: Option<SourceTree>,
}

impl SourceLocations {
    pub fn new(manifest: &ProbeManifest, modules: &[Module], targets: &[ProbeTarget]) -> SourceLocations {
        let defined = || targets.iter().flat_map(|target| target.functions.iter().map(move |found| (target, found)));
        let defined = || defined().filter(|(_, (_, function))| function.code.is_some());
        let mut declared = BTreeMap::new();
        for (module_index, module) in modules.iter().enumerate() {
            let addresses: Vec<u64> =
                defined().filter(|(_, found)| found.0 == module_index).map(|(_, found)| found.1.address).collect();
            let found = debug_info::declarations(&module.elf, &addresses);
            declared.extend(found.into_iter().map(|(address, declaration)| ((module_index, address), declaration)));
        }
        let build_root = defined().find_map(|(target, (module_index, function))| {
            let path = &declared.get(&(*module_index, function.address))?.path;
            let file = Path::new(target.file?);
            path.ancestors().nth(file.components().count()).filter(|_| path.ends_with(file)).map(Path::to_owned)
        });
        let files: Vec<&str> = targets.iter().filter_map(|target| target.file).collect();
        let source = manifest
            .source
            .clone()
            .map(SourceTree::named)
            .or_else(|| SourceTree::beside(&modules.iter().map(|module| module.path).collect::<Vec<_>>(), &files));
        SourceLocations { declared, build_root, source }
    }

    pub fn of(&self, module: usize, function: &Function, file: Option<&str>) -> (Option<String>, Option<u32>) {
        if let Some(Declaration { path, line }) = self.declared.get(&(module, function.address)) {
            let relative = self.build_root.as_ref().and_then(|root| path.strip_prefix(root).ok());
            return (relative.or(path.file_name().map(Path::new)).map(|path| path.display().to_string()), Some(*line));
        }
        let line = self.source.as_ref().zip(file).and_then(|(source, file)| source.line_of(file, &function.signature));
        (file.map(str::to_owned), line)
    }

    pub fn notes(&self, manifest: &ProbeManifest, modules: &[Module]) -> Vec<ProbeNote> {
        let mut notes = Vec::new();
        if !modules.iter().all(Module::can_be_hooked) {
            notes.push(ProbeNote::Remark("inline hooks need x86-64, so only calls of C libraries are seen".into()));
        }
        if modules.iter().any(Module::is_stripped) {
            let remark = "the engine is stripped, so only exported functions are seen, and a batch is attributed to a \
                          request only while no other request is open";
            notes.push(ProbeNote::Remark(remark.into()));
        }
        let package = manifest.probes.package.as_deref().zip(modules.first());
        let version = package.and_then(|(package, program)| revision::conda_version(program.path, package));
        let commit = || revision::published_commit(self.source.as_ref()?.root());
        notes.extend(version.map(ProbeNote::Version).or_else(|| commit().map(ProbeNote::Commit)));
        notes
    }
}
