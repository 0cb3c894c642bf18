//! abreast as its users meet it: through the command line and the files that it writes.
//!
//! Tests that need real engines, Python, a browser or the public recordings are ignored by plain `cargo test`.
//! `scripts/test` runs them afterwards, two at a time, since each keeps a core busy.

mod analyses;
mod claims;
mod compare;
mod containers;
mod cost;
mod diagnosis;
mod doctor;
mod encodings;
mod engine_faults;
mod engines;
mod examples;
mod fairness;
mod faults;
mod generate;
mod gpus;
mod harness;
mod html;
mod idle_shards;
mod installed;
mod layers;
mod limits;
mod lineups;
mod load_flags;
mod locking;
mod matrix;
mod measuring;
mod model_shapes;
mod ollama;
mod outputs;
mod page;
mod perfetto;
mod real_engines;
mod real_recordings;
mod real_study;
mod recipes;
mod record;
mod recordings;
mod repeat;
mod resume;
mod scripted;
mod search;
mod secrets;
mod shards;
mod slurm;
mod streams;
mod study;
mod tables;
mod terminal;
mod tracing;
mod watch;
mod workloads;
