//! What each slot holds, for an engine whose slots do not share their caches.
//!
//! Only probes see which slot the engine chose. Without them it is taken to be the idle one that gives the reported
//! hit, or else the one that has been idle longest.

use super::lookup::{left_behind, lookup_time};
use crate::model::{Piece, RequestRow, Tokens, prefix_hashes, prompt_pieces, scale_to_server_count};
use crate::time::Nanos;

/// Where their number is not known, or is larger.
const MAX_SLOTS: u32 = 256;

/// A stream may end this long after its slot was given to the next request.
const HANDOVER: Nanos = Nanos::millis(20);

pub struct Slots(Vec<Slot>);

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
    pub fn new(count: Option<u32>, openings: impl Iterator<Item = Piece>) -> Slots {
        let mut slots = vec![Slot::default(); count.unwrap_or(MAX_SLOTS).clamp(1, MAX_SLOTS) as usize];
        slots.iter_mut().rev().zip(openings).for_each(|(slot, opening)| slot.held = prefix_hashes([opening]).collect());
        Slots(slots)
    }

    /// Puts the request into a slot, and gives the most of its prompt that any slot held.
    pub fn take(&mut self, request: &RequestRow, hit: Tokens, observed: Option<i64>) -> Tokens {
        let (prompt, now): (Vec<_>, _) = (prefix_hashes(prompt_pieces(request)).collect(), lookup_time(request));
        let best = self.0.iter().map(|slot| slot.shares(&prompt)).max().unwrap_or(0);
        let gives_the_hit = |slot: &Slot| {
            let shared =
                scale_to_server_count(request, slot.shares(&prompt)).min(request.prompt_tokens().saturating_sub(1));
            slot.busy_until <= now + HANDOVER && shared == hit
        };
        let rank =
            |(slot, number): &(&mut Slot, i64)| (Some(*number) != observed, !gives_the_hit(slot), slot.busy_until);
        if let Some((slot, _)) = self.0.iter_mut().zip(0..).min_by_key(rank) {
            *slot = Slot { held: prefix_hashes(left_behind(request, 1)).collect(), busy_until: request.last_seen() };
        }
        best
    }
}
