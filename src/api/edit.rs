//! Changing what a model sees by appending a fact: summarize, rewind, replace, fork and delete.

use serde::Serialize;

use super::log::Log;
use super::session::Session;
use crate::engine::{Fork, ValidationMode};
use crate::error::Result;
use crate::event::{Body, Event, Json};
use crate::recovery::{SideEffect, side_effects};
use crate::runtime::{Io, Scope};
use crate::storage::Vacuumed;

impl<I: Io> Session<I> {
    /// Shows the model `content` in place of everything up to `through`, system messages aside.
    /// From then on, planning and resuming read only what comes after. Returns the summary's `seq`.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// let session = log.session("chat")?;
    /// let run = session.start_run()?;
    /// run.user_message("A long question")?;
    /// let answered = run.reply("A long answer")?;
    /// session.summarize(answered, "They talked.")?;
    /// assert_eq!(session.history()?.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn summarize(&self, through: u64, content: impl Serialize) -> I::Out<u64> {
        let content = Json::encode(&content);
        self.execute(move |session| session.edit(Body::Summary { through, content: content? }))
    }

    /// Shows the model `content` in place of that of the message, or the result, at `seq`.
    /// Returns the `seq` of the replacement.
    pub fn replace(&self, seq: u64, content: impl Serialize) -> I::Out<u64> {
        let content = Json::encode(&content);
        self.execute(move |session| session.edit(Body::Replaced { target: seq, content: content? }))
    }

    /// Takes the messages after `to` out of the replay. They stay in the log, and what their
    /// tools did stays done: that is what this returns.
    pub fn rewind(&self, to: u64) -> I::Out<Vec<SideEffect>> {
        self.execute(move |session| {
            session.edit(Body::Rewound { to })?;
            let (reader, name) = (&session.log.engine.reader, session.name());
            Ok(side_effects(&reader.read_live_events(name, &reader.get_session(name)?)?.events, to))
        })
    }
}

impl Session {
    fn edit(&self, edit: Body<'_>) -> Result<u64> {
        let (mut locked, history) = self.lease.lock_with_history(&self.log.engine)?;
        let run = locked.resolver.last_run().unwrap_or_default().to_owned();
        let mut events = [Event::new(self.name(), run, edit)];
        let commit = locked.commit(
            &mut events,
            ValidationMode::Edit { history: &history },
            self.log.durability,
        )?;
        drop(locked);
        commit.wait().map(|()| events[0].seq)
    }
}

impl<I: Io> Log<I> {
    /// Makes the session `name`, which refers to the history of `parent` up to `at`, and copies
    /// none of it. Calls that are still undispatched stay the parent's to run.
    ///
    /// With no `at`, it inherits the longest history that is replayable. If the parent is
    /// blocked, the model is shown a note of the later calls that may have run.
    pub fn fork(&self, parent: &str, name: &str, at: Option<u64>) -> I::Out<Fork> {
        let (owned_parent, owned_name) = (parent.to_owned(), name.to_owned());
        self.execute(Scope::Write(&[parent, name]), move |log| {
            log.engine.fork(&owned_parent, &owned_name, at)
        })
    }

    /// Deletes a session. Its bytes stay on disk until a [`vacuum`](Self::vacuum).
    ///
    /// # Errors
    ///
    /// [`DeleteNeedsForce`](crate::Error::DeleteNeedsForce) if a call may have run and has no
    /// result, or is paused.
    pub fn delete(&self, session: &str) -> I::Out<()> {
        let name = session.to_owned();
        self.execute(Scope::Write(&[session]), move |log| log.engine.delete(&name, false))
    }

    /// As [`delete`](Self::delete), whatever is open. A framework may then make those calls again.
    pub fn force_delete(&self, session: &str) -> I::Out<()> {
        let name = session.to_owned();
        self.execute(Scope::Write(&[session]), move |log| log.engine.delete(&name, true))
    }

    /// Deletes each session that is not interrupted, has no live writer, and whose last event has
    /// a `ts` before `unix_ms`. Returns their names. Idempotency keys stay.
    pub fn delete_ended_before(&self, unix_ms: u64) -> I::Out<Vec<String>> {
        self.execute(Scope::Log, move |log| log.engine.delete_ended_before(unix_ms, false))
    }

    /// The same for the [sessions of keys](crate::get_key_session). Their tools can then run again.
    pub fn delete_keys_before(&self, unix_ms: u64) -> I::Out<Vec<String>> {
        self.execute(Scope::Log, move |log| log.engine.delete_ended_before(unix_ms, true))
    }

    /// Compresses the log, and removes every byte of the deleted sessions, except what surviving
    /// forks inherit, along with old bad tails. Appends and readers go on meanwhile, no other
    /// session's events or positions change, and a crash at any point is safe. It works on a full
    /// disk. [Closing](Self::close) the log stops it, with [`Closed`](crate::StorageError::Closed).
    pub fn vacuum(&self) -> I::Out<Vacuumed> {
        self.vacuum_with_progress(|_, _| {})
    }

    /// As [`vacuum`](Self::vacuum). `progress` is told how many steps are done, of how many.
    pub fn vacuum_with_progress(
        &self,
        mut progress: impl FnMut(u64, u64) + Send + 'static,
    ) -> I::Out<Vacuumed> {
        self.execute(Scope::Log, move |log| log.engine.backend.vacuum(&mut progress))
    }
}
