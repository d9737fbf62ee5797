//! Forking and deleting sessions.

use std::time::Duration;

use serde::Serialize;

use super::batch::BatchItem;
use super::cache::{Reader, SessionState, build_name_in_use_error};
use super::commit::{Engine, Target};
use super::contention::retry;
use super::validator::ValidationMode;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, RunStatus, check_name};
use crate::recovery::{SideEffect, find_fork_point, is_key_session, side_effects};
use crate::storage::{
    Commit, CommitKind, Durability, LeaseCondition, LiveEvents, SessionFilter, SessionMetadata,
    SessionName, SessionVersion, SessionWrite,
};

const DELETIONS_PER_COMMIT: usize = 10_000;

#[derive(Clone, Copy)]
enum DeleteIf {
    Always,
    NoCallInProgress,
    /// A session that is held, or no longer qualifies, is skipped.
    EndedBefore(u64),
}

/// A session that was made from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fork {
    /// The last `seq` that it inherits.
    pub at: u64,
    /// The parent's later calls that ran, or may have.
    pub side_effects: Vec<SideEffect>,
}

impl Engine {
    pub(crate) fn delete(&self, name: &str, is_forced: bool) -> Result<()> {
        let condition = if is_forced { DeleteIf::Always } else { DeleteIf::NoCallInProgress };
        let deleted = retry(Duration::ZERO, || self.delete_batch(&[name.into()], condition))?;
        if deleted.is_empty() { Err(Error::NoSuchSession(name.into())) } else { Ok(()) }
    }

    /// Deletes either key sessions or ordinary ones.
    pub(crate) fn delete_ended_before(&self, unix_ms: u64, are_keys: bool) -> Result<Vec<String>> {
        let sessions = self.reader.list_sessions(SessionFilter::EndedBefore(unix_ms))?;
        let names = sessions.into_iter().map(|(name, _)| name);
        let mut names = Vec::from_iter(names.filter(|name| is_key_session(name) == are_keys));
        names.sort_unstable();
        let batches = names.chunks(DELETIONS_PER_COMMIT).map(|names| {
            retry(Duration::ZERO, || self.delete_batch(names, DeleteIf::EndedBefore(unix_ms)))
        });
        Ok(batches.collect::<Result<Vec<_>>>()?.concat())
    }

    /// `names` are in order. Returns the names of those deleted.
    fn delete_batch(&self, names: &[SessionName], condition: DeleteIf) -> Result<Vec<String>> {
        let entries = Vec::from_iter(names.iter().map(|name| self.cache.get(name)));
        let (mut states, mut writes) = (Vec::new(), Vec::new());
        for entry in &entries {
            let (mut state, name, lease) = (entry.state.lock(), &*entry.name, LeaseCondition::Free);
            let version = match (self.backend.get_version(name, lease), condition) {
                (Err(error), DeleteIf::EndedBefore(_)) if error.is_session_busy() => continue,
                (version, _) => version?,
            };
            let Some(session) = self.reader.find_session(name)? else { continue };
            match condition {
                DeleteIf::EndedBefore(unix_ms) if !session.has_ended_before(unix_ms) => continue,
                DeleteIf::NoCallInProgress if session.is_interrupted() => {
                    self.update_state(&mut state, name, version)?;
                    if let Some(call_id) = state.resolver.find_call_in_progress() {
                        let (session, call_id) = (name.into(), call_id.into());
                        return Err(Error::DeleteNeedsForce { session, call_id });
                    }
                }
                _ => {}
            }
            writes.push(SessionWrite { name, lease, version, last_seq: 0 });
            states.push(state);
        }
        let commit =
            Commit { kind: CommitKind::Delete, events: &[], durability: Durability::Immediate };
        let commit = self.backend.append(&mut writes, &commit)?;
        states.into_iter().for_each(|mut state| *state = SessionState::default());
        commit.wait().map(|()| writes.iter().map(|write| write.name.into()).collect())
    }

    pub(crate) fn fork(&self, parent: &str, name: &str, at: Option<u64>) -> Result<Fork> {
        retry(Duration::ZERO, || self.try_fork(parent, name, at))
    }

    fn try_fork(&self, parent: &str, name: &str, at: Option<u64>) -> Result<Fork> {
        check_name("session", name)?;
        let (reader, entry, lease) = (&*self.reader, self.cache.get(name), LeaseCondition::Free);
        let parent_session = reader.get_session(parent)?;
        if parent == name {
            return Err(build_name_in_use_error(reader, name, false));
        }
        let locked_state = entry.state.lock();
        let version = self.backend.get_version(name, lease)?;
        if version != SessionVersion::Absent {
            return Err(build_name_in_use_error(reader, name, version == SessionVersion::Reserved));
        }

        let (mut inherited, at) = read_history_to_fork(reader, parent, &parent_session, at)?;
        let fork = Fork { at, side_effects: side_effects(&inherited.events, at) };
        let is_blocked = inherited.build_planner().resolver().is_blocked();
        let later = inherited.events.split_off(inherited.events.partition_point(|it| it.seq <= at));
        inherited.events.iter_mut().for_each(|event| event.session = name.to_owned().into());
        let author = later.iter().find_map(|event| match &event.body {
            Body::Forked { parent } => Some(&**parent),
            _ => None,
        });

        let base =
            (at > 0).then(|| reader.locate_event(parent, &parent_session, at)).transpose()?;
        let (base, run_count) = base.unzip();
        let state = &mut SessionState {
            version: Some(version),
            resolver: inherited.build_planner().into_resolver(),
            run_count: run_count.unwrap_or(0),
            ..Default::default()
        };
        let run = state.resolver.last_run().unwrap_or("r0").to_owned();
        let forked = Body::Forked { parent: author.unwrap_or(parent).into() };
        let mut events = vec![Event { seq: at + 1, ..Event::new(name, run, forked) }];
        let has_gap = later.iter().any(|event| event.body == Body::LogGap {});
        if is_blocked && (has_gap || !fork.side_effects.is_empty()) {
            let content = Json::string(&format_note(&fork.side_effects, has_gap));
            let ended = Body::RunEnded { status: RunStatus::Completed };
            let bodies = [Body::start_run(None, None), Body::SystemMessage { content }, ended];
            events.extend(bodies.map(|body| Event::new(name, state.get_next_run_name(), body)));
        }
        events.iter_mut().for_each(|event| event.ts = Some(self.disk.now_ms()));

        let mode = ValidationMode::Fork { inherited: &inherited, base: base.as_deref() };
        let kind = CommitKind::Fork { parent, generation: parent_session.generation };
        let (targets, items) =
            (&mut [Target { name, state, lease }], &mut BatchItem::from_events(&mut events));
        let commit = self.commit(targets, items, mode, kind, Durability::Immediate)?;
        drop(locked_state);
        commit.wait().map(|()| fork)
    }
}

/// Returns the parent's live events if the fork point lies among them, and otherwise all its events.
fn read_history_to_fork(
    reader: &Reader,
    parent: &str,
    session: &SessionMetadata,
    at: Option<u64>,
) -> Result<(LiveEvents, u64)> {
    let history = reader.read_live_events(parent, session)?;
    match find_fork_point(&history.events, history.live.as_ref(), at) {
        Some(point) => Ok((history, point.map_err(|refusal| Error::refused(parent, refusal))?)),
        None => read_history_to_fork(
            reader,
            parent,
            &SessionMetadata { live: None, ..session.clone() },
            at,
        ),
    }
}

fn format_note(side_effects: &[SideEffect], has_gap: bool) -> String {
    let mut note = String::from("This conversation was restored from an earlier point.");
    if has_gap {
        note += " Some later records were lost, so tools may have run that are not listed here.";
    }
    if !side_effects.is_empty() {
        note += " These later tool calls may have taken effect; check before you repeat them:";
    }
    note.extend(side_effects.iter().map(|effect| format!("\n- {effect}")));
    note
}
