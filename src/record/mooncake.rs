//! Writes a recording as Mooncake JSONL: whole milliseconds from 0, and 512-token blocks numbered from 0.
//!
//! Rows have whole prompts and no `session_id`, since aiperf would put a session's earlier turns before each again.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde_json::json;

use super::output::create_file;
use crate::error::{Error, Result};
use crate::model::{Skipped, Tokens, mix};
use crate::workload::recording::{ReadResult, Recording, Row, Settings};

const BLOCK_TOKENS: Tokens = 512;

/// Gives the number of rows written, and those left out.
pub fn export(from: &Path, to: &Path) -> Result<(u64, Skipped)> {
    let recording = Recording::open(&Settings { path: from.to_owned(), ..Settings::default() })?;
    let mut file = BufWriter::new(create_file(to, false)?);
    let failed = |cause| Error::file("write", to, cause);
    let mut rows = 0;
    let mut skipped = Skipped::default();
    let mut origin = None;
    let mut numbers = HashMap::new();
    for entry in recording.entries() {
        let row = match entry {
            ReadResult::Row(row) => row,
            ReadResult::Invalid(flaw) => {
                skipped.add(flaw);
                continue;
            }
            ReadResult::Fatal(error) => return Err(error),
        };
        if let Some(flaw) = row.unsendable() {
            skipped.add(flaw);
            continue;
        }
        let number = |block| {
            let next = numbers.len();
            *numbers.entry(block).or_insert(next)
        };
        let line = json!({
            "timestamp": (row.time - *origin.get_or_insert(row.time)).as_millis().round() as i64,
            "input_length": row.input,
            "output_length": row.output,
            "hash_ids": blocks(&row, rows).map(number).collect::<Vec<_>>(),
        });
        writeln!(file, "{line}").map_err(failed)?;
        rows += 1;
    }
    file.flush().map_err(failed)?;
    Ok((rows, skipped))
}

/// A hash for each block, of the prompt up to the block's end. A part whose content is unknown gets `unique_content`.
/// aiperf refuses a file in which one id has two lengths, so the end is hashed too.
fn blocks(row: &Row, unique_content: u64) -> impl Iterator<Item = u64> {
    let mut segments = row.segments().into_vec().into_iter();
    let mut prefix_hash = 0;
    let mut covered: Tokens = 0;
    (1..=row.input.div_ceil(BLOCK_TOKENS)).map(move |number| {
        let end = number.saturating_mul(BLOCK_TOKENS).min(row.input);
        while covered < end {
            let (content, tokens) =
                segments.next().map_or((unique_content, row.input), |next| (next.content.0, next.tokens));
            prefix_hash = mix(mix(prefix_hash, covered.into()), content);
            covered = covered.saturating_add(tokens);
        }
        mix(prefix_hash, end.into())
    })
}
