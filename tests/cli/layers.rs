//! Data moves one way: a module imports only from those before it.

use std::path::{Path, PathBuf};

use crate::harness::project_path;

const ORDER: &str = "error text time secrets model interrupt machine input listen workload plan wire protocol probe engines \
    replay journal tables findings timeline report runner study doctor watch record mock cli";

/// The first few may import each other.
const BASE: usize = 4;

/// Analysis reads the run model, and nothing that talks to engines or to the disk.
const IMPORTS_OF_FINDINGS: [&str; 6] = ["error", "text", "time", "secrets", "model", "findings"];

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|end| *end == "rs").map(|_| path.to_owned())),
    }
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The top-level modules that `source` names after `root`, in a path or in a group.
fn modules_after<'a>(root: &str, source: &'a str) -> Vec<&'a str> {
    let mut modules = Vec::new();
    for rest in source.split(root).skip(1) {
        if !rest.starts_with('{') {
            modules.push(first_word(rest));
            continue;
        }
        let mut depth = 0;
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && (c == '{' || c == ',') {
                modules.push(first_word(&rest[at + 1..]));
            }
        }
    }
    modules
}

#[test]
fn imports_are_found_in_paths_and_in_groups() {
    let source = "use crate::{a, b::{c, d}, e::F};\nfn x() { crate::g::h() }";
    assert_eq!(modules_after("crate::", source), ["a", "b", "e", "g"]);
}

#[test]
fn no_stage_imports_a_later_one_and_analysis_imports_only_the_model() {
    let order: Vec<&str> = ORDER.split_whitespace().collect();
    let position = |module: &str| order.iter().position(|known| *known == module);
    let root = project_path("src");
    let mut forbidden = Vec::new();
    for file in sources(&root).iter().filter(|file| !file.ends_with("main.rs") && !file.ends_with("tests.rs")) {
        let relative = file.strip_prefix(&root).unwrap();
        let module = Path::new(relative.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
        let own = position(module).unwrap_or_else(|| panic!("{module} is not in the order of modules"));
        let text = std::fs::read_to_string(file).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let up_to_the_root = "super::".repeat(relative.iter().count() - usize::from(file.ends_with("mod.rs")));
        for imported in [modules_after("crate::", product), modules_after(&up_to_the_root, product)].concat() {
            let Some(theirs) = position(imported) else { continue };
            if theirs > own.max(BASE - 1) || (module == "findings" && !IMPORTS_OF_FINDINGS.contains(&imported)) {
                forbidden.push(format!("{} imports {imported}", relative.display()));
            }
        }
    }
    assert_eq!(forbidden, [""; 0]);
}
