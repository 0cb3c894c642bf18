//! What abreast writes to a terminal, to a closed pipe and to a full disk.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Command;
use std::ptr::null_mut;

use crate::harness::{Output, Scratch};

/// All that `command` writes to a terminal of 80 by 24.
fn on_a_terminal(mut command: Command) -> String {
    let (mut ours, mut theirs) = (0, 0);
    let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are valid or null, and nothing else owns the two descriptors that it opens.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), &raw mut size), 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    command.env("TERM", "xterm").env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE");
    let mut child =
        command.stdout(terminal.try_clone().unwrap()).stderr(terminal.try_clone().unwrap()).spawn().unwrap();
    // Another test's child may have inherited the terminal, so its end is marked and not waited for.
    let ending =
        std::thread::spawn(move || child.wait().and_then(|_| std::io::Write::write_all(&mut &terminal, b"\0")));
    let (mut written, mut buffer) = (Vec::new(), [0; 4096]);
    while written.last() != Some(&0) {
        let length = screen.read(&mut buffer).unwrap();
        written.extend(&buffer[..length]);
    }
    ending.join().unwrap().unwrap();
    String::from_utf8_lossy(&written).into_owned()
}

fn has_styles(written: &str) -> bool {
    regex_lite::Regex::new("\x1b\\[[0-9;]*m").unwrap().is_match(written)
}

#[test]
fn a_terminal_gets_colour_unless_no_color_is_set() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    let run = format!("run w.toml --engine {} --set window.duration=1200ms", mock.url);
    for line in [&run, &format!("watch {} --count 1", mock.url), "inspect chat", "--help", "run", "report nowhere"] {
        let mut coloured = scratch.command(line);
        coloured.env_remove("NO_COLOR");
        let (coloured, plain) = (on_a_terminal(coloured), on_a_terminal(scratch.command(line)));
        assert!(has_styles(&coloured) && !has_styles(&plain), "{line}: {plain:?}");
    }
}

#[test]
fn the_live_view_shows_the_engines_side_by_side_with_failures_in_the_warm_up_too() {
    let scratch = Scratch::new().with_workload();
    let (well, ill) = (scratch.mock(""), scratch.mock("--fault engine-error:2"));
    let engines = format!("--engine well={} --engine ill={}", well.url, ill.url);
    let line = format!("run w.toml {engines} --set window.warmup=1s --set window.duration=3s");
    let screen = Output { code: 0, stdout: on_a_terminal(scratch.command(&line)), stderr: String::new() };
    let screen = screen.says("[1/1] 2 users").says("left").says("well ill").says("warm-up");
    ["tokens/s", "TTFT p50", "in flight", "KV use"].into_iter().fold(screen, Output::says);
}

#[test]
fn closed_pipes_cost_neither_the_run_nor_the_exit_code() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    let run = format!("run w.toml --engine {} --out run", mock.url);
    let lines = [
        (&*run, 0),
        ("report run", 0),
        ("explain run", 0),
        ("inspect chat", 0),
        ("generate bash", 0),
        ("--help", 0),
        ("run", 2),
    ];
    for (line, code) in lines {
        let (_, closed) = std::io::pipe().unwrap();
        let status = scratch.command(line).stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap();
        assert_eq!(status.code(), Some(code), "{line}");
    }
    assert_eq!(scratch.json("run/manifest.json")["status"], "complete");
}

#[cfg(target_os = "linux")]
#[test]
fn results_that_cannot_be_written_are_an_error() {
    let (scratch, full) = (Scratch::new(), File::create("/dev/full").unwrap());
    Output::of(scratch.command("inspect chat").stdout(full)).exits(2).says("stdout");
}
