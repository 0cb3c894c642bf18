//! What the tasks of one replay thread share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::connection::{Connection, Destination};
use super::event_queue::{EventBuffer, EventSender};
use super::events::JournalEvent;
use super::socket::Clock;
use super::system::Timer;
use crate::plan::Pass;
use crate::time::Epoch;

/// The most connections that a thread opens in advance, for requests that follow another without a pause.
pub const MAX_SPARE_CONNECTIONS: usize = 64;

const READ_BUFFER_BYTES: usize = 1 << 16;

pub struct Worker {
    pub destination: Arc<Destination>,
    /// With this thread's shard.
    pub pass: Pass,
    pub engine: u32,
    pub clock: Rc<Clock>,
    pub timer: Timer,
    pub events: RefCell<EventBuffer>,
    pub spare_connections: RefCell<Vec<Connection>>,
    /// Every stream is read into it and parsed at once, so it stays in the CPU's cache.
    pub read_buffer: RefCell<Vec<u8>>,
    yield_lock: tokio::sync::Mutex<()>,
}

impl Worker {
    pub fn new(
        destination: Arc<Destination>,
        pass: Pass,
        engine: u32,
        epoch: Epoch,
        timer: Timer,
        event_sender: EventSender,
    ) -> Worker {
        Worker {
            destination,
            pass,
            engine,
            clock: Rc::new(Clock::new(epoch)),
            timer,
            events: RefCell::new(EventBuffer::new(event_sender)),
            spare_connections: RefCell::default(),
            read_buffer: RefCell::new(vec![0; READ_BUFFER_BYTES]),
            yield_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn record(&self, event: JournalEvent) {
        self.events.borrow_mut().push(event);
    }

    /// Lets pending reads and sends run first, for one caller at a time. Opening a connection takes as long as reading
    /// five tokens, so opening a thousand in a row would leave streams unread for several ITLs.
    pub async fn yield_to_streams(&self) {
        let _guard = self.yield_lock.lock().await;
        tokio::task::yield_now().await;
    }

    pub async fn open_spare_connection(self: Rc<Self>) {
        self.yield_to_streams().await;
        if self.spare_connections.borrow().len() < MAX_SPARE_CONNECTIONS
            && let Ok(connection) = self.destination.connect(&self.clock).await
        {
            self.spare_connections.borrow_mut().push(connection);
        }
    }
}
