//! Watching for sessions whose holder dies.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::Stream;

use super::log::Log;
use super::reader::Reader;
use super::recovery::Interrupted;
use crate::error::{Error, Result, StorageError};
use crate::runtime::{CommitQueue, Io, unblock};
use crate::storage::SessionName;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Each session that loses its holder while it is unfinished, once for each loss. It ends when the
/// log closes, or after an error.
///
/// It is a blocking iterator; [`into_stream`](Self::into_stream) is for async code.
pub struct Watch {
    reader: Reader,
    commits: Arc<dyn CommitQueue>,
    /// The id of each loss that has been yielded, and that nobody has taken up.
    seen: BTreeMap<SessionName, u64>,
    ready: VecDeque<Result<Interrupted>>,
    is_over: bool,
}

impl<I: Io> Log<I> {
    /// Yields the sessions of a worker that dies, or that closes the log while it holds them. A run
    /// that was dropped, to wait for an approval for instance, is not yielded.
    ///
    /// Every watcher may get the same session, and [`recover`](Self::recover) admits one. Call
    /// [`recover_all`](Log::recover_all) at startup too: a lone process leaves no record of its leases.
    pub fn watch_interrupted(&self) -> Watch {
        let (reader, commits) = (self.reader(), self.engine.backend.subscribe());
        Watch { reader, commits, seen: BTreeMap::new(), ready: VecDeque::new(), is_over: false }
    }
}

impl Watch {
    /// The next session, or `None` if none comes in time or the watch [is over](Self::is_over).
    pub fn next_within(&mut self, timeout: Duration) -> Option<Result<Interrupted>> {
        let start = Instant::now();
        while self.ready.is_empty() && !self.is_over {
            let polled =
                self.poll().or_else(|error| if is_outage(&error) { Ok(()) } else { Err(error) });
            self.is_over = polled.is_err() || self.commits.is_closed();
            self.ready.extend(polled.err().filter(|_| !self.commits.is_closed()).map(Err));
            if self.ready.is_empty() && !self.is_over {
                std::thread::sleep(timeout.checked_sub(start.elapsed())?.min(POLL_INTERVAL));
            }
        }
        self.ready.pop_front()
    }

    /// Whether it has given all that it ever will.
    pub fn is_over(&self) -> bool {
        self.is_over && self.ready.is_empty()
    }

    /// The same sessions as a stream that works on any runtime.
    pub fn into_stream(self) -> impl Stream<Item = Result<Interrupted>> + Send + Unpin {
        Box::pin(futures_lite::stream::unfold(self, |mut watch| async {
            while !watch.is_over() {
                let next;
                (next, watch) = unblock(move || (watch.next_within(POLL_INTERVAL), watch)).await;
                if let Some(item) = next {
                    return Some((item, watch));
                }
            }
            None
        }))
    }

    fn poll(&mut self) -> Result<()> {
        self.commits.check_health()?;
        let listed = self.reader.0.list_orphans();
        let orphans = listed.unwrap_or_else(|| Ok(self.reader.holders()?.orphans))?;
        self.seen.retain(|name, id| orphans.get(name) == Some(id));
        for (name, id) in orphans {
            if self.seen.contains_key(&name) {
                continue;
            }
            match self.reader.plan(&name) {
                Err(Error::NoSuchSession(_)) => {}
                plan => self.ready.push_back(Ok(plan?.into())),
            }
            self.seen.insert(name, id);
        }
        Ok(())
    }
}

/// Whether the store may answer again later.
fn is_outage(error: &Error) -> bool {
    use StorageError::{DatabaseUnavailable, LeaderUnresponsive, ReadOnlyDatabase};
    matches!(
        error,
        Error::Storage(LeaderUnresponsive { .. } | DatabaseUnavailable(_) | ReadOnlyDatabase(_))
    )
}

impl Iterator for Watch {
    type Item = Result<Interrupted>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_within(Duration::MAX)
    }
}
