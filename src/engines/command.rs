//! The command that launches an engine: its engine file's flags, sized for the run, and then the user's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::kind::{Kind, Launch};
use super::lineup::LaunchSettings;
use super::placeholders::fill;
use super::{LineupEntry, Sizing, flag_value};
use crate::error::{Error, Result};
use crate::model::KvPool;
use crate::workload::{Endpoint, Workload};

/// Filled in only when the process starts, so that two commands are equal if a restart would change nothing.
const PORT: &str = "{port}";

/// For scrapes, and for connections that are opened ahead of their requests.
const SPARE_HTTP_THREADS: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct LaunchCommand {
    pub program: Vec<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// In a container, the variables that it has besides `env`. Outside one it inherits abreast's.
    pub image_env: Option<BTreeMap<String, String>>,
    /// The name under which the engine serves its model.
    pub alias: String,
}

impl LaunchCommand {
    pub fn new(
        entry: &LineupEntry,
        kind: &Kind,
        launch: &Launch,
        launch_settings: &LaunchSettings,
        sizing: &Sizing,
        workload: &Workload,
    ) -> Result<LaunchCommand> {
        let given = |flag: &str| flag_value(&launch_settings.args, &launch.spellings_of(flag));
        let alias = alias(entry.model.as_deref().unwrap_or(&kind.name));
        let block_tokens = launch
            .block_tokens
            .as_ref()
            .and_then(|block| given(&block.flag).and_then(|size| size.parse().ok()).or(block.default));
        let kv_blocks = sizing.kv_blocks(block_tokens).map(|blocks| blocks.saturating_add(kind.cache.reserved_blocks));
        let margin = launch.context_margin.as_ref().filter(|margin| given(&margin.flag).is_some());
        let context_tokens = sizing.context_tokens.saturating_add(margin.map_or(0, |margin| margin.tokens));
        if let Some(max_slots) = launch.max_slots.filter(|max_slots| sizing.slots > *max_slots) {
            return Err(Error::input(format!("`cache.slots` is {}, and it takes at most {max_slots}", sizing.slots))
                .help("lower `cache.slots`; requests beyond the slots wait in its queue"));
        }
        let number = |value: u32| Some(value.to_string());
        let value = |placeholder: &str| match placeholder {
            "abreast" => std::env::current_exe().ok().map(|path| path.to_string_lossy().into_owned()),
            "model" => entry.model.clone(),
            "alias" => Some(alias.clone()),
            "port" => Some(PORT.into()),
            "slots" => number(sizing.slots),
            "http_threads" => number(sizing.connections * 2 + SPARE_HTTP_THREADS),
            "context_tokens" => number(context_tokens),
            "kv_tokens" => number(sizing.kv_tokens?),
            "pool_tokens" => number(sizing.pool_tokens()),
            "block_tokens" => number(sizing.kv_tokens.and(block_tokens)?),
            "kv_blocks" => number(kv_blocks?),
            "if_fixed_messages" => {
                (workload.endpoint == Endpoint::Messages && workload.request.fixed_length).then(String::new)
            }
            _ => (sizing.kv_pool == KvPool::Unified).then(String::new),
        };
        let is_overridden = |flag: &String| {
            given(flag).is_some()
                || launch.opposites.iter().any(|[first, other]| first == flag && given(other).is_some())
        };
        let default_args = launch
            .args
            .iter()
            .filter(|group| !group.first().is_some_and(|flag| flag.starts_with('-') && is_overridden(flag)));
        let filled = |words: &[String]| words.iter().map(|word| fill(word, &value)).collect::<Option<Vec<String>>>();
        let mut args = Vec::new();
        for group in default_args {
            if entry.model.is_none()
                && launch_settings.args.is_empty()
                && group.iter().any(|word| word.contains("{model}"))
            {
                return Err(
                    Error::input("it has no `model` to launch with").help("add model = \"PATH\" to its [[engine]]")
                );
            }
            args.extend(filled(group).into_iter().flatten().filter(|word| !word.is_empty()));
        }
        args.extend(launch_settings.args.iter().cloned());
        let mut env: BTreeMap<_, _> =
            launch.env.iter().filter_map(|(name, text)| Some((name.clone(), fill(text, &value)?))).collect();
        env.extend(launch_settings.env.clone());
        let program = launch_settings.command.clone().or_else(|| filled(&launch.command)).unwrap_or_default();
        let alias = launch.served_model.as_ref().and_then(|name| fill(name, &value)).unwrap_or(alias.clone());
        Ok(LaunchCommand { program, args, env, image_env: None, alias })
    }

    /// The port that the user's own flags set, if they do.
    pub fn fixed_port(&self) -> Option<u16> {
        flag_value(&self.args, &["--port"])?.parse().ok()
    }

    pub fn on_port(&self, port: u16) -> LaunchCommand {
        let with_port = |word: &String| word.replace(PORT, &port.to_string());
        LaunchCommand {
            program: self.program.iter().map(with_port).collect(),
            args: self.args.iter().map(with_port).collect(),
            env: self.env.iter().map(|(name, value)| (name.clone(), with_port(value))).collect(),
            ..self.clone()
        }
    }

    pub fn words(&self) -> Vec<String> {
        [&self.program[..], &self.args].concat()
    }

    /// The value of a flag in any of its spellings, or of a variable; "true" for a flag that takes none.
    pub fn value(&self, launch: &Launch, flag: &str) -> Option<String> {
        flag_value(&self.args, &launch.spellings_of(flag)).or_else(|| self.whole_env().remove(flag))
    }

    /// With the variables that it inherits.
    pub fn whole_env(&self) -> BTreeMap<String, String> {
        let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
        let inherited = || std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let mut env = self.image_env.clone().unwrap_or_else(inherited);
        env.extend(self.env.clone());
        env
    }

    /// Where the program is, as the system will look it up.
    pub fn find_program(&self) -> Result<PathBuf> {
        let program = self.program.first().map_or("", String::as_str);
        crate::machine::find_program(program, &self.env).ok_or_else(|| {
            Error::engine(format!("the program `{program}` was not found"))
                .help("install it, or name it with command = [\"PATH\"] in the lineup")
        })
    }
}

/// The model's file or folder name, without the characters that an engine's list of aliases cannot hold.
fn alias(model: &str) -> String {
    let name = Path::new(model).file_name().map_or(model.into(), |name| name.to_string_lossy());
    name.trim_end_matches(".gguf").trim_start_matches('-').replace([',', ' '], "-")
}

#[cfg(test)]
mod tests {
    use super::super::{Deployment, Lineup};
    use super::*;
    use crate::workload::CacheRequest;

    fn commands(lineup: &str, users: u32, longest: u32) -> Vec<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lineup).unwrap();
        let lineup = Lineup::open(file.path()).unwrap();
        let sizing = Sizing::new(&lineup, &CacheRequest::default(), Some(users), longest, false);
        let command = |entry: &LineupEntry| {
            let (Deployment::Launched(launch_settings), Some(kind)) = (&entry.deployment, &entry.kind) else {
                panic!()
            };
            LaunchCommand::new(
                entry,
                kind,
                kind.launch.as_ref().unwrap(),
                launch_settings,
                &sizing,
                &Workload::default(),
            )
            .unwrap()
            .words()
            .join(" ")
        };
        lineup.entries.iter().map(command).collect()
    }

    const BOTH: &str =
        "engine = [{ kind = 'llama.cpp', model = 'm' }, { kind = 'vllm', model = 'm', args = ['--block-size', 32] }]";

    #[test]
    fn vllm_chooses_its_block_size_and_gets_no_number_of_blocks_before_that_is_known() {
        let vllm = &commands("kv_tokens = 4096\nengine = [{ kind = 'vllm', model = 'm' }]", 3, 300)[0];
        assert!(vllm.contains("--max-model-len 512") && !vllm.contains("block"), "{vllm}");
    }

    #[test]
    fn both_engines_get_the_same_cache_after_slot_rounding_and_the_null_block() {
        // Three slots of 1,365 tokens would be rounded up to 1,536 each, so each gets 1,280: 120 blocks of 32 in all.
        let [llama, vllm] = &commands(&format!("kv_tokens = 4096\n{BOTH}"), 3, 300)[..] else { panic!() };
        assert!(llama.contains("--parallel 3 --ctx-size 3840 --threads-http"), "{llama}");
        assert!(vllm.contains("--max-model-len 512 --num-gpu-blocks-override 121"), "{vllm}");
    }

    #[test]
    fn slots_are_given_up_so_that_the_longest_request_fits_unless_the_pool_is_unified() {
        assert!(commands(&format!("kv_tokens = 4096\n{BOTH}"), 8, 1000)[0].contains("--parallel 4 --ctx-size 4096"));
        let unified = commands(&format!("kv_tokens = 4096\nkv_pool = 'unified'\n{BOTH}"), 8, 1000);
        assert!(unified[0].contains("--parallel 8 --ctx-size 4096 --kv-unified --threads"), "{}", unified[0]);
    }

    #[test]
    fn every_setting_of_a_matrix_gets_a_cache_in_which_the_most_slots_hold_the_longest_request() {
        let lineup = "engine = [{ kind = 'llama.cpp', model = 'm', vary = { -np = [2, 8], --mlock = [true, false] } }]";
        let commands = commands(lineup, 2, 300);
        let endings = commands.iter().map(|command| command.split_once("--threads-http 12 ").unwrap().1);
        assert_eq!(endings.collect::<Vec<_>>(), ["-np 2 --mlock", "-np 2", "-np 8 --mlock", "-np 8"]);
        assert!(commands.iter().all(|command| command.contains("--ctx-size 4096") && !command.contains("--parallel")));
    }

    #[test]
    fn llama_cpp_gets_no_more_slots_than_it_takes_and_a_thread_for_every_user() {
        let llama = &commands(BOTH, 300, 100)[0];
        assert!(llama.contains("--parallel 256 --ctx-size 65536 --threads-http 608"), "{llama}");
    }

    #[test]
    fn sglang_gets_room_for_the_tokens_that_its_speculation_reserves() {
        let lineup = "engine = [{ kind = 'sglang', model = 'm' }, \
                      { kind = 'sglang', model = 'm', args = ['--speculative-algorithm', 'EAGLE'] }]";
        let [plain, eagle] = &commands(lineup, 1, 255)[..] else { panic!() };
        assert!(plain.contains("--context-length 256 ") && eagle.contains("--context-length 384 "), "{plain}\n{eagle}");
    }

    #[test]
    fn the_users_flags_replace_ours_in_any_spelling() {
        let lineup = "kv_tokens = 4096\nengine = [{ kind = 'llama.cpp', model = 'm', args = ['-c', 999] }, \
                      { kind = 'vllm', model = 'm', args = ['--block_size=128'] }]";
        let [llama, vllm] = &commands(lineup, 1, 300)[..] else { panic!() };
        assert!(llama.ends_with("-c 999") && !llama.contains("--ctx-size"), "{llama}");
        assert!(vllm.contains("--num-gpu-blocks-override 33") && !vllm.contains("--block-size"), "{vllm}");
    }
}
