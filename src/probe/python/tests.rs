//! Runs the real probes in a small Python package.
//!
//! `ABREAST_TEST_PROBE_PYTHON` names a Python 3.12 or later.

use std::fs;
use std::process::Command;

use super::*;
use crate::probe::{ProbeResults, collect};
use crate::time::Nanos;

const ENGINE: &str = "\
import asyncio, functools

@functools.cache
def work(task):
    return len(task)

async def serve(client):
    add('t-' + client)
    await asyncio.sleep(0)

def add(task):
    pass
";

const POINTS: &str = "
    { name = 'serve', file = 'engine/core.py', request = 'client', ids = 'context' },
    { name = 'add', file = 'engine/core.py', task = 'task', ids = 'context', value = 'task.missing' },
    { name = 'work', file = 'engine/core.py', task = 'task', value = 'result' },
    { name = 'gone', file = 'engine/core.py' }";

/// Runs `script` with probes, and returns what they recorded until it was killed.
fn probed(script: &str) -> ProbeResults {
    let python = std::env::var("ABREAST_TEST_PROBE_PYTHON").expect("scripts/test sets ABREAST_TEST_PROBE_PYTHON");
    probed_in(&mut Command::new(python), "", script).0
}

/// Also returns the standard error. `before` runs ahead of the script's imports.
fn probed_in(python: &mut Command, before: &str, script: &str) -> (ProbeResults, String) {
    let scratch = tempfile::tempdir().unwrap();
    let (site, folder) = (scratch.path().join("site"), scratch.path().join("probes"));
    fs::create_dir_all(site.join("engine")).unwrap();
    for (file, text) in [("engine/__init__.py", ""), ("engine/core.py", ENGINE), ("sitecustomize.py", "THEIRS = 'ran'")]
    {
        fs::write(site.join(file), text).unwrap();
    }
    let probes = Probes { package: Some("engine".into()), ..Probes::planted("python", POINTS) };
    let env = BTreeMap::from([("PYTHONPATH".to_owned(), site.display().to_string())]);
    let setup = crate::probe::prepare(&probes, &[], &env, &folder, None).unwrap();
    let script = format!(
        "{before}\nimport asyncio, os, sitecustomize\nfrom engine.core import *\n{script}\n\
         print(sitecustomize.THEIRS, flush=True)\nos.kill(os.getpid(), 9)"
    );
    let output = python.args(["-c", &script]).envs(setup.env).output().unwrap();
    assert_eq!(output.stdout, b"ran\n", "{output:?}");
    (collect(&folder, Nanos::ZERO).unwrap(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
#[ignore = "needs Python; run scripts/test"]
fn on_an_older_python_the_engine_runs_and_the_probes_name_the_version_that_they_need() {
    // `-S` puts off `site`, which loads the probes, until this Python looks like 3.11.
    let as_older = "import site, sys\nsys.version_info = (3, 11, 0)\nvars(sys).pop('monitoring', None)\nsite.main()";
    let (observed, stderr) = probed_in(Command::new("python3").arg("-S"), as_older, "work('a')");
    assert!(observed.spans.is_empty());
    assert!(stderr.contains("3.12") && observed.coverage.notes[0].contains("3.12"), "{stderr}");
}

#[test]
#[ignore = "needs Python 3.12; run scripts/test"]
fn a_request_is_followed_into_a_forked_process() {
    let script = "asyncio.run(serve('a-1'))\nif os.fork() == 0:\n work('t-a-1'); os._exit(0)\nos.wait()";
    let ProbeResults { spans, coverage } = probed(script);
    let seen: Vec<_> = spans.iter().map(|span| (&*span.name, span.line.unwrap(), span.resumed, span.value)).collect();
    assert_eq!(
        seen,
        [("serve", 7, false, None), ("add", 11, false, None), ("serve", 7, true, None), ("work", 4, false, Some(5))]
    );
    assert!(spans.iter().all(|span| span.request_ids == ["a-1"]));
    assert_ne!(spans[0].pid, spans[3].pid);
    assert_eq!(coverage.missed[0].reason, "its module has no such function");
    assert_eq!(coverage.notes, ["cannot read the value of add: AttributeError"]);
}

#[test]
#[ignore = "needs Python 3.12; run scripts/test"]
fn a_full_buffer_keeps_the_newest_calls_and_counts_the_others() {
    let script = "for n in range(30000): work(str(n))\nasyncio.run(serve('last'))";
    let ProbeResults { spans, coverage } = probed(script);
    assert_eq!(spans.len(), 3);
    assert!(coverage.events_lost > 0);
    assert_eq!(coverage.events + coverage.events_lost, 30_003);
}
