//! Decides how each point is to be probed in one process, and writes that down for install.c.
//!
//! | Line | Meaning |
//! |---|---|
//! | `ring BYTES` | Comes first: the size of the event ring |
//! | `site N ACTION TASK SLOT VALUE` | What to read in calls of site N |
//! | `hook N MODULE ADDRESS PROLOGUE RELATIVE_AT` | Hook the function that starts with these bytes |
//! | `import N MODULE ADDRESS SYMBOL` | Unless it was hooked, change this import |
//! | `drafts N` | The batches inside calls of site N are a draft model's, and are not sampled |
//! | `ggml N MODULE ADDRESS SYMBOL` | Where the Nth of [`GGML_FUNCTIONS`] is. With the address 0, ask the loader |
//! | `{…}` | A note, to be copied out |

use std::fs;
use std::path::PathBuf;

use super::locations::SourceLocations;
use super::operand::Operand;
use super::prologue;
use super::symbols::{Function, Module};
use super::target::{ProbeTarget, targets};
use crate::model::Work;
use crate::probe::manifest::ProbeManifest;
use crate::probe::notes::{ProbeNote, ProbeSite};
use crate::probe::table::ProbePoint;

/// As in preload.h.
const MAX_SITES: usize = 96;

/// What ggml.c calls to time operators, in its order.
const GGML_FUNCTIONS: [&str; 6] = [
    "ggml_backend_sched_set_eval_callback",
    "ggml_op_desc",
    "ggml_get_name",
    "ggml_nelements",
    "ggml_type_size",
    "ggml_blck_size",
];

/// The plan for a process made of the files at `paths`, or `None` if that is not the engine.
pub fn make(manifest: &ProbeManifest, paths: &[PathBuf]) -> Option<String> {
    let contents: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap_or_default()).collect();
    let parsed = paths
        .iter()
        .zip(&contents)
        .map(|(path, bytes)| Some(Module { path, elf: object::File::parse(&**bytes).ok()? }));
    let modules: Vec<Module> = parsed.collect::<Option<_>>()?;
    let points = &manifest.probes.points;
    let targets: Vec<ProbeTarget> =
        points.iter().enumerate().flat_map(|(number, point)| targets(number, point, &modules)).collect();
    // Points without a file are system functions, which any shell or launcher may import, so they do not identify the
    // engine.
    targets.iter().find(|target| target.file.is_some())?;

    let mut plan = HookPlan { lines: vec![format!("ring {}", manifest.probes.buffer_bytes())], sites: 0 };
    let locations = SourceLocations::new(manifest, &modules, &targets);
    let missing_reason = if modules.iter().any(Module::is_stripped) {
        "not exported, and symbols are stripped"
    } else {
        "not in this build"
    };
    for (number, point) in points.iter().enumerate() {
        let mut result = Err(missing_reason);
        for target in targets.iter().filter(|target| target.point == number) {
            result = result.or(plan.add(target, point, &modules, &locations));
        }
        if let Err(reason) = result {
            plan.note(&ProbeNote::Missed { point: number, reason: reason.to_owned() });
        }
    }
    if manifest.probes.operators.is_some() {
        plan.add_ggml_functions(&modules);
    }
    for note in locations.notes(manifest, &modules) {
        plan.note(&note);
    }
    Some(plan.lines.join("\n") + "\n")
}

struct HookPlan {
    lines: Vec<String>,
    sites: usize,
}

impl HookPlan {
    fn note(&mut self, note: &ProbeNote) {
        self.lines.extend(serde_json::to_string(note));
    }

    /// The loader knows them if ggml is a library of its own, and not if it is linked into the program.
    fn add_ggml_functions(&mut self, modules: &[Module]) {
        for (number, name) in GGML_FUNCTIONS.into_iter().enumerate() {
            let defined = modules.iter().enumerate().find_map(|(index, module)| {
                let function = module.definitions(name).into_iter().find(|function| !function.is_clone())?;
                Some((index, function.address))
            });
            let (module, address) = defined.unwrap_or_default();
            self.lines.push(format!("ggml {number} {module} {address:x} {name}"));
        }
    }

    fn add(
        &mut self,
        target: &ProbeTarget,
        point: &ProbePoint,
        modules: &[Module],
        locations: &SourceLocations,
    ) -> Result<(), &'static str> {
        let site = self.sites;
        let mut reason = "the table has more points than the library has room for";
        let mut instrumentation_lines = Vec::new();
        for (module, function) in target.functions.iter().filter(|_| site < MAX_SITES) {
            match instrumentation(function, &modules[*module], point) {
                Ok((verb, detail)) => {
                    instrumentation_lines.push(format!("{verb} {site} {module} {:x} {detail}", function.address))
                }
                Err(problem) => reason = problem,
            }
        }
        let Some((module, function)) = target.functions.first().filter(|_| !instrumentation_lines.is_empty()) else {
            return Err(reason);
        };
        let [task, slot, value] =
            point.operands().map(|text| text.and_then(|text| text.parse().ok()).unwrap_or(Operand::NONE));
        self.lines.push(format!("site {site} {} {task} {slot} {value}", point.action.map_or(0, |action| action as u8)));
        self.lines.extend((point.stage == Work::Draft).then(|| format!("drafts {site}")));
        self.lines.extend(instrumentation_lines);
        let (file, line) = locations.of(*module, function, target.file);
        let name = function.name().into();
        self.note(&ProbeNote::Found(ProbeSite {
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

/// How to probe `function`: the first word of its line in the plan, and the fields after the address.
fn instrumentation(
    function: &Function,
    module: &Module,
    point: &ProbePoint,
) -> Result<(&'static str, String), &'static str> {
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
