//! What `study --resume` refuses, and what it does again.

use rustix::process::Signal;

use crate::harness::{Output, Scratch, Server};

/// Two levels of two repeats, which follow the two levels of the calibration.
const STUDY: &str = "study --out run --only scaling --set scaling.arrival={users=[1,2]} --set scaling.lengths.output=8 \
    --set scaling.window={warmup=\"0s\",duration=\"500ms\",repeats=2}";

const FAST: &str = "--ttft 1ms --tpot 1ms";

fn interrupt_after_the_calibration(scratch: &Scratch, line: &str) {
    let study = scratch.start(line);
    scratch.await_journal("run", "e0.l2.r0.0\"", 1);
    study.end_with(Signal::INT).exits(130);
}

fn mock_at(scratch: &Scratch, url: &str, flags: &str) -> Server {
    scratch.serve(&format!("mock --port {} {FAST} {flags}", url.rsplit(':').next().unwrap()))
}

#[test]
fn a_launched_engine_that_has_changed_is_refused_and_the_change_is_named() {
    let scratch = Scratch::new();
    let lineup = "[[engine]]\nkind = 'mock'\nmodel = 'small'\nargs = ['--tpot', '1ms']\n\
        env = { OMP_NUM_THREADS = 1, TUNING = 'first-value', HF_TOKEN = 'old-token' }";
    scratch.write("lineup.toml", lineup);
    let line = format!("{STUDY} --lineup lineup.toml");
    interrupt_after_the_calibration(&scratch, &line);
    let (manifest, resume) = (scratch.read("run/manifest.json"), format!("{line} --resume"));
    assert!(!scratch.read("run/journal-environment.json").contains("first-value"));
    for (from, to, named) in [
        ("1ms", "2ms", "its command had `--tpot 1ms` and now has `--tpot 2ms`"),
        ("small", "large", "its model was `small` and is now `large`"),
        ("THREADS = 1", "THREADS = 2", "its variable OMP_NUM_THREADS was `1` and is now `2`"),
        ("first-value", "other-value", "its variable TUNING has another value"),
    ] {
        scratch.write("lineup.toml", lineup.replace(from, to));
        scratch.run(&resume).exits(2).says("mock: it has changed since the study began").says(named);
    }
    scratch.write("lineup.toml", lineup.replace("old-token", "new-token"));
    Output::of(scratch.command(&resume).env("KMP_BLOCKTIME", "7")).exits(2).says("its variable KMP_BLOCKTIME");
    assert_eq!(scratch.read("run/manifest.json"), manifest);
    scratch.ok(&resume);
    assert!(!scratch.path("run/journal-environment.json").exists());
}

#[test]
fn an_attached_engine_that_has_changed_is_refused_and_the_change_is_named() {
    let scratch = Scratch::new();
    let (first, elsewhere) = (scratch.mock(&format!("{FAST} --slots 4")), scratch.mock(&format!("{FAST} --slots 4")));
    let url = first.url.clone();
    interrupt_after_the_calibration(&scratch, &format!("{STUDY} --engine {url}"));
    let resume = |url: &str| scratch.run(&format!("{STUDY} --engine {url} --resume"));
    resume(&elsewhere.url).exits(2).says(&format!("its URL was `{url}"));
    drop(first);
    let _changed = mock_at(&scratch, &url, "--slots 2");
    resume(&url).exits(2).says("its fact slots was `4` and is now `2`");
}
