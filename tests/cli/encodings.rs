//! Files that are not all UTF-8.

use crate::harness::Scratch;

#[test]
fn session_ids_that_differ_only_in_invalid_bytes_stay_different() {
    let scratch = Scratch::new();
    let header = b"Timestamp,Session ID,Model,Request tokens,Response tokens\n";
    scratch.write(
        "t.csv",
        [&header[..], b"1,Jos\xe9,m,10,5\n2,Ren\xe9,m,10,5\n3,Ren\xe8,m,10,5\n4,Jos\xe9,m,10,5\n"].concat(),
    );
    let inspected = scratch.ok("inspect t.csv --json");
    assert_eq!((&inspected.json()["levels"][0]["sessions"], &*inspected.stderr), (&3.into(), ""));
}

#[test]
fn a_prompt_with_an_invalid_byte_is_sent_and_its_line_is_named_once() {
    let scratch = Scratch::new();
    scratch.write("t.csv", b"when,prompt,out\n1,plain words,5\n2,caf\xe9 au lait,5\n3,th\xe9,5\n");
    let columns = "--set recording.time_unit=s --set recording.columns={time=\"when\",text=\"prompt\",output=\"out\"}";
    let inspected = scratch.ok(&format!("inspect t.csv --json {columns}")).says("t.csv:3").says("UTF-8");
    assert_eq!((&inspected.json()["requests"], inspected.stderr.lines().count()), (&3.into(), 1));
}

#[test]
fn one_invalid_byte_leaves_the_rest_of_a_file_as_it_is() {
    let scratch = Scratch::new();
    let workload = "lengths = { input = 8, output = 2 }\narrival.users = 1\n[[case]]\nname = \"größe\"\n";
    scratch.write("w.toml", [workload.as_bytes(), b"# caf\xe9\n"].concat());
    let inspected = scratch.ok("inspect w.toml --json").says("w.toml:5").says("UTF-8");
    assert_eq!(inspected.json()["levels"][0]["label"], "größe, 1 user");
}
