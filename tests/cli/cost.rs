//! Energy and cost per token, from a price and from stand-ins for NVML and RAPL.

use serde_json::json;

use crate::harness::{Scratch, assert_same_figure, float};

#[test]
fn a_price_gives_the_cost_at_each_level_and_at_the_slo_in_every_output() {
    let scratch = Scratch::new().with_workload();
    let engines = "[{ kind = 'mock', name = 'a' }, { kind = 'mock', name = 'b', price_per_hour = 7.2 }]";
    scratch.write("l.toml", format!("price_per_hour = 3.6\nengine = {engines}"));
    let screen = scratch.ok("run w.toml --lineup l.toml --out run --concurrency 1,2 --set slo.ttft=1m");
    let (costs, results) = (scratch.found("cost"), scratch.found("results"));
    assert_eq!(costs.len(), 4);
    for ((cost, result), per_second) in costs.iter().zip(&results).zip([0.001, 0.002].into_iter().cycle()) {
        let tokens_per_s = float(&result["output_tokens_per_s"]["value"]);
        assert_same_figure(&cost["cost_per_million_output_tokens"], 1e6 * per_second / tokens_per_s);
        assert_eq!(json!([cost["joules_per_output_token"], cost["shares_machine"]]), json!([null, true]));
    }
    let goodput = float(&scratch.found("capacity")[0]["goodput_tokens_per_s"]);
    assert_same_figure(&scratch.found("cost_at_slo")[0]["cost_per_million_good_tokens"], 1000.0 / goodput);
    screen.shows(&scratch.answer("cost")["sentences"][0]).says("Cost/M");
    let report = scratch.read("run/report.md");
    assert!(["Cost/M output", "price_per_hour = 3.6", "price_per_hour = 7.2"].iter().all(|text| report.contains(text)));
}

#[test]
fn a_price_that_is_no_positive_number_is_refused_at_its_line() {
    let scratch = Scratch::new().with_workload();
    for price in ["0", "-1", "nan", "inf", "'$2'"] {
        scratch.write("l.toml", format!("price_per_hour = {price}\n[[engine]]\nkind = 'mock'"));
        scratch.run("run w.toml --lineup l.toml").exits(2).says("l.toml:1");
        scratch.write("l.toml", format!("[[engine]]\nkind = 'mock'\nprice_per_hour = {price}"));
        scratch.run("run w.toml --lineup l.toml").exits(2).says("l.toml:3");
    }
}

#[cfg(target_os = "linux")]
const TWO_SECONDS: &str = "--out run --duration 2s --num-prompts 100000 --set scrape_interval=100ms";

#[test]
#[cfg(target_os = "linux")]
fn each_engine_has_the_energy_of_its_own_gpu() {
    let scratch = crate::gpus::machine("", ["env.CUDA_VISIBLE_DEVICES = 0", "env.CUDA_VISIBLE_DEVICES = 1"]);
    crate::gpus::run(&scratch, &format!("run w.toml --lineup l.toml {TWO_SECONDS}")).exits(0).says("J/token");
    let costs = scratch.found("cost");
    for (cost, result) in costs.iter().zip(scratch.found("results")) {
        assert_eq!(cost["power"]["source"], "gpus");
        let tokens_per_s = float(&result["output_tokens_per_s"]["value"]);
        assert_same_figure(&cost["joules_per_output_token"], float(&cost["power"]["watts"]) / tokens_per_s);
    }
    // The stand-in's GPUs draw 100 W and 300 W.
    let watts = [0, 1].map(|engine| float(&costs[engine]["power"]["watts"]));
    assert!(watts[0] > 50.0 && watts[1] > 2.0 * watts[0], "{watts:?}");
}

/// Counts 50 J a second in a folder like /sys/class/powercap, until `is_done`.
#[cfg(target_os = "linux")]
fn count_energy(scratch: &Scratch, is_done: impl Fn() -> bool) {
    let started = std::time::Instant::now();
    while !is_done() {
        scratch.write("count", (started.elapsed().as_micros() * 50).to_string());
        std::fs::rename(scratch.path("count"), scratch.path("intel-rapl:0/energy_uj")).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
#[cfg(target_os = "linux")]
fn llama_cpp_on_cpus_has_the_packages_energy_only_while_it_is_alone() {
    use crate::harness::Output;
    use crate::installed;

    let scratch = Scratch::new().with_workload();
    std::fs::create_dir(scratch.path("intel-rapl:0")).unwrap();
    for (file, text) in [("name", "package-0"), ("max_energy_range_uj", "262143328850"), ("energy_uj", "0")] {
        scratch.write(&format!("intel-rapl:0/{file}"), text);
    }
    let mut second = installed::entry("llama.cpp");
    second.insert("name".into(), "second".into());
    installed::write_lineup(&scratch, vec![installed::entry("llama.cpp"), second]);
    let cost_in = |mode: &str| {
        let _ = std::fs::remove_dir_all(scratch.path("run"));
        let mut command = scratch.command(&format!("run w.toml --lineup lineup.toml --mode {mode} {TWO_SECONDS}"));
        command.env("ABREAST_POWERCAP", scratch.path(""));
        let run = std::thread::spawn(move || Output::of(&mut command));
        count_energy(&scratch, || run.is_finished());
        run.join().unwrap().exits(0);
        scratch.found("cost").remove(0)
    };
    let alone = cost_in("alternate");
    assert!(alone["power"]["source"] == "cpu_packages" && float(&alone["power"]["watts"]) > 25.0, "{alone}");
    assert_eq!(cost_in("together")["no_energy"], "shared_device");
}
