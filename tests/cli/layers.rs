//! The crate's structure: a top-level module imports only from those before it, and no files import each other in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex_lite::Regex;

use crate::harness::project_path;

const ORDER: &str = "error text time secrets model interrupt machine input listen workload plan wire protocol probe engines \
    replay journal tables findings timeline report runner simulator predict tune study doctor watch record mock cli";

/// The first few may import each other.
const BASE: usize = 4;

/// Analysis reads the run model, and nothing that talks to engines or to the disk.
const IMPORTS_OF_FINDINGS: [&str; 6] = ["error", "text", "time", "secrets", "model", "findings"];

/// Each file's text, by its path below `src/`.
type Sources = BTreeMap<String, String>;

/// For each file, the other files that define something that it names.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// The segments of a path such as `super::a::B`.
type RustPath = Vec<String>;

struct SourceFile {
    module: RustPath,
    /// What each name from a `use` stands for, re-exports included.
    names: BTreeMap<String, RustPath>,
    /// Every path in its imports and its code. The `pub use` lines of a `mod.rs` are left out.
    paths: Vec<RustPath>,
}

/// Adds the files of a folder, without their tests.
fn read_sources(root: &Path, folder: &Path, sources: &mut Sources) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.file_stem().unwrap() == "tests" {
            continue;
        }
        if path.is_dir() {
            read_sources(root, &path, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().display().to_string();
            sources.insert(name, std::fs::read_to_string(&path).unwrap());
        }
    }
}

fn graph_of_the_crate() -> ImportGraph {
    let root = project_path("src");
    let mut sources = Sources::new();
    read_sources(&root, &root, &mut sources);
    import_graph(&sources)
}

/// Words and punctuation up to the file's test module, without comments and literals.
fn tokens(source: &str) -> Vec<&str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let token =
        Regex::new(r##"(?s)//[^\n]*|b?r#".*?"#|b?r"[^"]*"|"(?:\\.|[^"\\])*"|'(?:\\.|[^\\])'|\w+|::|\S"##).unwrap();
    let is_code = |token: &&str| !token.starts_with("//") && !token.ends_with(['"', '\'']) && !token.ends_with("\"#");
    token.find_iter(code).map(|found| found.as_str()).filter(is_code).collect()
}

/// Flattens the tokens between `use` and `;` into paths, each with the name that it is given.
fn use_paths(tokens: &[&str]) -> Vec<(String, RustPath)> {
    let mut paths = Vec::new();
    let mut path = RustPath::new();
    let mut name = None;
    // For each open group, the length of the path before it.
    let mut groups = Vec::new();
    for (position, &token) in tokens.iter().chain(&[","]).enumerate() {
        match token {
            "::" | "as" => {}
            "{" => {
                groups.push(path.len());
                name = None;
            }
            "," | "}" => {
                paths.extend(name.take().map(|name| (name, path.clone())));
                path.truncate(groups.last().copied().unwrap_or(0));
                groups.pop_if(|_| token == "}");
            }
            "self" if !path.is_empty() => name = path.last().cloned(),
            _ => {
                if position == 0 || tokens[position - 1] != "as" {
                    path.push(token.to_owned());
                }
                name = Some(token.to_owned());
            }
        }
    }
    paths
}

fn parse(name: &str, sources: &Sources) -> SourceFile {
    let mut file = SourceFile { module: module_of(name, sources), names: BTreeMap::new(), paths: Vec::new() };
    let tokens = tokens(&sources[name]);
    let mut position = 0;
    while position < tokens.len() {
        let (before, rest) = tokens.split_at(position);
        if rest[0] == "use" && rest[1] != "<" {
            let length = rest.iter().position(|token| *token == ";").unwrap();
            let is_reexport = name.ends_with("mod.rs") && matches!(before, [.., "pub"] | [.., "pub", "(", _, ")"]);
            for (name, path) in use_paths(&rest[1..length]) {
                if !is_reexport {
                    file.paths.push(path.clone());
                }
                if path.len() > 1 {
                    file.names.insert(name, path);
                }
            }
            position += length;
        } else {
            let separators = rest.chunks(2).take_while(|pair| pair.get(1) == Some(&"::")).count();
            if separators > 0 {
                file.paths.push(rest.iter().step_by(2).take(separators + 1).map(|token| token.to_string()).collect());
            }
            position += 2 * separators + 1;
        }
    }
    file
}

/// Follows a `path` attribute in the `mod.rs` beside the file, if one names it.
fn module_of(name: &str, sources: &Sources) -> RustPath {
    let mut module: RustPath = name.trim_end_matches(".rs").split('/').map(str::to_owned).collect();
    let stem = module.pop().unwrap();
    let parent = sources.get(&format!("{}/mod.rs", module.join("/")));
    let after_attribute = parent.and_then(|parent| parent.split_once(&format!("path = \"{stem}.rs\"")));
    match after_attribute {
        Some((_, rest)) => module.push(rest.split_once("mod ").unwrap().1.split_once(';').unwrap().0.to_owned()),
        None if stem == "mod" || name == "main.rs" => {}
        None => module.push(stem),
    }
    module
}

/// The module that defines the item which `path` names in `module`. None for a module, a local name or another crate.
fn defining_module(modules: &BTreeMap<&RustPath, &SourceFile>, module: &RustPath, path: &[String]) -> Option<RustPath> {
    let mut current = module.clone();
    for (position, segment) in path.iter().enumerate() {
        let child = [&current[..], std::slice::from_ref(segment)].concat();
        match segment.as_str() {
            "crate" => current.clear(),
            "super" => _ = current.pop(),
            "self" => {}
            _ if modules.contains_key(&child) => current = child,
            _ => {
                return match modules.get(&current)?.names.get(segment).filter(|_| segment != "*") {
                    Some(target) if target[0] == *segment => None,
                    Some(target) => defining_module(modules, &current, &[target, &path[position + 1..]].concat()),
                    None => (position > 0).then_some(current),
                };
            }
        }
    }
    None
}

fn import_graph(sources: &Sources) -> ImportGraph {
    let files: BTreeMap<&String, SourceFile> = sources.keys().map(|name| (name, parse(name, sources))).collect();
    let modules = files.values().map(|file| (&file.module, file)).collect();
    let mut graph = ImportGraph::new();
    for (name, file) in &files {
        let imported: BTreeSet<RustPath> =
            file.paths.iter().filter_map(|path| defining_module(&modules, &file.module, path)).collect();
        let others = files.iter().filter(|(_, other)| other.module != file.module && imported.contains(&other.module));
        graph.insert(name.to_string(), others.map(|(name, _)| name.to_string()).collect());
    }
    graph
}

fn reaches(graph: &ImportGraph, from: &String, to: &String) -> bool {
    let mut visited = BTreeSet::new();
    let mut pending = vec![from];
    while let Some(file) = pending.pop() {
        if visited.insert(file) {
            pending.extend(&graph[file]);
        }
    }
    visited.contains(to)
}

/// Each import that is part of a cycle, as "a.rs -> b.rs".
fn imports_in_cycles(graph: &ImportGraph) -> Vec<String> {
    let imports = graph.iter().flat_map(|(file, imported)| imported.iter().map(move |other| (file, other)));
    imports
        .filter(|(file, other)| reaches(graph, other, file))
        .map(|(file, other)| format!("{file} -> {other}"))
        .collect()
}

fn top_level_module(file: &str) -> &str {
    file.split(['/', '.']).next().unwrap()
}

#[test]
fn a_planted_cycle_is_found_through_groups_aliases_reexports_and_paths_in_code() {
    let cycles_with = |last: &str| {
        let files = [
            ("main.rs", "mod a; mod d;"),
            ("a/mod.rs", "mod b; mod c; pub use self::c::C as Renamed; pub use b::B;"),
            ("a/b.rs", "use super::{Renamed}; pub struct B;"),
            ("a/c.rs", "use crate::{d::{self as other}, a}; pub struct C; fn f() { other::g() }"),
            ("d.rs", last),
        ];
        imports_in_cycles(&import_graph(&files.map(|(name, text)| (name.to_owned(), text.to_owned())).into()))
    };
    let cycle = ["a/b.rs -> a/c.rs", "a/c.rs -> d.rs", "d.rs -> a/b.rs"];
    assert_eq!(cycles_with("pub fn g() { crate::a::B::new() }"), cycle);
    assert_eq!(cycles_with("use super::a::b::*;"), cycle);
    let harmless = "// crate::a::B\nconst S: &str = \"crate::a::B\";\n#[cfg(test)]\nmod tests { use crate::a::B; }";
    assert_eq!(cycles_with(harmless), [""; 0]);
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    let imports = imports_in_cycles(&graph_of_the_crate());
    assert!(imports.is_empty(), "move what these files share to a file of its own:\n{}", imports.join("\n"));
}

#[test]
fn no_stage_imports_a_later_one_and_analysis_imports_only_the_model() {
    let order: Vec<&str> = ORDER.split_whitespace().collect();
    let position = |module: &str| {
        order.iter().position(|known| *known == module).unwrap_or_else(|| panic!("{module} is not in ORDER"))
    };
    let mut forbidden = Vec::new();
    for (file, imported) in graph_of_the_crate().iter().filter(|(file, _)| *file != "main.rs") {
        let module = top_level_module(file);
        for other in imported {
            let other_module = top_level_module(other);
            let is_later = position(other_module) > position(module).max(BASE - 1);
            if is_later || (module == "findings" && !IMPORTS_OF_FINDINGS.contains(&other_module)) {
                forbidden.push(format!("{file} imports {other}"));
            }
        }
    }
    assert_eq!(forbidden, [""; 0]);
}

#[test]
fn analyses_write_no_sentences() {
    let root = project_path("src");
    let mut sources = Sources::new();
    read_sources(&root, &root, &mut sources);
    let has_sentence = |line: &&str| {
        let mut literals = line.split('"').skip(1).step_by(2);
        !line.trim_start().starts_with("//")
            && literals.any(|text| text.split(' ').filter(|word| word.starts_with(char::is_alphabetic)).count() > 2)
    };
    let lines_with_sentences = |folder: &str| -> Vec<&str> {
        let texts = sources.iter().filter(|(name, _)| name.starts_with(folder)).map(|(_, text)| text);
        texts
            .flat_map(|text| text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines())
            .filter(has_sentence)
            .collect()
    };
    assert_eq!(lines_with_sentences("findings/"), [""; 0], "these belong in report/wording/");
    assert!(lines_with_sentences("report/wording/").len() > 100);
}
