//! A search for capacity says so when it cannot plan its next load.

use crate::harness::Scratch;

#[test]
fn a_load_that_cannot_be_planned_fails_the_run_and_keeps_the_levels_before_it() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    // At 4 req/s the window ends after two rows. At 8 req/s it reaches the third, which is too long once it is scaled.
    scratch.write("rows.csv", "in,out\n10,2\n10,2\n9000000,2\n");
    let arrival = "arrival = { process = 'constant', rate = 4 }\nwindow.duration = '450ms'";
    let recording = "recording = { path = 'rows.csv', length_scale = 2, columns = { input = 'in', output = 'out' } }";
    scratch.write("w.toml", format!("{arrival}\n{recording}\nslo = {{ ttft = '1h', search = true }}"));
    scratch.replay(&mock.url, "").exits(2).says("8 req/s").says("10,000,000");
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
    assert_eq!(scratch.requests("mock").len(), 2);
}

#[test]
fn a_rate_that_leaves_the_window_empty_is_named_as_the_end_of_the_search() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 5ms --tpot 1ms");
    let load = "lengths = { input = 16, output = 2 }\narrival.rate = 4\nwindow.duration = '100ms'";
    scratch.write("w.toml", format!("{load}\nslo = {{ ttft = '1ms', search = true }}"));
    scratch.replay(&mock.url, "").exits(1);
    scratch.assert_warning("uncontrolled", &["search", "window"]);
}
