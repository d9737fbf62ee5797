//! Keeps the operations on a session in the order of their calls, although some run on the thread
//! pool and others at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use compact_str::CompactString;
use event_listener::Event;
use foldhash::HashMap;
use parking_lot::Mutex;

/// Which earlier operations one must follow.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    /// Those that write these sessions. Later operations on them follow this one.
    Write(&'a [&'a str]),
    /// Those that write this session.
    Read(&'a str),
    /// Those that write any session.
    Log,
}

#[derive(Default)]
pub(crate) struct Sequencer {
    /// For each session, the last write that is on the thread pool.
    last_writes: Mutex<HashMap<CompactString, Arc<Latch>>>,
    /// The length of `last_writes`, so that the usual case takes no lock.
    session_count: AtomicUsize,
}

#[derive(Default)]
struct Latch {
    is_open: AtomicBool,
    opened: Event,
}

/// An operation's position in the order. Dropping it lets the next ones run.
#[derive(Default)]
pub(crate) struct Turn {
    predecessors: Vec<Arc<Latch>>,
    write: Option<(Arc<Sequencer>, Vec<CompactString>, Arc<Latch>)>,
}

impl Sequencer {
    /// Returns `None` if an operation in `scope` can run at once, and otherwise what it waits for.
    pub(crate) fn find_predecessors(&self, scope: Scope<'_>) -> Option<Turn> {
        if self.session_count.load(SeqCst) == 0 {
            return None;
        }
        let predecessors = select(&self.last_writes.lock(), scope);
        (!predecessors.is_empty()).then_some(Turn { predecessors, write: None })
    }

    /// Gives an operation that will run on the thread pool its turn.
    pub(crate) fn enqueue(self: &Arc<Self>, scope: Scope<'_>) -> Turn {
        let Scope::Write(sessions) = scope else {
            return self.find_predecessors(scope).unwrap_or_default();
        };
        let (mut last_writes, latch) = (self.last_writes.lock(), Arc::<Latch>::default());
        let predecessors = select(&last_writes, scope);
        let sessions = Vec::from_iter(sessions.iter().map(|name| CompactString::from(*name)));
        last_writes.extend(sessions.iter().map(|name| (name.clone(), latch.clone())));
        self.session_count.store(last_writes.len(), SeqCst);
        Turn { predecessors, write: Some((self.clone(), sessions, latch)) }
    }
}

fn select(last_writes: &HashMap<CompactString, Arc<Latch>>, scope: Scope<'_>) -> Vec<Arc<Latch>> {
    match scope {
        Scope::Write(names) => {
            names.iter().filter_map(|it| last_writes.get(*it)).cloned().collect()
        }
        Scope::Read(name) => last_writes.get(name).into_iter().cloned().collect(),
        Scope::Log => last_writes.values().cloned().collect(),
    }
}

impl Turn {
    pub(crate) async fn wait(&self) {
        for latch in &self.predecessors {
            let listener = latch.opened.listen();
            if !latch.is_open.load(SeqCst) {
                listener.await;
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some((sequencer, sessions, latch)) = &self.write else { return };
        let mut last_writes = sequencer.last_writes.lock();
        for name in sessions {
            if last_writes.get(name).is_some_and(|last| Arc::ptr_eq(last, latch)) {
                last_writes.remove(name);
            }
        }
        sequencer.session_count.store(last_writes.len(), SeqCst);
        drop(last_writes);
        latch.is_open.store(true, SeqCst);
        latch.opened.notify(usize::MAX);
    }
}
