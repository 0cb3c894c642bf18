//! Whether only one launched engine is up at a time: because the lineup says so, or because two would share a GPU.

use super::engine_handle;
use crate::engines::{Lineup, possible_gpus};
use crate::error::{Error, Result};
use crate::machine::Gpus;
use crate::model::{About, Mode};

/// Two engines, by their positions in the lineup, and a GPU that both use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedGpu {
    pub engines: [usize; 2],
    pub gpu: u32,
}

impl SharedGpu {
    pub fn find(gpus_by_engine: &[Vec<u32>]) -> Option<SharedGpu> {
        for (second, gpus) in gpus_by_engine.iter().enumerate() {
            for (first, earlier) in gpus_by_engine[..second].iter().enumerate() {
                if let Some(gpu) = gpus.iter().find(|gpu| earlier.contains(gpu)) {
                    return Some(SharedGpu { engines: [first, second], gpu: *gpu });
                }
            }
        }
        None
    }

    /// By the entries' settings, before any engine has started. None where the lineup has settled the matter.
    pub fn expected(lineup: &Lineup, gpus: Option<&Gpus>) -> Option<SharedGpu> {
        let uuids = gpus.filter(|_| lineup.exclusive.is_none() && lineup.matrices.is_empty())?.uuids();
        let gpus_by_engine: Vec<Vec<u32>> = lineup.entries.iter().map(|entry| possible_gpus(entry, &uuids)).collect();
        SharedGpu::find(&gpus_by_engine)
    }
}

/// Sets the run's `exclusive` and `mode`. Engines that the user asked to run together do so even on one GPU.
pub fn choose(about: &mut About, lineup: &Lineup, asked: Option<Mode>, shares_a_gpu: bool) {
    about.exclusive = lineup.exclusive.or(shares_a_gpu.then_some(asked != Some(Mode::Together)));
    let required = (about.exclusive == Some(true)).then_some(Mode::Alternate);
    about.mode = engine_handle::choose_mode(lineup, asked.or(required));
}

pub fn check_mode(about: &About) -> Result<()> {
    if about.exclusive == Some(true) && about.mode == Mode::Together {
        let error = Error::input("--mode together runs all engines at once, and the lineup has exclusive = true");
        return Err(error.help("remove one of them"));
    }
    Ok(())
}

/// Alternate mode with restarts or a matrix is exclusive too, since each engine is launched for each pass anyway.
pub fn is_exclusive(about: &About, lineup: &Lineup) -> bool {
    let is_asked = about.exclusive == Some(true) && lineup.launched_count() > 1;
    about.mode == Mode::Alternate && (is_asked || about.restarts || !about.matrices.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_engines_with_a_gpu_in_common_share_it() {
        assert_eq!(SharedGpu::find(&[vec![0], vec![], vec![1, 2]]), None);
        let shared = SharedGpu::find(&[vec![0], vec![1, 2], vec![], vec![3, 2]]);
        assert_eq!(shared, Some(SharedGpu { engines: [1, 3], gpu: 2 }));
    }
}
