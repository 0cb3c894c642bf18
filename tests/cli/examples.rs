//! The documentation's commands run, with mocks in place of their engines, and its links lead somewhere.

use std::path::PathBuf;

use crate::harness::{Scratch, project_path};

const RECORDING: &str = "{\"timestamp\": 0, \"input_length\": 40, \"output_length\": 3, \"hash_ids\": [1]}\n\
    {\"timestamp\": 100, \"input_length\": 50, \"output_length\": 3, \"hash_ids\": [1]}\n";

const TIMED_HEADER: &str = "arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n";

const SHORT: &str = " --set window={warmup=0,requests=2,repeats=1} --set lengths.output=3 --set slo.search=false";

fn pages() -> Vec<(PathBuf, String)> {
    let folders =
        ["docs", "analysis", "workloads", "lineups"].map(|folder| std::fs::read_dir(project_path(folder)).unwrap());
    let files = folders.into_iter().flatten().map(|file| file.unwrap().path()).filter(|path| path.is_file());
    files
        .chain([project_path("README.md")])
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

/// Each command that stands on a line of its own, without its comment and its redirection.
fn commands(page: &str) -> Vec<String> {
    let (mut is_fenced, mut found) = (false, Vec::new());
    for line in page.replace("\\\n", " ").lines() {
        is_fenced ^= line.starts_with("```");
        let is_code = is_fenced || line.starts_with("    ") || line.starts_with("#   ");
        let command = line.trim_start_matches(['#', '$', ' ']).strip_prefix("abreast ").filter(|_| is_code);
        found.extend(command.and_then(|command| command.split(['#', '>']).next()).map(str::to_owned));
    }
    found
}

/// The same command against `url` and `mocks.toml`, and short. One that would never end, or wait for another,
/// is only parsed.
fn shortened(command: &str, url: &str) -> String {
    let mut words: Vec<String> =
        command.split_whitespace().filter(|word| !word.starts_with('[')).map(str::to_owned).collect();
    for place in 1..words.len() {
        words[place] = match (words[place - 1].as_str(), words[place].as_str()) {
            ("--engine", engine) => {
                format!("{}={url}", engine.split_once('=').map_or(format!("e{place}"), |(name, _)| name.into()))
            }
            ("--concurrency", _) => "1".into(),
            ("--rate", _) => "50".into(),
            ("--lineup", _) => "mocks.toml".into(),
            ("--duration", _) => "1s".into(),
            ("--start", _) => "2100-01-01T00:00:00Z".into(),
            ("predict", "log.csv") => "timed.csv".into(),
            (_, "monday.jsonl") if words[0] == "predict" => "recording.jsonl".into(),
            ("run", _) if command.contains("recording.breaks") => "agent.jsonl".into(),
            ("run" | "inspect", recording) if recording.contains('.') => "recording.jsonl".into(),
            (_, word) => word.into(),
        };
    }
    let line = words.join(" ");
    match words[0].as_str() {
        _ if ["--shard", "--resume", "merged"].iter().any(|word| line.contains(word)) => line + " --help",
        "mock" | "open" | "record" | "watch" | "doctor" | "tune" => line + " --help",
        "probe" => "probe --help".into(),
        "predict" if line.contains(".jsonl") => line + " --kind vllm",
        "predict" if line.contains(".csv") => line + " --ask nothing",
        "predict" => line + SHORT + " --kind vllm",
        // On a busy machine an answer's tokens may come in one read, and a fit needs enough times.
        "run" if words[1] == "profile" => line + SHORT + " --set window.requests=6 --set arrival={users=1}",
        "run" if words[1].ends_with(".jsonl") => line,
        "run" if line.contains("arrival.rate") || line.contains("--rate") => line + SHORT,
        "run" => line + SHORT + " --set arrival={users=1,stagger=0,think_time=0}",
        "study" => line + " --only greedy --set greedy.lengths.output=3",
        _ => line,
    }
}

fn log_with_a_cache_break() -> String {
    let line = |turn: usize| {
        let mut messages = vec![("system", format!("Turn {turn}")), ("user", "why ".repeat(50))];
        messages.extend([("assistant", "so".into()), ("user", "and".into())].into_iter().take(2 * turn));
        let messages: Vec<_> =
            messages.iter().map(|(role, text)| serde_json::json!({"role": role, "content": text})).collect();
        format!("{}\n", serde_json::json!({"timestamp": 1_800_000_000, "messages": messages, "max_tokens": 2}))
    };
    line(0) + &line(1)
}

#[test]
fn every_command_runs() {
    let mut count = 0;
    for (path, page) in pages() {
        let scratch = Scratch::new().with_mocks(&[("a", "--ttft 1ms --tpot 1ms"), ("b", "--ttft 1ms --tpot 1ms")]);
        let mock = scratch.mock("--ttft 1ms --tpot 1ms");
        scratch.write("recording.jsonl", RECORDING);
        scratch.write("agent.jsonl", log_with_a_cache_break());
        let timed = (0..10).map(|second| format!("{second},40,3,{second}.1,{second}.2\n"));
        scratch.write("timed.csv", timed.fold(TIMED_HEADER.to_owned(), |all, row| all + &row));
        if page.contains("traces/RUN") {
            scratch.ok(&shortened("run chat --lineup any --out traces/RUN", &mock.url));
        }
        for line in commands(&page).iter().map(|command| shortened(command, &mock.url)) {
            let output = scratch.run(&line);
            let is_gate = ["capacity", "compare", "slo."].iter().any(|word| line.contains(word));
            assert!(output.code == 0 || (output.code == 1 && is_gate), "{}: {line}\n{}", path.display(), output.stderr);
            count += 1;
        }
    }
    assert!(count > 40, "only {count} commands were found");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.starts_with("http")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let linked = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let slug = |line: &str| {
                let kept = line
                    .trim_start_matches(['#', ' '])
                    .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
                line.starts_with('#') && kept.to_lowercase().replace(' ', "-") == heading
            };
            let has_heading = || heading.is_empty() || std::fs::read_to_string(&linked).unwrap().lines().any(slug);
            assert!(linked.exists() && has_heading(), "{} links to {target}", path.display());
        }
    }
}
