use super::belief::{Belief, FlagPrior, Observation, expected_improvement};
use super::failures::Suspects;
use super::load;
use super::space::{MAX_SETTINGS, Space};
use super::timing::{RoundSize, TurnCost};
use crate::engines::Lineup;
use crate::model::{KvPool, TrialFigures, Tuning, TuningTrial};
use crate::runner::{LevelPlan, entry_record};
use crate::time::Nanos;
use crate::workload::Suite;

/// For 8 users, whose requests take 700 tokens.
fn space(lineup: &str, allows_changed_answers: bool) -> Space {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, lineup).unwrap();
    let (lineup, varies) = Lineup::open_for_tuning(file.path(), MAX_SETTINGS).unwrap();
    let suite = Suite::parse("lengths = { input = 600, output = 100 }\narrival.users = 8").unwrap();
    let plan = LevelPlan::all(&suite).unwrap().remove(0);
    Space::new(&lineup, &lineup.entries[0], &varies[0], &plan, allows_changed_answers).unwrap()
}

/// Of each setting that fits.
fn arguments(space: &Space) -> Vec<String> {
    let configured = space.choices().filter_map(|choice| space.configure(&choice));
    configured.map(|configured| entry_record(&configured.lineup.entries[0]).args.join(" ")).collect()
}

const LLAMA: &str = "[[engine]]\nkind = 'llama.cpp'\nmodel = 'm'\n";

#[test]
fn a_varied_flag_replaces_the_users_own_in_any_spelling_and_the_pool_stays_within_the_lineups() {
    let lineup =
        format!("kv_tokens = 4096\n{LLAMA}args = ['-np', 2, '--mlock']\nvary = {{ --parallel = [2, 3, 5, 8] }}");
    // Eight slots of 512 tokens do not hold a request, and three of 1,365 would be rounded up past the limit.
    let expected = ["-np 2 --mlock", "--mlock --parallel 3 --ctx-size 3840", "--mlock --parallel 5 --ctx-size 3840"];
    assert_eq!(arguments(&space(&lineup, false)), expected);
}

#[test]
fn a_unified_pool_holds_slots_that_a_split_one_does_not() {
    let lineup = format!("kv_tokens = 4096\n{LLAMA}vary = {{ -np = [8], -kvu = [false, true] }}");
    let space = space(&lineup, false);
    assert_eq!(arguments(&space), ["-np 8 -kvu --ctx-size 4096"]);
    assert_eq!(space.configure(&[0, 1]).unwrap().kv_pool, KvPool::Unified);
}

#[test]
fn a_cache_of_another_precision_gets_the_same_memory() {
    let lineup =
        format!("kv_tokens = 8192\n{LLAMA}args = ['-np', 1]\nvary = {{ -ctk = ['f32', 'q8_0'], -ctv = ['f16'] }}");
    // Four bytes for a key and a value become 6, and 3.0625.
    let expected = ["-np 1 -ctk f32 --ctx-size 5376", "-np 1 -ctk q8_0 --ctx-size 10496"];
    assert_eq!(arguments(&space(&lineup, false)), expected);
}

#[test]
fn a_precision_from_a_variable_counts_too_and_slots_that_are_no_number_stay() {
    let lineup = format!("kv_tokens = 8192\n{LLAMA}args = ['-np', 1]\nvary = {{ LLAMA_ARG_CACHE_TYPE_K = ['f32'] }}");
    assert_eq!(arguments(&space(&lineup, false)), ["-np 1 --ctx-size 5376"]);
    assert_eq!(arguments(&space(&format!("{LLAMA}vary = {{ -np = [-1] }}"), false)), ["-np -1"]);
}

fn plan(workload: &str) -> LevelPlan {
    LevelPlan::all(&Suite::parse(workload).unwrap()).unwrap().remove(0)
}

#[test]
fn a_recording_is_tuned_from_its_busiest_part_at_its_own_speed() {
    let quiet = (0..40).map(|second| format!("{second},900,10\n"));
    let busy = (0..200).map(|tenth| format!("{},100,10\n", 60.0 + f64::from(tenth) / 10.0));
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    std::fs::write(
        &file,
        quiet.chain(busy).fold("arrival_s,input_tokens,output_tokens\n".to_owned(), |all, row| all + &row),
    )
    .unwrap();
    let whole = plan(&format!("recording = {{ path = {:?}, speed = 2, from = '10s' }}", file.path()));
    assert_eq!(load::busiest_start(&whole), Nanos::secs(25));
    let rest = load::prepared(&whole, Nanos::secs(25), &Lineup::default()).unwrap();
    assert_eq!((rest.demand.requests, rest.longest_request()), (200, 910));
    assert!((rest.demand.last_arrival.as_secs() - 9.95).abs() < 0.01);
}

#[test]
fn a_rate_in_stages_is_tuned_from_the_end_of_its_highest_ramp() {
    let stages =
        "[{ duration = '20s', rate = 1 }, { duration = '40s', rate = 1, to = 9 }, { duration = '5s', rate = 2 }]";
    let whole = plan(&format!("lengths = {{ input = 8, output = 8 }}\narrival.stages = {stages}"));
    let rest = load::prepared(&whole, load::busiest_start(&whole), &Lineup::default()).unwrap();
    let stages = &rest.level.workload.arrival.as_ref().unwrap().stages;
    let stages: Vec<_> = stages.iter().map(|stage| (stage.duration.0.as_secs(), stage.rate)).collect();
    assert_eq!(stages, [(10.0, 7.0), (5.0, 2.0)]);
}

#[test]
fn a_window_must_hold_every_turn_of_a_conversation() {
    let conversation = "conversation = { turns = 6, think_time = '2s' }\narrival.users = 4\nwindow.requests = 60";
    let plan = plan(&format!("lengths = {{ input = 8, output = 8 }}\n{conversation}"));
    assert_eq!(load::session_time(&plan, Nanos::secs(1)), Nanos::secs(16));
}

#[test]
fn the_users_own_cache_size_stays_where_nothing_bears_on_it() {
    assert_eq!(
        arguments(&space(&format!("{LLAMA}args = ['-np', 1, '-c', 1000]\nvary = {{ -t = [2] }}"), false)),
        ["-np 1 -c 1000 -t 2"]
    );
}

#[test]
fn the_neighbours_of_a_number_are_the_next_on_each_side_and_those_of_a_word_are_all_others() {
    let space =
        space(&format!("{LLAMA}vary = {{ -ub = [512, 16, 128, 2048, 64], -fa = ['on', 'off', 'auto'] }}"), false);
    let neighbours = [0, 1].map(|flag| space.flags[flag].next_to(2).collect::<Vec<_>>());
    assert_eq!(neighbours, [[0, 4], [0, 1]]);
}

#[test]
fn a_cache_that_is_larger_than_the_lineups_is_no_setting() {
    let lineup = format!("kv_tokens = 8192\n{LLAMA}args = ['-np', 1]\nvary = {{ -c = [1024, 16384] }}");
    assert_eq!(arguments(&space(&lineup, false)), ["-np 1 -c 1024"]);
}

#[test]
fn the_engine_files_list_has_no_more_slots_than_users_and_changes_no_answer_unless_allowed() {
    let lineup = format!("{LLAMA}args = ['-np', 3, '-t', 1]");
    let record = space(&lineup, false).record();
    assert_eq!(record.flags[0].values, ["1", "2", "4", "8", "3"]);
    assert!(record.flags.iter().all(|flag| !flag.changes_answers));
    assert_eq!(record.not_allowed, ["--cache-type-k", "--cache-type-v"]);
    let allowed = space(&lineup, true).record();
    assert_eq!(allowed.settings, 4 * record.settings);
    assert!(allowed.flags.iter().all(|flag| flag.flag != "--spec-type"), "random words cannot show its worth");
}

#[test]
fn a_final_round_fits_its_time_and_gives_up_window_and_finalists_before_repeats() {
    let (fixed, least_window, full_window) = (Nanos::secs(10), Nanos::secs(5), Nanos::secs(60));
    let cost = TurnCost { fixed, greedy_check: Nanos::ZERO, least_window, steady_window: least_window, full_window };
    let within = |seconds| cost.round_within(Nanos::secs(seconds), 3, 1);
    assert_eq!(within(3600), Some(RoundSize { entrants: 3, repeats: 6, window: full_window }));
    let sizes = [400, 200, 100].map(|seconds| within(seconds).map(|size| (size.entrants, size.repeats)));
    assert_eq!(sizes, [Some((3, 6)), Some((2, 6)), Some((2, 3))]);
    assert_eq!(within(80), None);
    let steady = |seconds| TurnCost { steady_window: Nanos::secs(20), ..cost }.round_within(Nanos::secs(seconds), 3, 1);
    assert_eq!(steady(400).map(|size| (size.entrants, size.window >= Nanos::secs(20))), Some((2, true)));
    assert_eq!(steady(200), within(200));
    assert!((100..2000).all(|seconds| cost.time(within(seconds).unwrap()) <= Nanos::secs(seconds) + Nanos(100)));
}

#[test]
fn a_failure_is_blamed_on_what_no_working_trial_had() {
    let trial = |choice: [usize; 3], works: bool| TuningTrial {
        choice: choice.to_vec(),
        figures: works.then(TrialFigures::default),
        ..TuningTrial::default()
    };
    let trials = vec![trial([0, 0, 0], true), trial([1, 0, 0], true), trial([0, 1, 0], true), trial([1, 1, 0], false)];
    let tuning = Tuning { trials, ..Tuning::default() };
    let chances = [[1, 1, 0], [1, 1, 1], [1, 0, 1]].map(|choice| Suspects::of(&tuning).chance_to_start((0, &choice)));
    assert!(chances[0] == 0.0 && chances[1] < 0.2 && chances[2] == 1.0, "{chances:?}");
}

#[test]
fn the_belief_adds_up_the_effects_of_flags_that_were_never_tried_together() {
    let flags = [vec![(); 3].into_iter().map(|()| FlagPrior { spread: 0.12, numbers: vec![None; 2] }).collect()];
    let tried = [([0, 0, 0], 0.0), ([1, 0, 0], 0.2), ([0, 1, 0], 0.1), ([0, 0, 1], -0.3), ([1, 0, 1], -0.1)];
    let observations = tried.iter().map(|(choice, value)| Observation { point: (0, choice), value: *value, at_s: 0.0 });
    let belief = Belief::new(&flags, observations.collect());
    let [own, first, both] = [&[0, 0, 0], &[1, 0, 0], &[1, 1, 0]].map(|choice| belief.at((0, choice)));
    // The flags may interact, so the sum of 0.3 is not taken in full.
    assert!((0.21..0.31).contains(&(both.mean - own.mean)), "{}", both.mean);
    assert!(belief.doubt(&own, &first) < belief.doubt(&own, &both));
}

#[test]
fn the_expected_improvement_of_an_even_chance_is_that_of_a_half_normal() {
    assert!((expected_improvement(0.0, 1.0) - 0.398_942).abs() < 1e-6);
    assert!((expected_improvement(5.0, 1.0) - 5.0).abs() < 1e-6 && expected_improvement(-5.0, 1.0) < 1e-6);
}
