//! Finds functions by name in one of the engine's ELF files: those it defines, and those it imports.

use std::collections::HashSet;
use std::path::Path;

use object::{Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget};
use object::{SymbolKind, elf};

pub struct Module<'a> {
    pub path: &'a Path,
    pub elf: object::File<'a>,
}

/// A symbol that matches a wanted name.
#[derive(Debug)]
pub struct Function<'a> {
    pub symbol: &'a str,
    /// Demangled, with its parameters if it is C++.
    pub signature: String,
    /// Of its code if it is defined here, else of the entry through which it is called.
    pub address: u64,
    /// `None` for an import.
    pub code: Option<&'a [u8]>,
}

impl Function<'_> {
    pub fn name(&self) -> &str {
        without_parameters(&self.signature)
    }

    /// A copy that the compiler has specialised, whose arguments may differ from those in its name.
    pub fn is_clone(&self) -> bool {
        self.symbol.contains('.')
    }
}

pub fn without_parameters(signature: &str) -> &str {
    signature.split('(').next().unwrap_or(signature)
}

impl<'a> Module<'a> {
    pub fn can_be_hooked(&self) -> bool {
        self.elf.architecture() == Architecture::X86_64
    }

    pub fn is_stripped(&self) -> bool {
        self.elf.symbol_table().is_none()
    }

    pub fn definitions(&self, wanted: &str) -> Vec<Function<'a>> {
        let mut seen = HashSet::new();
        let symbols = self.elf.symbols().chain(self.elf.dynamic_symbols());
        let defined = symbols.filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
        let functions = defined.filter_map(|symbol| {
            // GCC's second name for a function may come before the first.
            let name = symbol.name().ok()?.trim_end_matches(".localalias");
            let signature = matching_signature(name, wanted)?;
            let section = self.elf.section_by_index(symbol.section_index()?).ok()?;
            let code = section.data_range(symbol.address(), symbol.size()).ok()??;
            Some(Function { symbol: name, signature, address: symbol.address(), code: Some(code) })
        });
        functions.filter(|function| seen.insert(function.address)).collect()
    }

    pub fn imports(&self, wanted: &str) -> Vec<Function<'a>> {
        let Some(symbols) = self.elf.dynamic_symbol_table() else { return Vec::new() };
        let kinds = match self.elf.architecture() {
            Architecture::X86_64 => [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT],
            Architecture::Aarch64 => [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT],
            _ => return Vec::new(),
        };
        let entries = self.elf.dynamic_relocations().into_iter().flatten().filter_map(|(address, relocation)| {
            let (RelocationFlags::Elf { r_type }, RelocationTarget::Symbol(index)) =
                (relocation.flags(), relocation.target())
            else {
                return None;
            };
            let symbol = symbols.symbol_by_index(index).ok().filter(|_| kinds.contains(&r_type))?.name().ok()?;
            Some(Function { symbol, signature: matching_signature(symbol, wanted)?, address, code: None })
        });
        entries.collect()
    }
}

/// The signature of `symbol`, if it is the function that `wanted` names.
fn matching_signature(symbol: &str, wanted: &str) -> Option<String> {
    let name = without_parameters(wanted);
    // Demangling is slow, and the bare name shows in a mangled one.
    if !symbol.contains(name.rsplit(':').next()?) {
        return None;
    }
    // `_ZZ` is something inside a function. A cold part is jumped to, and a split-off part is not the whole call.
    if symbol.starts_with("_ZZ") || symbol.contains(".cold") || symbol.contains(".part") {
        return None;
    }
    let plain = symbol.split('.').next()?;
    let signature = if plain.starts_with("_Z") {
        cpp_demangle::Symbol::new(plain).ok()?.demangle().ok()?.replace("[abi:cxx11]", "")
    } else {
        plain.to_owned()
    };
    (without_parameters(&signature) == name && signature.starts_with(wanted)).then_some(signature)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_choose_an_overload() {
        let symbol = "_ZN12server_queue4postEO11server_taskb";
        assert_eq!(
            matching_signature(symbol, "server_queue::post").unwrap(),
            "server_queue::post(server_task&&, bool)"
        );
        assert!(matching_signature(symbol, "server_queue::post(server_task").is_some());
        assert!(matching_signature(symbol, "server_queue::post(std::vector").is_none());
    }

    #[test]
    fn near_misses_are_not_the_function() {
        for symbol in ["recvfrom", "_ZN3net4recvEi", "recv.cold", "recv.part.0", "_ZZ4recvvENKUlvE_clEv"] {
            assert_eq!(matching_signature(symbol, "recv"), None, "{symbol}");
        }
    }
}
