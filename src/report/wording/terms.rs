//! The terms that a report explains where it first uses them. docs/glossary.md says where each is stored.

use crate::report::document::Term;

const fn term(name: &'static str, spellings: &'static [&'static str], meaning: &'static str) -> Term {
    Term { name, spellings, meaning }
}

pub const TERMS: &[Term] = &[
    // The load
    term(
        "Users",
        &["user", "users"],
        "simulated clients that each wait for an answer before they ask again. Their number is the concurrency.",
    ),
    term("Level", &["level", "levels"], "one workload at one load."),
    term(
        "Repeat",
        &["repeats", "one repeat", "complete repeat", "each repeat", "repeat #"],
        "one of several measurements at the same load, each with new prompts.",
    ),
    term("Scaling", &["scaling"], "the workload that raises the load step by step."),
    term("Exhaustion", &["exhaustion"], "the KV cache running out, and the workload that is meant to cause it."),
    term("Trace", &["at trace", "and trace"], "the workload of one request alone, followed through the engine."),
    term("Open loop", &["open loop", "offered load"], "requests arrive at a set rate, however slow the answers are."),
    term("Replay speed", &["replay speed*"], "how many times as fast as it was recorded the traffic is sent."),
    term("Window", &["window"], "the part of the time under load that is measured."),
    term(
        "Warm-up",
        &["warm-up", "warm up", "warmup"],
        "load that is sent before measuring, and that no figure counts.",
    ),
    term("Drain", &["drain"], "the wait for unfinished requests after the last one is sent."),
    term(
        "In flight",
        &["in flight", "backlog"],
        "sent and not yet finished. A backlog is the number of such requests.",
    ),
    term("Shard", &["shard", "shards"], "one process's part of a load that several processes send."),
    term("Lineup", &["lineup"], "the file that lists the engines to launch or to connect to."),
    term(
        "Seed, salt",
        &["seed", "salt"],
        "the seed decides lengths and arrival times, and the salt the prompts' words.",
    ),
    term("Request id", &["e#.l#.r#"], "e1.l6.r0.3 is engine 1, level 6, repeat 0 and request 3, each counted from 0."),
    term("Simulated", &["simulated engine*", "are simulated"], "from abreast's mock, which runs no model."),
    // Speed
    term("Throughput", &["throughput"], "output tokens a second, over all requests together."),
    term(
        "Speed per user",
        &["per user", "per-user", "each user's speed", "each user, p#"],
        "the tokens a second of one answer after its first token. It leaves out the wait for that token, so \
         multiplying it by the users does not give the total.",
    ),
    term("TTFT", &["ttft"], "time to first token, including any wait in the engine's queue."),
    term("TPOT", &["tpot"], "time per output token, the mean gap between one answer's tokens."),
    term(
        "ITL",
        &["itl"],
        "inter-token latency, each single gap between two tokens. It shows pauses that a mean hides.",
    ),
    term("End to end", &["end to end", "end-to-end"], "the time from sending a request to the end of its answer."),
    term("Event", &["events of a stream", "between events"], "one streamed message, which may hold several tokens."),
    term(
        "p50, p90, p99",
        &["p#"],
        "percentiles. Half of the values are at or below p50, the median, and 99% at or below p99.",
    ),
    term(
        "Brackets after a ratio",
        &["× ("],
        "its 95% interval. If the interval includes 1, the difference may be noise.",
    ),
    term(
        "95% interval",
        &["interval", "intervals"],
        "the range that very likely holds the true value, given how the measurements varied. Charts draw it as a whisker. \
         Engines are compared repeat by repeat, so a gap can be real where their whiskers overlap.",
    ),
    term(
        "Knee",
        &["knee"],
        "the lightest load that gives 90% of an engine's best throughput. More load adds mostly waiting.",
    ),
    term(
        "Overloaded",
        &["overload", "overloaded"],
        "requests arrive faster than they finish, so the queue keeps growing.",
    ),
    term("Stall", &["stall", "stalls", "stalled"], "an unusually long time without a token."),
    term("SLO", &["slo"], "service-level objective, the limits on latency and errors that the workload sets."),
    term(
        "Goodput",
        &["goodput", "good requests", "good tokens"],
        "the rate of only the good requests, or of their tokens: those within every limit of the workload, or, when \
         the cache runs out, those that finished in full.",
    ),
    term("Greedy", &["greedy"], "always taking the likeliest token, so the same prompt should give the same answer."),
    term("Depth", &["depth"], "the tokens of context that are already cached when the measured prompt arrives."),
    term("Cold start", &["cold start"], "launching an engine, and its first request after that."),
    // The cache
    term(
        "KV cache",
        &["kv"],
        "the engine's memory of the tokens that it has processed. Every running request needs room in it.",
    ),
    term(
        "Reuse",
        &["reuse", "reused", "reuses"],
        "taking the start of a prompt from the cache in place of computing it again, also called prefix caching.",
    ),
    term(
        "Ideal",
        &["ideal"],
        "what a cache without limits would reuse, which is all that a prompt's start shares with an earlier prompt.",
    ),
    term(
        "Attainable",
        &["attainable"],
        "the part of the ideal that this engine could reuse. It takes only whole blocks, and never a prompt's last token.",
    ),
    term("Block", &["block", "blocks"], "a fixed number of tokens that an engine caches as one unit."),
    term("Slot", &["slot", "slots"], "room for one running request. Further requests wait for a free one."),
    term(
        "Block rounding",
        &["block rounding"],
        "the miss between the attainable and the ideal, which no cache size avoids.",
    ),
    term(
        "Still being computed",
        &["still being computed"],
        "a miss because the request that first sent those tokens had not got its first token yet.",
    ),
    term("Evicted", &["evicted"], "a miss because those tokens had been dropped to make room for others."),
    term(
        "Held in another slot",
        &["held in another slot"],
        "a miss because each slot has its own cache, and the request got a slot without those tokens.",
    ),
    term("Unexplained", &["unexplained"], "a miss that none of the known causes accounts for."),
    term("Cold", &["cold, "], "a case in which the prompts share nothing."),
    term("Exact repeat", &["exact repeat"], "a case in which one prompt is sent again and again."),
    term("Shared system prompt", &["shared system prompt"], "a case in which prompts start alike and end differently."),
    term("The same at once", &["the same at once"], "a case in which prompts with the same start arrive together."),
    term("Changed first token", &["changed first token"], "a case in which prompts differ only in their first token."),
    term("Chat turns", &["chat turns"], "a case of conversations, in which each prompt holds the turns before it."),
    term("Demand", &["demand"], "the most KV cache that the open requests needed at once in order to finish."),
    term(
        "Split pool",
        &["split pool"],
        "each slot has a fixed share of the KV cache, and a request cannot grow beyond its share.",
    ),
    term("Unified pool", &["unified pool"], "all requests draw on one KV cache, until it is full for all of them."),
    term("Cut", &["cut", "cut short"], "ended before the planned length, without an error."),
    term("Whole answer", &["whole answer*"], "one that neither failed nor was cut short."),
    term(
        "Preemption",
        &["preempt*"],
        "the engine pauses a request to free its KV cache, and computes its tokens again when it goes on.",
    ),
    term("KV gauge", &["kv gauge", "own gauge"], "the engine's own metric of how full its KV cache is."),
    term("Cliff", &["cliff"], "the lightest load at which the KV cache ran out."),
    // Inside an engine
    term("Prefill", &["prefill*"], "computing the prompt, which must end before the first token."),
    term("Decode", &["decode"], "computing the answer, one token after another."),
    term("Batch", &["batch", "batches", "batched"], "the requests that the model computes together in one step."),
    term(
        "Probe",
        &["probe", "probes", "probed"],
        "timing code that abreast puts around chosen functions inside an engine.",
    ),
    term("Hand-off", &["hand-off*"], "passing a request or a token from one thread or process to another."),
    term("Held up by others", &["held up by others"], "paused, or waiting for the engine's work on other requests."),
    term("Template", &["template", "templates"], "the text that a model's chat format puts around the messages."),
    term("Detokenize", &["detokenize"], "turning tokens back into text."),
    term("Unaccounted", &["unaccounted"], "time in which no probe saw work for the request, or a wait."),
    // The set-up
    term(
        "Checkpoint",
        &["checkpoint"],
        "the model's weights, as a file or a folder. A context checkpoint is something else: the saved state of \
         layers that do not keep every token, from which a later prompt can resume.",
    ),
    term("Pinned", &["pinned"], "allowed to run only on certain CPUs."),
    term("Eager mode", &["eager mode"], "running the model without compiling it, which starts sooner and is slower."),
    term("Host cache", &["host cache"], "main memory in which an engine keeps prompts that have left its KV cache."),
    term(
        "Speculation",
        &["speculation"],
        "speculative decoding, which guesses several tokens ahead and checks them in one step.",
    ),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::document::UnexplainedTerms;

    #[test]
    fn every_spelling_can_be_found() {
        for term in TERMS {
            for spelling in term.spellings {
                let text = spelling.replace('#', "50").replace('*', "ed");
                let found = UnexplainedTerms::new(TERMS).take_used_in(&text);
                assert!(found.iter().any(|found| found.name == term.name), "{spelling}");
            }
        }
    }
}
