//! Following durable events as they are appended.

use std::collections::VecDeque;
use std::sync::Arc;

use event_listener::Listener;
use futures_lite::Stream;

use super::log::Log;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::runtime::{CommitQueue, Io, unblock};
use crate::storage::{BackendReader, Events, Generation, Position, Selection};

type Item = Result<(Position, Event<'static>)>;

enum Source {
    Log {
        from: Position,
    },
    /// `generation` is `None` until the session exists.
    Session {
        name: String,
        generation: Option<Generation>,
        next_seq: u64,
    },
}

/// Durable events, in order, each once, as they come. It sleeps between commits, and ends when
/// the log closes or after an error.
///
/// It is a blocking iterator; [`into_stream`](Self::into_stream) is for async code.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
/// let subscription = log.follow("s", 1);
/// let follower = std::thread::spawn(|| subscription.count());
/// log.session("s")?.start_run()?.finish()?;
/// log.close()?;
/// assert_eq!(follower.join().unwrap(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Subscription {
    reader: Arc<dyn BackendReader>,
    commits: Arc<dyn CommitQueue>,
    source: Source,
    events: Option<Events>,
    ready: VecDeque<Item>,
    is_over: bool,
}

impl<I: Io> Log<I> {
    /// Follows the whole log from `from`: [`Position::START`], [`Reader::end`](crate::Reader::end), or the position
    /// of an event to see it again.
    pub fn follow_all(&self, from: Position) -> Subscription {
        self.subscribe(Source::Log { from })
    }

    /// Follows one session from `from_seq`. It need not exist yet. If it is deleted, the
    /// subscription ends with [`Error::NoSuchSession`]: a new session of that name is another one.
    pub fn follow(&self, session: &str, from_seq: u64) -> Subscription {
        self.subscribe(Source::Session {
            name: session.into(),
            // An error here recurs in the first read, which reports it.
            generation: self.engine.reader.get_session(session).ok().map(|it| it.generation),
            next_seq: from_seq.max(1),
        })
    }

    fn subscribe(&self, source: Source) -> Subscription {
        let (reader, commits) = (self.engine.reader.clone(), self.engine.backend.subscribe());
        Subscription {
            reader,
            commits,
            source,
            events: None,
            ready: VecDeque::new(),
            is_over: false,
        }
    }
}

impl Subscription {
    /// The same events as a stream that works on any runtime.
    pub fn into_stream(self) -> impl Stream<Item = Item> + Send + Unpin {
        Box::pin(futures_lite::stream::unfold(self, |mut this| async {
            while this.needs_filling() {
                let commit = this.commits.listen();
                // Not in the queue of reads, where it would wait behind every plan.
                this = unblock(move || {
                    this.fill();
                    this
                })
                .await;
                if this.needs_filling() {
                    commit.await;
                }
            }
            Some((this.ready.pop_front()?, this))
        }))
    }

    /// The next event, or `None` if none comes in time or the subscription [is over](Self::is_over).
    pub fn next_within(&mut self, timeout: std::time::Duration) -> Option<Item> {
        let deadline = std::time::Instant::now().checked_add(timeout);
        while self.needs_filling() {
            let commit = self.commits.listen();
            self.fill();
            match deadline {
                _ if !self.needs_filling() => {}
                Some(deadline) => commit.wait_deadline(deadline)?,
                None => commit.wait(),
            }
        }
        self.ready.pop_front()
    }

    /// Whether it has given all that it ever will.
    pub fn is_over(&self) -> bool {
        self.is_over && self.ready.is_empty()
    }

    fn needs_filling(&self) -> bool {
        self.ready.is_empty() && !self.is_over
    }

    fn fill(&mut self) {
        // Checked first: whatever was durable by then is read below.
        let was_closed = self.commits.is_closed();
        let outcome = self.read().and_then(|()| match self.ready.is_empty() {
            true => self.commits.check_health(),
            false => Ok(()),
        });
        self.is_over = outcome.is_err() || was_closed && self.ready.is_empty();
        self.ready.extend(outcome.err().map(Err));
    }

    fn read(&mut self) -> Result<()> {
        let Subscription { reader, source, events, ready, .. } = self;
        match source {
            Source::Log { from } => {
                let events = match events {
                    Some(events) => events,
                    None => events.insert(reader.scan_events(*from)?),
                };
                events.extend();
                events.read_batch(ready)?;
            }
            Source::Session { name, generation, next_seq } => {
                if let Some(events) = events {
                    events.read_batch(ready)?;
                }
                if ready.is_empty() {
                    let session = match reader.find_session(name)? {
                        Some(it) if *generation.get_or_insert(it.generation) == it.generation => it,
                        None if generation.is_none() => return Ok(()),
                        _ => return Err(Error::NoSuchSession(name.clone())),
                    };
                    let selection = Selection {
                        is_durable_only: true,
                        ..(*next_seq..=session.last_seq).into()
                    };
                    events
                        .insert(reader.read_events(name, &session, selection)?)
                        .read_batch(ready)?;
                }
                *next_seq += ready.len() as u64;
            }
        }
        Ok(())
    }
}

impl Iterator for Subscription {
    type Item = Item;

    fn next(&mut self) -> Option<Item> {
        self.next_within(std::time::Duration::MAX)
    }
}
