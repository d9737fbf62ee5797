//! The events of a batch on their way into the log.

use smallvec::SmallVec;

use crate::event::codec::SessionSnapshot;
use crate::event::{Body, Event};

/// The log's receipt for one event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// Its position in its session.
    pub seq: u64,
    /// For a dispatch, its operation id.
    pub operation_id: Option<String>,
    /// The event was stored before, under the same `id`. A duplicate dispatch gives no permission
    /// to run the tool.
    pub duplicate: bool,
}

pub(super) struct BatchItem<'b, 'e> {
    /// Its index in the caller's batch.
    pub index: usize,
    pub event: &'b mut Event<'e>,
    /// The state of its session after it.
    pub snapshot: SessionSnapshot,
    pub is_duplicate: bool,
}

impl<'b, 'e> BatchItem<'b, 'e> {
    #[inline(always)]
    pub(super) fn from_events(events: &'b mut [Event<'e>]) -> SmallVec<Self, 2> {
        let mut items = SmallVec::with_capacity(events.len());
        for (index, event) in events.iter_mut().enumerate() {
            items.push(BatchItem {
                index,
                event,
                snapshot: SessionSnapshot::default(),
                is_duplicate: false,
            });
        }
        items
    }

    pub(super) fn is_same_session(&self, other: &Self) -> bool {
        self.event.session == other.event.session
    }

    pub(super) fn to_ack(&self) -> Ack {
        let operation_id = match &self.event.body {
            Body::ToolDispatch { operation_id, .. } => operation_id.as_deref().map(String::from),
            _ => None,
        };
        Ack { seq: self.event.seq, operation_id, duplicate: self.is_duplicate }
    }
}
