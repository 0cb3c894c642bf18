//! Which slot served each request, from the log of a launched llama.cpp. Its answers do not say, and a batch takes a
//! forward pass for each gap between its slots.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use crate::model::{RequestRow, Tokens};

/// The log has no request ids. A request is known by its prefill: the milliseconds as they are logged, and the tokens.
#[derive(Default)]
pub struct SlotLog(HashMap<(String, Tokens), VecDeque<u16>>);

impl SlotLog {
    /// Empty where there is no log, as for an engine that was attached to.
    pub fn open(path: &Path) -> SlotLog {
        let file = path.is_file().then(|| File::open(path).ok()).flatten();
        file.map(|file| SlotLog::read(BufReader::new(file))).unwrap_or_default()
    }

    /// Older builds give the slot in one line and its timings in the next, and newer ones both in one.
    fn read(log: impl BufRead) -> SlotLog {
        let mut found = SlotLog::default();
        let mut slot = None;
        for line in log.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            let words_after = |marker: &str| line.split_once(marker).map(|(_, rest)| rest.split_whitespace());
            if let Some(mut words) = words_after("print_timing: id") {
                slot = words.next().and_then(|number| number.parse().ok());
            }
            if let Some(words) = words_after("prompt eval time =")
                && let [ms, "ms", "/", tokens] = words.take(4).collect::<Vec<_>>()[..]
                && let (Ok(tokens), Some(slot)) = (tokens.parse(), slot)
            {
                found.0.entry((ms.to_owned(), tokens)).or_default().push_back(slot);
            }
        }
        found
    }

    /// Requests with the same prefill must be asked for in order of time.
    pub fn take_slot(&mut self, row: &RequestRow) -> Option<u16> {
        let ms = format!("{:.2}", row.server_prefill_ns?.0 as f64 / 1e6);
        let tokens = row.input_tokens?.checked_sub(row.cached_tokens.unwrap_or(0))?;
        self.0.get_mut(&(ms, tokens))?.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Nanos;

    #[test]
    fn slots_are_found_in_the_logs_of_older_and_newer_builds() {
        let log = "0.14.991.862 I slot print_timing: id  1 | task 797 | \n\
            prompt eval time =      36.85 ms /    27 tokens (    1.36 ms per token,   732.62 tokens per second)\n\
            0.15.102.849 I slot print_timing: id 12 | task 846 | prompt eval time =      36.85 ms /    27 tokens (\n\
            0.15.102.850 I slot print_timing: id 12 | task 846 |        eval time =      52.45 ms /    27 tokens (\n";
        let mut log = SlotLog::read(log.as_bytes());
        let mut slot = |microseconds: i64, input| {
            let server_prefill_ns = Some(Nanos(1000 * microseconds));
            let (input_tokens, cached_tokens) = (Some(input), Some(3));
            log.take_slot(&RequestRow { server_prefill_ns, input_tokens, cached_tokens, ..RequestRow::default() })
        };
        let found = [slot(36_848, 31), slot(52_450, 30), slot(36_848, 30), slot(36_853, 30), slot(36_850, 30)];
        assert_eq!(found, [None, None, Some(1), Some(12), None]);
    }
}
