//! Matches a probe point to the functions in an engine's modules.

use std::collections::BTreeMap;

use super::symbols::{Function, Module};
use crate::probe::table::ProbePoint;

/// One function to probe.
pub struct ProbeTarget<'a> {
    /// Its point's index in the table.
    pub point: usize,
    /// Its source file, according to the engine file.
    pub file: Option<&'a str>,
    /// Its definition and its imports, each with the number of its module.
    pub functions: Vec<(usize, Function<'a>)>,
}

pub fn targets<'a>(number: usize, point: &'a ProbePoint, modules: &[Module<'a>]) -> Vec<ProbeTarget<'a>> {
    let mut by_symbol: BTreeMap<_, ProbeTarget> = BTreeMap::new();
    for (name, file) in point.names() {
        let mut functions = Vec::new();
        for (module_index, module) in modules.iter().enumerate() {
            functions.extend(
                module
                    .definitions(name)
                    .into_iter()
                    .chain(module.imports(name))
                    .map(|function| (module_index, function)),
            );
        }
        functions.sort_by_key(|(_, function)| function.code.is_none());
        let mut of_this_name: BTreeMap<_, ProbeTarget> = BTreeMap::new();
        for (module_index, function) in functions {
            // Two modules may each have their own copy, which needs its own site. Imports go with the first.
            let copy = (function.code.is_some() && of_this_name.contains_key(&(function.symbol, None)))
                .then_some((module_index, function.address));
            let target = ProbeTarget { point: number, file, functions: Vec::new() };
            of_this_name.entry((function.symbol, copy)).or_insert(target).functions.push((module_index, function));
        }
        // The first name that fits a function decides its file.
        of_this_name.append(&mut by_symbol);
        by_symbol = of_this_name;
    }
    by_symbol.into_values().collect()
}
