//! The limits in docs/limits.md are the ones that the code applies.

use crate::harness::{Scratch, project_path};

/// The number that ends the row whose first cell starts with `what`.
fn documented(what: &str) -> usize {
    let page = std::fs::read_to_string(project_path("docs/limits.md")).unwrap();
    let row = page.lines().find(|line| line.starts_with(&format!("| {what}"))).unwrap();
    let limit = row.split('|').nth(2).unwrap();
    limit.replace(|c: char| !c.is_ascii_digit(), "").parse().unwrap()
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

#[test]
fn a_workload_at_each_documented_limit_is_taken_and_one_past_it_is_refused() {
    type Settings = fn(usize) -> String;
    let limits: [(&str, Settings); 10] = [
        ("Values in a sweep", |count| format!("arrival.users = {}", list("1", count))),
        ("Values in a sweep", |count| format!("arrival.stages = {}", list("{rate=9,duration='1s'}", count))),
        ("`[[case]]` tables", |count| {
            let cases: String = (0..count).map(|number| format!("[[case]]\nname = 'c{number}'\n")).collect();
            format!("arrival.users = 1\n{cases}")
        }),
        ("Users", |users| format!("arrival.users = {users}")),
        ("Requests a second", |rate| format!("arrival.rate = {rate}")),
        ("Repeats", |repeats| format!("arrival.users = 1\nwindow.repeats = {repeats}")),
        ("Turns in a conversation", |turns| format!("arrival.users = 1\nconversation.turns = {turns}")),
        ("Sub-agents", |count| {
            format!("arrival.users = 1\nconversation = {{ turns = 2, subagents = {count}, subagent_turns = 1 }}")
        }),
        ("`stall_timeout`", |days| format!("arrival.users = 1\nstall_timeout = '{}h'", days * 24)),
        ("Any other duration", |days| format!("arrival.users = 1\nwindow.duration = '{}h'", days * 24)),
    ];
    let scratch = Scratch::new();
    for (what, settings) in limits {
        for (value, code) in [(documented(what), 0), (documented(what) + 1, 2)] {
            let common = "lengths = { input = 8, output = 1 }\nwindow.requests = 1";
            scratch.write("w.toml", format!("{common}\n{}", settings(value)));
            let output = scratch.run("inspect w.toml");
            assert_eq!(output.code, code, "{what} at {value}: {}", output.stderr);
        }
    }
}
