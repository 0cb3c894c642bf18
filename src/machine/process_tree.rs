//! The processes that make up one engine, which may come and go during a run.

use super::procfs::{Process, listeners};
use super::system::descendants;
use crate::time::{Nanos, monotonic};

/// Finding a port's listeners reads every process's open files, so a search that found none is not repeated sooner.
const SEARCH_INTERVAL: Nanos = Nanos::secs(5);

#[derive(Clone, Debug)]
pub enum ProcessTree {
    /// The descendants of an engine's supervisor.
    Below(u32),
    /// A container's first process, and its descendants.
    From(u32),
    /// The processes that listen on a loopback port, and their descendants.
    Listening { host: String, port: u16, found: Vec<Process>, searched: Nanos },
}

impl ProcessTree {
    pub fn listening_at(host: &str, port: u16) -> ProcessTree {
        ProcessTree::Listening { host: host.to_owned(), port, found: listeners(host, port), searched: monotonic() }
    }

    /// Empty if they cannot be seen.
    pub fn pids(&mut self) -> Vec<u32> {
        match self {
            ProcessTree::Below(supervisor) => descendants(*supervisor),
            ProcessTree::From(first) => with_descendants(*first),
            ProcessTree::Listening { host, port, found, searched } => {
                found.retain(|process| process.is_visible());
                if found.is_empty() && monotonic() - *searched > SEARCH_INTERVAL {
                    *found = listeners(host, *port);
                    *searched = monotonic();
                }
                found.iter().flat_map(|process| with_descendants(process.0)).collect()
            }
        }
    }
}

fn with_descendants(pid: u32) -> Vec<u32> {
    [vec![pid], descendants(pid)].concat()
}
