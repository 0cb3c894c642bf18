//! The bounded queue from the replay threads to the journal. A reader of streams never waits on it.

use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError, sync_channel};

use super::{Health, JournalEvent};

const QUEUED_BATCHES: usize = 256;
const BATCH_EVENTS: usize = 1024;

/// What a thread holds back while the queue is full, before it drops token events and counts them.
const MAX_QUEUED_EVENTS: usize = 1 << 19;

pub struct Batch {
    pub events: Vec<JournalEvent>,
    /// Dropped once these events, and all before them, are on disk.
    pub receipt: Option<Sender<()>>,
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
        let _ = self.0.send(Batch { events, receipt: None });
    }

    /// Waits until everything sent so far is on disk.
    pub fn settle(&self) {
        let (receipt, on_disk) = std::sync::mpsc::channel();
        let _ = self.0.send(Batch { events: Vec::new(), receipt: Some(receipt) });
        let _ = on_disk.recv();
    }
}

pub struct Outbox {
    event_sender: EventSender,
    events: Vec<JournalEvent>,
    health: Health,
}

impl Outbox {
    pub fn new(event_sender: EventSender) -> Outbox {
        Outbox { event_sender, events: Vec::new(), health: Health::default() }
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
            let (usual, events) = (self.events.len().min(BATCH_EVENTS), std::mem::take(&mut self.events));
            self.events = match self.event_sender.0.try_send(Batch { events, receipt: None }) {
                Err(TrySendError::Full(batch)) => batch.events,
                _ => Vec::with_capacity(usual),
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
    use crate::time::Nanos;
    use crate::wire::Output;

    #[test]
    fn a_journal_that_takes_nothing_costs_counted_tokens_and_no_request() {
        let ((event_sender, event_receiver), sent) = (channel(), QUEUED_BATCHES * BATCH_EVENTS + MAX_QUEUED_EVENTS + 7);
        let mut outbox = Outbox::new(event_sender);
        let output =
            Output { time: Nanos(1), kind: OutputKind::Content, tokens: 1, assumed: false, merged: false, text: None };
        (0..sent).for_each(|_| outbox.push(JournalEvent::Output { key: 0, output: output.clone() }));
        outbox.push(JournalEvent::Ended(Box::default()));
        let reader =
            std::thread::spawn(move || event_receiver.iter().flat_map(|batch| batch.events).collect::<Vec<_>>());
        assert_eq!(outbox.close().lost_events, 7);
        drop(outbox);
        let received = reader.join().unwrap();
        assert_eq!((received.len(), received.last()), (sent - 7 + 1, Some(&JournalEvent::Ended(Box::default()))));
    }
}
