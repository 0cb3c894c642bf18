//! What concerns all of a run's engines together.

use std::borrow::BorrowMut;
use std::sync::Arc;

use super::Member;
use crate::engines::{self, Entry, Lineup, Place, Vocabulary};
use crate::error::{Exit, Result};
use crate::model::Mode;

/// Two models behind one address take turns, since a router would otherwise swap them for every request.
pub fn choose_mode(lineup: &Lineup, asked: Option<Mode>) -> Mode {
    asked.unwrap_or(if share_a_router(lineup) { Mode::Alternate } else { Mode::Together })
}

pub fn share_a_router(lineup: &Lineup) -> bool {
    let swaps = |(a, b): (&Entry, &Entry)| {
        matches!((&a.place, &b.place), (Place::Attached(x), Place::Attached(y)) if x == y) && a.model != b.model
    };
    let pairs = lineup.entries.iter().flat_map(|a| lineup.entries.iter().map(move |b| (a, b)));
    pairs.into_iter().any(swaps)
}

pub fn for_each<M: BorrowMut<Member> + Send>(
    members: &mut [M],
    at_once: bool,
    work: impl Fn(&mut Member) -> Result<()> + Sync,
) -> Result<()> {
    let named = |member: &mut M| {
        let member = member.borrow_mut();
        work(member)
            .map_err(|error| if error.exit == Exit::Interrupted { error } else { error.about(&member.record.name) })
    };
    if !at_once || members.len() == 1 {
        return members.iter_mut().try_for_each(named);
    }
    std::thread::scope(|scope| {
        let work_on = |member| scope.spawn(|| named(member).inspect_err(|_| crate::interrupt::give_up()));
        let handles: Vec<_> = members.iter_mut().map(work_on).collect();
        let errors = handles
            .into_iter()
            .filter_map(|handle| handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).err());
        errors.collect::<Vec<_>>().into_iter().min_by_key(|error| error.exit == Exit::Interrupted).map_or(Ok(()), Err)
    })
}

/// Names the engines that have none after their kind, and gives them all the same words.
pub fn agree(members: &mut [Member]) {
    for place in 0..members.len() {
        if members[place].entry.name.is_none() {
            let is_taken = |name: &str| members.iter().any(|other| other.entry.name.as_deref() == Some(name));
            let name = engines::free_name(&members[place].record.kind, is_taken);
            (members[place].entry.name, members[place].record.name) = (Some(name.clone()), name);
        }
    }
    let vocabularies: Vec<Vocabulary> = members.iter().filter_map(|member| member.vocabulary.clone()).collect();
    for dialect in members.iter_mut().flat_map(|member| member.dialects.values_mut()) {
        vocabularies.iter().for_each(|other| Arc::make_mut(dialect).agree_with(other));
    }
}
