//! Tells a running call from a stuck one, by its session's holder.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use keelog::{BlockReason, Body, CallStatus, Error, Holders, Plan, Reader, Reason, Unanswered};
use serde::Serialize;

use crate::advice;
use crate::display::format_duration;
use crate::exit::Exit;

/// How often a session that changes with no visible holder is read again.
const MAX_REREAD_COUNT: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Absent,
    /// A writer that could not be asked may hold the session.
    Unknown,
    Process(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    Running,
    MaybeRunning,
    /// It is undispatched or paused, as for an approval.
    Waiting,
    Stuck,
}

/// A call that has no result.
#[derive(Clone, Serialize)]
pub struct OpenCall {
    session: String,
    run: String,
    call_id: String,
    pub seq: u64,
    tool: String,
    pub state: CallState,
    status: CallStatus,
    /// The time since its last dispatch, retry, resumption or pause, or else since its `tool_call`.
    age_ms: Option<u64>,
    holder_pid: Option<u32>,
    cause: Option<String>,
}

impl fmt::Display for OpenCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: call {:?} to {}", self.state, self.call_id, self.tool.escape_debug())?;
        self.age_ms.iter().try_for_each(|ms| write!(f, ", age {}", format_duration(*ms)))?;
        self.holder_pid.iter().try_for_each(|pid| write!(f, ", holder pid {pid}"))?;
        self.cause.iter().try_for_each(|cause| write!(f, ", cause {cause:?}"))
    }
}

/// A session's plan, its holder, and the state of each open call. It serializes as the plan with
/// those added.
#[derive(Serialize)]
pub struct Activity {
    #[serde(flatten)]
    pub plan: Plan,
    #[serde(rename = "holder_pid", skip_serializing_if = "Holder::has_no_pid")]
    holder: Holder,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub open_calls: Vec<OpenCall>,
    #[serde(skip)]
    pub is_unfinished: bool,
}

impl Holder {
    fn get_pid(self) -> Option<u32> {
        if let Holder::Process(pid) = self { Some(pid) } else { None }
    }

    fn has_no_pid(&self) -> bool {
        self.get_pid().is_none()
    }
}

impl Serialize for Holder {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.get_pid().serialize(serializer)
    }
}

impl Activity {
    pub fn get_holder_pid(&self) -> Option<u32> {
        self.holder.get_pid()
    }

    /// Whether it is unfinished, and has or may have a holder.
    pub fn is_open(&self) -> bool {
        self.is_unfinished && self.holder != Holder::Absent
    }

    /// Whether its plan is blocked by more than calls that are running.
    pub fn is_blocked(&self) -> bool {
        use BlockReason::{ProviderReplayNonSuffixGap, ToolRecoveryUnsettled};
        let Err(block) = &self.plan.outcome else { return false };
        let has_state = |state| self.open_calls.iter().any(|call| call.state == state);
        !matches!(block.reason, ToolRecoveryUnsettled | ProviderReplayNonSuffixGap)
            || self.plan.needs_fork()
            || has_state(CallState::Stuck)
            || !(has_state(CallState::Running) || has_state(CallState::MaybeRunning))
    }

    pub fn get_exit(&self) -> Exit {
        if self.is_blocked() { Exit::Blocked } else { Exit::Fine }
    }

    /// The session's state, and a line for each open call.
    pub fn format_summary(&self) -> String {
        let name = &self.plan.session;
        let headline = match self.holder {
            _ if !self.is_open() || self.is_blocked() => self.plan.to_string(),
            Holder::Process(pid) => format!("session {name:?} is open, and process {pid} holds it"),
            _ => format!("session {name:?} is open, and a writer that does not answer may hold it"),
        };
        headline + &String::from_iter(self.open_calls.iter().map(|call| format!("\n  {call}")))
    }

    /// The summary, followed by the commands that move the session on.
    pub fn format_with_advice(&self, log: &Path) -> String {
        let mut lines = vec![self.format_summary()];
        if !self.is_open() || self.is_blocked() {
            let is_running = |call: &Unanswered| {
                self.open_calls
                    .iter()
                    .any(|it| it.seq == call.seq && it.state == CallState::Running)
            };
            lines.extend(advice::list_commands(&self.plan, log, self.is_unfinished, is_running));
            if let Some(pid) = self.get_holder_pid().filter(|_| self.is_blocked()) {
                lines.push(format!("  (once process {pid} has released the session)"));
            }
        }
        lines.join("\n    ")
    }
}

/// Reads sessions together with their holders.
pub struct Inspector<'a> {
    reader: &'a Reader,
    pub holders: Holders,
    pub has_writer: bool,
}

impl<'a> Inspector<'a> {
    pub fn new(reader: &'a Reader) -> Result<Self> {
        Ok(Inspector { reader, holders: reader.holders()?, has_writer: reader.has_writer()? })
    }

    /// Returns `None` if the session does not exist, as after a concurrent deletion.
    pub fn inspect_session(&mut self, name: &str) -> Result<Option<Activity>> {
        match self.read_activity(name) {
            Err(Error::NoSuchSession(_)) => Ok(None),
            activity => Ok(Some(activity?)),
        }
    }

    fn find_holder(&self, name: &str) -> Holder {
        match self.holders.get_pid(name) {
            Some(pid) => Holder::Process(pid),
            None if self.holders.has_unlisted_writer() => Holder::Unknown,
            None => Holder::Absent,
        }
    }

    /// Returns the session's holder, and whether it is unfinished. Events and holders are read at
    /// different times, so a holder is absent only if the session is unchanged across that query.
    fn confirm_holder(&mut self, name: &str) -> keelog::Result<(Holder, bool)> {
        let reader = self.reader;
        let read_info = || reader.session(name)?.ok_or_else(|| Error::NoSuchSession(name.into()));
        let mut info = read_info()?;
        for _ in 0..MAX_REREAD_COUNT {
            let holder = self.find_holder(name);
            if !self.has_writer || !info.is_interrupted || holder != Holder::Absent {
                return Ok((holder, info.is_interrupted));
            }
            self.holders = reader.holders()?;
            reader.refresh()?;
            if std::mem::replace(&mut info, read_info()?) == info {
                return Ok((self.find_holder(name), true));
            }
        }
        Ok((Holder::Unknown, info.is_interrupted))
    }

    fn read_activity(&mut self, name: &str) -> keelog::Result<Activity> {
        let (holder, is_unfinished) = self.confirm_holder(name)?;
        let plan = self.reader.plan(name)?;
        let now_ms = u64::try_from(jiff::Timestamp::now().as_millisecond()).unwrap_or(0);
        let calls = plan.unanswered.iter().zip(read_start_times(self.reader, &plan)?);
        let open_calls = Vec::from_iter(calls.map(|(call, start_ms)| OpenCall {
            session: name.into(),
            run: call.run.clone(),
            call_id: call.call_id.clone(),
            seq: call.seq,
            tool: call.tool.clone(),
            state: classify_call(
                call,
                if call.run == plan.last_run { holder } else { Holder::Absent },
            ),
            status: call.status,
            age_ms: start_ms.map(|ms| now_ms.saturating_sub(ms)),
            holder_pid: holder.get_pid(),
            cause: call.cause.clone(),
        }));
        Ok(Activity { plan, holder, open_calls, is_unfinished })
    }
}

fn classify_call(call: &Unanswered, holder: Holder) -> CallState {
    let has_ended = call.cause.is_some() && !call.mode.is_some_and(|mode| mode.allows_retry());
    let may_run = call.reason == Reason::DispatchWithoutResponse && !has_ended;
    match (call.status, holder) {
        (CallStatus::DefinitelyNotDispatched | CallStatus::Paused, _) => CallState::Waiting,
        (CallStatus::Indeterminate, Holder::Process(_)) if may_run => CallState::Running,
        (CallStatus::Indeterminate, Holder::Unknown) if may_run => CallState::MaybeRunning,
        _ => CallState::Stuck,
    }
}

/// Returns the `ts` that the age of each of `plan.unanswered` is measured from.
fn read_start_times(reader: &Reader, plan: &Plan) -> keelog::Result<Vec<Option<u64>>> {
    let mut start_times = vec![None; plan.unanswered.len()];
    let Some(first_seq) = plan.unanswered.iter().map(|call| call.seq).min() else {
        return Ok(start_times);
    };
    let mut events = reader.events(&plan.session, first_seq)?;
    while let Some((_, event)) = events.next_event()? {
        let is_start = |call: &Unanswered| match &event.body {
            Body::ToolCall { .. } => event.seq == call.seq,
            Body::ToolDispatch { call_id, .. } => event.run == call.run && *call_id == call.call_id,
            Body::ToolRetried { operation_id }
            | Body::ToolResumed { operation_id }
            | Body::ToolPaused { operation_id } => {
                call.operation_id.as_deref() == Some(&**operation_id)
            }
            _ => false,
        };
        if let Some(index) = plan.unanswered.iter().position(is_start) {
            start_times[index] = event.ts;
        }
    }
    Ok(start_times)
}
