//! The address at which the Perfetto UI shows a timeline as it should first be seen.
//!
//! It holds our own names and times. No text from the run gets into it, since Perfetto reads its parameters as
//! regular expressions and as SQL.

use serde_json::json;
use url::Url;

use super::lanes::time_of;
use super::layout::{CALLS, METRICS, MORE_LANES};
use crate::model::{RequestRow, Run};

/// From the first level to the last, with each engine's first lanes. The calls are expanded only in a run that
/// `abreast trace` made.
pub fn to_run(ui: &Url, run: &Run) -> Url {
    let collapsed: &[&str] = if run.is_trace() { &[METRICS] } else { &[MORE_LANES, CALLS, METRICS] };
    let commands = json!([
        {"id": "dev.perfetto.ExpandTracksByRegex", "args": ["^"]},
        {"id": "dev.perfetto.CollapseTracksByRegex", "args": [format!("^({})$", collapsed.join("|"))]},
    ]);
    let mut parameters = vec![("startupCommands", commands.to_string())];
    let start = run.passes.iter().map(|pass| pass.start_ns).min();
    let end = run.passes.iter().map(|pass| pass.end_ns).max();
    if let Some((start, end)) = start.zip(end) {
        parameters.extend([("visStart", i64::from(start).to_string()), ("visEnd", i64::from(end).to_string())]);
    }
    with_parameters(ui, &parameters)
}

/// Everything is expanded, and the request is selected. Of several slices with its times, Perfetto selects the outermost
/// on the first track, which is the request's.
///
/// There is no `visStart`, since Perfetto zooms out to five times the selected slice after it has applied that.
/// Instead, the request's timeline holds nothing outside the request's time.
pub fn to_request(ui: &Url, request: &RequestRow) -> Url {
    let commands = json!([{"id": "dev.perfetto.ExpandTracksByRegex", "args": ["^"]}]);
    let time = time_of(request);
    let (start, length) = (i64::from(time.start), i64::from(time.length()));
    let parameters =
        [("ts", start.to_string()), ("dur", length.to_string()), ("startupCommands", commands.to_string())];
    with_parameters(ui, &parameters)
}

fn with_parameters(ui: &Url, parameters: &[(&str, String)]) -> Url {
    // Perfetto does not read `+` as a space.
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
    let mut link = ui.clone();
    link.set_fragment(Some(&format!("!/?{}", query.replace('+', "%20"))));
    link
}
