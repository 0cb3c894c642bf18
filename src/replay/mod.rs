//! The hot path: sends each request on time, and records each token with the kernel's receive time.
//!
//! `dispatch` decides when each request is due, `driver` runs it on the real clock, and `exchange` sends one request.
//! Every engine has its own threads, so that a slow one cannot delay another. Nothing here touches the disk.

mod connection;
pub mod dispatch;
mod driver;
mod duplicate_series;
mod event_queue;
mod events;
mod exchange;
mod generator;
mod read_batching;
pub mod sampler;
mod socket;
mod system;
mod transfer;
mod worker;

pub use connection::Destination;
pub use event_queue::{EventReceiver, EventSender, channel};
pub use events::{Ended, JournalEvent, MetricSeries, PassRecord, Released, Scrape, request_id};
pub use generator::{LoadGenerator, Target};
pub use system::{CLOCK_NAME, Timer};
pub use worker::MAX_SPARE_CONNECTIONS;
