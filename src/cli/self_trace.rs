//! `--self-trace`: a profile of abreast itself.

use std::path::PathBuf;

use tracing_subscriber::layer::SubscriberExt;

use super::output::Done;
use crate::error::{Error, Result};

/// The profile is held in memory until the run folder is known.
pub fn profiled(path: Option<PathBuf>, work: impl FnOnce() -> Result<Done>) -> Result<Done> {
    let failed = |cause: std::io::Error| Error::input(format!("cannot write the profile: {cause}"));
    let (mut reader, writer) = std::io::pipe().map_err(failed)?;
    let collector = std::thread::spawn(move || std::io::read_to_string(&mut reader));
    let (layer, flush) =
        tracing_chrome::ChromeLayerBuilder::new().writer(writer).include_args(true).include_locations(false).build();
    let ours = tracing_subscriber::filter::filter_fn(|metadata| metadata.target().starts_with("abreast"));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer).with(ours));
    // tracing-chrome numbers threads from 0, and Perfetto takes 0 and 1 for one thread. So 0 goes to one that ends at once.
    let _ = std::thread::spawn(|| tracing::info_span!("start").in_scope(|| ())).join();
    let done = tracing::info_span!("abreast").in_scope(work);
    drop(flush);
    let profile = collector.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failed)?;
    let done = done?;
    let path = path.unwrap_or_else(|| done.folder.clone().unwrap_or_default().join("self-trace.json"));
    std::fs::write(&path, profile).map_err(|cause| Error::file("write", &path, cause))?;
    Ok(done)
}
