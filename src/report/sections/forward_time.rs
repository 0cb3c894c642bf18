//! The table of a request's time in the model by class of operator, with a group of columns for each engine.

use super::stages::StageColumn;
use crate::findings::steps::ClassTimes;
use crate::model::OperatorClass;
use crate::report::document::{Cell, Table, Tone};
use crate::report::wording::operators::{BETWEEN_OPERATORS, class_name};
use crate::text::percent;
use crate::time::Nanos;

const METHOD: &str = "Each step's time is divided as the sampled steps most like it divided theirs. Decode includes the \
     steps that also held another request's prefill";

/// None unless operators were timed for one of the columns.
pub fn table(columns: &[StageColumn]) -> Option<Table> {
    let columns: Vec<&StageColumn> = columns.iter().filter(|column| column.stages.forward_ns.is_some()).collect();
    let mut table = Table::new().text(["In the model"]);
    for column in &columns {
        table = table.group(column.heading, ["prefill ms", "decode ms", "share"]);
    }
    let mut row = |label: Cell, time: &dyn Fn(&ClassTimes) -> Nanos| {
        let forward_times = || columns.iter().filter_map(|column| column.stages.forward_ns);
        if forward_times().any(|forward| time(&forward.total()) > Nanos::ZERO) {
            table.push([label].into_iter().chain(columns.iter().flat_map(|column| cells(column, time))));
        }
    };
    for class in OperatorClass::ALL {
        row(format!("  {}", class_name(class)).into(), &|times| times.of(class));
    }
    row(format!("  {BETWEEN_OPERATORS}").into(), &|times| times.between_operators);
    row(Tone::Strong.cell("Forward passes"), &ClassTimes::total);
    (!table.rows.is_empty()).then(|| table.with_note(METHOD))
}

fn cells(column: &StageColumn, time: &dyn Fn(&ClassTimes) -> Nanos) -> [Cell; 3] {
    let forward = column.stages.forward_ns.unwrap_or_default();
    let all = forward.total();
    let ms = |time: Nanos| if time > Nanos::ZERO { column.mean_ms(time).into() } else { Cell::none() };
    let share = time(&all).as_secs() / all.total().max(Nanos(1)).as_secs();
    [ms(time(&forward.prefill)), ms(time(&forward.decode) + time(&forward.behind_prefill)), percent(share).into()]
}
