//! The timeline: what it holds, and what is visible in the real Perfetto UI after a click in the report.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::process::Command;

use regex_lite::Regex;
use serde_json::{Value, json};

use crate::harness::{Output, Scratch, Server, assert_names, column, float, int, project_path};

const LOCAL_PERFETTO: &str = "http://localhost:18109";

/// vLLM preempted these two in the example study.
const PREEMPTED: [&str; 2] = ["e1.l18.r0.3", "e1.l20.r0.3"];

fn with_example() -> Scratch {
    let scratch = Scratch::new();
    scratch.ok(&format!("report {} --out run", project_path("traces/example").display()));
    scratch
}

fn events(scratch: &Scratch, timeline: &str) -> Vec<Value> {
    serde_json::from_value(scratch.json(timeline)["traceEvents"].take()).unwrap()
}

fn matching(events: &[Value], key: &str, value: &str) -> Vec<Value> {
    events.iter().filter(|event| event[key] == value).cloned().collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn nanos(micros: &Value) -> i64 {
    (float(micros) * 1e3).round() as i64
}

/// Each slice of this name, as its request and its start.
fn pauses(events: &[Value], name: &str) -> BTreeSet<(String, i64)> {
    let pause = |slice: &Value| (text(&slice["args"]["request_id"]).to_owned(), nanos(&slice["ts"]));
    matching(events, "name", name).iter().map(pause).collect()
}

/// The events of this behaviour in `kv_exhaustion`.
fn reported(scratch: &Scratch, behaviour: &str) -> Vec<Value> {
    let levels = scratch.found("kv_exhaustion");
    levels.iter().flat_map(|level| matching(list(&level["events"]), "behaviour", behaviour)).collect()
}

fn ids_of(reported: &[Value]) -> BTreeSet<&str> {
    reported.iter().flat_map(|event| list(&event["request_ids"])).map(text).collect()
}

#[test]
fn a_quick_study_has_every_probed_call_and_batch_in_one_group_for_each_engine() {
    let scratch = with_example();
    let (events, spans) = (events(&scratch, "run/timeline.json"), scratch.table("run/spans.parquet"));

    let probed: BTreeSet<&str> = spans.iter().flat_map(|span| list(&span["request_ids"])).map(text).collect();
    let calls = events.iter().filter(|event| event["args"]["pid"].is_number());
    let with_calls: BTreeSet<&str> = calls.flat_map(|call| text(&call["args"]["requests"]).split(' ')).collect();
    assert_eq!(probed.len(), 42);
    assert_eq!(with_calls, probed);

    let sum = |tokens: &Value| list(tokens).iter().map(int).sum::<i64>();
    let size =
        |span: &Value| [list(&span["request_ids"]).len() as i64, sum(&span["tokens"]), sum(&span["prefill_tokens"])];
    let mut recorded: Vec<[i64; 3]> = matching(&spans, "mark", "batch").iter().map(size).collect();
    let batches = matching(&events, "cat", "batch");
    let size = |batch: &Value| ["requests", "tokens", "prefill_tokens"].map(|key| int(&batch["args"][key]));
    let mut drawn: Vec<[i64; 3]> = batches.iter().map(size).collect();
    recorded.sort_unstable();
    drawn.sort_unstable();
    assert_eq!(drawn, recorded);
    let largest = matching(&batches, "name", "4 requests, 625 tokens, 624 prefill");
    assert!(nanos(&largest[0]["dur"]) > 1_000_000_000, "vLLM's batch lasts as long as the model ran for it");

    let names = |kind: &str| -> Vec<String> {
        matching(&events, "name", kind).iter().map(|event| text(&event["args"]["name"]).to_owned()).collect()
    };
    assert_eq!(names("process_name"), ["llama.cpp · group", "vllm · group"]);
    let main_loops = names("thread_name").iter().filter(|name| name.contains("main loop")).count();
    assert_eq!(main_loops, 1, "llama.cpp was launched five times with probes");

    scratch.ok("report run --out again");
    assert!(scratch.read("again/timeline.json") == scratch.read("run/timeline.json"), "the bytes differ");
}

#[test]
fn cuts_preemptions_and_stalls_are_drawn_as_the_report_has_them() {
    let scratch = with_example();
    let whole = events(&scratch, "run/timeline.json");

    let preemptions = reported(&scratch, "preempted");
    assert_eq!(ids_of(&preemptions), PREEMPTED.into());
    let start = |event: &Value| (text(&event["request_ids"][0]).to_owned(), int(&event["time_ns"]));
    assert_eq!(pauses(&whole, "PREEMPTED"), preemptions.iter().map(start).collect());
    assert_eq!(pauses(&whole, "PREEMPTED (inferred)"), BTreeSet::new());
    scratch.ok(&format!("explain run {}", PREEMPTED[1]));
    let own = events(&scratch, &format!("run/timeline-{}.json", PREEMPTED[1]));
    assert_eq!(pauses(&own, "PREEMPTED"), [start(&preemptions[1])].into());

    let requests = matching(&whole, "cat", "request");
    let cut: Vec<&Value> = requests.iter().filter(|request| text(&request["name"]).starts_with("CUT ")).collect();
    let cut_ids: BTreeSet<&str> = cut.iter().map(|request| text(&request["args"]["request_id"])).collect();
    assert_eq!(cut_ids, ids_of(&reported(&scratch, "cut")));
    assert!(cut.iter().all(|request| request["args"]["outcome"] == "cut"));
    assert_eq!(matching(&whole, "name", "cut after 48 of 80 tokens").len(), 5);

    let paused = matching(&whole, "cat", "pause");
    let mut told = 0;
    for request in scratch.found("slowest") {
        let notable = float(&request["stages"]["total_ns"]) * 0.05;
        let is_told = |stall: &&Value| stall["after_events"] != 0 && float(&stall["length_ns"]) > notable;
        for stall in list(&request["stalls"]).iter().filter(is_told) {
            let is_it = |slice: &Value| {
                slice["args"]["request_id"] == request["request_id"] && nanos(&slice["dur"]) == int(&stall["length_ns"])
            };
            assert!(paused.iter().any(is_it), "{stall} of {} is not drawn", request["request_id"]);
            told += 1;
        }
    }
    assert!(told > 0);
}

#[test]
fn without_probes_a_preemption_is_drawn_as_inferred_and_only_if_the_engine_counted_one() {
    let mocks = [("preempts", "--tpot 12ms --when-full preempt"), ("queues", "--tpot 12ms --when-full queue")];
    let scratch = Scratch::new().with_mocks(&mocks);
    let lengths = "lengths = { input = 160, output = 128 }\ncache = { kv_tokens = 1024, kv_pool = \"unified\" }\n";
    scratch.write("w.toml", format!("{lengths}overload = true\narrival.users = 4\nwindow.requests = 4\n"));
    scratch.ok("run w.toml --lineup mocks.toml --out run");
    let whole = events(&scratch, "run/timeline.json");

    let (inferred, preemptions) = (pauses(&whole, "PREEMPTED (inferred)"), reported(&scratch, "preempted"));
    assert_eq!(inferred.iter().map(|(id, _)| id.as_str()).collect::<BTreeSet<_>>(), ids_of(&preemptions));
    assert!(inferred.iter().all(|(id, _)| id.starts_with("e0.")) && pauses(&whole, "PREEMPTED").is_empty());
    let first = inferred.first().unwrap();
    scratch.ok(&format!("explain run {}", first.0));
    assert!(
        pauses(&events(&scratch, &format!("run/timeline-{}.json", first.0)), "PREEMPTED (inferred)").contains(first)
    );

    let waits = matching(&whole, "name", "queue: no KV cache room (inferred)");
    assert!(!waits.is_empty());
    assert_eq!(waits.len(), ids_of(&reported(&scratch, "queued")).len());
}

#[test]
fn a_run_over_the_budget_keeps_every_request_that_its_report_names() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 0s --tpot 0s");
    let window = "overload = true\narrival.users = 32\nwindow = { warmup = '0s', requests = 23000 }\n";
    scratch.write("w.toml", format!("lengths = {{ input = 4, output = 2 }}\n{window}"));
    scratch.ok(&format!("run w.toml --engine {} --out run", mock.url));

    let requests = matching(&events(&scratch, "run/timeline.json"), "cat", "request");
    let shown: BTreeSet<&str> = requests.iter().map(|request| text(&request["args"]["request_id"])).collect();
    assert_eq!(shown.len(), 20_000);
    let report = ["report.html", "report.md", "summary.json"].map(|name| scratch.read(&format!("run/{name}"))).concat();
    let named: BTreeSet<&str> =
        Regex::new(r"e0\.l0\.r0\.\d+").unwrap().find_iter(&report).map(|id| id.as_str()).collect();
    let is_late = |id: &&&str| id.rsplit('.').next().unwrap().parse::<u32>().unwrap() > 21_000;
    assert!(named.iter().filter(is_late).count() > 3, "the report names only requests that are shown anyway");
    assert_eq!(named.difference(&shown).collect::<Vec<_>>(), [] as [&&str; 0]);

    // In a run of this size, `explain` does not analyse the pass.
    let slowest = scratch.found("slowest")[0]["request_id"].take();
    scratch.ok("explain run");
    let own = events(&scratch, &format!("run/timeline-{}.json", text(&slowest)));
    assert_eq!(matching(&own, "name", "thread_name")[0]["args"]["name"], format!("request {} · track", text(&slowest)));
}

fn open_check(server: &Server, flags: &[&str]) -> Value {
    Output::of(Command::new(project_path("scripts/open-check")).arg(&server.url).args(flags)).exits(0).json()
}

/// Perfetto's rows from the top, indented by their depth. A group has `-` if it is expanded, and `+` if not.
fn outline(view: &Value) -> Vec<String> {
    let line = |row: &Value| {
        let sign = row["expanded"].as_bool().map_or("", |is_expanded| if is_expanded { "- " } else { "+ " });
        format!("{}{sign}{}", "  ".repeat(int(&row["depth"]) as usize), text(&row["name"]))
    };
    list(&view["rows"]).iter().map(line).collect()
}

/// `request` is a row of `requests.parquet`, from a closed loop.
#[track_caller]
fn assert_shows_request(view: &Value, request: &Value) {
    let (id, start, end) = (text(&request["request_id"]), int(&request["sent_ns"]), int(&request["end_ns"]));
    let lane = format!("request {id}");
    assert_eq!(json!([view["rows"][1]["name"], view["rows"][1]["on_screen"]]), json!([lane, true]));
    assert!(list(&view["rows"]).iter().all(|row| row["expanded"] != false), "{:#?}", outline(view));
    assert_eq!(view["selected"], json!({"track": lane, "name": lane, "ts": start, "dur": end - start}));
    let (from, until) = (int(&view["window"]["start_ns"]), int(&view["window"]["end_ns"]));
    assert!(from <= start && end <= until && until - from < (end - start) * 11 / 10, "{}", view["window"]);
}

#[test]
#[ignore = "needs Chromium and Perfetto; run scripts/test"]
fn in_a_browser_the_timeline_opens_on_the_lanes_and_a_request_opens_on_itself() {
    let scratch = with_example();
    let server = scratch.serve(&format!("open run --perfetto {LOCAL_PERFETTO}"));
    let totals = "select count(*) slices, sum(dur) time, (select count(*) from counter) readings, \
        (select sum(a.ts % 1000003 + 2 * (b.ts % 1000003)) from flow join slice a on a.id = slice_out \
        join slice b on b.id = slice_in) arrows from slice";
    let preemptions =
        "select extract_arg(arg_set_id, 'debug.request_id') id from slice where name = 'PREEMPTED' order by 1";
    let row = format!("[data-request=\"{}\"]", PREEMPTED[1]);
    let found = open_check(&server, &["--click", "#timeline", "--click", &row, "--sql", totals, "--sql", preemptions]);
    let (whole, request) = (&found["clicks"][0], &found["clicks"][1]);

    let group = |engine: &str| {
        let mut rows = vec![format!("- {engine}"), "  levels".to_owned()];
        rows.extend((1..=5).map(|lane| format!("  client lane {lane}")));
        let rest = ["  + more client lanes", "  batches", "  + calls inside the engine", "  + metrics over time"];
        rows.into_iter().chain(rest.map(String::from))
    };
    assert_eq!(outline(whole), group("llama.cpp").chain(group("vllm")).collect::<Vec<_>>());
    assert_eq!(matching(list(&whole["rows"]), "name", "client lane 1")[1]["on_screen"], true, "vLLM's is too");
    let passes = scratch.table("run/passes.parquet");
    let times = |column: &'static str| passes.iter().map(move |pass| int(&pass[column]));
    assert_eq!(whole["window"], json!({"start_ns": times("start_ns").min(), "end_ns": times("end_ns").max()}));
    assert_eq!(column(list(&whole["sql"][1]), "id"), json!(PREEMPTED));

    assert_shows_request(request, &matching(&scratch.requests("vllm"), "request_id", PREEMPTED[1])[0]);
    let expected = [
        "- vllm",
        "  request e1.l20.r0.3",
        "  batches",
        "  client lane 1",
        "  client lane 2",
        "  client lane 3",
        "  levels",
        "  - calls inside the engine",
        "    API server: event loop",
    ];
    assert_eq!(outline(request)[..expected.len()], expected);
    assert_eq!(column(list(&request["sql"][1]), "id"), json!([PREEMPTED[1]]));
    assert_eq!(list(&request["said"]).last().unwrap(), "", "the page still says that it waits");

    // The two formats are written by different code, and must give Perfetto the same.
    scratch.ok(&format!("explain run {}", PREEMPTED[1]));
    let file = scratch.perfetto(&format!("run/timeline-{}.json", PREEMPTED[1]), &[totals]);
    assert_eq!(file[0][0], request["sql"][0][0]);
    assert!(file[0][0]["arrows"].is_number());
}

#[test]
#[ignore = "needs Chromium and Perfetto; run scripts/test"]
fn in_a_browser_an_engines_name_stays_text() {
    let name = "a'); \"(.*[+&ts=1#%<u>";
    let scratch = Scratch::new().with_workload().with_mocks(&[(name, "--tpot 5ms")]);
    scratch.ok("run w.toml --lineup mocks.toml --out run");
    let server = scratch.serve(&format!("open run --perfetto {LOCAL_PERFETTO}"));
    let slowest = scratch.found("slowest")[0]["request_id"].take();
    let button = format!("button[data-request={slowest}]");
    let view = open_check(&server, &["--click", &button])["clicks"][0].take();
    assert_eq!(outline(&view)[0], format!("- {name} (simulated)"));
    assert_shows_request(&view, &matching(&scratch.requests(name), "request_id", text(&slowest))[0]);
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn in_a_browser_a_perfetto_that_is_down_is_named_and_a_closed_tab_is_no_error() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--tpot 1ms");
    scratch.replay(&mock.url, "").exits(0);
    let abandon = |perfetto: &str| {
        let server = scratch.serve(&format!("open run --perfetto {perfetto}"));
        open_check(&server, &["--abandon", "#timeline"])["abandoned"].take()
    };

    // It holds the port, so that no other test's server gets it, and drops every connection.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let down = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    assert_names(&abandon(&down)["left"], &["cannot be reached", &down, "--perfetto"]);

    // The mock serves a page that never answers, like a Perfetto that is still loading.
    let closed = abandon(&mock.url);
    assert_names(&closed["said"], &["Opening", "Still waiting", "--perfetto"]);
    assert_eq!(closed["left"], "");
}
