//! Engines that die, hang, restart or never become ready; and that no engine outlives abreast.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{BINARY, Scratch, Started, column, eventually, is_alive, signal};
use crate::scripted::Scripted;

const RUN: &str = "run w.toml --out run --lineup lineup.toml";

/// Writes a lineup of a healthy mock, and one that `script` starts.
fn write_lineup(scratch: &Scratch, script: &str, keys: &str) {
    scratch.write("engine.sh", script.replace("MOCK", &format!("exec {BINARY} \"$@\"")));
    let shaky = format!("name = 'shaky'\nkind = 'mock'\ncommand = ['sh', 'engine.sh']\n{keys}");
    scratch.write("lineup.toml", format!("[[engine]]\nname = 'sound'\nkind = 'mock'\n[[engine]]\n{shaky}"));
}

/// Starts two levels of four requests, and sends `ending` to the shaky engine in its third, which never ends by itself.
fn signal_engine(scratch: &Scratch, ending: Signal, second_start: &str, flags: &str) -> Started {
    let script =
        format!("[ -e pid ] && {{ {second_start}; }}\necho $$ > pid\necho my last words\nMOCK --fault stall:3");
    write_lineup(scratch, &script, "");
    let run = scratch.start(&format!("{RUN} --set arrival.users=[1,1] {flags}"));
    scratch.await_journal("run", "e1.l0.r0.2\"", 1);
    signal(scratch.read("pid").trim().parse().unwrap(), ending);
    run
}

#[test]
fn an_engine_that_dies_fails_its_own_requests_and_is_started_again() {
    let scratch = Scratch::new().with_workload();
    signal_engine(&scratch, Signal::KILL, "MOCK", "").wait().exits(0);
    let outcomes = ["ok", "ok", "truncated", "connect_error", "ok", "ok", "ok", "ok"];
    assert_eq!(column(&scratch.requests("shaky"), "outcome"), json!(outcomes));
    assert_eq!(column(&scratch.requests("sound"), "outcome"), json!(vec!["ok"; 8]));
    assert_eq!(scratch.assert_warning("engine_died", &["signal 9", "my last words"])["engine"], "shaky");
}

#[test]
fn an_engine_that_cannot_start_again_drops_out_and_the_other_goes_on() {
    let scratch = Scratch::new().with_workload();
    signal_engine(&scratch, Signal::KILL, "echo out of memory; exit 7", "")
        .wait()
        .exits(3)
        .says("code 7")
        .says("out of memory");
    assert_eq!((scratch.requests("shaky").len(), scratch.requests("sound").len()), (4, 8));
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
}

#[test]
fn an_engine_that_hangs_times_out_and_is_replaced() {
    let scratch = Scratch::new().with_workload();
    let run = signal_engine(&scratch, Signal::STOP, "MOCK", "--set stall_timeout=4s");
    let frozen = scratch.read("pid").trim().parse().unwrap();
    run.wait().exits(0);
    assert_eq!(scratch.assert_warning("engine_died", &["my last words"])["engine"], "shaky");
    let outcomes = ["ok", "ok", "timeout", "timeout", "ok", "ok", "ok", "ok"];
    assert_eq!(column(&scratch.requests("shaky"), "outcome"), json!(outcomes));
    assert!(!is_alive(frozen));
}

#[test]
fn an_engine_that_never_becomes_ready_is_ended_and_its_log_quoted() {
    let scratch = Scratch::new().with_workload();
    write_lineup(&scratch, "echo $$ > pid\nseq 100\necho loading for ever\nexec sleep 600", "ready_timeout = '4s'");
    let output = scratch.run(RUN).exits(3).says("shaky").says("ready").says("99 100 loading for ever");
    assert!(!output.stderr.contains(" 50\n") && !is_alive(scratch.read("pid").trim().parse().unwrap()));
    assert!(scratch.read("run/logs/1-shaky.log").contains("\n50\n"));
    // The same folder serves the next try.
    write_lineup(&scratch, "MOCK --fault http-error", "");
    scratch.run(RUN).exits(3).says("shaky").says("HTTP 500").says("listening on");
    assert_eq!(column(&scratch.requests("sound"), "outcome"), json!(vec!["ok"; 4]));
}

#[test]
fn an_attached_engine_that_restarts_is_measured_again() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--fault stall:2");
    let (url, port) = (mock.url.clone(), mock.url.rsplit(':').next().unwrap().to_owned());
    let run =
        scratch.start(&format!("run w.toml --out run --engine {url} --set window.duration=1h --set arrival.users=1"));
    scratch.await_journal("run", ".l0.r0.1\"", 1);
    drop(mock);
    scratch.await_journal("run", "connect_error", 1);
    let _again = scratch.serve(&format!("mock --port {port}"));
    scratch.await_journal("run", "\"outcome\":\"ok\"", 2);
    run.end_with(Signal::INT).exits(130);
    let mut outcomes: Vec<_> = scratch.requests("mock").iter().map(|row| row["outcome"].clone()).collect();
    outcomes.dedup();
    assert_eq!(outcomes[..4], ["ok", "truncated", "connect_error", "ok"]);
}

#[test]
fn an_attached_engine_that_hangs_in_the_preflight_is_given_up() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| if asked.path == "/v1/completions" { peer.hang() } else { Ok(()) });
    let run = scratch.start(&format!("run w.toml --engine {}", server.url));
    eventually("a trial request", || server.asked().iter().any(|asked| asked.path == "/v1/completions"));
    run.end_with(Signal::INT).exits(130);
    scratch.replay(&server.url, "--set stall_timeout=1s").exits(3).says("timed out");
}

#[test]
#[cfg(target_os = "linux")]
fn no_process_of_an_engine_outlives_abreast_however_it_ends() {
    let scratch = Scratch::new().with_workload();
    // One child has left the process group and lost its parent, and one ignores SIGTERM.
    write_lineup(&scratch, "(setsid sleep 600 &)\n(trap '' TERM; exec sleep 600) &\nMOCK", "");
    for end in [Signal::KILL, Signal::TERM] {
        let _ = std::fs::remove_dir_all(scratch.path("run"));
        let run = scratch.start(&format!("{RUN} --set window.duration=1h"));
        scratch.await_journal("run", "\"outcome\":\"ok\"", 1);
        let processes = run.descendants();
        assert_eq!(processes.iter().filter(|(_, command)| command == "sleep 600").count(), 2, "{processes:?}");
        run.end_with(end);
        let are_gone = || !processes.iter().any(|(pid, _)| is_alive(*pid));
        assert!(end == Signal::KILL || are_gone());
        eventually("the end of every process", are_gone);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_killed_supervisor_leaves_none_of_its_engines_children() {
    let scratch = Scratch::new().with_workload();
    write_lineup(&scratch, "echo $PPID > supervisor\nsleep 600 &\necho $! > child\nMOCK", "");
    let run = scratch.start(&format!("{RUN} --set window.duration=1h"));
    scratch.await_journal("run", "\"outcome\":\"ok\"", 1);
    let [supervisor, child] = ["supervisor", "child"].map(|name| scratch.read(name).trim().parse().unwrap());
    signal(supervisor, Signal::KILL);
    run.end_with(Signal::INT).exits(130);
    eventually("the end of the engine's child", || !is_alive(child));
}
