//! One turn of a session, or one key.

use blocking::unblock;
use keelog::formats::Format;
use keelog::guard::{
    self, CallFilter, CallRequest, GuardOptions, HistoryVersion, OnUnknown, ToolPolicy,
};
use keelog::{Async, Error, Event, Json};
use napi::bindgen_prelude::BigInt;
use napi_derive::napi;

use crate::action::convert_action;
use crate::failure::{Failure, Fallible, parse_duration, parse_json};
use crate::queue::Queue;
use crate::task::Task;

/// Durations are in milliseconds.
#[napi(object)]
pub struct Options {
    pub on_unknown: Option<String>,
    pub busy_timeout: Option<f64>,
    pub retry_delay: Option<f64>,
}

impl Options {
    pub fn parse(&self) -> Fallible<GuardOptions> {
        let mut options = GuardOptions::default();
        options.on_unknown = match self.on_unknown.as_deref() {
            None | Some("throw") => OnUnknown::Raise,
            Some("tell_model") => OnUnknown::TellModel,
            Some(other) => {
                let message =
                    format!(r#"onUnknown must be "throw" or "tell_model", not {other:?}"#);
                return Err(Failure::from_argument(message));
            }
        };
        if let Some(timeout) = self.busy_timeout {
            options.busy_timeout = parse_duration("busyTimeout", timeout)?;
        }
        if let Some(delay) = self.retry_delay {
            options.retry_delay = parse_duration("retryDelay", delay)?;
        }
        Ok(options)
    }
}

#[napi(object)]
pub struct Policy {
    pub mode: String,
    pub has_observer: bool,
    pub is_keyed: bool,
}

impl Policy {
    pub fn parse(&self) -> Fallible<ToolPolicy> {
        let Policy { has_observer, is_keyed, .. } = *self;
        Ok(ToolPolicy { mode: self.mode.parse()?, has_observer, is_keyed })
    }
}

#[napi]
pub fn check_policy(tool: String, policy: Policy) -> Task {
    Task::from_result(policy.parse().and_then(|policy| Ok(policy.check(&tool)?)))
}

#[napi]
pub fn check_guard_options(options: Options) -> Task {
    Task::from_result(options.parse().map(drop))
}

#[napi(object)]
pub struct Request {
    pub call_id: String,
    pub tool: String,
    pub args: String,
    pub identity: Option<String>,
    pub notes: Option<String>,
    pub parent: Option<String>,
}

impl Request {
    fn parse(self, enclosing: Vec<String>) -> Fallible<CallRequest> {
        let mut request = CallRequest::new(&self.call_id, &self.tool, parse_json(&self.args)?);
        request.notes = self.notes.as_deref().map(parse_json).transpose()?;
        (request.identity, request.parent) = (self.identity, self.parent);
        request.enclosing = enclosing;
        Ok(request)
    }
}

#[napi(object, object_from_js = false)]
pub struct CallRecord {
    pub seq: i64,
    pub tool: String,
    pub args: String,
    pub identity: Option<String>,
    pub notes: Option<String>,
    pub parent: Option<String>,
    pub operation_id: Option<String>,
    pub result: Option<String>,
    pub is_error: bool,
    pub is_paused: bool,
}

impl From<guard::CallRecord> for CallRecord {
    fn from(record: guard::CallRecord) -> Self {
        let get_text = |json: Json<'_>| json.text().to_owned();
        CallRecord {
            seq: record.seq.cast_signed(),
            tool: record.tool,
            args: get_text(record.args),
            identity: record.identity,
            notes: record.notes.map(get_text),
            parent: record.parent,
            operation_id: record.operation_id,
            result: record.result.map(get_text),
            is_error: record.is_error,
            is_paused: record.state == guard::RecordState::Paused,
        }
    }
}

/// The calls that the session's history lacks, at one version of that history.
#[napi(object, object_from_js = false)]
pub struct Undelivered {
    pub version: BigInt,
    pub records: Vec<CallRecord>,
}

#[napi]
pub struct Guard {
    pub(crate) guard: guard::Guard<Async>,
    pub(crate) queue: Queue,
}

#[napi]
impl Guard {
    #[napi]
    pub fn begin_turn(&self) -> Task {
        let guard = self.guard.clone();
        Task::from_future(self.queue.submit(move || Ok(guard.begin_turn())))
    }

    #[napi]
    pub fn begin_call(&self, request: Request, policy: Policy, enclosing: Vec<String>) -> Task {
        let (guard, queue, caller) = (self.guard.clone(), self.queue.clone(), self.guard.clone());
        let action =
            queue.submit(move || Ok(caller.begin_call(request.parse(enclosing)?, policy.parse()?)));
        Task::from_future(async move { Ok(convert_action(&queue, guard, action.await?)) })
    }

    #[napi]
    pub fn deny_call(&self, request: Request, message: String) -> Task {
        let guard = self.guard.clone();
        let start = move || Ok(guard.deny_call(request.parse(Vec::new())?, &message));
        Task::from_future(self.queue.submit(start))
    }

    #[napi]
    pub fn close_call(&self, seq: i64, policy: Option<Policy>, enclosing: Vec<String>) -> Task {
        let (guard, queue, caller) = (self.guard.clone(), self.queue.clone(), self.guard.clone());
        Task::from_future(async move {
            let policy = policy.as_ref().map(Policy::parse).transpose()?;
            let records = find_records(guard.clone(), vec![seq]).await?;
            let action =
                queue.submit(move || Ok(caller.close_call(&records[0], policy, enclosing)));
            Ok(convert_action(&queue, guard, action.await?))
        })
    }

    #[napi]
    pub fn list_undelivered(&self) -> Task {
        let guard = self.guard.clone();
        Task::from_future(unblock(move || {
            let HistoryVersion(generation, seq) = guard.get_history_version()?;
            let records = guard.list_calls(CallFilter::Undelivered, u64::MAX, usize::MAX)?;
            Ok(Undelivered {
                version: (u128::from(generation) << 64 | u128::from(seq)).into(),
                records: records.into_iter().map(Into::into).collect(),
            })
        }))
    }

    /// Appends `messages` as one batch, which marks the calls at `delivered_seqs` as delivered.
    #[napi]
    pub fn append_history(
        &self,
        format: String,
        messages: String,
        delivered_seqs: Vec<i64>,
        expected_version: Option<BigInt>,
    ) -> Task {
        let (guard, queue) = (self.guard.clone(), self.queue.clone());
        let expected = expected_version.map(|version| version.get_u128().1);
        let expected = expected.map(|it| HistoryVersion((it >> 64) as u64, it as u64));
        Task::from_future(async move {
            let delivered = find_records(guard.clone(), delivered_seqs).await?;
            let start = move || {
                let (format, messages): (Format, _) = (format.parse()?, Json::parse(&messages)?);
                let events = match messages.text() {
                    "[]" => Vec::new(),
                    _ => format.events(&messages, [])?.into_iter().map(Event::into_owned).collect(),
                };
                Ok(guard.append_history(events, &Vec::from_iter(&delivered), expected))
            };
            queue.submit(start).await.map(drop)
        })
    }
}

/// Returns the record of the call at each of `seqs`.
async fn find_records(
    guard: guard::Guard<Async>,
    seqs: Vec<i64>,
) -> keelog::Result<Vec<guard::CallRecord>> {
    let find_record = move |seq: u64| {
        let record = guard.list_calls(CallFilter::All, seq.saturating_add(1), 1)?.pop();
        record.filter(|it| it.seq == seq).ok_or_else(|| Error::Conflict(guard.session().into()))
    };
    unblock(move || seqs.into_iter().map(i64::cast_unsigned).map(find_record).collect()).await
}
