//! The run model: every type that a run holds. The stages that measure fill it in, `tables` stores it, and `findings`
//! reads it. It does no I/O and imports none of them, so a run can be built in memory and sent between threads.

mod attention;
mod build;
mod cache_breaks;
mod content;
mod coverage;
mod engine;
mod guide;
mod hardware;
mod load_name;
mod manifest;
mod metric;
mod operator;
mod prediction;
mod prefix;
mod recording;
mod repeated_prefixes;
mod replicas;
mod rows;
mod run;
mod scheduling;
mod series;
mod shard;
mod shared_list;
mod slo;
mod span;
mod trace_ids;
mod tuning;
mod unsent;

pub use attention::Attention;
pub use build::{BuildRecord, GpuUse, HandicapRecord, Presence};
pub use cache_breaks::{
    BreakKind, BreakTotal, CacheBreak, CacheBreaks, ChangedWords, EngineMisses, FollowUp, PromptSection, SectionBreaks,
};
pub use content::{ContentId, Tokens, mix};
pub use coverage::{Coverage, FOLDER_VARIABLE, Found, Links, Means, Missed};
pub use engine::{
    Capacity, ContainerRuntime, EngineRecord, EntryRecord, KvPool, LaunchRecord, Published, RequestChange, Trial,
    fact_number,
};
pub use guide::{Cache, ErrorKind, Guide, KnownError, LargeGpu, Reuse, SchedulerKind, Simulation};
pub use hardware::{DevicePeak, Gpu, Hardware, PeakSource, WallClock};
pub use load_name::{AS_RECORDED, load_name};
pub use manifest::{
    About, CALIBRATION, Caveat, FORMAT, LevelRecord, LevelRole, Manifest, Merged, Mode, OPERATORS, RecordingRecord,
    Resume, Status, TRACE,
};
pub use metric::Metric;
pub use operator::{Operator, OperatorClass};
pub use prediction::{
    Agreement, BatchShape, Cliff, Figure, FitEvidence, FitRecord, FleetSize, FleetSizes, Forecast, MAX_REPLICAS,
    Predicted, PredictedLevel, Prediction, SeenShapes, Setting, Variation, WhatIfs,
};
pub use prefix::{CountedPrompts, Piece, PrefixIndex, PrefixMap, ServerScale, TextScale, prefix_hashes, prompt_pieces};
pub use recording::{FirstRows, Format, MeanLengths, Reading, Skipped, TimeUnit};
pub use repeated_prefixes::RepeatedPrefixes;
pub use replicas::{REPLICA_CHECK_READINGS, ReplicaDetector};
pub use rows::{
    CachedSource, CountSource, Label, MetricRow, Outcome, OutputKind, PassRow, Phase, REPETITION, RequestId,
    RequestRow, ReuseRow, TokenEvent,
};
pub use run::{Run, Streams, sort_requests};
pub use scheduling::{Routing, ServerSettings};
pub use series::{MetricReading, MetricStore};
pub use shard::Shard;
pub use shared_list::{ListPool, SharedList};
pub use slo::Slo;
pub use span::{Mark, Span, Work};
pub use trace_ids::{TraceIds, TraceSeed};
pub use tuning::{
    Entrant, FinalRound, FlagRecord, FlagWorth, Objective, SearchEnd, SpaceRecord, TrialFigures, Tuning, TuningTrial,
    WorthBasis,
};
pub use unsent::{Unsent, UnsentPart};
