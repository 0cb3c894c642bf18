//! Whether greedy answers to the same prompts differ, between engines and between loads, and where first.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::model::{Label, Run};
use crate::text::clipped;

/// Characters shown on each side of the first difference between two answers.
const CONTEXT: usize = 32;

/// The answers of one engine at one level, compared with those of another engine or another level.
#[derive(Clone, Debug, Serialize)]
pub struct Agreement {
    pub engine: String,
    pub level: u32,
    pub other_engine: String,
    pub other_level: u32,
    pub prompts: usize,
    pub differing: usize,
    /// Prompts that the two counted differently, so that their templates or tokenizers differ.
    pub differing_prompt_counts: usize,
    pub earliest: Option<Divergence>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    pub request_id: String,
    pub other_request_id: String,
    /// The first token that differs, from 1.
    pub token: u32,
    pub before: String,
    pub text: String,
    pub other_text: String,
}

type TextEvents = [(Label, u32)];

/// By prompt, the position of the first request that had it.
type RequestsByPrompt<'a> = BTreeMap<&'a str, usize>;

/// Only for answers that end by themselves: the engines carry on past the end token in different ways.
pub fn find(run: &Run, texts: &HashMap<usize, Vec<(Label, u32)>>) -> Vec<Agreement> {
    let mut sets: BTreeMap<(u32, usize), RequestsByPrompt> = BTreeMap::new();
    for (position, request) in run.requests.iter().enumerate().filter(|(position, _)| texts.contains_key(position)) {
        let is_comparable = run.manifest.level(request.level).is_some_and(|level| level.greedy && !level.fixed_length);
        let engine = run.manifest.engines.iter().position(|engine| *engine.name == *request.engine);
        if let (true, Some(engine), Some(prompt)) = (is_comparable && request.is_ok(), engine, &request.prompt) {
            sets.entry((request.level, engine)).or_default().entry(prompt).or_insert(position);
        }
    }
    let mut agreements = Vec::new();
    for (key @ (level, engine), answers) in &sets {
        let earlier = || sets.range(..key);
        let shares_a_prompt = |others: &RequestsByPrompt| answers.keys().any(|prompt| others.contains_key(prompt));
        let first_engine = earlier().find(|((other, _), _)| other == level);
        let first_level = earlier().find(|((_, other), others)| other == engine && shares_a_prompt(others));
        let others = first_engine.into_iter().chain(first_level);
        agreements.extend(others.filter_map(|(_, others)| compare(run, texts, answers, others)));
    }
    agreements
}

fn compare(
    run: &Run,
    texts: &HashMap<usize, Vec<(Label, u32)>>,
    ours: &RequestsByPrompt,
    theirs: &RequestsByPrompt,
) -> Option<Agreement> {
    let pairs: Vec<(usize, usize)> = ours.iter().filter_map(|(prompt, a)| Some((*a, *theirs.get(prompt)?))).collect();
    let divergence = |(a, b): &(usize, usize)| {
        let (request_id, other_request_id) = (&run.requests[*a].request_id, &run.requests[*b].request_id);
        first_difference(&texts[a], &texts[b]).map(|divergence| Divergence {
            request_id: request_id.to_string(),
            other_request_id: other_request_id.to_string(),
            ..divergence
        })
    };
    let divergences: Vec<Divergence> = pairs.iter().filter_map(divergence).collect();
    let counts = pairs.iter().filter_map(|(a, b)| run.requests[*a].input_tokens.zip(run.requests[*b].input_tokens));
    let (a, b) = pairs.first().map(|(a, b)| (&run.requests[*a], &run.requests[*b]))?;
    Some(Agreement {
        engine: a.engine.to_string(),
        level: a.level,
        other_engine: b.engine.to_string(),
        other_level: b.level,
        prompts: pairs.len(),
        differing: divergences.len(),
        differing_prompt_counts: counts.filter(|(a, b)| a != b).count(),
        earliest: divergences.into_iter().min_by_key(|divergence| divergence.token),
    })
}

/// Engines cut the same text into different events, so the texts are compared whole.
fn first_difference(ours: &TextEvents, theirs: &TextEvents) -> Option<Divergence> {
    let whole = |events: &TextEvents| events.iter().map(|(text, _)| &**text).collect::<String>();
    let (text, other) = (whole(ours), whole(theirs));
    let same: usize = text.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    // An answer that the limit cut inside a character may end in a stand-in for it.
    let is_over = |text: &str| text[same..].chars().all(|c| c == char::REPLACEMENT_CHARACTER);
    if is_over(&text) && is_over(&other) {
        return None;
    }
    let (mut bytes, mut tokens) = (0, 0_u32);
    for (event, count) in ours {
        if bytes + event.len() > same || (event.is_empty() && bytes == same) {
            break;
        }
        (bytes, tokens) = (bytes + event.len(), tokens.saturating_add(*count));
    }
    Some(Divergence {
        request_id: String::new(),
        other_request_id: String::new(),
        token: tokens.saturating_add(1),
        before: text[text.floor_char_boundary(bytes.saturating_sub(CONTEXT))..bytes].to_owned(),
        text: clipped(&text[bytes..], CONTEXT),
        other_text: clipped(&other[bytes..], CONTEXT),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(texts: &[(&str, u32)]) -> Vec<(Label, u32)> {
        texts.iter().map(|(text, tokens)| (Label::from(*text), *tokens)).collect()
    }

    #[test]
    fn the_same_text_in_other_events_is_the_same_answer() {
        assert!(
            first_difference(&events(&[("a", 1), ("🙂", 3), ("b", 1)]), &events(&[("a🙂", 4), ("b", 1), ("", 1)]))
                .is_none()
        );
    }

    #[test]
    fn answers_diverge_at_the_token_that_holds_the_first_other_character() {
        let ours = events(&[("a", 1), ("🙂", 3), (" cat", 1)]);
        let divergence = first_difference(&ours, &events(&[("a🙂 cow", 5)])).unwrap();
        assert_eq!(
            (divergence.token, &*divergence.before, &*divergence.text, &*divergence.other_text),
            (5, "a🙂", " cat", " cow")
        );
        assert_eq!(first_difference(&ours, &events(&[("a", 1)])).unwrap().token, 2);
    }
}
