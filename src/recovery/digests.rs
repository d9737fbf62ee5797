//! The running hashes of a session. Each event is hashed once, however many runs continue it.

use std::fmt::Write;

use super::{Boundary, RunDigest};
use crate::event::{ArrayDigest, CanonicalEvent, Digest, Event, json};

pub(crate) struct Digests {
    replay: ArrayDigest,
    /// How many of the resolver's visible events have been considered for `replay`.
    pub(super) visible: usize,
    boundary: ArrayDigest,
    pub(super) runs: Vec<RunDigest>,
    /// The event that was hashed last.
    event: CanonicalEvent,
    text: String,
}

impl Default for Digests {
    fn default() -> Self {
        let (replay, boundary) = (ArrayDigest::new("{\"items\":["), ArrayDigest::new("["));
        let (runs, event, text) = Default::default();
        Digests { replay, visible: 0, boundary, runs, event, text }
    }
}

impl Digests {
    pub(super) fn push_visible(&mut self, event: &Event<'_>) {
        self.event.set(event, "", 0);
        self.push_last_as_visible();
    }

    /// Reuses the canonical form of the last hashed event.
    pub(super) fn push_last_as_visible(&mut self) {
        self.text.clear();
        self.event.write_replay_item(&mut self.text);
        self.replay.push(&self.text);
    }

    /// For an edit, which changes the visible events.
    pub(super) fn restart_replay(&mut self) {
        (self.replay, self.visible) = (Digests::default().replay, 0);
    }

    /// Each event comes with its `seq`, and the name of the session that wrote it. `after` is
    /// called with each `seq` as soon as that event is hashed.
    pub(super) fn push_run<'e>(
        &mut self,
        run: &str,
        events: impl Iterator<Item = (&'e Event<'e>, u64, &'e str)>,
        mut after: impl FnMut(&mut Self, u64),
    ) {
        let (mut prefix, mut last_seq) = (ArrayDigest::new("["), 0);
        for (event, seq, author) in events {
            self.event.set(event, author, seq);
            prefix.push(&self.event.text);
            last_seq = seq;
            after(self, seq);
        }
        let (prefix_digest, text) = (prefix.finish("]"), &mut self.text);
        text.clear();
        _ = write!(text, r#"{{"last_seq":{last_seq},"prefix_digest":"{prefix_digest}","run":"#);
        json::quote(run, text);
        text.push('}');
        self.boundary.push(text);
        self.runs.push(RunDigest { run: run.into(), last_seq, prefix_digest });
    }

    pub(super) fn replay_digest(&self) -> Digest {
        self.replay.finish("],\"protocol\":\"keelog_replay\",\"version\":1}")
    }

    pub(super) fn boundary_digest(&self) -> Digest {
        self.boundary.finish("]")
    }

    pub(super) fn into_boundary(self) -> Boundary {
        Boundary { digest: self.boundary_digest(), segments: self.runs }
    }

    /// The last `seq` that has been hashed.
    pub(crate) fn through(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.last_seq)
    }

    /// Without its buffers, which are as large as the largest event.
    pub(super) fn drop_buffers(self) -> Box<Self> {
        Box::new(Digests { event: CanonicalEvent::default(), text: String::new(), ..self })
    }
}
