//! Finds the line that defines a C or C++ function in a source folder. Where that is not certain there is no line.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use regex_lite::{Regex, escape};

use super::symbols::without_parameters;

pub struct SourceTree {
    root: PathBuf,
}

impl SourceTree {
    /// A folder that the user named, which is trusted to match the build.
    pub fn named(root: PathBuf) -> SourceTree {
        SourceTree { root }
    }

    /// The tree that a program, the first of `modules`, was built in, unless one of `files` has changed since.
    pub fn beside(modules: &[&Path], files: &[&str]) -> Option<SourceTree> {
        let cache = modules
            .first()?
            .ancestors()
            .take(4)
            .find_map(|folder| fs::read_to_string(folder.join("CMakeCache.txt")).ok())?;
        let root = PathBuf::from(cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="))?);
        let built = modules.iter().filter_map(|path| modified(path)).max()?;
        let edited = files.iter().filter_map(|file| modified(&root.join(file))).max()?;
        (edited <= built).then_some(SourceTree { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn line_of(&self, file: &str, signature: &str) -> Option<u32> {
        definition_line(&String::from_utf8_lossy(&fs::read(self.root.join(file)).ok()?), signature)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

fn definition_line(text: &str, signature: &str) -> Option<u32> {
    let mut scopes = without_parameters(signature).rsplit("::");
    let name = scopes.next()?;
    let class = scopes.next();
    let wanted = signature.split_once('(').and_then(|(_, rest)| parameters(rest)).map(|(list, _)| overload_key(&list));
    // Only a return type may stand before the name, which rules out calls and comments.
    let head =
        Regex::new(&format!(r"^\s*(?:\w[\w:<>,*& ]*[ *&])?(?:\w+::)*?(?:(\w+)::)?{}\s*\(", escape(name))).ok()?;
    let opens_class = Regex::new(r"^(?:struct|class)\s+(\w+)[^;]*$").ok()?;
    let mut enclosing_class = None;
    let mut offset = 0;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        if line.starts_with(['s', 'c', '}']) {
            enclosing_class = opens_class.captures(line).and_then(|found| found.get(1)).map(|class| class.as_str());
        }
        if let Some(found) = line.contains(name).then(|| head.captures(line)).flatten()
            && found.get(1).map(|class| class.as_str()).or(enclosing_class) == class
            && let Some((list, rest)) = parameters(&text[offset + found[0].len()..])
            && starts_body(rest)
            && wanted.as_ref().is_none_or(|wanted| *wanted == overload_key(&list))
        {
            lines.push(number);
        }
        offset += line.len();
    }
    if let [only] = lines[..] { Some(only) } else { None }
}

/// Splits what follows an opening parenthesis into the parameters and what comes after them.
fn parameters(text: &str) -> Option<(Vec<&str>, &str)> {
    let mut list = Vec::new();
    let mut start = 0;
    let mut depth = 0u32;
    for (at, character) in text.char_indices() {
        match character {
            ',' | ')' if depth == 0 => {
                list.push(text[start..at].trim());
                start = at + 1;
                if character == ')' {
                    list.retain(|parameter| !matches!(*parameter, "" | "void"));
                    return Some((list, &text[start..]));
                }
            }
            '(' | '<' | '{' => depth += 1,
            ')' | '>' | '}' => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

fn starts_body(after_parameters: &str) -> bool {
    let qualifiers = after_parameters.split_once('{').map(|(qualifiers, _)| qualifiers);
    qualifiers.is_some_and(|text| text.split_whitespace().all(|word| matches!(word, "const" | "noexcept" | "override")))
}

/// What a declaration and a demangled name have in common, whatever aliases the source uses: the number of
/// parameters, and whether the first is a vector.
fn overload_key(parameters: &[&str]) -> (usize, bool) {
    (
        parameters.len(),
        parameters.first().is_some_and(|first| first.trim_start_matches("const ").starts_with("std::vector<")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "\
// int queue::post(task && t, bool front) {
int queue::post(task && t, bool front) {
    return post(wrap(t), front);
}
int queue::post(std::vector<task> && all,
                bool front) {
}
struct slot {
    void release();
    void reset() {
        if (release()) {
        }
    }
    void fail(int id) const {}
    void fail(long id) const {}
};
struct batch {
    void reset() {
    }
};
bool
Server::route(Request &request) {
}
";

    #[test]
    fn definitions_are_found_by_class_and_parameters() {
        for (signature, line) in [
            ("queue::post(task&&, bool)", 2),
            ("queue::post(std::vector<task, std::allocator<task> >&&, bool)", 5),
            ("slot::reset()", 10),
            ("batch::reset()", 18),
            ("http::Server::route(http::Request&)", 22),
        ] {
            assert_eq!(definition_line(TEXT, signature), Some(line), "{signature}");
        }
    }

    #[test]
    fn an_ambiguous_or_missing_definition_gives_no_line() {
        for signature in ["slot::release()", "slot::fail(int) const", "queue::post(task&&)", "reset()", "wrap"] {
            assert_eq!(definition_line(TEXT, signature), None, "{signature}");
        }
    }

    #[test]
    fn a_tree_edited_since_the_build_is_not_used() {
        let root = tempfile::tempdir().unwrap();
        let (program, file) = (root.path().join("server"), root.path().join("a.cpp"));
        fs::write(
            root.path().join("CMakeCache.txt"),
            format!("CMAKE_HOME_DIRECTORY:INTERNAL={}\n", root.path().display()),
        )
        .unwrap();
        let touch = |path: &Path, second| {
            fs::File::create(path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(second))
                .unwrap()
        };
        touch(&program, 200);
        touch(&file, 100);
        assert!(SourceTree::beside(&[&program], &["a.cpp"]).is_some());
        touch(&file, 300);
        assert!(SourceTree::beside(&[&program], &["a.cpp"]).is_none());
    }
}
