//! Which GPUs an engine may use, which it does use, and whether it has released their memory. A GPU is known by NVML's
//! index.

use std::collections::BTreeMap;

/// CUDA obeys it, and NVML does not.
pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// A desktop's use of a GPU varies by less than this, and an engine's CUDA context alone takes more.
const MEMORY_TOLERANCE_BYTES: u64 = 256 << 20;

/// The bytes in use on each GPU.
pub type MemoryUsed = BTreeMap<u32, u64>;

/// The GPUs that a value of `CUDA_VISIBLE_DEVICES` leaves. As in CUDA, the list ends at its first invalid item.
pub fn visible_gpus(setting: Option<&str>, uuids: &[String]) -> Vec<u32> {
    let all = 0..uuids.len() as u32;
    // A MIG instance's name does not say which GPU it is part of.
    let Some(setting) = setting.filter(|setting| !setting.contains("MIG-")) else { return all.collect() };
    let index_of = |item: &str| match item.parse::<u32>() {
        Ok(index) => all.contains(&index).then_some(index),
        Err(_) => all.clone().find(|index| item.starts_with("GPU-") && uuids[*index as usize].starts_with(item)),
    };
    setting.split(',').map(str::trim).map_while(index_of).collect()
}

/// The GPUs that run one of `pids`. Inside a container many drivers report the host's process ids, so if none matches,
/// it is those of the `allowed` GPUs that run a process from outside the container.
pub fn used_by(
    pids: &[u32],
    pids_by_gpu: &[(u32, Vec<u32>)],
    is_visible: impl Fn(u32) -> bool,
    allowed: impl FnOnce() -> Vec<u32>,
) -> Vec<u32> {
    let gpus_running = |wanted: &dyn Fn(u32) -> bool| -> Vec<u32> {
        pids_by_gpu.iter().filter(|(_, running)| running.iter().copied().any(wanted)).map(|(index, _)| *index).collect()
    };
    let matching = gpus_running(&|pid| pids.contains(&pid));
    if !matching.is_empty() || pids.is_empty() {
        return matching;
    }
    let allowed = allowed();
    gpus_running(&|pid| !is_visible(pid)).into_iter().filter(|gpu| allowed.contains(gpu)).collect()
}

/// The first of `gpus` that has more memory in use than before an engine's launch, with the difference in bytes.
pub fn unreleased_memory(gpus: &[u32], before: &MemoryUsed, now: &MemoryUsed) -> Option<(u32, u64)> {
    let mut increases = gpus.iter().filter_map(|gpu| Some((*gpu, now.get(gpu)?.checked_sub(*before.get(gpu)?)?)));
    increases.find(|(_, bytes)| *bytes > MEMORY_TOLERANCE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_are_read_as_cuda_reads_them() {
        let uuids = ["GPU-8932f937-d72c", "GPU-1b7c0a11-03aa", "GPU-f00d"].map(String::from);
        assert_eq!(visible_gpus(None, &uuids), [0, 1, 2]);
        for (setting, expected) in [
            ("2, 0", &[2, 0][..]),
            ("", &[]),
            ("-1", &[]),
            ("0,2,-1,1", &[0, 2]),
            ("3,0", &[]),
            ("GPU-1b7c,0", &[1, 0]),
            ("MIG-4e2a", &[0, 1, 2]),
        ] {
            assert_eq!(visible_gpus(Some(setting), &uuids), expected, "{setting}");
        }
    }

    #[test]
    fn gpus_are_matched_by_process_id_or_else_by_a_process_outside_the_container() {
        let pids_by_gpu = [(0, vec![7]), (1, vec![8, 9]), (2, vec![])];
        let all = || vec![0, 1, 2];
        assert_eq!(used_by(&[9], &pids_by_gpu, |_| true, all), [1]);
        assert_eq!(used_by(&[5], &pids_by_gpu, |_| true, all), [0; 0]);
        assert_eq!(used_by(&[5], &pids_by_gpu, |pid| pid == 7, all), [1]);
        assert_eq!(used_by(&[5], &pids_by_gpu, |_| false, || vec![0, 2]), [0]);
        assert_eq!(used_by(&[], &pids_by_gpu, |_| false, all), [0; 0], "an engine that was not found has none");
    }

    #[test]
    fn only_a_large_increase_on_the_engines_own_gpus_is_unreleased() {
        let mib = |used: [u64; 2]| MemoryUsed::from([(0, used[0] << 20), (1, used[1] << 20)]);
        let before = mib([900, 0]);
        assert_eq!(unreleased_memory(&[0, 1], &before, &mib([1000, 16_000])), Some((1, 16_000 << 20)));
        assert_eq!(unreleased_memory(&[0], &before, &mib([1000, 16_000])), None);
        assert_eq!(unreleased_memory(&[0, 1, 2], &before, &mib([0, 0])), None);
    }
}
