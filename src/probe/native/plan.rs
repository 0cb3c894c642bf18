//! Decides how each point is to be probed in one process, and writes that down for install.c.
//!
//! | Line | Meaning |
//! |---|---|
//! | `ring BYTES` | Comes first: the size of the event ring |
//! | `site N ACTION TASK SLOT VALUE` | What to read in calls of site N |
//! | `hook N MODULE ADDRESS PROLOGUE RELATIVE_AT` | Hook the function that starts with these bytes |
//! | `import N MODULE ADDRESS SYMBOL` | Unless it was hooked, change this import |
//! | `{…}` | A note, to be copied out |

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::operand::Operand;
use super::places::Places;
use super::prologue;
use super::symbols::{Function, Module};
use crate::probe::arm::ProbeManifest;
use crate::probe::notes::{Note, Site};
use crate::probe::table::Point;

/// As in preload.h.
const MAX_SITES: usize = 96;

/// One function, and every way to reach it.
pub struct Target<'a> {
    point: usize,
    /// Where the engine file says that it is.
    pub file: Option<&'a str>,
    /// Its definition and its imports, each with the number of its module.
    pub functions: Vec<(usize, Function<'a>)>,
}

/// The plan for a process made of the files at `paths`, or `None` if that is not the engine.
pub fn make(manifest: &ProbeManifest, paths: &[PathBuf]) -> Option<String> {
    let contents: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap_or_default()).collect();
    let parsed = paths
        .iter()
        .zip(&contents)
        .map(|(path, bytes)| Some(Module { path, elf: object::File::parse(&**bytes).ok()? }));
    let modules: Vec<Module> = parsed.collect::<Option<_>>()?;
    let points = &manifest.probes.points;
    let targets: Vec<Target> =
        points.iter().enumerate().flat_map(|(number, point)| targets(number, point, &modules)).collect();
    // Any shell or launcher may import what the system provides, which has no file.
    targets.iter().find(|target| target.file.is_some())?;

    let mut plan = Plan { lines: vec![format!("ring {}", manifest.probes.buffer_bytes())], sites: 0 };
    let places = Places::new(manifest, &modules, &targets);
    let absent = if modules.iter().any(Module::is_stripped) {
        "not exported, and symbols are stripped"
    } else {
        "not in this build"
    };
    for (number, point) in points.iter().enumerate() {
        let mut outcome = Err(absent);
        for target in targets.iter().filter(|target| target.point == number) {
            outcome = outcome.or(plan.add(target, point, &modules, &places));
        }
        if let Err(reason) = outcome {
            plan.note(&Note::Missed { point: number, reason: reason.to_owned() });
        }
    }
    for note in places.notes(manifest, &modules) {
        plan.note(&note);
    }
    Some(plan.lines.join("\n") + "\n")
}

fn targets<'a>(number: usize, point: &'a Point, modules: &[Module<'a>]) -> Vec<Target<'a>> {
    let mut by_symbol: BTreeMap<_, Target> = BTreeMap::new();
    for (name, file) in point.names() {
        let mut functions = Vec::new();
        for (at, module) in modules.iter().enumerate() {
            functions.extend(
                module.definitions(name).into_iter().chain(module.imports(name)).map(|function| (at, function)),
            );
        }
        functions.sort_by_key(|(_, function)| function.code.is_none());
        let mut new: BTreeMap<_, Target> = BTreeMap::new();
        for (at, function) in functions {
            // Two modules may each have their own copy, which needs its own site. Imports go with the first.
            let copy = (function.code.is_some() && new.contains_key(&(function.symbol, None)))
                .then_some((at, function.address));
            let target = Target { point: number, file, functions: Vec::new() };
            new.entry((function.symbol, copy)).or_insert(target).functions.push((at, function));
        }
        // The first name that fits a function decides its file.
        new.append(&mut by_symbol);
        by_symbol = new;
    }
    by_symbol.into_values().collect()
}

struct Plan {
    lines: Vec<String>,
    sites: usize,
}

impl Plan {
    fn note(&mut self, note: &Note) {
        self.lines.extend(serde_json::to_string(note));
    }

    fn add(&mut self, target: &Target, point: &Point, modules: &[Module], places: &Places) -> Result<(), &'static str> {
        let site = self.sites;
        let mut reason = "the table has more points than the library has room for";
        let mut ways = Vec::new();
        for (at, function) in target.functions.iter().filter(|_| site < MAX_SITES) {
            match way_in(function, &modules[*at], point) {
                Ok((verb, detail)) => ways.push(format!("{verb} {site} {at} {:x} {detail}", function.address)),
                Err(problem) => reason = problem,
            }
        }
        let (Some((at, function)), false) = (target.functions.first(), ways.is_empty()) else { return Err(reason) };
        let [task, slot, value] =
            point.operands().map(|text| text.and_then(|text| text.parse().ok()).unwrap_or(Operand::NOWHERE));
        self.lines.push(format!("site {site} {} {task} {slot} {value}", point.action.map_or(0, |action| action as u8)));
        self.lines.extend(ways);
        let (file, line) = places.of(*at, function, target.file);
        let name = function.name().into();
        self.note(&Note::Found(Site {
            site: site as u16,
            point: target.point,
            name,
            file: file.map(Into::into),
            line,
        }));
        self.sites += 1;
        Ok(())
    }
}

/// The verb and the end of the line that would probe `function`.
fn way_in(function: &Function, module: &Module, point: &Point) -> Result<(&'static str, String), &'static str> {
    let reads_arguments = point.action.is_some() || point.operands().iter().any(Option::is_some);
    match function.code {
        Some(_) if !module.can_be_hooked() => Err("inline hooks need x86-64"),
        Some(_) if function.is_clone() && reads_arguments => Err("the compiler has changed its arguments"),
        Some(code) => {
            let prologue = prologue::movable(code)?;
            let bytes: String = prologue.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            Ok(("hook", format!("{bytes} {}", prologue.relative_at.unwrap_or(0))))
        }
        None if !module.can_be_hooked() && function.symbol.starts_with("_Z") => {
            Err("C++ functions are probed only on x86-64")
        }
        None => Ok(("import", function.symbol.to_owned())),
    }
}
