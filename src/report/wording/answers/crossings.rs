//! The answer about thread and process boundaries.

use super::writer::AnswerWriter;
use crate::findings::path::HandOffTotal;
use crate::text::{counted, listed};

pub fn write(writer: &mut AnswerWriter) {
    for traced in &writer.findings.probes.paths {
        let (engine, hand_offs) = (&traced.engine, &traced.path.hand_offs);
        let mut threads: Vec<(u32, u32)> = traced.path.calls.iter().map(|call| (call.pid, call.tid)).collect();
        threads.sort_unstable();
        threads.dedup();
        let processes = match threads.chunk_by(|a, b| a.0 == b.0).count() {
            1 => "one process".to_owned(),
            several => format!("{several} processes"),
        };
        let request = writer.run.position_of(&traced.path.request_id).map(|position| &writer.run.requests[position]);
        let later_tokens = request.and_then(|request| request.output_tokens).unwrap_or(0).saturating_sub(1);
        let later = match hand_offs.of_later_token(later_tokens as usize) {
            total if later_tokens > 0 && total.count > 0 => format!(", and each later token takes {}", describe(total)),
            _ => String::new(),
        };
        let threads = counted(threads.len(), "thread");
        writer.say(format!(
            "In {engine} a request runs on {threads} in {processes}. Its first token takes {}{later}.",
            describe(hand_offs.of_first_token())
        ));
    }
    let unseen =
        writer.engines().filter(|engine| writer.findings.probes.paths.iter().all(|traced| traced.engine != *engine));
    let unseen = listed(unseen);
    if !unseen.is_empty() {
        writer.caveat(format!("No probe followed a request through {unseen}."));
    }
}

fn describe(total: HandOffTotal) -> String {
    let which = match total.between_processes {
        0 => String::new(),
        some => format!("{some} between processes, "),
    };
    format!("{} ({which}{} in all)", counted(total.count, "hand-off"), total.time)
}
