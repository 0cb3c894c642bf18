//! Tables that are not as abreast wrote them give the right figures or none, and the journal outlives unreadable ones.

use std::fs::File;
use std::sync::Arc;

use parquet::data_type::{BoolType, ByteArrayType, Int32Type, Int64Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Scratch, int};

/// Writes `run/tokens.parquet` as another program would, without abreast's metadata and in row groups of 7 rows.
fn write_tokens(scratch: &Scratch, rows: &[Value]) {
    let schema = "message row { required binary request_id (STRING); required binary kind (STRING); \
        required int64 time_ns; required int32 tokens; required boolean assumed; required boolean merged; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let file = File::create(scratch.path("run/tokens.parquet")).unwrap();
    let mut file = SerializedFileWriter::new(file, schema, Arc::default()).unwrap();
    for rows in rows.chunks(7) {
        let mut group = file.next_row_group().unwrap();
        for name in ["request_id", "kind", "time_ns", "tokens", "assumed", "merged"] {
            let mut column = group.next_column().unwrap().unwrap();
            let values = rows.iter().map(|row| &row[name]);
            let written = match name {
                "request_id" | "kind" => {
                    let texts: Vec<_> = values.map(|text| text.as_str().unwrap().into()).collect();
                    column.typed::<ByteArrayType>().write_batch(&texts, None, None)
                }
                "time_ns" => column.typed::<Int64Type>().write_batch(&Vec::from_iter(values.map(int)), None, None),
                "tokens" => {
                    let counts: Vec<_> = values.map(|count| int(count) as i32).collect();
                    column.typed::<Int32Type>().write_batch(&counts, None, None)
                }
                _ => {
                    let flags: Vec<_> = values.map(|flag| flag == true).collect();
                    column.typed::<BoolType>().write_batch(&flags, None, None)
                }
            };
            written.unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.close().unwrap();
}

#[test]
fn sorted_tokens_give_the_same_results_or_are_refused() {
    let scratch = Scratch::new().with_workload();
    scratch.replay(&scratch.mock("").url, "").exits(0);
    let (results, mut rows) = (scratch.found("results"), scratch.table("run/tokens.parquet"));

    rows.chunk_by_mut(|a, b| a["request_id"] == b["request_id"]).for_each(<[Value]>::reverse);
    write_tokens(&scratch, &rows);
    scratch.ok("report run");
    assert_eq!(scratch.found("results"), results);

    let mut interleaved = rows.clone();
    interleaved.swap(5, 15);
    for wrong in [&interleaved[..], &rows[1..], &rows[10..]] {
        write_tokens(&scratch, wrong);
        scratch.run("report run").exits(2).says("run/tokens.parquet").says("sorted");
    }
}

#[test]
fn a_table_from_another_run_is_refused() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.replay(&mock.url, "--salt 1").exits(0);
    scratch.ok(&format!("run w.toml --out other --salt 1 --engine {}", mock.url));
    for table in ["requests", "tokens", "passes", "metrics"] {
        let name = format!("run/{table}.parquet");
        let own = std::fs::read(scratch.path(&name)).unwrap();
        std::fs::copy(scratch.path(&format!("other/{table}.parquet")), scratch.path(&name)).unwrap();
        scratch.run("report run").exits(2).says(&name).says("another run");
        scratch.write(&name, own);
    }
    write_tokens(&scratch, &scratch.table("other/tokens.parquet"));
    scratch.run("report run").exits(2).says("run/tokens.parquet").says("another run");
}

#[test]
fn the_journal_stays_when_a_table_cannot_be_read_back() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let run = scratch.start(&format!("run w.toml --out run --engine {} --set window.duration=1h", mock.url));
    scratch.await_journal("run", "\"outcome\":\"ok\"", 1);
    scratch.write("run/spans.parquet", "not a table");
    run.end_with(Signal::INT).exits(2).says("run/spans.parquet").says("journal");
    assert!(scratch.path("run/journal.bin").exists());
    std::fs::remove_file(scratch.path("run/spans.parquet")).unwrap();
    scratch.ok("report run");
}
