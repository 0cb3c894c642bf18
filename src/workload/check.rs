//! The rules that span several keys of a workload, or that a type cannot state.

use std::fmt::Display;
use std::ops::RangeInclusive;

use hyper::header::{HeaderName, HeaderValue};

use super::{Arrival, ArrivalProcess, Endpoint, MAX_TOKENS, Workload};
use crate::error::Result;
use crate::input::Document;
use crate::time::Nanos;

const MAX_USERS: u32 = 100_000;
const RATES: RangeInclusive<f64> = 1e-6..=1e6;
const MAX_LEVELS: usize = 1000;
const MAX_STAGES: usize = 1000;
const MAX_TURNS: u32 = 1000;
const SHARE: RangeInclusive<f64> = 0.0..=1.0;

/// Request fields that abreast sets itself, each with what to do instead.
const RESERVED_FIELDS: [(&str, &str); 7] = [
    ("prompt", "describe prompts under [lengths] or [prompts]"),
    ("messages", "describe prompts under [lengths] or [prompts]"),
    ("max_tokens", "set lengths.output"),
    ("max_completion_tokens", "set lengths.output"),
    ("stream", "every request is streamed, since that is how tokens are timed"),
    ("model", "choose the model with --model, or in the lineup"),
    ("n", "each request is timed as one answer; raise the number of users"),
];
const RESERVED_RESPONSES_FIELDS: [(&str, &str); 2] =
    [("input", "describe prompts under [lengths] or [prompts]"), ("max_output_tokens", "set lengths.output")];

struct Checker<'a> {
    workload: &'a Workload,
    document: &'a Document,
}

/// Runs before the keys are read, so that this is said in place of a missing key of `[lengths]`.
pub fn check_sources(document: &Document) -> Result<()> {
    if !(document.has("recording") && document.has("lengths")) {
        return Ok(());
    }
    let error = document.error_at("lengths", "[lengths] and [recording] both give lengths");
    Err(error.help("remove one of them; recording.length_scale and recording.output_scale change recorded lengths"))
}

pub fn check(workload: &Workload, document: &Document) -> Result<()> {
    let checker = Checker { workload, document };
    checker.traffic()?;
    if let Some(arrival) = &workload.arrival {
        checker.arrival(arrival)?;
    }
    checker.prefix()?;
    checker.conversation()?;
    checker.recording()?;
    checker.window()?;
    checker.request()?;
    checker.slo()
}

impl Checker<'_> {
    fn refuse_if(&self, is_invalid: bool, key: &str, message: &str, help: &str) -> Result<()> {
        if is_invalid { Err(self.document.error_at(key, message).help(help)) } else { Ok(()) }
    }

    fn check_range<T: PartialOrd + Display>(
        &self,
        key: &str,
        value: impl Into<Option<T>>,
        range: RangeInclusive<T>,
    ) -> Result<()> {
        match value.into() {
            Some(value) if !range.contains(&value) => {
                let error = self.document.error_at(key, format!("`{key}` cannot be {value}"));
                Err(error.help(format!("give a value from {} to {}", range.start(), range.end())))
            }
            _ => Ok(()),
        }
    }

    fn traffic(&self) -> Result<()> {
        let Workload { lengths, recording, arrival, prompts, .. } = self.workload;
        if recording.is_some() {
            let both = "prompts.texts and [recording] both give prompts";
            return self.refuse_if(!prompts.texts.is_empty(), "prompts.texts", both, "remove one of them");
        }
        let help = "add [lengths] with `input = 256` and `output = 64`, or a [recording]";
        self.refuse_if(lengths.is_none(), "lengths", "the workload has no [lengths]", help)?;
        let help = "add [arrival] with `users = 8`, or with `rate = 2`";
        self.refuse_if(arrival.is_none(), "arrival", "the workload has no [arrival]", help)?;
        let has_input = lengths.as_ref().is_some_and(|lengths| lengths.input.is_some());
        let has_texts = !prompts.texts.is_empty();
        self.refuse_if(!has_input && !has_texts, "lengths", "missing key `input`", "add `input = 256`")?;
        let both = "prompts.texts already decides the prompts' lengths";
        self.refuse_if(has_input && has_texts, "lengths.input", both, "remove `input`")?;
        let empty = prompts.texts.iter().any(|text| text.trim().is_empty());
        self.refuse_if(empty, "prompts.texts", "a prompt is empty", "remove it")
    }

    fn arrival(&self, arrival: &Arrival) -> Result<()> {
        let closed = arrival.process() == ArrivalProcess::Closed;
        let closed_keys = [
            ("users", arrival.users.is_some()),
            ("think_time", arrival.think_time.is_some()),
            ("stagger", arrival.stagger.is_some()),
        ];
        let open_keys =
            [("rate", arrival.rate.is_some()), ("stages", !arrival.stages.is_empty()), ("cv", arrival.cv.is_some())];
        let (inapplicable_keys, kind) = if closed { (open_keys, "a closed") } else { (closed_keys, "an open") };
        for (key, given) in inapplicable_keys {
            let help = "`closed` takes `users`; `poisson`, `constant` and `gamma` take a `rate`";
            self.refuse_if(given, &format!("arrival.{key}"), &format!("`{key}` has no meaning in {kind} loop"), help)?;
        }
        let users = arrival.users.as_ref().map_or(&[][..], |sweep| sweep.values());
        let rates = arrival.rate.as_ref().map_or(&[][..], |sweep| sweep.values());
        let (key, levels) = if closed { ("users", users.len()) } else { ("rate", rates.len()) };
        let full_key = format!("arrival.{key}");
        let help = format!("add `{key} = 4`, or a list like `{key} = [1, 4, 16]`");
        self.refuse_if(levels + arrival.stages.len() == 0, &full_key, &format!("{kind} loop needs `{key}`"), &help)?;
        self.refuse_if(levels > MAX_LEVELS, &full_key, "the sweep has too many levels", "the limit is 1,000")?;
        users.iter().try_for_each(|users| self.check_range("arrival.users", *users, 1..=MAX_USERS))?;
        rates.iter().try_for_each(|rate| self.check_range("arrival.rate", *rate, RATES))?;
        self.stages(arrival)?;
        let gamma = arrival.process() == ArrivalProcess::Gamma;
        let help = "`cv = 2` with `process = \"gamma\"` is twice as uneven as Poisson";
        self.refuse_if(gamma && arrival.cv.is_none(), "arrival.process", "gamma arrivals need `cv`", help)?;
        self.refuse_if(!gamma && arrival.cv.is_some(), "arrival.cv", "only gamma arrivals have a `cv`", help)?;
        self.check_range("arrival.cv", arrival.cv, 0.01..=30.0)
    }

    fn stages(&self, arrival: &Arrival) -> Result<()> {
        let both = arrival.rate.is_some() && !arrival.stages.is_empty();
        self.refuse_if(both, "arrival.rate", "`rate` and `stages` both give the rate", "remove one of them")?;
        let too_many = arrival.stages.len() > MAX_STAGES;
        self.refuse_if(too_many, "arrival.stages", "there are too many stages", "the limit is 1,000")?;
        for (position, stage) in arrival.stages.iter().enumerate() {
            self.check_range(&format!("arrival.stages.{position}.rate"), stage.rate, 0.0..=*RATES.end())?;
            self.check_range(&format!("arrival.stages.{position}.to"), stage.to, 0.0..=*RATES.end())?;
            let key = format!("arrival.stages.{position}.duration");
            self.refuse_if(stage.duration.0 == Nanos::ZERO, &key, "the stage has a duration of 0", "remove it")?;
        }
        Ok(())
    }

    fn prefix(&self) -> Result<()> {
        let Workload { prefix, lengths, .. } = self.workload;
        self.check_range("prefix.ratio", prefix.ratio, SHARE)?;
        self.check_range("prefix.groups", prefix.groups, 1..=u32::MAX)?;
        self.check_range("prefix.exponent", prefix.exponent, 0.0..=100.0)?;
        let input = lengths.as_ref().and_then(|lengths| lengths.input.as_ref());
        let is_shared = prefix.ratio > 0.0 || prefix.tokens.is_some();
        let help = "remove [prefix]; recordings and given texts bring their own";
        self.refuse_if(is_shared && input.is_none(), "prefix", "a shared prefix needs `lengths.input`", help)?;
        let both = prefix.ratio > 0.0 && prefix.tokens.is_some();
        self.refuse_if(both, "prefix.tokens", "`ratio` and `tokens` both size the prefix", "remove one of them")?;
        let longest = input.map_or(MAX_TOKENS, |input| input.max);
        self.check_range("prefix.tokens", prefix.tokens, 0..=longest)?;
        self.check_range("prefix.unique_head", prefix.unique_head, 0..=longest)?;
        let primes_without_length = prefix.prime && prefix.tokens.is_none();
        self.refuse_if(
            primes_without_length,
            "prefix.prime",
            "priming needs a prefix of fixed length",
            "set prefix.tokens",
        )?;
        self.check_range("prefix.groups", prefix.prime.then_some(prefix.groups), 1..=10_000)
    }

    fn conversation(&self) -> Result<()> {
        let Some(conversation) = &self.workload.conversation else { return Ok(()) };
        self.check_range("conversation.system", conversation.system, 0..=MAX_TOKENS)?;
        self.check_range("conversation.tools", conversation.tools, 0..=MAX_TOKENS)?;
        self.check_range("conversation.subagents", conversation.subagents, 0..=100)?;
        let subagent_turns = conversation.subagents.saturating_mul(conversation.subagent_turns.max);
        let key = if conversation.turns.max > subagent_turns { "turns" } else { "subagent_turns" };
        self.refuse_if(
            conversation.turns.max.saturating_add(subagent_turns) > MAX_TURNS,
            &format!("conversation.{key}"),
            "a conversation may run past the limit of 1,000 turns, its sub-agents' included",
            &format!("lower `{key}`, or give it a `max`"),
        )?;
        let sets_turns = conversation.turns.max > 1 || conversation.system > 0 || conversation.subagents > 0;
        let sets_turns = sets_turns || conversation.followup.is_some() || conversation.tools > 0;
        let help = "with a recording, [conversation] takes only `history` and `think_time`";
        self.refuse_if(
            sets_turns && self.workload.recording.is_some(),
            "conversation",
            "a recording has its own turns",
            help,
        )
    }

    fn recording(&self) -> Result<()> {
        let Some(recording) = &self.workload.recording else { return Ok(()) };
        let speeds = recording.speeds();
        speeds.iter().try_for_each(|speed| self.check_range("recording.speed", *speed, RATES))?;
        let is_empty = recording.speed.is_some() && speeds.is_empty();
        self.refuse_if(is_empty, "recording.speed", "the list of speeds is empty", "write it like [1, 2, 4]")?;
        let too_many = speeds.len() > MAX_LEVELS;
        self.refuse_if(too_many, "recording.speed", "the sweep has too many levels", "the limit is 1,000")?;
        self.check_range("recording.rate", recording.rate, RATES)?;
        self.check_range("recording.length_scale", recording.length_scale, 1e-6..=1000.0)?;
        self.check_range("recording.output_scale", recording.output_scale, 1e-6..=1000.0)?;
        self.check_range("recording.sample", recording.sample, 1e-9..=1.0)?;
        self.check_range("recording.block_tokens", recording.block_tokens, 1..=MAX_TOKENS)?;
        let both = recording.speed.is_some() && recording.rate.is_some();
        self.refuse_if(both, "recording.rate", "`speed` and `rate` both set the pace", "remove one of them")?;
        let paced = recording.speed.is_some() || recording.rate.is_some() || recording.max_idle.is_some();
        let help = "remove [arrival] to keep the recorded times, or remove `speed`, `rate` and `max_idle`";
        let replaced = "[arrival] replaces the recorded times, so their pace cannot be changed";
        self.refuse_if(paced && self.workload.arrival.is_some(), "arrival", replaced, help)?;
        let empty = recording.until.is_some_and(|until| until.0 <= recording.from.0);
        self.refuse_if(empty, "recording.until", "`until` is not after `from`", "both count from the first request")
    }

    fn window(&self) -> Result<()> {
        let Workload { window, stall_timeout, scrape_interval, cancel, cache, .. } = self.workload;
        self.check_range("window.repeats", window.repeats, 1..=1000)?;
        self.check_range("window.requests", window.requests, 1..=1_000_000_000)?;
        self.check_range(
            "window.duration",
            window.duration.map(|duration| duration.0),
            Nanos::millis(1)..=Nanos::secs(366 * 86_400),
        )?;
        self.check_range("stall_timeout", stall_timeout.0, Nanos::millis(1)..=Nanos::secs(86_400))?;
        self.check_range("scrape_interval", scrape_interval.0, Nanos::millis(10)..=Nanos::secs(86_400))?;
        self.check_range("cancel.share", cancel.share, SHARE)?;
        self.check_range("cache.kv_tokens", cache.kv_tokens, 256..=u32::MAX)?;
        self.check_range("cache.slots", cache.slots, 1..=MAX_USERS)
    }

    fn request(&self) -> Result<()> {
        let request = &self.workload.request;
        let of_endpoint: &[(&str, &str)] = match self.workload.endpoint {
            Endpoint::Responses => &RESERVED_RESPONSES_FIELDS,
            Endpoint::Messages => &[("system", "set conversation.system")],
            Endpoint::Completions | Endpoint::Chat => &[],
        };
        let has_tools = self.workload.conversation.as_ref().is_some_and(|conversation| conversation.tools > 0);
        let of_tools = has_tools.then_some(&("tools", "remove it, or conversation.tools"));
        for &(field, help) in RESERVED_FIELDS.iter().chain(of_endpoint).chain(of_tools) {
            let message = format!("`{field}` cannot be given here: abreast sets it");
            self.refuse_if(request.body.contains_key(field), &format!("request.body.{field}"), &message, help)?;
        }
        for (name, value) in &request.headers {
            crate::secrets::redact_named(name, value);
            let key = format!("request.headers.{name}");
            let valid = HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok();
            let help = "a name has no spaces or colons, and a value no line breaks";
            self.refuse_if(!valid, &key, "this is not a valid HTTP header", help)?;
            let reserved = ["content-length", "transfer-encoding", "connection", "x-request-id", "accept-encoding"];
            let message = "this header cannot be given here: abreast sets it";
            self.refuse_if(reserved.contains(&name.to_lowercase().as_str()), &key, message, "remove it")?;
            let is_given_twice = request.traceparent && name.eq_ignore_ascii_case("traceparent");
            self.refuse_if(is_given_twice, &key, message, "remove it, or request.traceparent")?;
        }
        Ok(())
    }

    fn slo(&self) -> Result<()> {
        let Workload { slo, arrival, .. } = self.workload;
        self.check_range("slo.error_rate", slo.error_rate, SHARE)?;
        self.check_range("slo.attainment", slo.attainment, 0.01..=1.0)?;
        let help = "add `ttft`, `tpot`, `e2e` or `error_rate`";
        self.refuse_if(slo.search && !slo.is_set(), "slo.search", "there is no limit to search against", help)?;
        let fixed_load = arrival.as_ref().is_some_and(|arrival| !arrival.stages.is_empty());
        let help = "give [arrival] the `users` or the `rate` to start from";
        self.refuse_if(slo.search && fixed_load, "slo.search", "there is no load to vary", help)
    }
}
