//! A prediction's figures, its fit and its doubts, in words.

use crate::model::{
    Caveat, Figure, FitEvidence, FitRecord, Forecast, KvPool, Manifest, Predicted, Prediction, SchedulerKind,
    SeenShapes, ServerSettings, Setting, Variation, load_name,
};
use crate::text::{count, counted, figure, listed, percent};

/// Of an engine's time, in batches unlike the source's.
const NOTABLE_UNSEEN_SHARE: f64 = 0.1;

/// In the mean of a figure, when the source is simulated.
const POOR_FIT: f64 = 0.15;
const ROUNDED_UP: f64 = 1.05;
const NOTABLE_CACHE_ERROR: f64 = 0.05;

pub fn figure_name(figure: Figure) -> &'static str {
    match figure {
        Figure::OutputTokensPerS => "Output tokens/s",
        Figure::TtftMeanMs => "TTFT mean (ms)",
        Figure::TtftP99Ms => "TTFT p99 (ms)",
        Figure::TpotMeanMs => "TPOT mean (ms)",
        Figure::EndToEndMeanMs => "End to end mean (ms)",
    }
}

fn latency_name(figure: Figure) -> &'static str {
    match figure {
        Figure::TpotMeanMs => "TPOT",
        Figure::EndToEndMeanMs => "end-to-end time",
        _ => "TTFT",
    }
}

/// "120 (110 to 131)".
pub fn with_interval(predicted: &Predicted, unit: &str) -> String {
    let (low, high) = predicted.interval;
    format!("{}{unit} ({} to {})", figure(predicted.value), figure(low), figure(high))
}

pub fn signed_percent(share: f64) -> String {
    format!("{:+.1}%", (share * 1e3).round() / 10.0 + 0.0)
}

/// What follows "is predicted to".
pub fn outcome(forecast: &Forecast) -> String {
    let of = |figure: Figure, unit: &str| forecast.figures.get(&figure).map(|predicted| with_interval(predicted, unit));
    let Some(ttft) = of(Figure::TtftMeanMs, " ms") else {
        return "complete no request".into();
    };
    let tpot = of(Figure::TpotMeanMs, " ms").map_or(String::new(), |tpot| format!(" and TPOT of {tpot}"));
    let throughput = of(Figure::OutputTokensPerS, " tokens/s").unwrap_or_else(|| "no tokens".into());
    format!("write {throughput}, with a mean TTFT of {ttft}{tpot}")
}

/// What goes wrong, each in a few words.
pub fn setbacks(forecast: &Forecast) -> Vec<String> {
    let of_all = |requests: u64| format!("{} of {}", count(requests), counted(forecast.requests, "request"));
    let is_only_waiting = forecast.fills_kv_cache && forecast.failed + forecast.cut + forecast.preemptions == 0;
    let setbacks = [
        forecast.is_overloaded.then(|| "its queue keeps growing".to_owned()),
        (forecast.failed > 0).then(|| format!("it fails {}", of_all(forecast.failed))),
        (forecast.cut > 0).then(|| format!("it cuts {} short", of_all(forecast.cut))),
        (forecast.preemptions > 0).then(|| format!("it makes {}", counted(forecast.preemptions, "preemption"))),
        is_only_waiting.then(|| "requests wait for KV cache".to_owned()),
        slo_verdict(forecast).map(str::to_owned),
    ];
    setbacks.into_iter().flatten().collect()
}

fn slo_verdict(forecast: &Forecast) -> Option<&'static str> {
    Some(match forecast.meets_slo? {
        [true, true, _] => "it meets the SLO",
        [true, false, _] => "it meets the SLO, though not at the slow end of the interval",
        [false, _, true] => "it misses the SLO, though not at the fast end of the interval",
        [false, _, false] => "it misses the SLO",
    })
}

/// A further sentence, or nothing.
pub fn then(forecast: &Forecast) -> String {
    let setbacks = listed(setbacks(forecast));
    if setbacks.is_empty() { setbacks } else { format!(" Then {setbacks}.") }
}

pub fn setting(settings: &ServerSettings, setting: Setting) -> String {
    match setting {
        Setting::Slots => counted(settings.slots, "slot"),
        Setting::BatchTokens => format!("{} tokens a batch", count(settings.batch_tokens)),
        Setting::MicroBatchTokens => {
            format!("{} tokens a forward pass", count(settings.micro_batch_tokens.unwrap_or(settings.batch_tokens)))
        }
        Setting::KvTokens => format!("{} KV tokens", count(settings.pool_tokens())),
        Setting::BlockTokens => format!("blocks of {}", count(settings.block_tokens)),
        Setting::KvPool if settings.kv_pool == KvPool::Split => "a split pool".into(),
        Setting::KvPool => "a unified pool".into(),
        Setting::PrefixCaching => format!("prefix caching {}", if settings.prefix_caching { "on" } else { "off" }),
        Setting::HostCacheTokens => format!("a host cache of {} tokens", count(settings.host_cache_tokens)),
        Setting::Replicas => counted(settings.replicas, "replica"),
        Setting::Routing => format!("{} routing", settings.routing.name()),
    }
}

pub fn settings(settings: &ServerSettings) -> String {
    let last = if settings.scheduler == SchedulerKind::Slots { Setting::KvPool } else { Setting::BlockTokens };
    let off = (!settings.prefix_caching).then_some(Setting::PrefixCaching);
    let each = [Setting::Slots, Setting::BatchTokens, Setting::KvTokens, last].into_iter().chain(off);
    let each = listed(each.map(|which| setting(settings, which)));
    match settings.replicas {
        1 => each,
        _ => format!(
            "{} behind {}, each with {each}",
            setting(settings, Setting::Replicas),
            setting(settings, Setting::Routing)
        ),
    }
}

/// Its name in a table or a chart.
pub fn variation(variation: &Variation, forecast: &Forecast) -> String {
    let settings = &forecast.settings;
    match variation {
        Variation::Setting(Setting::Slots, _)
            if settings.pool_tokens() as f64 > ROUNDED_UP * settings.kv_tokens as f64 =>
        {
            format!("{}, which take {}", setting(settings, Setting::Slots), setting(settings, Setting::KvTokens))
        }
        Variation::AsItWas => "the source's settings".into(),
        Variation::Load(factor, label) => format!("{}× the load ({label})", figure(*factor)),
        Variation::Setting(which, _) => setting(&forecast.settings, *which),
    }
}

pub fn fit(fit: &FitRecord) -> String {
    let evidence = match fit.evidence {
        FitEvidence::Batches => "probed batches",
        FitEvidence::TokenTimes => "token times",
        FitEvidence::RequestTimes => "first and last token times",
    };
    let errors = listed(
        fit.errors.iter().map(|(figure, error)| format!("{} in {}", signed_percent(*error), latency_name(*figure))),
    );
    let by_pass = fit.pass_errors.get(&Figure::EndToEndMeanMs).map(|error| error.exp_m1());
    let overall = fit.errors.get(&Figure::EndToEndMeanMs).map_or(0.0, |error| error.abs());
    let by_pass = by_pass.filter(|error| *error > overall + 0.005);
    let by_pass = by_pass.map_or(String::new(), |error| format!(", and a single pass by typically {}", percent(error)));
    let agreement = fit.agreement.map_or(String::new(), |found| {
        format!(
            " The simulated scheduler makes the same batch in {} of {}.",
            count(found.same_steps),
            counted(found.steps, "probed step")
        )
    });
    format!(
        "{} is fitted to the {evidence} of {}. Simulated again, their means are off by {errors}{by_pass}.{agreement}",
        fit.engine,
        counted(fit.requests, "request")
    )
}

/// The warnings of a predicted run, besides those that were stored with it.
pub fn doubts(prediction: &Prediction, manifest: &Manifest) -> Vec<Caveat> {
    let mut doubts = Vec::new();
    let mut doubt = |message: String, remedy: &str| doubts.push(Caveat { message, remedy: remedy.into() });
    for (number, fit) in prediction.fits.iter().enumerate() {
        let engine = &fit.engine;
        let own = || prediction.levels.iter().filter(move |level| level.fit == number);
        // A host cache matters only where prompts are shared.
        let matters = |which: &&Setting| {
            **which != Setting::HostCacheTokens || own().any(|level| level.forecast.cached_share > Some(0.01))
        };
        let assumed = listed(fit.assumed.iter().filter(matters).map(|which| setting(&fit.settings, *which)));
        if !assumed.is_empty() {
            doubt(
                format!("the source does not give all of {engine}'s settings, so it is taken to have had {assumed}"),
                "if it had others, give them, as in --was slots=128 --was kv_tokens=400000",
            );
        }
        if !fit.errors.contains_key(&Figure::TtftMeanMs) {
            let message = format!(
                "the source has no first-token times of {engine}, so its TTFT and TPOT are only inferred from whole requests"
            );
            doubt(message, "trust its end-to-end times; a source with streamed answers tells prefill from decode");
        }
        if let Some(level) = own().find(|level| {
            level.forecast.settings.pool_tokens() as f64 > ROUNDED_UP * level.forecast.settings.kv_tokens as f64
        }) {
            let settings = &level.forecast.settings;
            let (asked, got) = (count(settings.kv_tokens), count(settings.pool_tokens()));
            let message = format!(
                "{} rounds each slot up to a multiple of {} tokens, so it has {got} KV tokens and not {asked}",
                level.engine, settings.block_tokens
            );
            doubt(message, "allow for that memory, or give it fewer slots");
        }
        let worst = fit.errors.iter().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs()));
        if let Some((figure, error)) = worst.filter(|(_, error)| error.abs() > POOR_FIT) {
            let message = format!(
                "the fit of {engine} misses the mean {} of its own source by {}",
                latency_name(*figure),
                signed_percent(*error)
            );
            doubt(
                message,
                "check its settings and --was, and that nothing else used the engine or its machine during the source",
            );
        }
        if let Some((measured, simulated)) = fit.cached_shares.filter(|(a, b)| (a - b).abs() > NOTABLE_CACHE_ERROR) {
            let message = format!(
                "{engine} reused {} of the source's prompts, and its simulation {}",
                percent(measured),
                percent(simulated)
            );
            doubt(
                message,
                "the cost of prefill is then fitted wrongly; fit to `abreast run profile`, whose prompts share nothing",
            );
        }
        let unseen: Vec<_> = own().filter(|level| level.forecast.unseen_share >= NOTABLE_UNSEEN_SHARE).collect();
        if let Some(furthest) = unseen.iter().max_by(|a, b| a.forecast.unseen_share.total_cmp(&b.forecast.unseen_share))
        {
            let others = if unseen.len() > 1 {
                format!("; {} of its levels leave the source in this way", unseen.len())
            } else {
                String::new()
            };
            let message = format!(
                "at {}, {} {}{others}",
                load_name(&manifest.label(furthest.level)),
                furthest.engine,
                outside(&furthest.forecast, &fit.seen)
            );
            doubt(
                message,
                "their costs are extrapolated, and the intervals are wider for it; a source with such batches would settle them",
            );
        }
        if let Some(tokens) =
            fit.seen.only_prompt_tokens.filter(|_| own().any(|level| level.forecast.has_other_prompts))
        {
            let message = format!(
                "the source's prompts all had about {}, so what other lengths cost on {engine} is a guess",
                counted(tokens, "token")
            );
            doubt(message, "the intervals are wider for it; fit to `abreast run profile`, which has many lengths");
        }
        if let Some(level) = own().find(|level| level.forecast.has_other_host_cache) {
            let message = format!(
                "at {}, {} has another number of prompts in its host cache than its source had, and each costs every new request some time",
                load_name(&manifest.label(level.level)),
                level.engine
            );
            doubt(
                message,
                "its prefills are short enough for that to matter, so the intervals are wider; fit to a run of this workload",
            );
        }
        if let Some(level) = own().find(|level| !fit.kv_pools.contains(&level.forecast.settings.kv_pool)) {
            let message = format!(
                "{} has {}, and its source had {}",
                level.engine,
                setting(&level.forecast.settings, Setting::KvPool),
                setting(&fit.settings, Setting::KvPool)
            );
            doubt(
                message,
                "attention reads other cells in each, so the intervals are wider; fit to a run with this pool",
            );
        }
    }
    doubts
}

/// "spends 80% of its time in batches unlike the source's, with up to 64 requests against 16".
fn outside(forecast: &Forecast, seen: &SeenShapes) -> String {
    let names = ["requests", "tokens in a forward pass", "tokens of context"];
    let sizes = forecast.largest_batch.sizes().into_iter().zip(seen.largest.sizes()).zip(names);
    let beyond = sizes.filter(|((size, seen), _)| SeenShapes::is_beyond(*size, *seen));
    let how =
        listed(beyond.map(|((size, seen), name)| format!("up to {} {name} against {}", count(size), count(seen))));
    let how = if how.is_empty() {
        format!("fewer requests in a batch than the {} or more that those had", count(seen.fewest_requests))
    } else {
        how
    };
    format!("spends {} of its time in batches unlike the source's, with {how}", percent(forecast.unseen_share))
}
