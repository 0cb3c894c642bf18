//! The flags of `vllm bench serve` that are no plain alias of one of ours, so that its command line can be pasted.

use std::ffi::OsString;

use crate::error::{Error, Result};
use crate::input::Override;
use crate::model::Tokens;

pub const HELP: &str = "\
The flags of `vllm bench serve` are accepted too: --base-url, --host, --port, --served-model-name, --backend, \
--endpoint, --dataset-name, --dataset-path, --random-prefix-len, --random-range-ratio, --burstiness, --seed, \
--temperature, --top-p, --top-k, and --goodput, which sets the SLO. These change nothing, since abreast always saves \
its results, fixes the answers' lengths and asks the engine for its tokenizer: --ignore-eos, --save-result, \
--save-detailed, --percentile-metrics, --tokenizer, --trust-remote-code, --disable-tqdm.";

/// The command line, with the underscores that vLLM allows in flags written as hyphens for the commands that take its flags.
pub fn respelled(words: impl Iterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut words: Vec<OsString> = words.collect();
    match words.get(1).and_then(|command| command.to_str()) {
        Some("run" | "inspect") => {}
        Some("bench") => {
            return Err(
                Error::input("there is no command `bench`").help("`abreast run` takes the flags of `vllm bench serve`")
            );
        }
        _ => return Ok(words),
    }
    for word in words.iter_mut().take_while(|word| *word != "--") {
        let Some(flag) = word.to_str().filter(|word| word.starts_with("--")) else { continue };
        let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        *word = format!("{}{value}", name.replace('_', "-")).into();
    }
    Ok(words)
}

/// The lengths of the built-in `random`, which are vllm bench's defaults too.
const DEFAULT_LENGTHS: (Tokens, Tokens) = (1024, 128);

#[derive(clap::Args)]
pub struct BenchFlags {
    #[arg(long, hide = true, value_parser = ["vllm", "openai", "openai-chat"])]
    backend: Option<String>,
    #[arg(long, hide = true, value_parser = ["/v1/completions", "/v1/chat/completions", "completions", "chat"])]
    endpoint: Option<String>,
    #[arg(long, hide = true)]
    dataset_name: Option<String>,
    #[arg(long, hide = true, conflicts_with = "workload")]
    dataset_path: Option<String>,
    #[arg(long, hide = true)]
    random_prefix_len: Option<Tokens>,
    #[arg(long, hide = true)]
    random_range_ratio: Option<f64>,
    #[arg(long, hide = true)]
    burstiness: Option<f64>,
    #[arg(long, hide = true)]
    seed: Option<u64>,
    #[arg(long, hide = true)]
    temperature: Option<f64>,
    #[arg(long, hide = true)]
    top_p: Option<f64>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    top_k: Option<i64>,
    #[arg(long, hide = true, num_args = 1..)]
    goodput: Vec<String>,
    #[arg(long, hide = true)]
    num_warmups: Option<u64>,
    #[arg(long, hide = true)]
    result_dir: Option<String>,
    #[arg(long, hide = true)]
    result_filename: Option<String>,
    #[command(flatten)]
    _without_effect: FlagsWithoutEffect,
}

#[derive(clap::Args)]
struct FlagsWithoutEffect {
    #[arg(long, hide = true)]
    ignore_eos: bool,
    #[arg(long, hide = true)]
    save_result: bool,
    #[arg(long, hide = true)]
    save_detailed: bool,
    #[arg(long, hide = true)]
    percentile_metrics: Option<String>,
    #[arg(long, hide = true)]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    trust_remote_code: bool,
    #[arg(long, hide = true)]
    disable_tqdm: bool,
}

/// What `--input-len` and `--output-len` gave.
pub struct Lengths {
    pub input: Option<Tokens>,
    pub output: Option<Tokens>,
    pub is_default_workload: bool,
}

impl BenchFlags {
    pub fn names_dataset(&self) -> bool {
        self.dataset_path.is_some()
    }

    /// The workload that is named, by the command's argument or as a dataset.
    pub fn workload<'a>(&'a self, named: Option<&'a str>) -> Result<Option<&'a str>> {
        let named = named.or(self.dataset_path.as_deref());
        match self.dataset_name.as_deref() {
            Some("random") if named.is_some_and(|named| named != "random") => {
                Err(Error::input("--dataset-name random and a workload are both given").help("remove one of them"))
            }
            Some(name @ ("sonnet" | "hf")) => Err(Error::input(format!("abreast has no dataset `{name}`"))
                .help("give a recording in place of it, or cut prompts from a text with --set prompts.corpus=FILE")),
            Some(name) if name != "random" && named.is_none() => {
                Err(Error::input(format!("--dataset-name {name} needs a file"))
                    .help("add --dataset-path FILE, whose format is detected"))
            }
            _ => Ok(named),
        }
    }

    pub fn overrides(&self, lengths: Lengths, has_rate: bool) -> Result<Vec<Override>> {
        self.refuse_unsupported()?;
        let mut overrides = self.length_overrides(lengths)?;
        let mut set = |flag, text: Option<String>| overrides.extend(text.map(|text| Override { flag, text }));
        let endpoint = |name: &String| {
            let named = ["chat", "responses", "messages"].into_iter().find(|endpoint| name.contains(endpoint));
            format!("endpoint={}", named.unwrap_or("completions"))
        };
        set("--backend", self.backend.as_ref().map(endpoint));
        set("--endpoint", self.endpoint.as_ref().map(endpoint));
        set("--seed", self.seed.map(|seed| format!("seed={seed}")));
        set("--temperature", self.temperature.map(|value| format!("request.body.temperature={value:?}")));
        set("--top-p", self.top_p.map(|value| format!("request.body.top_p={value:?}")));
        set("--top-k", self.top_k.map(|value| format!("request.body.top_k={value}")));
        // Burstiness is the shape of a gamma distribution, and applies only to a rate.
        match self.burstiness.filter(|burstiness| has_rate && *burstiness != 1.0) {
            Some(f64::INFINITY) => set("--burstiness", Some("arrival.process=constant".into())),
            Some(shape) if shape > 0.0 => {
                set("--burstiness", Some("arrival.process=gamma".into()));
                set("--burstiness", Some(format!("arrival.cv={:?}", shape.sqrt().recip())));
            }
            Some(shape) => {
                return Err(Error::input(format!("--burstiness cannot be {shape}")).help("give a value above 0"));
            }
            None => {}
        }
        for limit in self.goodput.iter().flat_map(|limits| limits.split([' ', ','])) {
            set("--goodput", Some(slo_limit(limit)?));
        }
        Ok(overrides)
    }

    fn refuse_unsupported(&self) -> Result<()> {
        if self.num_warmups.is_some_and(|requests| requests > 0) {
            return Err(
                Error::input("abreast warms up for a time, and has no --num-warmups").help("write --warmup 10s")
            );
        }
        if self.result_dir.is_some() || self.result_filename.is_some() {
            let error =
                Error::input("abreast writes a new folder for each run, and has no --result-dir or --result-filename");
            return Err(error.help("name the folder with --out DIR; its summary.json has the results"));
        }
        Ok(())
    }

    /// vllm bench draws each length evenly from within the ratio around it, and adds the prefix to the input.
    fn length_overrides(&self, lengths: Lengths) -> Result<Vec<Override>> {
        let (prefix, ratio) = (self.random_prefix_len.unwrap_or(0), self.random_range_ratio.unwrap_or(0.0));
        if prefix == 0 && ratio == 0.0 {
            return Ok(Vec::new());
        }
        let flag = if prefix > 0 { "--random-prefix-len" } else { "--random-range-ratio" };
        if !lengths.is_default_workload {
            let error = Error::input(format!("{flag} cannot change a named workload"));
            return Err(error.help("use --set prefix.tokens=N, or --set lengths.input with a distribution"));
        }
        if !(0.0..1.0).contains(&ratio) {
            let error = Error::input(format!("--random-range-ratio cannot be {ratio}"));
            return Err(error.help("give a value from 0 to below 1, where 0 gives fixed lengths"));
        }
        let length = |tokens: Tokens, added: Tokens| {
            let min = (f64::from(tokens) * (1.0 - ratio)).floor().max(1.0) + f64::from(added);
            let max = (f64::from(tokens) * (1.0 + ratio)).ceil() + f64::from(added);
            if min == max { min.to_string() } else { format!("{{ dist = 'uniform', min = {min}, max = {max} }}") }
        };
        let mut texts = vec![
            format!("lengths.input={}", length(lengths.input.unwrap_or(DEFAULT_LENGTHS.0), prefix)),
            format!("lengths.output={}", length(lengths.output.unwrap_or(DEFAULT_LENGTHS.1), 0)),
        ];
        texts.extend((prefix > 0).then(|| format!("prefix.tokens={prefix}")));
        Ok(texts.into_iter().map(|text| Override { flag, text }).collect())
    }
}

/// From `ttft:500`, in milliseconds.
fn slo_limit(text: &str) -> Result<String> {
    match text.split_once(':') {
        Some((name @ ("ttft" | "tpot" | "e2el"), millis)) if millis.parse::<f64>().is_ok() => {
            Ok(format!("slo.{}={millis}ms", name.trim_end_matches('l')))
        }
        _ => Err(Error::input(format!("--goodput cannot read `{text}`"))
            .help("write limits in milliseconds, like --goodput ttft:500 tpot:50 e2el:5000")),
    }
}
