//! The bounded queue from the replay threads to the journal. A replay thread never blocks on it.

use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError, sync_channel};

use super::events::{Health, JournalEvent};

const QUEUED_BATCHES: usize = 256;
const BATCH_EVENTS: usize = 1024;

/// The most events that a thread buffers while the queue is full. Beyond it, token events are dropped and counted.
const MAX_QUEUED_EVENTS: usize = 1 << 19;

pub struct Batch {
    pub events: Vec<JournalEvent>,
    /// Dropped once these events, and all before them, are on disk.
    pub written: Option<Sender<()>>,
}

pub type EventReceiver = Receiver<Batch>;

#[derive(Clone)]
pub struct EventSender(SyncSender<Batch>);

pub fn channel() -> (EventSender, EventReceiver) {
    let (sender, receiver) = sync_channel(QUEUED_BATCHES);
    (EventSender(sender), receiver)
}

impl EventSender {
    /// Waits for room, so it is not for the hot path.
    pub fn send(&self, events: Vec<JournalEvent>) {
        let _ = self.0.send(Batch { events, written: None });
    }

    /// Waits until everything sent so far is on disk.
    pub fn wait_until_written(&self) {
        let (written, on_disk) = std::sync::mpsc::channel();
        let _ = self.0.send(Batch { events: Vec::new(), written: Some(written) });
        let _ = on_disk.recv();
    }
}

/// One replay thread's events that are not yet in the queue.
pub struct EventBuffer {
    event_sender: EventSender,
    events: Vec<JournalEvent>,
    health: Health,
}

impl EventBuffer {
    pub fn new(event_sender: EventSender) -> EventBuffer {
        EventBuffer { event_sender, events: Vec::new(), health: Health::default() }
    }

    pub fn push(&mut self, event: JournalEvent) {
        if self.events.len() >= MAX_QUEUED_EVENTS && matches!(event, JournalEvent::Output { .. }) {
            self.health.lost_events += 1;
            return;
        }
        self.events.push(event);
        if self.events.len().is_multiple_of(BATCH_EVENTS) {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        self.health.peak_backlog = self.health.peak_backlog.max(self.events.len() as u64);
        if !self.events.is_empty() {
            let capacity = self.events.len().min(BATCH_EVENTS);
            let events = std::mem::take(&mut self.events);
            self.events = match self.event_sender.0.try_send(Batch { events, written: None }) {
                Err(TrySendError::Full(batch)) => batch.events,
                _ => Vec::with_capacity(capacity),
            };
        }
    }

    pub fn close(&mut self) -> Health {
        self.event_sender.send(std::mem::take(&mut self.events));
        self.health
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::OutputKind;
    use crate::protocol::Output;
    use crate::time::Nanos;

    #[test]
    fn a_blocked_journal_loses_only_token_events_and_counts_them() {
        let (event_sender, event_receiver) = channel();
        let sent = QUEUED_BATCHES * BATCH_EVENTS + MAX_QUEUED_EVENTS + 7;
        let mut buffer = EventBuffer::new(event_sender);
        let output =
            Output { time: Nanos(1), kind: OutputKind::Content, tokens: 1, assumed: false, merged: false, text: None };
        (0..sent).for_each(|_| buffer.push(JournalEvent::Output { key: 0, output: output.clone() }));
        buffer.push(JournalEvent::Ended(Box::default()));
        let reader =
            std::thread::spawn(move || event_receiver.iter().flat_map(|batch| batch.events).collect::<Vec<_>>());
        assert_eq!(buffer.close().lost_events, 7);
        drop(buffer);
        let received = reader.join().unwrap();
        assert_eq!((received.len(), received.last()), (sent - 7 + 1, Some(&JournalEvent::Ended(Box::default()))));
    }
}
