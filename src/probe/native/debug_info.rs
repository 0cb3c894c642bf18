//! Reads from DWARF where functions are defined.
//!
//! The line table would give a function's first statement, or code inlined there from another file, so this reads
//! the function's own entry.

use std::collections::HashMap;
use std::path::{Component, PathBuf};

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, Dwarf, EndianSlice, NativeEndian, UnitRef};
use object::{CompressionFormat, Object, ObjectSection};

type Bytes<'a> = EndianSlice<'a, NativeEndian>;

#[derive(Debug)]
pub struct Declaration {
    pub path: PathBuf,
    pub line: u32,
}

/// The declarations of the functions that start at `addresses`, as far as the file tells.
pub fn declarations(elf: &object::File, addresses: &[u64]) -> HashMap<u64, Declaration> {
    let section = |id: gimli::SectionId| {
        let data = elf.section_by_name(id.name()).and_then(|section| section.compressed_data().ok());
        let plain = data.filter(|data| data.format == CompressionFormat::None).map_or(&[][..], |data| data.data);
        Ok::<_, std::convert::Infallible>(EndianSlice::new(plain, NativeEndian))
    };
    let Ok(dwarf) = Dwarf::load(section);
    let mut found = HashMap::new();
    let mut headers = dwarf.units();
    while let Ok(Some(header)) = headers.next() {
        if let Ok(unit) = dwarf.unit(header) {
            // An unreadable unit is skipped, so only its own functions lack lines.
            let _ = search(unit.unit_ref(&dwarf), addresses, &mut found);
        }
    }
    found
}

fn search(unit: UnitRef<Bytes>, addresses: &[u64], found: &mut HashMap<u64, Declaration>) -> gimli::Result<()> {
    let mut ranges = unit.unit_ranges()?;
    let mut has_wanted_address = false;
    while let Some(range) = ranges.next()? {
        has_wanted_address |= addresses.iter().any(|address| (range.begin..range.end).contains(address));
    }
    let mut entries = unit.entries();
    while has_wanted_address && let Some(entry) = entries.next_dfs()? {
        if entry.tag() != gimli::DW_TAG_subprogram {
            continue;
        }
        let mut ranges = unit.die_ranges(entry)?;
        while let Some(range) = ranges.next()? {
            if addresses.contains(&range.begin) {
                found.extend(declaration(unit, entry).map(|declaration| (range.begin, declaration)));
            }
        }
    }
    Ok(())
}

fn declaration<'a>(unit: UnitRef<Bytes<'a>>, entry: &DebuggingInformationEntry<Bytes<'a>>) -> Option<Declaration> {
    let line = inherited(unit, entry, gimli::DW_AT_decl_line)?.udata_value()?.try_into().ok()?;
    let AttributeValue::FileIndex(index) = inherited(unit, entry, gimli::DW_AT_decl_file)? else { return None };
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let folder = file.directory(header).and_then(|folder| unit.attr_string(folder).ok());
    let parts = [unit.comp_dir, folder, Some(unit.attr_string(file.path_name()).ok()?)];
    let written: PathBuf = parts.iter().flatten().map(|part| part.to_string_lossy().into_owned()).collect();
    let mut path = PathBuf::new();
    for component in written.components() {
        if component != Component::ParentDir || !path.pop() {
            path.push(component);
        }
    }
    Some(Declaration { path, line })
}

/// An attribute of the entry, or else of the declaration or abstract origin that it refers to.
fn inherited<'a>(
    unit: UnitRef<Bytes<'a>>,
    entry: &DebuggingInformationEntry<Bytes<'a>>,
    name: DwAt,
) -> Option<AttributeValue<Bytes<'a>>> {
    let referenced = |entry: &DebuggingInformationEntry<Bytes<'a>>| match entry
        .attr_value(gimli::DW_AT_abstract_origin)
        .or(entry.attr_value(gimli::DW_AT_specification))?
    {
        AttributeValue::UnitRef(offset) => unit.entry(offset).ok(),
        _ => None,
    };
    std::iter::successors(Some(entry.clone()), referenced).take(4).find_map(|entry| entry.attr_value(name))
}
