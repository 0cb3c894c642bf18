//! The answer about speculative decoding.

use super::writer::AnswerWriter;
use crate::findings::speculation::Speculation;
use crate::findings::warnings::Problem;
use crate::model::load_name;
use crate::text::{figure, percent};

pub fn write(writer: &mut AnswerWriter) {
    let place = writer.run.manifest.order_by_load();
    for engine in writer.engines() {
        let results = writer.findings.results().iter().filter(|result| result.engine == engine);
        let mut levels: Vec<(u32, &Speculation)> =
            results.filter_map(|result| Some((result.level, result.speculation.as_ref()?))).collect();
        levels.sort_by_key(|(level, _)| place(*level));
        let at =
            |(level, found): &(u32, &Speculation)| format!("{} at {}", outcome(found), load_name(writer.label(*level)));
        let sentence = match &levels[..] {
            [] => continue,
            all if all.iter().all(|(_, found)| found.draft_tokens == 0) => {
                format!("{engine} has speculation turned on, and drafted no token.")
            }
            [only] => format!("{engine} {}.", at(only)),
            [first, .., last] => format!("{engine} {}. It {}.", at(first), at(last)),
        };
        writer.say(sentence);
    }
    if writer.findings.warnings().iter().any(|warning| matches!(warning.problem, Problem::SpeculationOnRandomWords)) {
        writer.restate_warning("The prompts were random words, so these figures do not hold for real text.".into());
    }
}

fn outcome(found: &Speculation) -> String {
    let Some(rate) = found.acceptance_rate else { return "drafted no token".into() };
    let step = found.tokens_per_step.map(|tokens| format!(" and wrote {} tokens a step", figure(tokens)));
    format!("accepted {} of its draft tokens{}", percent(rate), step.unwrap_or_default())
}
