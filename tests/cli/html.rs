//! The report as a page and as exports, and `abreast open`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::symlink;
use std::process::Stdio;

use serde_json::json;

use crate::harness::{Scratch, Server, assert_names};
use crate::scripted::Scripted;

/// Unescaped, it would be markup in HTML, Markdown and a spreadsheet. A report has no `<u>` or `<img>` of its own.
const MARKUP: &str = "=1+1;@x </title></style></script><u>x</u><img src=x onerror=alert(1)>\"'|[a](b)\n# h\u{1b}[2J";

const WORKLOAD: &str = "
lengths = { input = 64, output = 8 }
prefix = { ratio = 0.5, groups = 1 }
arrival = { process = 'closed', users = [1, 4] }
window = { warmup = '0s', requests = 8, repeats = 2 }";

/// Runs on a mock for each set of flags, named a, b and so on, into `run`.
fn run_on(scratch: &Scratch, mocks: &[&str], flags: &str) {
    scratch.write("small.toml", WORKLOAD);
    let servers: Vec<Server> = mocks.iter().map(|flags| scratch.mock(flags)).collect();
    let engines: String =
        servers.iter().zip('a'..).map(|(mock, name)| format!(" --engine {name}={}", mock.url)).collect();
    scratch.ok(&format!("run small.toml --out run {flags}{engines}"));
}

/// Puts markup wherever a server or a user chooses the words, as in a folder from a stranger.
fn plant_markup(scratch: &Scratch) {
    let mut manifest = scratch.json("run/manifest.json");
    let places =
        ["/title", "/command/1", "/hardware/cpu", "/levels/0/label", "/levels/1/label", "/levels/1/experiment"];
    for place in places.into_iter().chain(["/engines/0/model"]) {
        *manifest.pointer_mut(place).unwrap_or_else(|| panic!("{place}")) = json!(MARKUP);
    }
    manifest["engines"][0]["facts"]["version"] = json!(MARKUP);
    manifest["engines"][0]["died"] = json!(MARKUP);
    scratch.write("run/manifest.json", manifest.to_string());
    scratch.ok("report run");
}

fn csv_rows(scratch: &Scratch) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_path(scratch.path("run/results.csv")).unwrap().deserialize().map(Result::unwrap).collect()
}

/// Every file and link under a folder, with its content.
fn contents(folder: &std::path::Path) -> BTreeMap<std::path::PathBuf, Vec<u8>> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let of = |path: std::path::PathBuf| {
        if path.is_dir() { contents(&path) } else { [(path.clone(), std::fs::read(path).unwrap())].into() }
    };
    paths.flat_map(of).collect()
}

/// The status and the body. The path goes out as it is written, which an HTTP library would not allow.
fn fetch(server: &Server, line: &str, host: &str) -> (u16, String) {
    let address = server.url.trim_start_matches("http://").trim_end_matches('/');
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    write!(stream, "{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[test]
fn the_exports_hold_the_figures_of_the_summary() {
    let scratch = Scratch::new();
    run_on(&scratch, &["--tpot 2ms", "--tpot 2ms --fault http-error:4 --hide cached"], "");
    let (rows, summary) = (csv_rows(&scratch), scratch.json("run/summary.json"));
    let cells = |column: &str| rows.iter().map(|row| row[column].as_str()).collect::<Vec<_>>();
    assert_eq!(
        [cells("engine"), cells("users"), cells("failed")],
        [["a", "b", "a", "b"], ["1", "1", "4", "4"], ["0", "4", "0", "4"]]
    );
    assert_eq!(cells("goodput_requests_per_s"), [""; 4], "unknown is empty, and not 0");
    for (row, result) in rows.iter().zip(summary["results"].as_array().unwrap()) {
        assert_eq!(row["output_tokens_per_s_high"].parse().ok(), result["output_tokens_per_s"]["interval"][1].as_f64());
        assert_eq!(row["ttft_ms_p90"].parse().ok(), result["ttft_ms"]["p90"]["value"].as_f64());
    }
    let chart = scratch.read("run/charts/throughput.svg");
    let hover = chart.split("<title>b, 4 users\n").nth(1).unwrap().split('<').next().unwrap();
    let shown: f64 = hover.split(' ').next().unwrap().replace(',', "").parse().unwrap();
    assert!((shown / rows[3]["output_tokens_per_s"].parse::<f64>().unwrap() - 1.0).abs() < 0.01, "{hover}");
    assert!(hover.contains("2 repeats") && hover.contains("4 requests") && chart.contains("simulated"), "{hover}");

    let (markdown, page) = (scratch.read("run/report.md"), scratch.read("run/report.html"));
    let opening = page.split("<section").next().unwrap();
    let answers = summary["answers"].as_array().unwrap();
    assert!(answers.iter().any(|answer| answer["question"] == "choice"));
    for said in answers
        .iter()
        .flat_map(|answer| ["sentences", "caveats"].map(|kind| answer[kind].as_array().unwrap()))
        .flatten()
    {
        assert!(opening.contains(said.as_str().unwrap()), "the page does not open with {said}");
    }
    let linked: Vec<&str> = markdown.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).collect();
    assert!(linked.iter().all(|file| scratch.path("run").join(file).is_file()), "{linked:?}");
    assert_eq!(linked.len(), contents(&scratch.path("run/charts")).len());
}

#[test]
fn markup_stays_text_in_every_export() {
    let scratch = Scratch::new();
    let failing = Scripted::start(|asked, peer| match asked.index() {
        Some(2) => peer.whole(500, json!({"error": {"message": format!("<u>error</u> {MARKUP}")}})),
        _ => Ok(()),
    });
    run_on(&scratch, &["--tpot 1ms"], &format!("--engine '<u>name={}'", failing.url));
    plant_markup(&scratch);
    let mut files = contents(&scratch.path("run/charts"));
    files.extend(["run/report.html", "run/report.md"].map(|name| (name.into(), scratch.read(name).into())));
    for (name, content) in files {
        let content = String::from_utf8(content).unwrap();
        // The command stands in an indented block, where Markdown reads nothing.
        let content: String = content.lines().filter(|line| !line.starts_with("    ")).collect();
        assert!(["<u>", "<img", "\u{1b}"].iter().all(|markup| !content.contains(markup)), "{}", name.display());
    }
    for text in ["x", "error", "name"] {
        assert!(scratch.read("run/report.html").contains(&format!("&lt;u&gt;{text}")), "{text}");
    }
    let markdown = scratch.read("run/report.md");
    assert!(markdown.contains(r"\|\[a\](b)") && !markdown.contains("\n# h"), "{markdown}");
    assert!(csv_rows(&scratch)[0]["model"].starts_with("'=1+1;'@x </title>"));
}

#[test]
fn links_in_an_untrusted_folder_are_replaced_and_not_followed() {
    let scratch = Scratch::new();
    run_on(&scratch, &["--tpot 1ms"], "");
    std::fs::create_dir(scratch.path("mine")).unwrap();
    scratch.write("mine/throughput.svg", "mine");
    std::fs::remove_dir_all(scratch.path("run/charts")).unwrap();
    symlink("../mine", scratch.path("run/charts")).unwrap();
    for name in ["run/report.html", "run/report.md", "run/results.csv"] {
        std::fs::remove_file(scratch.path(name)).unwrap();
        symlink("../mine/throughput.svg", scratch.path(name)).unwrap();
    }
    scratch.ok("report run");
    assert_eq!(contents(&scratch.path("mine")).into_values().collect::<Vec<_>>(), [b"mine"]);
    assert!(scratch.read("run/charts/throughput.svg").starts_with("<svg"));
}

#[test]
fn a_million_tokens_on_six_engines_stay_under_two_megabytes() {
    let scratch = Scratch::new();
    let mock = "--ttft 1ms --tpot 0s --tokens-per-event 500";
    let sizes =
        "--set lengths.output=1000 --set arrival.users=[1,2,4,8] --set window.requests=90 --set window.repeats=1";
    run_on(&scratch, &[mock; 6], sizes);
    let tokens: u64 =
        scratch.table("run/requests.parquet").iter().filter_map(|row| row["output_tokens"].as_u64()).sum();
    let bytes = scratch.read("run/report.html").len();
    assert!(tokens > 1_000_000 && bytes < 2_000_000, "{bytes} bytes for {tokens} tokens");
}

#[test]
fn open_serves_its_own_page_and_timelines_and_no_file() {
    let scratch = Scratch::new();
    run_on(&scratch, &["--tpot 1ms"], "");
    scratch.write("secret.txt", "secret");
    scratch.write("run/report.html", "<script>planted()</script>");
    symlink("../secret.txt", scratch.path("run/link.txt")).unwrap();
    let before = contents(&scratch.path("run"));
    let server = scratch.serve("open run");
    let get = |path: &str| fetch(&server, &format!("GET {path}"), "localhost:9999");

    for (status, page) in ["/", "/report.html"].map(get) {
        assert!(
            status == 200 && page.contains("data-perfetto=\"https://ui.perfetto.dev/\"") && !page.contains("planted")
        );
    }
    assert_eq!(get("/timeline.json"), (200, scratch.read("run/timeline.json")));
    let requests = scratch.table("run/requests.parquet");
    let [first, last] = [&requests[0], requests.last().unwrap()].map(|row| row["request_id"].as_str().unwrap());
    let (_, timeline) = get(&format!("/timeline.json?request={first}"));
    assert!(timeline.contains(first) && !timeline.contains(last));

    for path in
        ["/../secret.txt", "/%2e%2e/secret.txt", "/link.txt", "/manifest.json", "/timeline.json?request=../secret.txt"]
    {
        assert_eq!(get(path).0, 404, "{path}");
    }
    assert_eq!(fetch(&server, "GET /", "localhost.example").0, 403);
    assert_eq!(fetch(&server, "PUT /report.html", "127.0.0.1").0, 405);
    assert!(contents(&scratch.path("run")) == before, "open wrote into the run");
}

#[test]
fn over_ssh_open_says_what_to_forward() {
    let scratch = Scratch::new();
    run_on(&scratch, &["--tpot 1ms"], "");
    let mut command = scratch.command("open run");
    command.envs([("SSH_CONNECTION", "192.0.2.1 50000 192.0.2.7 2222"), ("USER", "ada")]).stdout(Stdio::piped());
    let mut server = Server { child: command.spawn().unwrap(), url: String::new() };
    let lines: Vec<String> =
        BufReader::new(server.child.stdout.as_mut().unwrap()).lines().take(3).map(Result::unwrap).collect();
    let port = lines[0].split([':', '/']).nth(4).unwrap();
    assert_eq!(lines[2].trim(), format!("ssh -N -L {port}:127.0.0.1:{port} -p 2222 ada@192.0.2.7"));
    scratch.run(&format!("open run --port {port}")).exits(2).says("--port");
}

#[test]
fn open_refuses_a_missing_run_and_a_perfetto_address_that_is_not_http() {
    let scratch = Scratch::new();
    scratch.run("open nowhere").exits(2).says("nowhere");
    scratch.run("open nowhere --perfetto javascript:alert(1)").exits(2).says("http://");
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn in_a_browser_six_engines_fit_and_markup_stays_text() {
    let scratch = Scratch::new();
    let mocks = [
        "--tpot 1ms",
        "--slots 1",
        "--fault truncate:3",
        "--hide metrics,usage",
        "--no-prefix-cache",
        "--kv-tokens 200",
    ];
    run_on(&scratch, &mocks, "");
    plant_markup(&scratch);
    let found = scratch.browse("run/report.html", &[]);
    assert!(found["text"].as_str().unwrap().contains("<u>x</u><img src=x onerror=alert(1)>"));
    assert!(found["elements"].as_array().unwrap().iter().all(|element| element != "u" && element != "img"));
    assert_names(&found["tip"], &["tokens/s", "95%"]);
}
