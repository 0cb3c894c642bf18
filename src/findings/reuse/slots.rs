//! What each slot holds, for an engine whose slots do not share their caches.
//!
//! Only probes see which slot the engine chose. Without them it is taken to be the idle one that gives the reported
//! hit, or else the one that has been idle longest. Where the model needs context checkpoints, the hit does not show
//! what the slot held, so it is the idle one that shares the most.

use std::cmp::Reverse;

use super::lookup::{left_behind, lookup_time};
use crate::model::{Piece, RequestRow, ServerScale, Tokens, prefix_hashes, prompt_pieces};
use crate::time::Nanos;

/// Where their number is not known, or is larger.
const MAX_SLOTS: u32 = 256;

/// A stream may end this long after its slot was given to the next request.
const HANDOVER: Nanos = Nanos::millis(20);

pub struct Slots {
    slots: Vec<Slot>,
    needs_checkpoints: bool,
}

/// How much of a prompt the slots held when it came.
pub struct HeldTokens {
    pub in_own_slot: Tokens,
    pub in_any_slot: Tokens,
}

#[derive(Clone, Default)]
struct Slot {
    held: Vec<(u64, Tokens)>,
    busy_until: Nanos,
}

impl Slot {
    fn shares(&self, prompt: &[(u64, Tokens)]) -> Tokens {
        let common = self.held.iter().zip(prompt).take_while(|(a, b)| a.0 == b.0);
        common.map(|(a, b)| a.1.min(b.1)).fold(0, Tokens::saturating_add)
    }
}

impl Slots {
    /// The preflight has left each of the template's `openings` in some slot.
    pub fn new(count: Option<u32>, needs_checkpoints: bool, openings: impl Iterator<Item = Piece>) -> Slots {
        let mut slots = vec![Slot::default(); count.unwrap_or(MAX_SLOTS).clamp(1, MAX_SLOTS) as usize];
        slots.iter_mut().rev().zip(openings).for_each(|(slot, opening)| slot.held = prefix_hashes([opening]).collect());
        Slots { slots, needs_checkpoints }
    }

    /// Puts the request into a slot.
    pub fn take(
        &mut self,
        request: &RequestRow,
        scale: &ServerScale,
        hit: Tokens,
        observed: Option<i64>,
    ) -> HeldTokens {
        let (prompt, now): (Vec<_>, _) = (prefix_hashes(prompt_pieces(request)).collect(), lookup_time(request));
        let in_any_slot = self.slots.iter().map(|slot| slot.shares(&prompt)).max().unwrap_or(0);
        let fit = |slot: &Slot| {
            let shared = scale.convert(slot.shares(&prompt)).min(request.prompt_tokens().saturating_sub(1));
            match slot.busy_until <= now + HANDOVER {
                true if self.needs_checkpoints => shared,
                true => Tokens::from(shared == hit),
                false => 0,
            }
        };
        let rank = |(slot, number): &(&mut Slot, i64)| (Some(*number) != observed, Reverse(fit(slot)), slot.busy_until);
        let mut in_own_slot = 0;
        if let Some((slot, _)) = self.slots.iter_mut().zip(0..).min_by_key(rank) {
            in_own_slot = slot.shares(&prompt);
            *slot = Slot { held: prefix_hashes(left_behind(request, 1)).collect(), busy_until: request.last_seen() };
        }
        HeldTokens { in_own_slot, in_any_slot }
    }
}
