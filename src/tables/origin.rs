//! Checks that the tables in a folder come from one run.

use super::table::{run_of, unreadable};
use super::{Folder, StoredRow, TokenRow, operators, spans};
use crate::error::Result;
use crate::model::{MetricRow, Operator, PassRow, RequestRow, Span};

/// Tables that name no run are not checked.
pub fn check_one_run(folder: &Folder) -> Result<()> {
    let mut files = vec![PassRow::FILE, RequestRow::FILE, TokenRow::FILE, MetricRow::FILE];
    files.extend(spans::has_spans(folder).then_some(Span::FILE));
    files.extend(operators::has_operators(folder).then_some(Operator::FILE));
    let mut named = Vec::new();
    for file in files {
        named.extend(run_of(folder, file)?.map(|run| (file, run)));
    }
    let tables_of = |run: &String| named.iter().filter(|(_, other)| other == run).count();
    let Some((usual_file, usual_run)) = named.iter().max_by_key(|(_, run)| tables_of(run)) else { return Ok(()) };
    match named.iter().find(|(_, run)| run != usual_run) {
        Some((file, _)) => Err(unreadable(folder, file, format!("it is from another run than {usual_file}"))),
        None => Ok(()),
    }
}
