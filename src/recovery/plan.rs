//! What the planner returns, and how it reads as JSON and as text.

use std::fmt;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::{CallStatus, Reason};
use crate::event::{Continues, Digest, Json, Mode, RunStatus, excerpt, string_enum};

/// The `kind` of the custom event, just before a dispatch, that holds evidence for an observer.
pub(crate) const EVIDENCE: &str = "keelog.evidence";

/// A session's state: each call's, and either a replay or the reason why there is none.
///
/// It serializes to the line that `keelog plan --json` prints.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The session.
    pub session: String,
    /// Its last run.
    pub last_run: String,
    /// Its last event.
    pub last_seq: u64,
    /// How its last run ended, if it has.
    pub ended: Option<RunStatus>,
    /// The `environment` of its last run.
    pub environment: Option<Json<'static>>,
    /// The state of every call, in order.
    pub decisions: Vec<Decision>,
    /// The calls that have no result and need one: those of the last run, and any that block.
    pub unanswered: Vec<Unanswered>,
    /// What to show the model, or why that is not safe.
    pub outcome: Result<Replay, Block>,
    /// What is wrong, a sentence each, if the plan is blocked.
    pub diagnostics: Vec<String>,
}

/// The state of one call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Decision {
    /// Its run.
    pub run: String,
    /// Its name in that run.
    pub call_id: String,
    /// Its state.
    pub status: CallStatus,
    /// The evidence.
    pub reason: Reason,
}

/// A call that has no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unanswered {
    /// Its run.
    pub run: String,
    /// Its name in that run.
    pub call_id: String,
    /// Where its `tool_call` stands.
    pub seq: u64,
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    pub args: Json<'static>,
    /// Its state.
    pub status: CallStatus,
    /// The evidence for that.
    pub reason: Reason,
    /// The id that it was dispatched with.
    pub operation_id: Option<String>,
    /// The mode that it was dispatched in.
    pub mode: Option<Mode>,
    /// How often it has been retried.
    pub retries: u32,
    /// What was recorded for an observer before the dispatch.
    pub evidence: Option<Json<'static>>,
    /// How its last attempt ended, if that was recorded.
    pub cause: Option<String>,
    /// For a call to a keyed tool, the session that stores its key.
    pub key_session: Option<String>,
    /// The model does not see it.
    pub hidden: bool,
}

impl Unanswered {
    /// Whether a tool that now declares `mode` may run it again. Both must agree: the promise
    /// made at the time, and the code that would run now.
    ///
    /// ```
    /// use keelog::Mode;
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// # let run = log.session("s")?.start_run()?;
    /// drop(run.dispatch("c1", "refund", 17, Mode::Idempotent)?);
    /// let call = run.open_call("c1")?;
    /// assert!(call.may_retry_as(Mode::Idempotent));
    /// assert!(!call.may_retry_as(Mode::ReplaySafe));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn may_retry_as(&self, mode: Mode) -> bool {
        mode.allows_retry() && self.mode == Some(mode)
    }

    /// What the model can truthfully be told if no result ever comes.
    pub fn standard_text(&self) -> &'static str {
        self.status.get_standard_text_after(self.retries)
    }
}

impl CallStatus {
    /// The attempt before a retry has an unknown outcome, whatever the retry did.
    pub(crate) fn get_standard_text_after(self, retries: u32) -> &'static str {
        if retries > 0 { CallStatus::Indeterminate } else { self }.standard_text()
    }

    /// What the model can truthfully be told of a call in this state that has no result.
    pub fn standard_text(self) -> &'static str {
        match self {
            CallStatus::DefinitelyNotDispatched => "This tool call never ran.",
            CallStatus::Paused => "This tool call paused for an answer, and was never resumed.",
            _ => {
                "Tool call outcome unknown: it was interrupted, and may or may not have taken \
                 effect. Check before you repeat it."
            }
        }
    }
}

/// A history that is safe to continue from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replay {
    /// The `seq` of each event to show the model, in order.
    pub events: Vec<u64>,
    /// The shown events that are left out, because their turn was cut short.
    pub trimmed: Vec<u64>,
    /// The digest of what the model is shown.
    pub digest: Digest,
    /// The digest of everything that the plan was made from.
    pub boundary: Boundary,
}

impl Replay {
    /// What a run that resumes this history records of it. `None` if there is no history.
    pub fn continuation(&self) -> Option<Continues> {
        let last = self.boundary.segments.last()?;
        Some(Continues {
            run: last.run.clone(),
            seq: last.last_seq,
            boundary_digest: self.boundary.digest.to_string(),
            replay_digest: self.digest.to_string(),
        })
    }
}

/// The digest of a session's events, run by run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Boundary {
    /// The digest of `segments`.
    pub digest: Digest,
    /// One for each run.
    pub segments: Vec<RunDigest>,
}

/// The digest of one run's events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunDigest {
    /// The run.
    pub run: String,
    /// Its last event.
    pub last_seq: u64,
    /// The digest of its events, as `export` prints them.
    pub prefix_digest: Digest,
}

string_enum! {
    /// Why a session cannot be resumed as it is.
    BlockReason {
        /// A continuation's digests are not those of the history before it.
        DigestMismatch = "digest_mismatch",
        /// Events contradict each other.
        ToolRecoveryCorruption = "tool_recovery_corruption",
        /// Events may be missing, and nobody has accepted that.
        LogGap = "log_gap",
        /// A call may have run, and has no result.
        ToolRecoveryUnsettled = "tool_recovery_unsettled",
        /// A shown response answers a hidden call.
        ProviderReplayUnsupported = "provider_replay_unsupported",
        /// The conversation went on past a call that has no result.
        ProviderReplayNonSuffixGap = "provider_replay_non_suffix_gap",
    }
}

/// Where and why a session is blocked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Why.
    pub reason: BlockReason,
    /// The first run that blocks.
    pub run: String,
    /// That run's index, from 0.
    pub segment: usize,
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.reason {
            BlockReason::DigestMismatch => "the history has changed since this run resumed it",
            BlockReason::ToolRecoveryCorruption => "its events contradict each other",
            BlockReason::LogGap => "acknowledged events may be missing",
            BlockReason::ToolRecoveryUnsettled => "a tool may have run, and has no result",
            BlockReason::ProviderReplayUnsupported => "a shown response answers a hidden call",
            BlockReason::ProviderReplayNonSuffixGap => "it went on past a call with no result",
        };
        write!(f, "blocked in run {:?} ({}): {meaning}", self.run, self.reason)
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("session", &self.session)?;
        match &self.outcome {
            Ok(replay) => {
                map.serialize_entry("result", "replayable")?;
                map.serialize_entry("decisions", &self.decisions)?;
                map.serialize_entry("replay", &replay.events)?;
                map.serialize_entry("trimmed", &replay.trimmed)?;
                map.serialize_entry("digest", &replay.digest)?;
                map.serialize_entry("boundary", &replay.boundary)?;
            }
            Err(block) => {
                map.serialize_entry("result", "blocked")?;
                map.serialize_entry("reason", &block.reason)?;
                map.serialize_entry("run", &block.run)?;
                map.serialize_entry("segment", &block.segment)?;
                map.serialize_entry("decisions", &self.decisions)?;
                map.serialize_entry("diagnostics", &self.diagnostics)?;
            }
        }
        map.end()
    }
}

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // JSON may hold raw C1 controls, which some terminals obey.
        let args = excerpt(self.args.text()).replace(char::is_control, "\u{fffd}");
        let Unanswered { call_id, tool, status, reason, .. } = self;
        write!(f, "call {call_id:?} to {}({args}) is {status} ({reason})", tool.escape_debug())?;
        self.cause.iter().try_for_each(|cause| write!(f, ": it ended in {cause:?}"))
    }
}

impl Plan {
    /// Whether it is blocked by a gap that has not been accepted.
    pub fn has_open_gap(&self) -> bool {
        self.outcome.as_ref().is_err_and(|block| block.reason == BlockReason::LogGap)
    }

    /// Whether the block is one that no event can lift, so that a fork is the way on.
    pub fn needs_fork(&self) -> bool {
        self.outcome.as_ref().is_err_and(|block| match block.reason {
            _ if block.run != self.last_run => true,
            BlockReason::LogGap | BlockReason::ToolRecoveryUnsettled => false,
            // A call that was answered out of the model's sight cannot be answered again.
            BlockReason::ProviderReplayNonSuffixGap => self.unanswered.is_empty(),
            _ => true,
        })
    }
}

/// For a person: the state, each open call, and what would unblock it.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "session {:?} is ", self.session)?;
        let block = match &self.outcome {
            Ok(Replay { events, trimmed, .. }) => {
                write!(
                    f,
                    "replayable: {} events to replay, {} trimmed",
                    events.len(),
                    trimmed.len()
                )?;
                return self.unanswered.iter().try_for_each(|call| write!(f, "\n  {call}"));
            }
            Err(block) => block,
        };
        write!(f, "{block}")?;
        self.diagnostics.iter().try_for_each(|line| write!(f, "\n  {line}"))?;
        f.write_str(match block.reason {
            _ if self.needs_fork() => "\n  to go on, fork the session",
            BlockReason::LogGap => "\n  to go on, check what may be lost, and accept the gap",
            _ => "\n  to go on, give each such call a result: retry, reconcile or settle it",
        })
    }
}
