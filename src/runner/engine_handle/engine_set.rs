//! Operations on all of a run's engines.

use std::borrow::BorrowMut;
use std::sync::Arc;

use super::process::EngineHandle;
use crate::engines::{self, Deployment, Lineup, LineupEntry, Vocabulary};
use crate::error::{Exit, Result};
use crate::interrupt::Interrupt;
use crate::model::Mode;

/// Two models behind one address take turns, since a router would otherwise swap them for every request.
/// So do the settings of a matrix, which would share one device.
pub fn choose_mode(lineup: &Lineup, asked: Option<Mode>) -> Mode {
    asked.unwrap_or(if share_a_router(lineup) || !lineup.matrices.is_empty() {
        Mode::Alternate
    } else {
        Mode::Together
    })
}

/// Whether two entries name different models at the same address.
pub fn share_a_router(lineup: &Lineup) -> bool {
    let same_address = |a: &LineupEntry, b: &LineupEntry| matches!((&a.deployment, &b.deployment), (Deployment::Attached(x), Deployment::Attached(y)) if x == y);
    lineup.entries.iter().any(|a| lineup.entries.iter().any(|b| same_address(a, b) && a.model != b.model))
}

/// Runs `work` on each engine, and puts the engine's name in its error. In parallel, the first error interrupts the
/// others, so that it need not wait for a slow launch.
pub fn for_each<H: BorrowMut<EngineHandle> + Send>(
    handles: &mut [H],
    in_parallel: bool,
    interrupt: Interrupt,
    work: impl Fn(&mut EngineHandle) -> Result<()> + Sync,
) -> Result<()> {
    let work_on = |handle: &mut H| {
        let handle = handle.borrow_mut();
        work(handle)
            .map_err(|error| if error.exit == Exit::Interrupted { error } else { error.about(&handle.record.name) })
    };
    if !in_parallel || handles.len() == 1 {
        return handles.iter_mut().try_for_each(work_on);
    }
    let mut errors = Vec::new();
    std::thread::scope(|scope| {
        let spawn = |handle| scope.spawn(|| work_on(handle).inspect_err(|_| interrupt.request()));
        let threads: Vec<_> = handles.iter_mut().map(spawn).collect();
        for thread in threads {
            let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            errors.extend(result.err());
        }
    });
    // The error that caused the interrupt comes before those that the interrupt caused.
    errors.into_iter().min_by_key(|error| error.exit == Exit::Interrupted).map_or(Ok(()), Err)
}

/// Names each engine that has no name after its kind.
pub fn assign_names(handles: &mut [EngineHandle]) {
    for number in 0..handles.len() {
        if handles[number].entry.name.is_none() {
            let is_taken = |name: &str| handles.iter().any(|other| other.entry.name.as_deref() == Some(name));
            let name = engines::unused_name(&handles[number].record.kind, is_taken);
            handles[number].entry.name = Some(name.clone());
            handles[number].record.name = name;
        }
    }
}

/// Makes all engines draw their prompts from the same words.
pub fn share_vocabulary(handles: &mut [EngineHandle]) {
    let vocabularies: Vec<Vocabulary> = handles.iter().filter_map(|handle| handle.vocabulary.clone()).collect();
    for encoder in handles.iter_mut().flat_map(|handle| handle.encoders.values_mut()) {
        for vocabulary in &vocabularies {
            Arc::make_mut(encoder).agree_with(vocabulary);
        }
    }
}
