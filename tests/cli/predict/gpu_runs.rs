//! Public timings of vLLM on GPUs, in `gpu-runs` beside the folder that ABREAST_TEST_RECORDINGS names.

use std::path::Path;

use crate::harness::{Scratch, float};
use crate::installed;

enum Third {
    OfItsTime,
    OfItsRequests,
}

/// In the mean TTFT and the mean TPOT of the whole run.
fn errors(name: &str, settings: &str, third: Third) -> [f64; 2] {
    let folder = Path::new(&installed::variable("ABREAST_TEST_RECORDINGS")).with_file_name("gpu-runs");
    let text = std::fs::read_to_string(folder.join(name).with_extension("csv")).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let numbers = |line: &str| line.split(',').map(|cell| cell.trim().parse().unwrap()).collect::<Vec<f64>>();
    let rows: Vec<Vec<f64>> = rows.lines().map(numbers).collect();
    let cut = rows.iter().map(|row| row[4]).fold(0.0, f64::max) / 3.0;
    let line = |(number, row): (usize, &Vec<f64>)| {
        let known = |time: f64| match third {
            Third::OfItsTime if time <= cut => time.to_string(),
            Third::OfItsRequests if number < rows.len() / 3 => time.to_string(),
            _ => String::new(),
        };
        format!("{},{},{},{},{}\n", row[0], row[1], row[2], known(row[3]), known(row[4]))
    };
    let scratch = Scratch::new();
    scratch.write("third.csv", format!("{header}\n{}", rows.iter().enumerate().map(line).collect::<String>()));
    scratch.ok(&format!("predict third.csv --kind vllm --was {settings} --ask nothing --out run"));
    let mean_ms = |of: fn(&Vec<f64>) -> f64| 1e3 * rows.iter().map(of).sum::<f64>() / rows.len() as f64;
    let truths =
        [("ttft_ms", mean_ms(|row| row[3] - row[0])), ("tpot_ms", mean_ms(|row| (row[4] - row[3]) / (row[2] - 1.0)))];
    truths.map(|(figure, truth)| float(&scratch.found("results")[0][figure]["mean"]) / truth - 1.0)
}

#[test]
#[ignore = "needs the public GPU runs; set ABREAST_TEST_RECORDINGS and run scripts/test"]
fn the_first_third_of_a_run_predicts_all_of_it() {
    let cases = [
        ("rtx4090-llama8b", "slots=256 --was kv_tokens=41392", Third::OfItsTime),
        ("pro6000-llama8b", "slots=128", Third::OfItsTime),
        ("pro6000-qwen32b", "slots=128", Third::OfItsTime),
        // None of these requests waited for a slot, so their TTFTs are mostly noise.
        ("pro6000-llama8b", "slots=128", Third::OfItsRequests),
    ];
    for (name, settings, third) in cases {
        let errors = errors(name, settings, third);
        assert!(errors.iter().all(|error| error.abs() < 0.03), "{name}: {errors:?}");
    }
    // These limits are LLMServingSim's own errors.
    let [ttft, tpot] = errors("pro6000-qwen30b-moe", "slots=256 --was batch_tokens=4096", Third::OfItsRequests);
    assert!(ttft.abs() < 0.136 && tpot.abs() < 0.017, "{ttft} {tpot}");
}
