//! Data moves one way: a module imports only from those before it.

use std::path::{Path, PathBuf};

use crate::harness::project_path;

const ORDER: &str = "error text time secrets interrupt machine input listen workload plan wire probe engines replay \
    journal tables findings timeline report conduct study doctor watch record mock cli";

/// These few know each other.
const BASE: usize = 4;

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|end| *end == "rs").map(|_| path.to_owned())),
    }
}

#[test]
fn no_stage_imports_a_later_one() {
    let (order, root): (Vec<&str>, _) = (ORDER.split_whitespace().collect(), project_path("src"));
    let mut backwards = Vec::new();
    for file in sources(&root).iter().filter(|file| !file.ends_with("main.rs") && !file.ends_with("tests.rs")) {
        let module = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap()).file_stem().unwrap();
        let place =
            order.iter().position(|known| module == *known).unwrap_or_else(|| panic!("{module:?} has no place"));
        let text = std::fs::read_to_string(file).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests").next().unwrap();
        let later =
            order[(place + 1).max(BASE)..].iter().filter(|later| product.contains(&format!("crate::{later}::")));
        backwards.extend(later.map(|later| format!("{} uses {later}", file.display())));
    }
    assert_eq!(backwards, [""; 0]);
}
