//! An earlier run as a recording: one engine's measured requests, with their times, lengths and shared prefixes.

use std::collections::HashMap;

use super::Folder;
use crate::error::Result;
use crate::model::{Format, Reading, RequestRow, TextScale, TimeUnit, mix};
use crate::time::Nanos;
use crate::workload::recording::{Detail, KnownPrompt, Recording, Row, Settings, leading};
use crate::workload::{Prompt, Role, Segment};

/// Takes the first engine's requests. Levels and repeats follow each other without the time between them.
pub fn as_recording(settings: &Settings) -> Result<Recording> {
    let run = super::open(&Folder::open(&settings.path)?)?;
    let engine = run.manifest.engines.first().map_or("", |engine| &engine.name);
    let words = |(content, tokens)| Segment::words(content, tokens, Role::User);
    let scale = TextScale::of(run.requests.iter().filter(|request| *request.engine == *engine));
    let input_of = |request: &RequestRow| request.planned_input_tokens.unwrap_or(request.prompt_tokens());
    let prompt_of =
        |request: &RequestRow| leading(&scale.pieces(request).map(words).collect::<Vec<_>>(), input_of(request));
    let (mut rows, mut offset) = (Vec::new(), Nanos::ZERO);
    for (pass, number) in run.passes.iter().filter(|pass| *pass.engine == *engine).zip(0..) {
        let mut last_ends = HashMap::new();
        let requests = run.requests_of(pass).1;
        let last_turns: HashMap<u64, _> = requests
            .iter()
            .filter(|request| request.is_measured())
            .filter_map(|request| Some((request.session?, request)))
            .collect();
        let histories: HashMap<u64, Prompt> =
            last_turns.into_iter().map(|(session, request)| (session, Prompt::shared(prompt_of(request)))).collect();
        for request in requests.iter().filter(|request| request.is_measured()) {
            let session = request.session.map(|session| mix(number, session));
            let last_end = session.and_then(|session| last_ends.insert(session, request.last_seen()));
            let segments = prompt_of(request);
            let prompt = match request.session.and_then(|session| histories.get(&session)) {
                Some(history) if history.starts_with(&segments) => history.first_segments(segments.len()),
                _ => segments.into(),
            };
            let detail = Detail {
                prompt: KnownPrompt::Segments(prompt),
                session,
                pause: last_end.map(|end| (request.due_ns - end).max(Nanos::ZERO)),
                ..Detail::default()
            };
            let (time, input) = (offset + (request.due_ns - pass.window_start_ns), input_of(request));
            rows.push(Row {
                line: rows.len() as u64 + 1,
                time,
                input,
                output: request.planned_output_tokens,
                detail: Some(Box::new(detail)),
            });
        }
        offset = offset + (pass.end_ns - pass.window_start_ns);
    }
    Recording::from_rows(
        settings,
        Reading {
            format: Format::Abreast,
            time_unit: Some(TimeUnit::Ns),
            block_tokens: None,
            has_times: true,
            has_messages: false,
        },
        rows,
    )
}
