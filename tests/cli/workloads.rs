//! Workload files: what they send, and how their mistakes are shown.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Scratch, project_path};
use crate::record::numbers;
use crate::recordings::{replayed, seconds_between};

const EXACT: &str = "--ttft 0s --tpot 0s --block-tokens 1";
const SMALL: &str = "[lengths]\ninput = 100\noutput = 10\n\n[arrival]\nusers = 1\n\n[window]\nrequests = 6\n";

fn with_small() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("w.toml", SMALL);
    scratch
}

#[test]
fn every_shipped_workload_says_what_it_stands_for_and_is_built_in() {
    let scratch = Scratch::new();
    for name in ["chat", "rag", "coding-agent", "batch", "bursty"] {
        let path = project_path(&format!("workloads/{name}.toml"));
        assert!(std::fs::read_to_string(&path).unwrap().starts_with("# "), "{name}");
        let from_file = scratch.ok(&format!("inspect '{}' --json", path.display())).json();
        assert_eq!(scratch.ok(&format!("inspect {name} --json")).json(), from_file);
    }
    scratch.run("inspect codingagent").exits(2).says("did you mean `coding-agent`?");
}

#[test]
fn a_mistake_is_shown_at_its_line_with_a_suggestion() {
    let scratch = Scratch::new();
    for (right, wrong, line, help) in [
        ("users = 1", "usres = 1", 6, "did you mean `users`?"),
        ("[window]", "[windw]", 8, "did you mean `window`?"),
        ("input = 100", "input = { dist = 'lognormel', median = 9, p95 = 20 }", 2, "did you mean `lognormal`?"),
        ("input = 100", "input = { dist = 'uniform', min = 9, max = 3 }", 2, "`max`"),
        ("users = 1", "users = 1\nrate = 2", 7, "`rate`"),
        ("requests = 6", "duration = 60", 9, "60s"),
        ("requests = 6", "requests = 6\n[prefix]\nratio = 50", 11, "0 to 1"),
    ] {
        scratch.write("w.toml", SMALL.replace(right, wrong));
        scratch.run("inspect w.toml").exits(2).says(&format!("w.toml:{line}:")).says(help);
    }
}

#[test]
fn absurd_sizes_are_refused_under_a_stated_limit() {
    let scratch = with_small();
    for (setting, limit) in [
        ("lengths.input=99999999999", "10,000,000"),
        ("arrival.users=4000000000", "100000"),
        ("arrival.rate=1e300", "to 1000000"),
        ("arrival.rate=nan", "to 1000000"),
        ("window.repeats=1000000", "1 to 1000"),
        ("conversation.turns=1000000", "1,000 turns"),
        ("conversation={subagents=100,subagent_turns=1000}", "1,000 turns"),
        ("conversation={turns=6,followup=9000000}", "10,000,000 tokens"),
    ] {
        scratch.run(&format!("inspect w.toml --set {setting}")).exits(2).says(limit);
    }
    scratch.write("cases.toml", SMALL.to_owned() + &"[[case]]\n".repeat(10_000));
    scratch.run("inspect cases.toml").exits(2).says("limit of 100");
    scratch.write("deep.toml", format!("a = {}", "[".repeat(100_000)));
    scratch.run("inspect deep.toml").exits(2).says("deep.toml:1");
}

#[test]
fn a_workload_as_people_save_it_reads_like_a_clean_one() {
    let scratch = with_small();
    let clean = scratch.ok("inspect w.toml --json").json();
    scratch.write("w.toml", format!("\u{feff}\n\n{}", SMALL.to_uppercase().replace('\n', "  \r\n")));
    assert_eq!(scratch.ok("inspect w.toml --json").json(), clean);
}

#[test]
fn lengths_and_prefixes_are_exact_as_the_server_counts_them() {
    let scratch = with_small();
    // Every chat starts with the template's two tokens and the word that leads a message.
    for (endpoint, opening) in [("completions", 0), ("chat", 3)] {
        let arguments = format!("w.toml --set endpoint={endpoint} --set prefix.ratio=0.6 --set prefix.groups=2");
        let rows = replayed(&scratch, &arguments, EXACT);
        assert_eq!((numbers(&rows, "input_tokens"), numbers(&rows, "output_tokens")), (vec![100; 6], vec![10; 6]));
        assert_eq!(numbers(&rows, "ideal_cached_tokens"), [opening, opening, 60, 60, 60, 60]);
        assert_eq!(numbers(&rows, "cached_tokens")[2..], [60; 4]);
    }
}

#[test]
fn a_sweep_has_a_level_for_each_value_with_its_warm_up_and_repeats() {
    let scratch = with_small();
    let arguments = "w.toml --set arrival.rate=[100,200] --set arrival.process=constant --set window.repeats=2 \
                     --set window.warmup=20ms";
    assert_eq!(scratch.ok(&format!("inspect {arguments} --json")).json()["requests"], 24);
    let rows = replayed(&scratch, arguments, EXACT);
    for (level, repeat, warm_ups, span) in [(0, 0, 2, 0.05), (0, 1, 2, 0.05), (1, 0, 4, 0.025), (1, 1, 4, 0.025)] {
        let ours = rows.iter().filter(|row| row["level"] == level && row["repeat"] == repeat);
        let (measured, others): (Vec<&Value>, Vec<&Value>) = ours.partition(|row| row["phase"] == "measured");
        assert_eq!((measured.len(), others.len()), (6, warm_ups));
        assert_eq!(seconds_between(&measured[0]["due_ns"], &measured[5]["due_ns"]), span);
    }
}

#[test]
fn users_start_staggered_and_think_between_requests() {
    let scratch = with_small();
    let arguments = "w.toml --set arrival.users=2 --set arrival.stagger=200ms --set arrival.think_time=50ms";
    let rows = replayed(&scratch, arguments, EXACT);
    assert_eq!(seconds_between(&rows[0]["due_ns"], &rows[1]["due_ns"]), 0.1);
    assert!((0..4).all(|index| seconds_between(&rows[index]["end_ns"], &rows[index + 2]["due_ns"]) == 0.05));
}

#[test]
fn a_conversation_grows_and_live_history_reuses_its_answers() {
    let scratch = with_small();
    for endpoint in ["completions", "chat"] {
        for (history, reused) in [("scripted", [150, 180, 50]), ("live", [160, 190, 50])] {
            let conversation = format!("conversation={{turns=3,system=50,followup=20,history=\"{history}\"}}");
            let rows = replayed(&scratch, &format!("w.toml --set endpoint={endpoint} --set {conversation}"), EXACT);
            assert_eq!(numbers(&rows, "input_tokens"), [150, 180, 210, 150, 180, 210], "{endpoint}, {history}");
            // The last answer token is never computed, and a template's tokens after the system prompt are shared.
            for column in ["ideal_cached_tokens", "cached_tokens"] {
                let found = &numbers(&rows, column)[1..4];
                let slack = [1, 1, 4];
                assert!(
                    (0..3).all(|at| (found[at] - reused[at]).abs() <= slack[at]),
                    "{endpoint}, {history}: {found:?}"
                );
            }
        }
    }
}

#[test]
fn the_cache_must_hold_every_conversation_that_is_under_way() {
    let scratch = with_small();
    // Each second turn can reuse the 100 tokens of its first, if they outlast the first turns of nine others.
    let open = "arrival={process=\"constant\",rate=1} --set conversation.think_time=9.5s";
    for load in ["arrival.users=10", open] {
        let arguments =
            format!("inspect w.toml --json --set conversation.turns=2 --set window.requests=20 --set {load}");
        let hits =
            |size: u32| scratch.ok(&format!("{arguments} --cache-tokens {size}")).json()["lru_cached_tokens"].clone();
        assert_eq!(json!([hits(800), hits(2100)]), json!([0, 1000]), "{load}");
    }
}

#[test]
fn sub_agents_start_together_after_the_first_turn() {
    let scratch = with_small();
    let rows = replayed(&scratch, "w.toml --set conversation={turns=2,subagents=2} --set window.requests=4", EXACT);
    assert_eq!(json!([rows[1]["due_ns"], rows[2]["due_ns"]]), json!([rows[0]["end_ns"], rows[0]["end_ns"]]));
    assert_eq!(rows[3]["due_ns"], rows[2]["end_ns"]);
}

#[test]
fn users_who_cancel_hang_up_in_the_middle_of_the_answer() {
    let scratch = with_small();
    let arguments =
        "w.toml --set cancel.share=0.5 --set lengths.output=200 --set arrival.users=20 --set window.requests=20";
    let rows = replayed(&scratch, arguments, "--ttft 0s --tpot 5ms");
    let (leaving, staying): (Vec<&Value>, Vec<&Value>) =
        rows.iter().partition(|row| row["planned_cancel_tokens"].is_i64());
    assert!(staying.len() > 3 && staying.iter().all(|row| row["outcome"] == "ok" && row["output_tokens"] == 200));
    assert!(leaving.iter().filter(|row| row["outcome"] == "cancelled").count() > 3);
    assert!(leaving.iter().all(|row| row["output_tokens"].as_i64() >= row["planned_cancel_tokens"].as_i64()));
}

#[test]
fn prompts_are_cut_from_a_corpus_at_exact_lengths() {
    let scratch = with_small();
    scratch.write("book.txt", (0..500).map(|number| format!("w\"{number}é\r\n")).collect::<String>());
    let arguments = "w.toml --set endpoint=chat --set prompts.corpus=book.txt --set keep_text=true";
    let rows = replayed(&scratch, arguments, EXACT);
    assert_eq!(numbers(&rows, "input_tokens"), [100; 6]);
    let places = |row: &Value| -> Vec<u32> {
        let text = row["prompt"].as_str().unwrap();
        text.split(['"', 'é']).filter_map(|part| part.parse().ok()).collect()
    };
    for places in rows.iter().map(places) {
        assert!(places.len() > 85 && places.windows(2).all(|pair| pair[1] == (pair[0] + 1) % 500), "{places:?}");
    }
    assert!(rows.iter().map(places).collect::<BTreeSet<_>>().len() > 1);
    scratch.run("inspect w.toml --set prompts.corpus=lost.txt").exits(2).says("lost.txt");
}
