//! What concerns all of a run's engines together.

use std::borrow::BorrowMut;
use std::sync::Arc;

use super::EngineHandle;
use crate::engines::{self, Deployment, Lineup, LineupEntry, Vocabulary};
use crate::error::{Exit, Result};
use crate::model::Mode;

/// Two models behind one address take turns, since a router would otherwise swap them for every request.
pub fn choose_mode(lineup: &Lineup, asked: Option<Mode>) -> Mode {
    asked.unwrap_or(if share_a_router(lineup) { Mode::Alternate } else { Mode::Together })
}

pub fn share_a_router(lineup: &Lineup) -> bool {
    let swaps = |(a, b): (&LineupEntry, &LineupEntry)| {
        matches!((&a.deployment, &b.deployment), (Deployment::Attached(x), Deployment::Attached(y)) if x == y)
            && a.model != b.model
    };
    let pairs = lineup.entries.iter().flat_map(|a| lineup.entries.iter().map(move |b| (a, b)));
    pairs.into_iter().any(swaps)
}

pub fn for_each<M: BorrowMut<EngineHandle> + Send>(
    handles: &mut [M],
    at_once: bool,
    work: impl Fn(&mut EngineHandle) -> Result<()> + Sync,
) -> Result<()> {
    let named = |handle: &mut M| {
        let handle = handle.borrow_mut();
        work(handle)
            .map_err(|error| if error.exit == Exit::Interrupted { error } else { error.about(&handle.record.name) })
    };
    if !at_once || handles.len() == 1 {
        return handles.iter_mut().try_for_each(named);
    }
    std::thread::scope(|scope| {
        let work_on = |handle| scope.spawn(|| named(handle).inspect_err(|_| crate::interrupt::give_up()));
        let threads: Vec<_> = handles.iter_mut().map(work_on).collect();
        let errors = threads
            .into_iter()
            .filter_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).err());
        errors.collect::<Vec<_>>().into_iter().min_by_key(|error| error.exit == Exit::Interrupted).map_or(Ok(()), Err)
    })
}

/// Names the engines that have none after their kind, and gives them all the same words.
pub fn agree(handles: &mut [EngineHandle]) {
    for place in 0..handles.len() {
        if handles[place].entry.name.is_none() {
            let is_taken = |name: &str| handles.iter().any(|other| other.entry.name.as_deref() == Some(name));
            let name = engines::unused_name(&handles[place].record.kind, is_taken);
            (handles[place].entry.name, handles[place].record.name) = (Some(name.clone()), name);
        }
    }
    let vocabularies: Vec<Vocabulary> = handles.iter().filter_map(|handle| handle.vocabulary.clone()).collect();
    for encoder in handles.iter_mut().flat_map(|handle| handle.encoders.values_mut()) {
        vocabularies.iter().for_each(|other| Arc::make_mut(encoder).agree_with(other));
    }
}
