//! What an engine's program or library shows of how it was compiled. The file is read, and never run.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use object::{Architecture, Object, ObjectSection, ObjectSymbol, ReadCache, ReadRef};

/// A program with GPU kernels in it can be a gigabyte, so it is searched in parts.
const CHUNK_BYTES: u64 = 1 << 20;

/// A function that only returns a number is shorter than this, even without optimization.
const MAX_FUNCTION_BYTES: u64 = 32;

pub fn contains_text(path: &Path, text: &str) -> Option<bool> {
    let mut file = open_regular_file(path)?;
    let finder = memchr::memmem::Finder::new(text);
    let mut buffer = Vec::new();
    while file.by_ref().take(CHUNK_BYTES).read_to_end(&mut buffer).ok()? > 0 {
        if finder.find(&buffer).is_some() {
            return Some(true);
        }
        // The text may begin at the end of this part.
        buffer.drain(..buffer.len().saturating_sub(text.len()));
    }
    Some(false)
}

/// None if the ELF file does not define `function`, or if that does more than return a number.
pub fn returned_number(path: &Path, function: &str) -> Option<u32> {
    let file = ReadCache::new(open_regular_file(path)?);
    let elf = object::File::parse(&file).ok()?;
    let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
    let symbol = symbols.find(|symbol| symbol.is_definition() && symbol.name() == Ok(function))?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    let offset = section.file_range()?.0.checked_add(symbol.address().checked_sub(section.address())?)?;
    let code = file.read_bytes_at(offset, symbol.size().min(MAX_FUNCTION_BYTES)).ok()?;
    match elf.architecture() {
        Architecture::X86_64 => returned_on_x86(code),
        Architecture::Aarch64 => returned_on_arm(code),
        _ => None,
    }
}

/// A process also maps devices, and opening one can have effects.
fn open_regular_file(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn returned_on_x86(mut code: &[u8]) -> Option<u32> {
    let mut number = None;
    loop {
        code = match code {
            // endbr64; push rbp; pop rbp; mov rbp, rsp
            [0xf3, 0x0f, 0x1e, 0xfa, rest @ ..] | [0x55 | 0x5d, rest @ ..] | [0x48, 0x89, 0xe5, rest @ ..] => rest,
            // xor eax, eax
            [0x31 | 0x33, 0xc0, rest @ ..] => {
                number = Some(0);
                rest
            }
            // mov eax, NUMBER
            [0xb8, a, b, c, d, rest @ ..] => {
                number = Some(u32::from_le_bytes([*a, *b, *c, *d]));
                rest
            }
            // ret
            [0xc3, ..] => return number,
            _ => return None,
        };
    }
}

fn returned_on_arm(code: &[u8]) -> Option<u32> {
    let mut number = None;
    for word in code.as_chunks::<4>().0 {
        match u32::from_le_bytes(*word) {
            // bti c
            0xd503_245f => {}
            // mov w0, wzr
            0x2a1f_03e0 => number = Some(0),
            // mov w0, #NUMBER
            word if word & 0xffe0_001f == 0x5280_0000 => number = Some((word >> 5) & 0xffff),
            // ret
            0xd65f_03c0 => return number,
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_returned_number_is_read_from_optimized_and_unoptimized_code_and_a_variable_is_not() {
        assert_eq!(returned_on_x86(b"\x31\xc0\xc3"), Some(0));
        assert_eq!(returned_on_x86(b"\xf3\x0f\x1e\xfa\x55\x48\x89\xe5\xb8\x01\0\0\0\x5d\xc3"), Some(1));
        assert_eq!(returned_on_x86(b"\x8b\x05\x10\0\0\0\xc3"), None);
        assert_eq!(returned_on_x86(b"\xb8\x01\0"), None);
        assert_eq!(returned_on_arm(b"\x5f\x24\x03\xd5\x20\0\x80\x52\xc0\x03\x5f\xd6"), Some(1));
        assert_eq!(returned_on_arm(b"\xe0\x03\x1f\x2a\xc0\x03\x5f\xd6"), Some(0));
        assert_eq!(returned_on_arm(b"\0\0\x40\xb9\xc0\x03\x5f\xd6"), None);
    }

    #[test]
    fn text_is_found_across_two_parts_of_a_file_that_is_no_program() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, " ".repeat(CHUNK_BYTES as usize - 3) + "needle").unwrap();
        assert_eq!(contains_text(file.path(), "needle"), Some(true));
        assert_eq!(contains_text(file.path(), "thread"), Some(false));
        assert_eq!(returned_number(file.path(), "needle"), None);
    }
}
