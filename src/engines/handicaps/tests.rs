//! The built-in engine files on machines that the tests do not have: GPUs, Arm and remote hosts.

use serde_json::json;

use super::observation::without_folders;
use super::*;

const X86: &str = "sse2 avx2 avx512f";
const CUDA: &[&str] = &["/usr/lib/libcuda.so.1", "/dev/nvidia0"];
const NO_AVX: &str = "system_info: n_threads = 1 / 2 | CPU : SSE3 = 1 | LLAMAFILE = 1 | OPENMP = 1 | \n";

/// An engine on this machine, with a model of 33 layers.
fn seen<'a>(cpu: &str, command: &str, mapped: &[&str], log: Option<&'a str>) -> Observation<'a> {
    Observation {
        cpu_flags: Some(cpu.split(' ').map(str::to_owned).collect()),
        command: Some(command.split(' ').map(str::to_owned).collect()),
        mapped_files: Some(mapped.iter().map(|path| (*path).to_owned()).collect()),
        layers: Some(33),
        log,
        ..Observation::default()
    }
}

fn record(kind: &str, observation: Observation) -> BuildRecord {
    let kind = Kind::built_in(kind).unwrap().unwrap();
    let is_loopback = observation.cpu_flags.is_some();
    let observation = Observation { spellings: &kind.launch.as_ref().unwrap().spellings, ..observation };
    check_rules(kind.build.as_ref().unwrap(), &observation, is_loopback)
}

fn present(record: &BuildRecord) -> Vec<&str> {
    let phrases = record.handicaps.iter().filter_map(|handicap| match &handicap.presence {
        Presence::Present { phrase, .. } => Some(phrase.as_str()),
        _ => None,
    });
    phrases.collect()
}

fn unknown(record: &BuildRecord) -> Vec<&str> {
    let unknown = record.handicaps.iter().filter(|handicap| matches!(handicap.presence, Presence::Unknown { .. }));
    unknown.map(|handicap| handicap.name.as_str()).collect()
}

fn llama(flags: &str, mapped: &[&str], log: &str) -> BuildRecord {
    let log = format!("build 1 (abc) with GNU 12 for Linux x86_64\n{log}");
    record("llama.cpp", seen(X86, &format!("llama-server {flags}"), mapped, Some(&log)))
}

#[test]
fn vector_instructions_do_not_matter_when_every_layer_is_on_a_gpu() {
    for flags in ["-ngl all", "-ngl 33", "--gpu-layers 99", "-ngl 99 --n-cpu-moe 0"] {
        let record = llama(flags, CUDA, NO_AVX);
        assert_eq!((present(&record), unknown(&record)), (vec![], vec![]), "{flags}");
    }
    let logged = llama("", CUDA, &format!("{NO_AVX}load_tensors: offloaded 33/33 layers to GPU\n"));
    assert_eq!((present(&logged), unknown(&logged)), (vec![], vec![]));
}

#[test]
fn layers_left_on_the_cpu_are_a_handicap_and_make_its_instructions_matter() {
    let both = ["is built without AVX2 and AVX-512", "leaves layers on the CPU"];
    for flags in ["-ngl 10", "-ngl 32", "-ngl 99 --cpu-moe", "-ncmoe 4", "-ot exps=CPU -ot attn=CUDA0"] {
        assert_eq!(present(&llama(flags, CUDA, NO_AVX)), both, "{flags}");
    }
    assert_eq!(present(&llama("", CUDA, &format!("{NO_AVX}offloaded 20/33 layers to GPU\n"))), both);
}

#[test]
fn experts_that_fitting_moved_to_the_cpu_are_a_handicap_though_every_layer_is_offloaded() {
    for (overflowing, is_handicap) in [(&[" 7"][..], true), (&[" 1", "12"], true), (&[" 1", " 0"], false)] {
        let line = |count| format!("fit:   - CUDA0 (A card): 16 layers ({count} overflowing),  22000 MiB used\n");
        let log = overflowing.iter().map(line).collect::<String>() + "offloaded 33/33 layers to GPU\n";
        assert_eq!(present(&llama("", CUDA, &log)).contains(&"leaves layers on the CPU"), is_handicap, "{log}");
    }
}

#[test]
fn a_bf16_cache_is_a_handicap_with_cuda_only() {
    let cuda = llama("-ngl all -ctk bf16", CUDA, "");
    assert!(matches!(present(&cuda)[..], [phrase] if phrase.contains("BF16")), "{cuda:?}");
    assert_eq!(present(&llama("-ngl all -ctk bf16", &["/dev/dri/renderD128"], "")), [""; 0]);
}

#[test]
fn the_gpu_lineup_handicaps_neither_engine() {
    let lineup: toml::Table = include_str!("../../../lineups/gpu.toml").parse().unwrap();
    let flags = |engine: usize| {
        let args = lineup["engine"][engine]["args"].as_array().unwrap();
        args.iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    for record in [llama(&flags(0), CUDA, ""), attached_vllm(&flags(1))] {
        assert_eq!((present(&record), unknown(&record)), (vec![], vec![]));
    }
    assert_eq!(lineup["exclusive"].as_bool(), Some(true));
}

#[test]
fn layers_that_were_fitted_to_a_gpu_without_a_log_line_are_unknown() {
    let record = llama("", CUDA, NO_AVX);
    assert_eq!(present(&record), [""; 0]);
    assert_eq!(unknown(&record), ["missing vector instructions", "layers left on the CPU"]);
}

#[test]
fn an_engine_that_uses_no_gpu_has_no_layers_left_behind() {
    let cases: [(&str, &[&str]); 3] = [("-ngl 10 --cpu-moe", &[]), ("--device none", CUDA), ("-ngl 0", CUDA)];
    for (flags, mapped) in cases {
        let record = llama(flags, mapped, NO_AVX);
        assert_eq!(record.gpu.as_ref().unwrap().is_used, Some(false), "{flags}");
        assert_eq!(present(&record), ["is built without AVX2 and AVX-512"], "{flags}");
    }
}

#[test]
fn only_instructions_that_the_cpu_has_are_missed() {
    let on = |cpu: &str, sets: &str| {
        let log = format!("system_info: n_threads = 8 / 8 | CPU : {sets} | \n");
        record("llama.cpp", seen(cpu, "llama-server", &[], Some(&log)))
    };
    assert_eq!(present(&on("avx2", "AVX = 1 | AVX2 = 1")), [""; 0]);
    assert_eq!(present(&on(X86, "AVX2 = 1 | AVX512 = 0 | AVX512_VBMI = 0")), ["is built without AVX-512"]);
    assert_eq!(present(&on("asimd asimddp i8mm sve", "NEON = 1")), ["is built without dotprod, i8mm and SVE"]);
    assert_eq!(present(&on("asimd asimddp", "NEON = 1 | DOTPROD = 1")), [""; 0]);
    assert!(unknown(&on("vsx", "VSX = 1")).contains(&"missing vector instructions"));
}

#[test]
fn a_debug_build_is_seen_in_its_log() {
    let log = "common_params_print_info: build 9222 (abc1234) with GNU 12.2.0 for Linux x86_64 (debug)\n";
    assert_eq!(present(&record("llama.cpp", seen(X86, "llama-server", &[], Some(log)))), ["is a debug build"]);
}

#[test]
fn the_log_of_an_engine_on_another_machine_is_not_held_against_this_cpu() {
    let tunnelled =
        Observation { cpu_flags: None, mapped_files: None, ..seen(X86, "ssh -dev none", &[], Some(NO_AVX)) };
    assert_eq!(present(&record("llama.cpp", tunnelled)), [""; 0]);
    for kind in ["llama.cpp", "vllm", "sglang"] {
        let remote = record(kind, Observation::default());
        assert!(remote.handicaps.iter().all(|found| found.presence == Presence::Unknown { reason: REMOTE.into() }));
    }
}

fn attached_vllm(flags: &str) -> BuildRecord {
    record("vllm", seen(X86, &format!("python vllm serve m {flags}"), CUDA, None))
}

#[test]
fn eager_mode_is_found_in_each_of_its_spellings() {
    let eager = [
        "--enforce-eager",
        "--enforce_eager",
        "-O0",
        "-O 0",
        "-O=0",
        "--optimization-level 0",
        "-cc.mode=none",
        "--compilation-config.mode 0",
        r#"-cc {"mode": 0}"#,
    ];
    for flags in eager {
        assert_eq!(present(&attached_vllm(flags)), ["runs in eager mode"], "{flags}");
    }
    for flags in ["", "-O0 -O2", "--enforce-eager --no-enforce-eager", "-cc.mode=3", "--cpu-offload-gb 0"] {
        let record = attached_vllm(flags);
        assert_eq!((present(&record), unknown(&record)), (vec![], vec![]), "{flags}");
    }
    assert!(unknown(&attached_vllm("--config settings.yaml")).contains(&"eager mode"));
}

#[test]
fn graphs_and_offloading_are_handicaps_only_on_a_gpu() {
    assert_eq!(present(&attached_vllm("-cc.cudagraph_mode=NONE")), ["runs without CUDA graphs"]);
    assert_eq!(present(&attached_vllm("--cpu-offload-gb 0.5")), ["keeps weights in CPU memory"]);
    let launched = |device: &str, mode: &str, graphs: &str| {
        let log = format!(
            "enforce_eager=False, device_config={device}, compilation_config={{'mode': <CompilationMode.{mode}>, \
             'cudagraph_mode': <CUDAGraphMode.{graphs}>}}"
        );
        record("vllm", seen(X86, "vllm serve --config c.yaml", &["/x/vllm/_C_AVX512.abi3.so"], Some(&log)))
    };
    assert_eq!(present(&launched("cuda", "VLLM_COMPILE: 3", "NONE: 0")), ["runs without CUDA graphs"]);
    assert_eq!(present(&launched("cuda", "VLLM_COMPILE: 3", "FULL_AND_PIECEWISE: (2, 1)")), [""; 0]);
    assert_eq!(present(&launched("cuda", "NONE: 0", "NONE: 0")), ["runs in eager mode"]);
    let on_cpu = launched("cpu", "DYNAMO_TRACE_ONCE: 2", "NONE: 0");
    assert_eq!((present(&on_cpu), unknown(&on_cpu)), (vec![], vec![]));
}

#[test]
fn sglang_reports_its_own_settings_even_from_another_machine() {
    let on = |device: &str| {
        let page = json!({"device": device, "disable_cuda_graph": true, "cpu_offload_gb": 0});
        let observation = Observation::default();
        observation.pages.borrow_mut().insert("/server_info".into(), Some(page));
        record("sglang", observation)
    };
    assert_eq!((present(&on("cuda")), unknown(&on("cuda"))), (vec!["runs without CUDA graphs"], vec![]));
    assert_eq!(present(&on("cpu")), [""; 0]);
}

#[test]
fn a_tunnel_is_not_taken_for_the_engine() {
    let is_engine = |kind: &str, command: &str| {
        let pattern = Kind::built_in(kind).unwrap().unwrap().build.clone().unwrap().process.unwrap();
        let words: Vec<String> = command.split(' ').map(str::to_owned).collect();
        regex_lite::Regex::new(&pattern).unwrap().is_match(&without_folders(&words))
    };
    assert!(is_engine("vllm", "/opt/vllm/bin/python3.12 /opt/vllm/bin/vllm serve m"));
    assert!(is_engine("vllm", "python3 -m vllm.entrypoints.openai.api_server"));
    assert!(is_engine("llama.cpp", "./build/bin/llama-server -m m"));
    assert!(!is_engine("vllm", "/opt/vllm/bin/python -c from multiprocessing"));
    assert!(!is_engine("vllm", "ssh -L 8000:localhost:8000 box vllm serve m"));
    assert!(!is_engine("llama.cpp", "llama-swap --config c.yaml"));
}
