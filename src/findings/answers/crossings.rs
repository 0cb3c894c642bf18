//! The answer about thread and process boundaries.

use super::Writer;
use crate::findings::path::{Boundary, HandOff};
use crate::text::{counted, listed};
use crate::time::Nanos;

pub fn write(writer: &mut Writer) {
    for traced in &writer.findings.paths {
        let (engine, first, steady) =
            (&traced.engine, &traced.path.hand_offs.first_token, &traced.path.hand_offs.steady);
        let mut threads: Vec<(u32, u32)> = traced.path.calls.iter().map(|call| (call.pid, call.tid)).collect();
        threads.sort_unstable();
        threads.dedup();
        let processes = match threads.chunk_by(|a, b| a.0 == b.0).count() {
            1 => "one process".to_owned(),
            several => format!("{several} processes"),
        };
        let later =
            if steady.is_empty() { String::new() } else { format!(", and each later token takes {}", crossed(steady)) };
        let threads = counted(threads.len(), "thread");
        writer.say(format!(
            "In {engine} a request runs on {threads} in {processes}. Its first token takes {}{later}.",
            crossed(first)
        ));
    }
    let unseen = writer.engines().filter(|engine| writer.findings.paths.iter().all(|traced| traced.engine != *engine));
    let unseen = listed(unseen);
    if !unseen.is_empty() {
        writer.caveat(format!("No probe followed a request through {unseen}."));
    }
}

fn crossed(hand_offs: &[HandOff]) -> String {
    let between_processes = hand_offs.iter().filter(|hand_off| hand_off.crosses == Boundary::Process).count();
    let time = hand_offs.iter().fold(Nanos::ZERO, |sum, hand_off| sum + hand_off.median_ns);
    let which = if between_processes > 0 { format!("{between_processes} between processes, ") } else { String::new() };
    format!("{} ({which}{time} in all)", counted(hand_offs.len(), "hand-off"))
}
