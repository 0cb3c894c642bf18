//! The answer about which flags to run: the gain with its interval and its cause, and what it costs.

use super::writer::AnswerWriter;
use crate::findings::gaps::{Gap, PartTime};
use crate::findings::latency::Latency;
use crate::findings::tuning::{Conclusion, Gain, MIN_REPEATS, Tuned};
use crate::findings::{Findings, LevelResult};
use crate::model::{Objective, SearchEnd, Status, Tuning, TuningTrial};
use crate::report::wording::gaps::{Side, describe, part_name};
use crate::report::wording::names::times;
use crate::text::{count, counted, figure, listed, percent};
use crate::time::Nanos;

/// A gain of this ratio is worth a second look.
const NOTABLE_GAIN: f64 = 1.05;

/// A setting is named for its lower latency if that is at most this share of the recommended one's, and if it has
/// at least the other share of its speed.
const NOTABLY_LOWER: f64 = 0.8;
const USEFUL_SPEED: f64 = 0.5;

/// Of the change in the mean request. A smaller part is not named.
const NOTABLE_SHARE: f64 = 0.1;

const WORDS_OF_A_FAILURE: &str = "it gave no figures";

struct Parts<'a> {
    findings: &'a Findings,
    tuning: &'a Tuning,
    tuned: &'a Tuned,
    trial: &'a TuningTrial,
    /// In the final round.
    winner: Option<&'a LevelResult>,
    own: Option<&'a LevelResult>,
}

/// As in "llama.cpp with --parallel 8".
pub fn setting_name(tuning: &Tuning, trial: &TuningTrial) -> String {
    let changes = if trial.is_own() { "your own settings".into() } else { listed(&trial.changes) };
    format!("{} with {changes}", tuning.engine_of(trial))
}

pub fn write(writer: &mut AnswerWriter) {
    let findings = writer.findings;
    let Some((tuning, tuned)) = findings.run.manifest.tuning.as_ref().zip(findings.tuned()) else { return };
    let Some(trial) = tuning.trial(tuned.trial) else { return };
    let mut entrants = tuning.final_round.iter().flat_map(|round| &round.entrants);
    let own = entrants.find(|entrant| entrant.is_own).and_then(|entrant| findings.result(&entrant.name, 0));
    let winner = tuned.winner.as_ref().and_then(|name| findings.result(name, 0));
    let parts = Parts { findings, tuning, tuned, trial, winner, own };
    match tuned.conclusion {
        Conclusion::Gain => parts.gain(writer),
        Conclusion::Keep => parts.keep(writer),
        Conclusion::OwnFailed => parts.own_failed(writer),
        Conclusion::Unproven => parts.unproven(writer),
    }
    writer.say_all(parts.lower_latencies());
    parts.caveats().into_iter().for_each(|caveat| writer.caveat(caveat));
}

impl Parts<'_> {
    fn objective(&self, result: &LevelResult) -> String {
        let value = match self.tuning.objective {
            Objective::Throughput => result.throughput(),
            Objective::Goodput => result.slo.as_ref().and_then(|slo| slo.goodput_tokens_per_s),
        };
        figure(value.unwrap_or(0.0))
    }

    fn name_of(&self, gain: &Gain) -> String {
        let mut entrants = self.tuning.final_round.iter().flat_map(|round| &round.entrants);
        let trial = entrants.find(|entrant| entrant.name == gain.engine).and_then(|it| self.tuning.trial(it.trial));
        trial.map_or(gain.engine.clone(), |trial| setting_name(self.tuning, trial))
    }

    /// As in "1.8× (1.6 to 2) the throughput of".
    fn size(&self, gain: &Gain) -> String {
        let objective = self.tuning.objective.name();
        let Some(ratio) = &gain.ratio else {
            let difference = &gain.difference;
            let (direction, ends) = match difference.value < 0.0 {
                true => ("less", difference.interval.map(|(low, high)| (-high, -low))),
                false => ("more", difference.interval),
            };
            let interval =
                ends.map(|(low, high)| format!(" ({} to {})", figure(low), figure(high))).unwrap_or_default();
            return format!("{} tokens/s{interval} {direction} {objective} than", figure(difference.value.abs()));
        };
        format!("{} the {objective} of", times(ratio))
    }

    fn own_name(&self) -> String {
        let mut entrants = self.tuning.final_round.iter().flat_map(|round| &round.entrants);
        let trial = entrants.find(|entrant| entrant.is_own).and_then(|entrant| self.tuning.trial(entrant.trial));
        match trial.filter(|_| self.tuning.spaces.len() > 1) {
            Some(trial) => format!("the best of your own settings, those of {}", self.tuning.engine_of(trial)),
            None => "your own settings".into(),
        }
    }

    fn gain(&self, writer: &mut AnswerWriter) {
        let gain = self.tuned.gains.iter().find(|gain| Some(&gain.engine) == self.tuned.winner.as_ref());
        let (Some(gain), Some(winner), Some(own)) = (gain, self.winner, self.own) else { return };
        writer.say(format!(
            "Use {}. {} it has {} {}: {} tokens/s against {}, over {}.",
            setting_name(self.tuning, self.trial),
            writer.at(0) + ",",
            self.size(gain),
            self.own_name(),
            self.objective(winner),
            self.objective(own),
            counted(gain.repeats, "interleaved repeat")
        ));
        writer.say_all(self.slo(winner, Some(own)));
        if own.has_no_good_request() && own.slo.as_ref().is_some_and(|slo| slo.goodput_tokens_per_s > Some(0.0)) {
            writer.say("The goodput of your own settings is only that of their warm-up.".into());
        }
        writer.say(self.cause(winner, own).unwrap_or("These repeats do not show its cause.".into()));
        writer.say_all(trade(winner, own));
        writer.say(self.answers(winner, own));
    }

    fn keep(&self, writer: &mut AnswerWriter) {
        let (trials, which) = (counted(self.tuning.trials.len(), "trial"), self.tuning.engine_of(self.trial));
        let which = if self.tuning.spaces.len() > 1 { format!(", and use {which}") } else { String::new() };
        let closest = self.tuned.gains.iter().max_by(|a, b| a.difference.value.total_cmp(&b.difference.value));
        let Some(closest) = closest else {
            writer.say(format!(
                "Keep what you have{which}: in {trials}, no other setting worked and answered as many requests in full."
            ));
            let failed = self.tuning.trials.iter().find_map(|trial| Some((trial, trial.failure.as_ref()?)));
            let cause =
                |(trial, failure)| format!("The first to fail was {}: {failure}", setting_name(self.tuning, trial));
            return writer.say_all(failed.map(cause));
        };
        writer.say(format!(
            "Keep what you have{which}: no setting was better beyond noise. The best other, {}, had {} {}, over {}.",
            self.name_of(closest),
            self.size(closest),
            self.own_name(),
            counted(closest.repeats, "interleaved repeat")
        ));
        if self.tuning.measured().all(|(_, figures)| figures.objective() == 0.0) && closest.difference.value == 0.0 {
            return writer.say("No setting got any request within the SLO. Loosen it, or lower the load.".into());
        }
        if self.findings.results().iter().filter(|result| result.level == 0).all(LevelResult::has_no_good_request) {
            return writer.say(
                "No setting of the final round got a measured request within the SLO, so any goodput is that of its \
                 warm-up. Loosen the SLO, or lower the load."
                    .into(),
            );
        }
        let most = closest.ratio.as_ref().map(|ratio| ratio.interval.map_or(f64::INFINITY, |(_, high)| high));
        if closest.breaks_more {
            writer.say("It also failed or cut short more requests.".into());
        } else if most.map_or(closest.difference.value > 0.0, |most| most >= NOTABLE_GAIN) {
            writer.say(
                "That does not rule out a gain. More --repeats and a longer --duration, with the --budget for them, \
                 narrow the interval."
                    .into(),
            );
        }
        writer.say_all(self.own.and_then(|own| self.slo(own, None)));
    }

    fn own_failed(&self, writer: &mut AnswerWriter) {
        let Some(winner) = self.winner else { return };
        writer.say(format!(
            "Use {}. {}, its {} is {} tokens/s.",
            setting_name(self.tuning, self.trial),
            writer.at(0),
            self.tuning.objective.name(),
            self.objective(winner)
        ));
        let failure = self.tuning.current_trials().find(|trial| trial.is_own()).and_then(|it| it.failure.as_deref());
        writer.say(format!("Your own settings do not work: {}", failure.unwrap_or(WORDS_OF_A_FAILURE)));
        writer.say_all(self.slo(winner, None));
    }

    fn unproven(&self, writer: &mut AnswerWriter) {
        let tuning = self.tuning;
        let speed = |trial: &TuningTrial| trial.figures.map_or(0.0, |figures| figures.objective());
        let own = tuning.measured().map(|(trial, _)| trial).filter(|trial| trial.is_own()).map(speed).reduce(f64::max);
        let against = own.filter(|_| !self.trial.is_own()).map(|own| format!(", against {} for your own", figure(own)));
        writer.say(format!(
            "Nothing is proven yet. The best so far {} is {}, with a {} of {} tokens/s in a brief trial{}.",
            tuning.at_load(),
            setting_name(tuning, self.trial),
            tuning.objective.name(),
            figure(speed(self.trial)),
            against.unwrap_or_default()
        ));
        let budget = tuning.needed_budget_ns.map(|needed| format!(" --budget {}m", (needed.as_secs() / 60.0).ceil()));
        let has_dropped_out = budget.is_none() && self.findings.run.manifest.status == Status::Complete;
        writer.say(match has_dropped_out {
            true => format!("Fewer than {MIN_REPEATS} repeats of the final round were complete; the warnings say why."),
            false => format!("To go on, add --resume{} to the same command.", budget.unwrap_or_default()),
        });
    }

    /// Where the final round played only a part of the workload.
    fn scope(&self) -> &'static str {
        let is_shortened = self.tuning.final_round.as_ref().is_some_and(|round| round.shortened_window_ns.is_some());
        if is_shortened || self.tuning.skipped_ns > Nanos::ZERO { " in the part that was played" } else { "" }
    }

    fn slo(&self, result: &LevelResult, own: Option<&LevelResult>) -> Option<String> {
        let slo = result.slo.as_ref()?;
        let good = |result: &LevelResult| percent(result.slo.as_ref().and_then(|slo| slo.good_share).unwrap_or(0.0));
        let subject = match (self.trial.is_own(), slo.passed) {
            (true, true) => "Your own settings meet",
            (true, false) => "Your own settings miss",
            (false, true) => "It meets",
            (false, false) => "It still misses",
        };
        let against = own.map_or(String::new(), |own| format!(", against {} with your own settings", good(own)));
        let growing = match own.is_some_and(|own| own.overload.is_some()) && result.overload.is_none() {
            true => " With yours the queue kept growing, so in a longer run that share falls, and the gain is larger.",
            false if result.overload.is_some() => " Its queue kept growing, so in a longer run that share falls.",
            false => "",
        };
        Some(format!(
            "{subject} the SLO{}: {} of the requests are within it{against}.{growing}",
            self.scope(),
            good(result)
        ))
    }

    fn cause(&self, winner: &LevelResult, own: &LevelResult) -> Option<String> {
        let times = |result: &LevelResult| self.findings.times_of(&result.engine, 0);
        let gap = Gap::between(times(own)?, times(winner)?)?;
        let side = |result: &LevelResult, name: &str| Some(Side::of(self.findings, &result.engine, 0)?.named(name));
        let tuned = format!("the tuned {}", self.tuning.engine_of(self.trial));
        let text = describe(&gap, "", &side(own, &own.engine)?, &side(winner, &tuned)?);
        let notable = gap.stages.iter().filter(|part| gap.share_of(part).abs() >= NOTABLE_SHARE);
        let change = |part: &PartTime| {
            format!(
                "{} ms {} in {}",
                figure(part.ms.abs()),
                if part.ms > 0.0 { "less" } else { "more" },
                part_name(part.name)
            )
        };
        let (before, after, changes) = (figure(gap.slower_ms), figure(gap.faster_ms), listed(notable.map(change)));
        let first = format!("The mean request goes from {before} to {after} ms: it spends {changes}.");
        let sentences = [vec![first], text.causes].concat().join(" ");
        Some(sentences.replace(". your ", ". Your ").replace(". the tuned ", ". The tuned "))
    }

    fn answers(&self, winner: &LevelResult, own: &LevelResult) -> String {
        let is_theirs = |a: &str, b: &str| (a, b) == (&*winner.engine, &*own.engine);
        let Some(check) = self.findings.greedy().iter().find(|it| is_theirs(&it.engine, &it.other_engine)) else {
            return "Whether it changes answers is not known, since the greedy check had no answer from both.".into();
        };
        let tokens = counted(self.tuning.final_round.as_ref().map_or(0, |round| round.greedy_tokens), "token");
        let prompts = counted(check.prompts, "prompt");
        match &check.earliest {
            None => format!("In their first {tokens}, its greedy answers to {prompts} are the same as yours."),
            Some(first) => format!(
                "It changes the greedy answers to {} of {prompts}, first at token {}: after “{}” it writes “{}”, and \
                 yours “{}”. Check its quality before you use it.",
                count(check.differing),
                first.token,
                first.before,
                first.text,
                first.other_text
            ),
        }
    }

    /// The trials that give up some speed for a much lower latency than the recommended setting's trial had.
    fn lower_latencies(&self) -> Vec<String> {
        let Some(chosen) = self.trial.figures else { return Vec::new() };
        let lowest = |latency: Latency| {
            let of = |trial: &TuningTrial| match latency {
                Latency::Ttft => trial.figures?.ttft_p50_ms,
                _ => trial.figures?.tpot_p50_ms,
            };
            let useful = self.tuning.measured().filter(|(trial, figures)| {
                let is_other = (trial.space, &trial.choice) != (self.trial.space, &self.trial.choice);
                is_other && figures.objective() >= USEFUL_SPEED * chosen.objective() && figures.broken_share == 0.0
            });
            let (ms, trial) = useful.filter_map(|(it, _)| Some((of(it)?, it))).min_by(|a, b| a.0.total_cmp(&b.0))?;
            let of_chosen = of(self.trial).filter(|of_chosen| ms <= NOTABLY_LOWER * of_chosen)?;
            // Only the final round may claim a gain.
            let share = trial.figures?.objective() / chosen.objective();
            let speed = if share < 1.0 { format!("at {} of the", percent(share)) } else { "with no loss of".into() };
            Some(format!(
                "For a lower {}: in the brief trials, {} had a median of {} ms against {}, {speed} {}.",
                latency.name(),
                setting_name(self.tuning, trial),
                figure(ms),
                figure(of_chosen),
                self.tuning.objective.name()
            ))
        };
        [Latency::Ttft, Latency::Tpot].into_iter().filter(|_| chosen.objective() > 0.0).filter_map(lowest).collect()
    }

    fn caveats(&self) -> Vec<String> {
        let tuning = self.tuning;
        let mut caveats = Vec::new();
        let serves_all = |result: &LevelResult| {
            let is_good = result.slo.as_ref().is_none_or(|slo| slo.passed);
            result.users.is_none() && result.overload.is_none() && result.lost_share() == 0.0 && is_good
        };
        if self.winner.is_some_and(serves_all) {
            caveats
                .push(format!("It keeps up with this load{}. A heavier load may favour other settings.", self.scope()));
        }
        if let Some(session) = tuning.uncovered_session_ns {
            caveats.push(format!(
                "A conversation takes about {session}, and the trials were too short for its later turns. A larger \
                 --budget lengthens them."
            ));
        }
        if matches!(tuning.search_end, Some(SearchEnd::OutOfTime | SearchEnd::TrialLimit)) {
            let remedy =
                if tuning.search_end == Some(SearchEnd::OutOfTime) { "a larger --budget" } else { "a smaller `vary`" };
            caveats.push(format!("The search still had settings to try, so {remedy} may find a better one."));
        }
        let start = Some(tuning.skipped_ns).filter(|skipped| *skipped > Nanos::ZERO);
        let start = start.map(|skipped| format!("from its busiest part on, which is {skipped} in"));
        let part = match tuning.final_round.as_ref().and_then(|round| round.shortened_window_ns) {
            Some(window) => {
                Some(format!("only {window} of the workload, {}", start.unwrap_or("from its start".into())))
            }
            None => start.map(|start| format!("the workload {start}")),
        };
        let is_open_loop = self.own.is_some_and(|own| own.users.is_none());
        let limit = if is_open_loop { " A queue that grows slowly shows only in a longer `run`." } else { "" };
        caveats.extend(part.map(|part| format!("To fit the budget, it played {part}.{limit}")));
        caveats
    }
}

fn trade(winner: &LevelResult, own: &LevelResult) -> Option<String> {
    let change = |latency: Latency| {
        let (ours, theirs) = latency.median_ms(winner).zip(latency.median_ms(own))?;
        Some(match (figure(theirs), figure(ours)) {
            (before, after) if before == after => format!("{} stays at {after} ms", latency.name()),
            (before, after) => format!("{} goes from {before} to {after} ms", latency.name()),
        })
    };
    let changes = listed([Latency::Ttft, Latency::Tpot].into_iter().filter_map(change));
    (!changes.is_empty()).then(|| format!("The median {changes}."))
}
