//! The report as a newcomer reads and uses it, on the stored study of two real engines and on mocks.

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names, int, project_path};

/// Makes the report of the example study in `run`.
pub fn example() -> Scratch {
    let scratch = Scratch::new();
    scratch.ok(&format!("report '{}' --out run", project_path("traces/example").display()));
    scratch
}

/// The text of a page's body, in lower case and without its script.
fn words_of(page: &str) -> String {
    let body = page.split_once("<main>").unwrap().1.split("</main>").next().unwrap();
    let marked = body.replace("<dt>", "[term]").replace("</dt>", ":").replace("<dl class=\"terms\">", "[terms]");
    let marked =
        ["</p>", "</h2>", "</table>", "</svg>", "</dl>"].iter().fold(marked, |text, end| text.replace(end, " "));
    marked
        .split('<')
        .map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text))
        .collect::<String>()
        .to_lowercase()
}

fn section<'a>(markdown: &'a str, title: &str) -> &'a str {
    markdown.split("\n## ").find(|section| section.starts_with(title)).unwrap_or_else(|| panic!("no section {title}"))
}

fn assert_terms_are_explained_at_their_first_use(scratch: &Scratch) {
    let page = words_of(&scratch.read("run/report.html"));
    let markdown = scratch.read("run/report.md").to_lowercase();
    let terms = [
        ("ttft", "ttft"),
        ("tpot", "tpot"),
        ("itl,", "itl"),
        ("knee", "knee"),
        ("split pool", "split pool"),
        ("unified pool", "unified pool"),
        ("ideal", "ideal"),
        ("attainable", "attainable"),
        ("at depth", "depth"),
        ("× (", "brackets after a ratio"),
        ("preempt", "preemption"),
        ("slot", "slot"),
        ("still being computed", "still being computed"),
        ("p50", "p50, p90, p99"),
    ];
    for (used, name) in terms {
        // From the first use to the meaning, no other list of meanings begins.
        let explained = page.find(&format!("[term]{name}:")).unwrap_or_else(|| panic!("{name} is not explained"));
        let between = &page[page.find(used).unwrap().min(explained)..explained];
        assert!(between.matches("[terms]").count() <= 1, "{name} is explained late: {between}");

        let explained =
            markdown.find(&format!("> - *{name}:*")).unwrap_or_else(|| panic!("{name} is not in report.md"));
        let between = &markdown[markdown.find(used).unwrap().min(explained)..explained];
        assert!(between.matches("\n\n> - ").count() <= 1 && !between.contains("\n## "), "{name}: {between}");
    }
    assert_eq!(page.matches("[term]knee:").count(), 1);
    assert!(!page.contains("[term]slo:"), "the study has no SLO");
}

fn assert_only_the_engine_with_a_choice_of_pool_has_its_names(scratch: &Scratch) {
    let chart = |name: &str| scratch.read(&format!("run/charts/{name}.svg"));
    assert!(chart("kv-18-0").contains("split pool") && chart("kv-20-0").contains("unified pool"));
    let [first, second] = ["kv-18-1", "kv-20-1"].map(chart);
    assert!(!first.contains("pool") && !second.contains("pool"));
    let title = |chart: &str| chart.split("</title>").next().unwrap().split("<title>").last().unwrap().to_owned();
    assert_ne!(title(&first), title(&second));
    assert!(!section(&scratch.read("run/report.md"), "Why were the slowest").contains("pool"));
}

fn assert_a_failure_has_the_engines_error(scratch: &Scratch) {
    let failed = scratch.requests("llama.cpp").into_iter().find(|row| row["error"].is_string()).unwrap();
    let error = failed["error"].as_str().unwrap().trim_end_matches('.');
    let chart = scratch.read("run/charts/kv-20-0.svg");
    let tip = chart.split(&format!("<title>{}\n", failed["request_id"].as_str().unwrap())).nth(1).unwrap();
    assert!(tip.split("</title>").next().unwrap().contains(error), "{error}");
    assert_names(&scratch.answer("exhaustion")["sentences"], &[error]);
}

fn assert_like_requests_are_told_once(scratch: &Scratch) {
    let markdown = scratch.read("run/report.md");
    let told = section(&markdown, "Why were the slowest");
    // llama.cpp's three ran in one batch. Two of vLLM's were preempted, and the third was not.
    assert_eq!([told.matches("- **llama.cpp").count(), told.matches("- **vllm").count()], [1, 2], "{told}");
    for slow in scratch.found("slowest") {
        assert!(told.contains(slow["request_id"].as_str().unwrap()));
    }
}

#[test]
fn the_example_study_reads_without_the_docs() {
    let scratch = example();
    assert_terms_are_explained_at_their_first_use(&scratch);
    assert_only_the_engine_with_a_choice_of_pool_has_its_names(&scratch);
    assert_a_failure_has_the_engines_error(&scratch);
    assert_like_requests_are_told_once(&scratch);

    let reuse = scratch.read("run/charts/reuse.svg");
    assert!(reuse.contains(">75% reused</text>") && !reuse.contains("75 of 75"));
    let markdown = scratch.read("run/report.md");
    // 16 users of vLLM at 6.81 tokens/s each, against a total of 79.
    assert_names(&json!(section(&markdown, "How far does")), &["16 × 6.81 is about 109", "total is 79"]);
    let paths = json!(section(&markdown, "Where does a request cross"));
    assert_names(&paths, &["none at scaling, greedy, reuse and depth", "accept4, recv and send"]);
    assert!(!markdown.contains(".cache") && !markdown.contains("/tmp"), "{markdown}");
}

#[test]
fn the_page_says_what_was_not_probed() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "--tpot 1ms")]);
    scratch.ok("run w.toml --lineup mocks.toml --out plain");
    assert_names(&json!(section(&scratch.read("plain/report.md"), "Why were")), &["Nothing was probed", "--probe"]);
    scratch.ok("run w.toml --lineup mocks.toml --out run --probe");
    let reason = &scratch.json("run/manifest.json")["engines"][0]["probes"]["notes"][0];
    assert_names(
        &json!(scratch.read("run/report.html").split_once("What was not probed").unwrap().1),
        &[reason.as_str().unwrap()],
    );
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn in_a_browser_the_keyboard_and_a_finger_reach_everything() {
    let scratch = Scratch::new();
    let server = scratch
        .serve(&format!("open '{}' --perfetto http://localhost:18109", project_path("traces/example").display()));
    let found = scratch.browse(&server.url, &["--input"]);

    let keyboard = &found["keyboard"];
    assert_eq!((&keyboard["missed"], &keyboard["withoutOutline"]), (&json!([]), &json!(0)));
    assert!(int(&keyboard["charts"]) > 20 && keyboard["charts"] == keyboard["chartsWithTip"], "{keyboard}");
    assert!(int(&keyboard["stops"]) < 120, "{keyboard}");
    let waterfall = &keyboard["waterfall"];
    let first_line = |tip: &Value| tip.as_str().unwrap().lines().next().unwrap().to_owned();
    let mut reached: Vec<String> = waterfall["tips"].as_array().unwrap().iter().map(first_line).collect();
    assert_eq!((&waterfall["opened"], &waterfall["tipAfterEscape"]), (&json!([reached.last()]), &Value::Null));
    let first_row = reached[0].clone();
    reached.sort();
    assert_eq!(reached, Vec::from_iter((0..5).map(|index| format!("e0.l18.r0.{index}"))));

    let link = keyboard["source"].as_str().unwrap();
    assert!(link.starts_with("https://github.com/ggml-org/llama.cpp/") && link.contains(".cpp#L"), "{link}");

    let tapped = &found["touch"]["waterfall"];
    assert_eq!(first_line(&tapped["tip"]), first_row);
    assert_eq!((&tapped["openedByRow"], &tapped["openedByButton"]), (&json!([]), &json!([first_row])));
    assert_eq!(tapped["openedBySecondTap"], json!([first_row, first_row]));
    let scrolled = found["touch"]["scrolled"].as_array().unwrap();
    let names = |label: &str| &scrolled.iter().find(|wide| wide["label"] == label).unwrap()["names"];
    assert_eq!(names("Speed in scaling"), &json!(["1 user", "llama.cpp"]));
    assert_eq!(names("Through llama.cpp"), &json!(["accept4"]));
    assert!(scrolled.iter().all(|wide| wide["names"] != json!([])), "{scrolled:?}");
}
