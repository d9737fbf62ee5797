//! What the engine keeps in memory about the sessions that it has written.

use std::any::Any;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::recovery::{Digests, Resolver};
use crate::storage::{BackendReader, LiveEvents, SessionMetadata, SessionName, SessionVersion};

/// About what an entry takes with no events, and what one more event may add to it.
const ENTRY_BYTES: usize = 512;
const EVENT_BYTES: usize = 256;
/// The cache is swept each time that it may have grown by this part of its limit.
const SWEEPS_PER_LIMIT: usize = 4;

/// The `seq` of each event that has an `id`.
pub(super) type SeqsById = IndexMap<compact_str::CompactString, u64, foldhash::fast::RandomState>;

/// Enough of a session to validate its next event without reading it again.
#[derive(Default)]
pub(crate) struct SessionState {
    /// The version that this describes. `None` if it has to be loaded.
    pub(super) version: Option<SessionVersion>,
    /// The back end's epoch when this was loaded.
    pub(super) epoch: u64,
    pub resolver: Resolver,
    /// All its runs, summarized ones too.
    pub(super) run_count: u64,
    pub(super) seqs_by_id: SeqsById,
    /// The ids up to this `seq` precede a summary, and have not been needed yet.
    pub(super) ids_unread_through: u64,
    /// Left by the last continuation that was appended, so that the next reads only what is new.
    pub(super) digests: Option<Box<Digests>>,
}

impl SessionState {
    pub(super) fn new(session: &SessionMetadata, live: &LiveEvents, resolver: Resolver) -> Self {
        let mut state = SessionState {
            version: Some(SessionVersion::from_metadata(Some(session))),
            resolver,
            run_count: session.run_count,
            ids_unread_through: live.live.as_ref().map_or(0, |live| live.through),
            ..Default::default()
        };
        live.events.iter().for_each(|event| state.index_id(event));
        state
    }

    /// Loads the session `name`, unless this describes its current `version`. Returns how many events it read.
    pub(super) fn update(
        &mut self,
        reader: &Reader,
        name: &str,
        version: SessionVersion,
    ) -> Result<usize> {
        match version {
            _ if self.version == Some(version) => {}
            SessionVersion::Absent => {
                *self = SessionState { version: Some(version), ..Default::default() }
            }
            SessionVersion::Reserved => return Err(build_name_in_use_error(reader, name, true)),
            SessionVersion::Live { .. } => {
                let session = reader.get_session(name)?;
                let live = reader.read_live_events(name, &session)?;
                *self = SessionState::new(&session, &live, live.build_planner().into_resolver());
                return Ok(live.events.len());
            }
        }
        Ok(0)
    }

    pub(crate) fn get_version(&self) -> SessionVersion {
        self.version.unwrap_or_default()
    }

    fn estimate_bytes(&self) -> usize {
        let id_bytes = self.seqs_by_id.capacity() * 96;
        self.resolver.estimate_heap_bytes()
            + id_bytes
            + self.digests.as_deref().map_or(0, size_of_val)
    }

    pub(crate) fn get_next_run_name(&self) -> String {
        let mut names = (self.run_count + 1..).map(|number| format!("r{number}"));
        names.find(|name| !self.resolver.has_run(name)).unwrap_or_default()
    }

    /// Whether an event with this `id` is known to be stored.
    pub(crate) fn has_id(&self, id: &str) -> bool {
        self.seqs_by_id.contains_key(id)
    }

    fn index_id(&mut self, event: &Event<'_>) {
        if let Some(id) = &event.id {
            self.seqs_by_id.entry((**id).into()).or_insert(event.seq);
        }
    }

    pub(super) fn read_summarized_ids(&mut self, reader: &Reader, name: &str) -> Result<()> {
        let seqs = 1..=self.ids_unread_through;
        let mut events = reader.read_events(name, &reader.get_session(name)?, seqs.into())?;
        while let Some((_, event)) = events.next_event()? {
            self.index_id(&event);
        }
        self.ids_unread_through = 0;
        Ok(())
    }
}

pub(super) type Reader = dyn BackendReader;

pub(super) fn build_name_in_use_error(reader: &Reader, name: &str, is_deleted: bool) -> Error {
    let mut candidates = (2_u64..).map(|number| format!("{name}-{number}"));
    let free =
        candidates.find(|it| !matches!(reader.get_session_including_deleted(it), Ok(Some(_))));
    Error::NameInUse { name: name.into(), is_deleted, free: free.unwrap_or_default() }
}

pub(super) struct CachedSession {
    pub name: SessionName,
    /// Held from the validation of a batch until the back end has accepted it.
    pub state: Mutex<SessionState>,
    /// A higher layer's cache, which is evicted with this one.
    pub attachment: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// The cache's `added_bytes` when this was last used.
    used_at: AtomicUsize,
}

/// Keeps the idle sessions that were used last, up to about `max_bytes`.
pub(super) struct SessionCache {
    entries: Mutex<HashMap<SessionName, Arc<CachedSession>>>,
    max_bytes: usize,
    /// An estimate of all that was ever added, which also serves as a clock.
    added_bytes: AtomicUsize,
    swept_at: AtomicUsize,
}

impl SessionCache {
    pub(super) fn new(max_bytes: usize) -> Self {
        SessionCache {
            entries: Mutex::default(),
            max_bytes,
            added_bytes: 0.into(),
            swept_at: 0.into(),
        }
    }

    pub(super) fn get(&self, name: &str) -> Arc<CachedSession> {
        let (mut entries, now) = (self.entries.lock(), self.added_bytes.load(Relaxed));
        if now.wrapping_sub(self.swept_at.load(Relaxed)) > self.max_bytes / SWEEPS_PER_LIMIT {
            self.swept_at.store(now, Relaxed);
            self.evict_oldest(&mut entries, name, now);
        }
        if let Some(entry) = entries.get(name) {
            entry.used_at.store(now, Relaxed);
            return entry.clone();
        }
        self.added_bytes.fetch_add(ENTRY_BYTES, Relaxed);
        let entry = CachedSession {
            name: name.into(),
            state: Mutex::default(),
            attachment: OnceLock::new(),
            used_at: now.into(),
        };
        entries.entry(name.into()).or_insert(Arc::new(entry)).clone()
    }

    /// Leaves room for what is added until the next sweep. The session `needed` stays.
    #[cold]
    fn evict_oldest(
        &self,
        entries: &mut HashMap<SessionName, Arc<CachedSession>>,
        needed: &str,
        now: usize,
    ) {
        let is_idle = |entry: &Arc<CachedSession>| {
            Arc::strong_count(entry) == 1
                && entry.attachment.get().is_none_or(|it| Arc::strong_count(it) == 1)
                && entry.name != needed
        };
        let get_age = |entry: &CachedSession| now.wrapping_sub(entry.used_at.load(Relaxed));
        let mut sizes = Vec::from_iter(entries.values().filter(|it| is_idle(it)).map(|entry| {
            // A guard's ledger has about as much about each call as the resolver.
            let copy_count = 1 + usize::from(entry.attachment.get().is_some());
            (get_age(entry), ENTRY_BYTES + entry.state.lock().estimate_bytes() * copy_count)
        }));
        sizes.sort_unstable();
        let mut kept_bytes = 0;
        let first_evicted = sizes.into_iter().find(|(_, bytes)| {
            kept_bytes += bytes;
            kept_bytes > self.max_bytes - self.max_bytes / SWEEPS_PER_LIMIT
        });
        if let Some((max_age, _)) = first_evicted {
            entries.retain(|_, entry| !is_idle(entry) || get_age(entry) < max_age);
        }
    }

    pub(super) fn remove_if_idle(&self, name: &str) {
        let mut entries = self.entries.lock();
        if entries.get(name).is_some_and(|entry| Arc::strong_count(entry) == 1) {
            entries.remove(name);
        }
    }

    /// Whether the session's state is in memory, and not locked.
    pub(super) fn is_loaded(&self, name: &str) -> bool {
        let entries = self.entries.lock();
        let Some(entry) = entries.get(name) else { return false };
        // This keeps a sweep from evicting it before it is used.
        entry.used_at.store(self.added_bytes.load(Relaxed), Relaxed);
        entry.state.try_lock().is_some_and(|state| state.version.is_some())
    }

    /// Notes that sessions have grown by `event_count` events, appended or loaded.
    pub(super) fn count_events(&self, event_count: usize) {
        // An estimate will do, so an update may be lost to save a locked instruction.
        let added_bytes =
            self.added_bytes.load(Relaxed).wrapping_add(event_count.wrapping_mul(EVENT_BYTES));
        self.added_bytes.store(added_bytes, Relaxed);
    }
}
