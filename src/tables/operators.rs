//! `operators.parquet`, which only a run with sampled steps has. It is kept and joined along with the spans.

use std::ops::RangeInclusive;

use super::table::{ReadFilter, columns, read_some_batches};
use super::{Folder, StoredRow};
use crate::error::Result;
use crate::model::{Operator, PassRow};
use crate::time::Nanos;

columns!("operators.parquet" => Operator {
    engine, level, repeat, step, name, class, layer, start_ns, end_ns, flops, bytes,
});

pub(super) fn has_operators(folder: &Folder) -> bool {
    folder.path.join(Operator::FILE).exists()
}

/// By step and start, whatever order the file has.
pub(super) fn read(folder: &Folder, pass: &PassRow) -> Result<Vec<Operator>> {
    let mut operators = Vec::new();
    if !has_operators(folder) {
        return Ok(operators);
    }
    let is_of_pass = |row: &Operator| (&*row.engine, row.level, row.repeat) == (&*pass.engine, pass.level, pass.repeat);
    let is_near = |times: RangeInclusive<Nanos>| pass.may_have_probed(&times);
    read_some_batches(folder, &ReadFilter::with_times(&is_near), |rows: &mut Vec<Operator>| {
        operators.extend(rows.drain(..).filter(is_of_pass));
        Ok(())
    })?;
    operators.sort_by_key(|operator| (operator.step, operator.start_ns));
    Ok(operators)
}
