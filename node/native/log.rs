//! The handle of an open log.

use std::time::Duration;

use blocking::{Unblock, unblock};
use futures_lite::StreamExt;
use keelog::guard::GuardOptions;
use keelog::{Async, Blocking, Options, Position};
use napi::bindgen_prelude::{BigInt, ToNapiValue};
use napi_derive::napi;

use crate::failure::{Failure, Fallible, parse_duration, parse_integer, parse_json};
use crate::guard::{self, Guard, Policy};
use crate::queue::{Handle, Queue};
use crate::recovery::{Invocation, build_registry, build_report};
use crate::run::Session;
use crate::stream::{
    Stream, encode_entry, encode_events, encode_json, encode_plan, encode_request,
};
use crate::task::{Callback, Task};

/// How many events a thread reads ahead of an iterator.
const READ_AHEAD_COUNT: usize = 256;

#[napi(object)]
pub struct OpenOptions {
    pub create: Option<bool>,
    pub max_retries: Option<f64>,
    pub leader_timeout: Option<f64>,
}

#[napi]
pub fn open_log(location: String, given: OpenOptions) -> Task {
    Task::from_future(async move {
        let mut options = Options::new().create(given.create.unwrap_or(true));
        if let Some(count) = given.max_retries {
            options = options.max_retries(parse_integer("maxRetries", count)?);
        }
        if let Some(timeout) = given.leader_timeout {
            options = options.leader_timeout(parse_duration("leaderTimeout", timeout)?);
        }
        Ok(Log { log: options.open_async(location).await?.0, queue: Queue::default() })
    })
}

#[napi]
pub fn get_key_session(tool: String, key: String) -> String {
    keelog::get_key_session(&tool, &key)
}

fn parse_position(position: &BigInt) -> Fallible<Position> {
    match position.get_u64() {
        (false, number, true) => Ok(Position::START.max(number.into())),
        _ => Err(Failure::from_argument("from must be the position of an event".into())),
    }
}

#[napi]
pub struct Log {
    log: keelog::Log<Async>,
    queue: Queue,
}

impl Log {
    /// Runs `work` once every earlier operation has started.
    fn run_async<U: ToNapiValue + 'static>(
        &self,
        work: impl AsyncFnOnce(keelog::Log<Async>) -> Fallible<U> + 'static,
    ) -> Task {
        let log = self.log.clone();
        let log = self.queue.run(|| Ok(log));
        Task::from_future(async { work(log.await?).await })
    }

    fn create_guard(
        &self,
        options: &guard::Options,
        create: impl FnOnce(GuardOptions) -> keelog::guard::Guard<Async>,
    ) -> Task {
        let queue = self.queue.clone();
        Task::from_result(options.parse().map(|options| Guard { guard: create(options), queue }))
    }
}

#[napi]
impl Log {
    #[napi]
    pub fn acquire_session(&self, session: String, timeout: f64) -> Task {
        let queue = self.queue.clone();
        self.run_async(async move |log| {
            let acquisition = match parse_duration("timeout", timeout)? {
                Duration::ZERO => log.session(&session),
                timeout => log.session_within(&session, timeout),
            };
            Ok(Session(Handle::new(&queue, acquisition.await?)))
        })
    }

    #[napi]
    pub fn guard_session(&self, session: String, options: guard::Options) -> Task {
        self.create_guard(&options, |options| self.log.guard(&session, options))
    }

    #[napi]
    pub fn guard_key(&self, tool: String, key: String, options: guard::Options) -> Task {
        self.create_guard(&options, |options| self.log.guard_key(&tool, &key, options))
    }

    #[napi]
    pub fn recover_all(
        &self,
        policies: Vec<(String, Policy)>,
        undispatched: String,
        environment: String,
        callback: Callback<Invocation>,
    ) -> Task {
        let queue = self.queue.clone();
        self.run_async(async move |log| {
            let tools = build_registry(policies, &undispatched, callback)?;
            let (log, environment) = (log.with_io::<Blocking>(), parse_json(&environment)?);
            unblock(move || build_report(&queue, log.recover_all(&tools, environment)?)).await
        })
    }

    /// With no `result`, the call is settled as unknown.
    #[napi]
    pub fn settle(
        &self,
        session: String,
        call_id: String,
        result: Option<String>,
        is_error: bool,
        force: bool,
        note: String,
    ) -> Task {
        self.run_async(async move |log| {
            let plan = log.plan(&session).await?;
            let environment = plan.environment.clone();
            let call = log.recover(&plan.into(), environment).await?.open_call(&call_id).await?;
            let settlement = match result.as_deref().map(parse_json).transpose()? {
                Some(error) if is_error && force => call.force().settle_error(error, &note),
                Some(error) if is_error => call.settle_error(error, &note),
                Some(result) => call.settle(result, &note),
                None => call.settle_unknown(&note),
            };
            Ok(settlement.await?)
        })
    }

    /// Yields whether there is a gap, and the plan of each interrupted session.
    #[napi]
    pub fn get_status(&self) -> Task {
        self.run_async(async |log| {
            let recovery = log.recovery().await?;
            let plans = recovery.interrupted().iter().map(|it| encode_plan(it.plan()));
            Ok((recovery.has_gap(), plans.collect::<Fallible<Vec<_>>>()?))
        })
    }

    #[napi]
    pub fn list_sessions(&self) -> Task {
        self.run_async(async |log| unblock(move || encode_json(&log.reader().sessions()?)).await)
    }

    #[napi]
    pub fn read_history(&self, session: String) -> Task {
        self.run_async(async move |log| {
            let history = log.history(&session).await?;
            Ok(unblock(move || encode_events(&history)).await)
        })
    }

    #[napi]
    pub fn read_history_as(&self, session: String, format: String) -> Task {
        self.run_async(async move |log| {
            Ok(encode_request(&log.history_as(&session, format.parse()?).await?))
        })
    }

    #[napi]
    pub fn read_session(&self, session: String, from_seq: f64, follow: bool) -> Task {
        self.run_async(async move |log| {
            let from_seq = parse_integer("fromSeq", from_seq)?;
            Ok(match follow {
                true => stream_subscription(unblock(move || log.follow(&session, from_seq)).await),
                false => {
                    stream_events(unblock(move || log.reader().events(&session, from_seq)).await?)
                }
            })
        })
    }

    #[napi]
    pub fn read_all(&self, from: BigInt, follow: bool) -> Task {
        self.run_async(async move |log| {
            let from = parse_position(&from)?;
            Ok(match follow {
                true => stream_subscription(log.follow_all(from)),
                false => stream_events(unblock(move || log.reader().all_events(from)).await?),
            })
        })
    }

    #[napi]
    pub fn watch_interrupted(&self) -> Task {
        self.run_async(async |log| {
            let sessions = log.watch_interrupted().into_stream();
            Ok(Stream::from_source(sessions.map(|it| encode_plan(it?.plan()))))
        })
    }

    #[napi]
    pub fn summarize(&self, session: String, through: f64, content: String) -> Task {
        self.run_async(async move |log| {
            let (through, content) = (parse_integer("through", through)?, parse_json(&content)?);
            Ok(log.session(&session).await?.summarize(through, content).await?.cast_signed())
        })
    }

    #[napi]
    pub fn delete(&self, session: String, force: bool) -> Task {
        self.run_async(async move |log| {
            Ok(if force { log.force_delete(&session) } else { log.delete(&session) }.await?)
        })
    }

    #[napi]
    pub fn delete_ended_before(&self, unix_ms: f64) -> Task {
        self.run_async(async move |log| {
            Ok(log.delete_ended_before(parse_integer("time", unix_ms)?).await?)
        })
    }

    #[napi]
    pub fn accept_gap(&self, note: String) -> Task {
        self.run_async(async move |log| Ok(log.accept_gap(&note).await?))
    }

    #[napi]
    pub fn close(&self) -> Task {
        self.run_async(async |log| Ok(log.close().await?))
    }
}

fn stream_subscription(subscription: keelog::Subscription) -> Stream {
    Stream::from_source(subscription.into_stream().map(encode_entry))
}

fn stream_events(events: keelog::Events) -> Stream {
    let entries = events.into_iter().map(encode_entry);
    Stream::from_source(Unblock::with_capacity(READ_AHEAD_COUNT, entries))
}
