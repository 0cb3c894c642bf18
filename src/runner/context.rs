//! What every engine of a run needs access to.

use std::sync::Arc;

use super::progress::Progress;
use crate::interrupt::Interrupt;
use crate::machine::Gpus;
use crate::replay::EventSender;
use crate::tables::Folder;
use crate::time::Epoch;

pub struct RunContext {
    pub folder: Folder,
    pub epoch: Epoch,
    pub event_sender: EventSender,
    pub gpus: Option<Arc<Gpus>>,
    /// After an engine has stopped, the next launch waits until its GPU memory is free.
    pub waits_for_gpu_memory: bool,
    pub progress: Progress,
    pub interrupt: Interrupt,
}
