//! Prepares what the binary embeds: the engine files, and the library that is preloaded into native engines.

use std::path::{Path, PathBuf};
use std::{env, fs};

const FOLDER: &str = "src/probe/native/preload";
const SOURCES: [&str; 6] = ["ggml.c", "install.c", "record.c", "ring.c", "sampler.c", "wrappers.c"];

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    list_engines(&out.join("engines.rs"))?;
    build_preload(&out.join("preload.so"))
}

/// Whatever is in the folder is built in, so a new kind takes no Rust.
fn list_engines(list: &Path) -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=engines");
    let mut names = Vec::new();
    for entry in fs::read_dir("engines")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file.strip_suffix(".toml").filter(|name| !name.starts_with('.')).map(str::to_owned));
    }
    names.sort();
    let entry = |name| {
        format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/engines/", {name:?}, ".toml")))"#)
    };
    fs::write(list, format!("&[{}]", names.iter().map(entry).collect::<Vec<_>>().join(", ")))
}

/// Where it cannot be built the file is left empty: abreast then works without native probes, and says so.
fn build_preload(library: &Path) -> std::io::Result<()> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let target = |part: &str| env::var(format!("CARGO_CFG_TARGET_{part}")).unwrap_or_default();
    if target("OS") != "linux" || !matches!(target("ARCH").as_str(), "x86_64" | "aarch64") {
        return fs::write(library, []);
    }
    compile(library).or_else(|problem| {
        if env::var_os("CARGO_FEATURE_REQUIRE_PROBES").is_some() {
            return Err(std::io::Error::other(format!("the native probes do not compile: {problem}")));
        }
        println!("cargo::warning=building without native probes: {}", problem.replace('\n', " "));
        fs::write(library, [])
    })
}

fn compile(library: &Path) -> Result<(), String> {
    let compiler = cc::Build::new().opt_level(2).debug(false).try_get_compiler().map_err(|error| error.to_string())?;
    let output = compiler
        .to_command()
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-shared", "-fPIC", "-fvisibility=hidden", "-ftls-model=initial-exec"])
        // Without builtins no loop becomes a call to libc, whose vector code changes registers that no wrapper saves.
        .args(["-fno-builtin", "-fasynchronous-unwind-tables", "-Wl,-z,now", "-s", "-o"])
        .arg(library)
        .args(SOURCES.map(|source| Path::new(FOLDER).join(source)))
        .args(["-ldl", "-pthread"])
        .output()
        .map_err(|error| error.to_string())?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}
