//! Brings a run's tables up to date: from its journal if it still has one, and into another folder if asked.

use std::path::Path;

use super::{Access, Folder, StoredRow, TokenRow, build};
use crate::error::{Error, Result};
use crate::model::{MetricRow, Operator, PassRow, RequestRow, Span};

/// Gives the folder that now holds a manifest and whole tables, locked. A run that is still going can only be copied.
pub fn gather(source: &Folder, out: Option<&Path>) -> Result<Folder> {
    let is_in_place = |path: &&Path| path.canonicalize().ok() == source.path.canonicalize().ok();
    let out = out.filter(|path| !is_in_place(path));
    let source = &if out.is_none() { source.locked(Access::Exclusive)? } else { source.clone() };
    let mut manifest = source.read_manifest()?;
    let copy = out.map(Folder::create).transpose()?;
    let target = copy.clone().unwrap_or_else(|| source.clone());
    if source.has_journal() {
        if let unread @ 1.. = build(source, &target, &manifest)? {
            manifest.note_damage(unread);
            target.write_manifest(&manifest)?;
        }
    } else if copy.is_some() {
        let probed = [Span::FILE, Operator::FILE].into_iter().filter(|name| source.path.join(name).exists());
        for name in [RequestRow::FILE, TokenRow::FILE, MetricRow::FILE, PassRow::FILE].into_iter().chain(probed) {
            let path = source.path.join(name);
            let mut table = std::fs::File::open(&path).map_err(|cause| Error::file("read", &path, cause))?;
            target.write(name, |file| std::io::copy(&mut table, file).map(drop))?;
        }
    }
    copy.iter().try_for_each(|copy| copy.write_manifest(&manifest))?;
    Ok(target)
}
