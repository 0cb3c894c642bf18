//! How llama.cpp cuts a batch into forward passes, and how many KV cells the attention of each one reads.

use super::step::{Amount, Work};
use crate::model::{ServerSettings, Tokens};

/// Attention reads a multiple of this many cells.
const CELL_MULTIPLE: u64 = 256;

/// One slot's tokens in a batch.
#[derive(Clone, Copy)]
pub struct SlotTokens {
    pub slot: usize,
    pub position: Tokens,
    pub tokens: Tokens,
}

/// The shape of a forward pass. Its graph is built again unless the pass before had the same.
#[derive(Clone, Copy, Default, PartialEq)]
struct Graph {
    first_slot: usize,
    streams: Tokens,
    tokens_each: Tokens,
    cells: u64,
}

/// Cuts batches into passes.
pub struct MicroBatches {
    max_tokens: Tokens,
    /// Of one slot, or of a unified pool.
    cache_cells: u64,
    last_graph: Graph,
}

impl MicroBatches {
    pub fn new(settings: ServerSettings) -> MicroBatches {
        MicroBatches {
            max_tokens: settings.micro_batch_tokens.unwrap_or(Tokens::MAX).min(settings.batch_tokens),
            cache_cells: settings.context_tokens().into(),
            last_graph: Graph::default(),
        }
    }

    /// In one pool, tokens are taken in order, and each reads every cell in use.
    pub fn unified(&mut self, batch: &[SlotTokens], mut cells_in_use: u64, work: &mut Work) {
        let mut left: Tokens = batch.iter().map(|part| part.tokens).sum();
        while left > 0 {
            let tokens = left.min(self.max_tokens);
            left -= tokens;
            cells_in_use += u64::from(tokens);
            self.add_pass(Graph { first_slot: 0, streams: 1, tokens_each: tokens, cells: cells_in_use }, work);
        }
    }

    /// With a cache for each slot, a pass holds equally many tokens of slots whose numbers follow each other. So a batch
    /// with gaps between its slots, or with prefill beside decode, takes several. Each reads as far as the longest slot.
    pub fn split(&mut self, batch: &mut Vec<SlotTokens>, work: &mut Work) {
        let most = self.max_tokens;
        let mut members = Vec::new();
        while !batch.is_empty() {
            members.clear();
            members.push(0);
            for position in 1..batch.len() {
                if batch[position].slot == batch[members[members.len() - 1]].slot + 1 && members.len() < most as usize {
                    members.push(position);
                }
            }
            let shortest = members.iter().map(|member| batch[*member].tokens).min().unwrap_or(1);
            let each = shortest.min(most / members.len() as Tokens).max(1);
            let mut longest = 0;
            for member in &members {
                let part = &mut batch[*member];
                part.tokens -= each;
                part.position += each;
                longest = longest.max(part.position);
            }
            let (first_slot, streams) = (batch[0].slot, members.len() as Tokens);
            self.add_pass(Graph { first_slot, streams, tokens_each: each, cells: longest.into() }, work);
            batch.retain(|part| part.tokens > 0);
        }
    }

    fn add_pass(&mut self, mut graph: Graph, work: &mut Work) {
        graph.cells = graph.cells.next_multiple_of(CELL_MULTIPLE);
        let cells = f64::from(graph.streams) * graph.cells as f64;
        work.passes.push(graph.streams * graph.tokens_each);
        let pairs = cells * f64::from(graph.tokens_each - 1);
        work.add(Amount::ScannedCells, cells);
        work.add(Amount::ScannedPairs, pairs);
        if graph.cells < self.cache_cells {
            work.add(Amount::StridedCells, cells);
            work.add(Amount::StridedPairs, pairs);
        }
        work.add(Amount::NewGraphs, f64::from(std::mem::replace(&mut self.last_graph, graph) != graph));
    }
}
