//! The GPUs that a lineup entry may use, as far as that is known before its engine starts.

use super::handicaps::settings_rule_out_gpu;
use super::lineup::{Deployment, LineupEntry};
use super::variables::given_variables;
use crate::machine::{VISIBLE_DEVICES, visible_gpus};

/// Empty for an attached engine. `uuids` are those of this machine's GPUs.
pub fn possible_gpus(entry: &LineupEntry, uuids: &[String]) -> Vec<u32> {
    let (Deployment::Launched(settings), Some(kind)) = (&entry.deployment, &entry.kind) else { return Vec::new() };
    let words = [settings.command.as_deref().unwrap_or_default(), &settings.args].concat();
    if kind.simulated || settings_rule_out_gpu(kind, &words, &settings.env) {
        return Vec::new();
    }
    let words = [settings.container.as_ref().map_or(&[][..], |container| &container.args), &words].concat();
    let given = given_variables(&settings.env, &words).filter(|(name, _)| *name == VISIBLE_DEVICES).last();
    let setting = given.map(|(_, value)| value.to_owned()).or_else(|| std::env::var(VISIBLE_DEVICES).ok());
    visible_gpus(setting.as_deref(), uuids)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engines::Lineup;

    #[test]
    fn an_entrys_variables_and_flags_limit_its_gpus() {
        let both = "env.CUDA_VISIBLE_DEVICES = '0,1'";
        for (keys, expected) in [
            (format!("kind = 'vllm'\n{both}"), &[0, 1][..]),
            (format!("kind = 'vllm'\n{both}\ncommand = ['env', 'CUDA_VISIBLE_DEVICES=1', 'vllm']"), &[1]),
            (format!("kind = 'llama.cpp'\n{both}\nargs = ['-ngl', 99]"), &[0, 1]),
            (format!("kind = 'llama.cpp'\n{both}\nargs = ['-dev', 'none']"), &[]),
            (format!("kind = 'mock'\n{both}"), &[]),
            ("url = 'localhost:1'".into(), &[]),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, format!("[[engine]]\n{keys}")).unwrap();
            let entry = &Lineup::open(file.path()).unwrap().entries[0];
            assert_eq!(possible_gpus(entry, &["GPU-a".into(), "GPU-b".into()]), expected, "{keys}");
        }
    }
}
