//! Steps, on a pass whose spans and operators are planted.

use std::collections::HashMap;

use super::*;
use crate::error::Result;
use crate::findings::Findings;
use crate::findings::path::RequestStage;
use crate::findings::warnings::WarningKind;
use crate::model::*;
use crate::time::{Epoch, Nanos};

const STEPS: u32 = 21;
const PREFILL_MS: i64 = 100;
const DECODE_MS: i64 = 10;
/// What a profiler takes to start, and to stop.
const START_MS: i64 = 2;
const STOP_MS: i64 = 30;

/// One request's prefill and 20 decode steps, twice in a row.
#[derive(Default)]
struct Planted {
    now: Nanos,
    requests: Vec<RequestRow>,
    tokens: HashMap<RequestId, Vec<TokenEvent>>,
    spans: Vec<Span>,
    operators: Vec<Operator>,
}

impl Streams for Planted {
    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        self.tokens.answers(run, positions, visit)
    }

    fn spans(&self, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        visit(&run.passes[0], &self.spans);
        Ok(())
    }

    fn operators(&self, _: &PassRow) -> Result<Vec<Operator>> {
        Ok(self.operators.clone())
    }
}

impl Planted {
    fn call(&mut self, id: &str, stage: Work, ms: i64) -> Span {
        let start_ns = self.now;
        self.now = self.now + Nanos::millis(ms);
        Span { request_ids: vec![id.into()], stage, start_ns, end_ns: self.now, ..Span::default() }
    }

    /// A sampled step takes `excess_ms` longer. Matrix products take 90% of a prefill, and 50% of a decode step.
    fn step(&mut self, id: &str, step: u32, excess_ms: Option<i64>) {
        let (plain_ms, tokens, matmul_share) =
            if step.is_multiple_of(STEPS) { (PREFILL_MS, 64, 0.9) } else { (DECODE_MS, 1, 0.5) };
        let sampling_start_ns = excess_ms.map(|_| self.now);
        self.now = self.now + Nanos::millis(excess_ms.map_or(0, |_| START_MS));
        let call = self.call(id, Work::Forward, plain_ms + excess_ms.unwrap_or(0));
        self.now = self.now + Nanos::millis(excess_ms.map_or(0, |_| STOP_MS));
        if excess_ms.is_some() {
            let at = |share: f64| call.start_ns + call.duration().times(share);
            let parts = [(OperatorClass::Matmul, 0.0, matmul_share), (OperatorClass::Attention, matmul_share, 0.95)];
            self.operators.extend(parts.map(|(class, start, end)| Operator {
                step,
                class,
                start_ns: at(start),
                end_ns: at(end),
                flops: (class == OperatorClass::Matmul).then_some(1000),
                ..Operator::default()
            }));
        }
        self.spans.push(Span {
            mark: Some(Mark::Batch),
            step: Some(step),
            tokens: vec![tokens],
            prefill_tokens: vec![if tokens > 1 { tokens } else { 0 }],
            positions: vec![if tokens > 1 { 0 } else { 63 + step % STEPS }],
            sampling_start_ns,
            sampling_end_ns: excess_ms.map(|_| self.now),
            ..call
        });
        let token = TokenEvent { time_ns: self.now, tokens: 1, ..TokenEvent::default() };
        self.tokens.entry(id.into()).or_default().push(token);
    }

    fn request(&mut self, index: u32, users: Option<u32>, sampled: &[u32], excess_ms: i64) {
        let id = format!("r{index}");
        let sent = self.now;
        let queued = self.call(&id, Work::Queue, 0);
        self.spans.push(queued);
        for step in index * STEPS..(index + 1) * STEPS {
            self.step(&id, step, sampled.contains(&step).then_some(excess_ms));
        }
        let written = self.call(&id, Work::Write, 0);
        self.spans.push(written);
        self.requests.push(RequestRow {
            engine: "e".into(),
            users,
            index: index.into(),
            due_ns: sent,
            sent_ns: Some(sent),
            first_token_ns: Some(self.tokens[id.as_str()][0].time_ns),
            last_token_ns: Some(self.now),
            end_ns: Some(self.now),
            input_tokens: Some(64),
            output_tokens: Some(STEPS),
            output_tokens_source: Some(CountSource::Server),
            outcome: Outcome::Ok,
            request_id: id.into(),
            ..RequestRow::default()
        });
    }
}

fn findings(users: Option<u32>, sampled: &[u32], excess_ms: i64) -> Findings {
    let mut planted = Planted::default();
    (0..2).for_each(|index| planted.request(index, users, sampled, excess_ms));
    let end = planted.now;
    let pass = PassRow { engine: "e".into(), window_end_ns: end, end_ns: end, complete: true, ..PassRow::default() };
    let probes = Some(Coverage { mechanism: Some(Means::Hooks), ..Coverage::default() });
    let about = About {
        engines: vec![EngineRecord { name: "e".into(), probes, ..EngineRecord::default() }],
        levels: vec![LevelRecord { users, operator_budget: Some(0.02), ..LevelRecord::default() }],
        ..About::default()
    };
    let manifest = Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about };
    let requests = planted.requests.clone();
    Findings::of(Run::new("run".into(), manifest, vec![pass], requests, MetricStore::default(), Box::new(planted)))
        .unwrap()
}

fn operator_warnings(findings: &Findings) -> usize {
    findings.warnings().iter().filter(|warning| warning.problem.kind() == WarningKind::Operators).count()
}

#[test]
fn sampled_steps_change_no_speed_figure() {
    let figures = |findings: &Findings| {
        let result = serde_json::to_value(&findings.results()[0]).unwrap();
        let keys = ["ttft_ms", "tpot_ms", "token_gap_ms", "end_to_end_ms", "output_tokens_per_s", "requests_per_s"];
        (keys.map(|key| result[key].clone()), findings.probes.levels[0].stages.total_ns)
    };
    let sampled = findings(Some(1), &[0, 2, 6, 30], 2);
    assert_eq!(figures(&sampled), figures(&findings(Some(1), &[], 0)));
    assert_eq!(sampled.results()[0].throughput(), Some(70.0), "42 tokens in 600 ms");
    assert_eq!(sampled.run.as_measured().requests[0].ttft(), Some(Nanos::millis(134)));
    assert!(sampled.probes.slowest.iter().all(|request| request.stalls.iter().all(|stall| stall.after_events == 0)));
}

#[test]
fn in_an_open_loop_arrivals_and_the_window_keep_their_times() {
    let found = findings(None, &[0, 2, 30], 2);
    let (retimed, measured) = (&found.run, found.run.as_measured());
    assert_eq!((&retimed.passes, retimed.requests[1].due_ns), (&measured.passes, Nanos::millis(368)));
    assert!(retimed.requests.iter().all(|request| request.end_to_end() == Some(Nanos::millis(300))));
    assert_eq!(found.probes.measured_time(retimed, 1, Nanos::millis(668)), Nanos::millis(702));
}

#[test]
fn a_requests_time_in_the_model_is_divided_as_the_samples_most_like_each_step() {
    let found = findings(Some(1), &[0, 2, 6], 2);
    let stages = &found.probes.levels[0].stages;
    let forward = stages.forward_ns.unwrap();
    let ms = |times: ClassTimes| {
        let parts = [times.of(OperatorClass::Matmul), times.of(OperatorClass::Attention), times.between_operators];
        parts.map(|time| time.as_millis().round())
    };
    assert_eq!((ms(forward.prefill), ms(forward.decode)), ([180.0, 10.0, 10.0], [200.0, 180.0, 20.0]));
    assert_eq!(forward.decode.total(), stages.time_in(RequestStage::Decode));
    let sample = found.probes.steps[0].steps.all[2].sample.as_ref().unwrap();
    let counted = sample.work(OperatorClass::Matmul).flops.unwrap();
    assert_eq!((counted.count, counted.time_ns), (1000.0, Nanos::millis(6)));
    assert_eq!(sample.work(OperatorClass::Attention).flops, None);
}

#[test]
fn a_sampled_step_without_a_twin_is_taken_to_be_inflated_as_the_others() {
    let found = findings(Some(1), &[0, 2, STEPS], 2);
    let prefill = &found.probes.steps[0].steps.all[0];
    assert_eq!((prefill.sample.as_ref().unwrap().twin_ns, prefill.plain_ns), (None, Nanos::millis(PREFILL_MS)));
}

#[test]
fn inflation_is_measured_against_plain_steps_and_too_much_is_a_warning() {
    for (excess_ms, warnings) in [(2, 0), (3, 1)] {
        let found = findings(Some(1), &[2, 6, 30], excess_ms);
        let sampling = &found.probes.sampling[0];
        assert!((sampling.inflation.unwrap() - excess_ms as f64 / 10.0).abs() < 1e-9, "{sampling:?}");
        assert_eq!(sampling.added_ns, Nanos::millis(3 * (START_MS + excess_ms + STOP_MS)));
        assert_eq!((sampling.sampled_steps(), operator_warnings(&found)), (3, warnings));
    }
}

#[test]
fn a_level_in_which_nothing_was_sampled_is_a_warning() {
    let found = findings(Some(1), &[], 0);
    assert_eq!((found.probes.levels[0].stages.forward_ns, operator_warnings(&found)), (None, 1));
}
