//! The bounded queue from the replay threads to the journal. A reader of streams never waits on it.

use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError, sync_channel};

use super::{Event, Health};

const QUEUED_BATCHES: usize = 256;
const BATCH_EVENTS: usize = 1024;

/// What a thread holds back while the queue is full, before it drops token events and counts them.
const MOST_HELD: usize = 1 << 19;

pub struct Batch {
    pub events: Vec<Event>,
    /// Dropped once these events, and all before them, are on disk.
    pub receipt: Option<Sender<()>>,
}

pub type Inbox = Receiver<Batch>;

#[derive(Clone)]
pub struct Post(SyncSender<Batch>);

pub fn channel() -> (Post, Inbox) {
    let (sender, receiver) = sync_channel(QUEUED_BATCHES);
    (Post(sender), receiver)
}

impl Post {
    /// Waits for room, so it is not for the hot path.
    pub fn send(&self, events: Vec<Event>) {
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
    post: Post,
    events: Vec<Event>,
    health: Health,
}

impl Outbox {
    pub fn new(post: Post) -> Outbox {
        Outbox { post, events: Vec::new(), health: Health::default() }
    }

    pub fn push(&mut self, event: Event) {
        if self.events.len() >= MOST_HELD && matches!(event, Event::Output { .. }) {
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
            self.events = match self.post.0.try_send(Batch { events, receipt: None }) {
                Err(TrySendError::Full(batch)) => batch.events,
                _ => Vec::with_capacity(usual),
            };
        }
    }

    pub fn close(&mut self) -> Health {
        self.post.send(std::mem::take(&mut self.events));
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
        let ((post, inbox), sent) = (channel(), QUEUED_BATCHES * BATCH_EVENTS + MOST_HELD + 7);
        let mut outbox = Outbox::new(post);
        let output =
            Output { time: Nanos(1), kind: OutputKind::Content, tokens: 1, assumed: false, merged: false, text: None };
        (0..sent).for_each(|_| outbox.push(Event::Output { key: 0, output: output.clone() }));
        outbox.push(Event::Ended(Box::default()));
        let reader = std::thread::spawn(move || inbox.iter().flat_map(|batch| batch.events).collect::<Vec<_>>());
        assert_eq!(outbox.close().lost_events, 7);
        drop(outbox);
        let received = reader.join().unwrap();
        assert_eq!((received.len(), received.last()), (sent - 7 + 1, Some(&Event::Ended(Box::default()))));
    }
}
