//! Recovering one interrupted session, and resuming it.

use std::sync::Arc;

use serde::Serialize;

use super::log::Log;
use super::open_call::OpenCall;
use super::reader::History;
use super::recovery::Interrupted;
use super::run::Run;
use super::session::Session;
use crate::engine::ValidationMode;
use crate::error::{Error, Result};
use crate::event::{Body, Json, RunStatus};
use crate::recovery::{CallStatus, Refusal};
use crate::runtime::{Blocking, Io, Pending, PendingCommit, Scope};
use crate::storage::Durability;

/// The `kind` of the custom event that records an override of the environment check.
const OVERRIDE: &str = "keelog.environment_override";

/// An interrupted session, held for writing: give its open calls their results, then resume it.
///
/// ```
/// use keelog::{Log, Mode};
///
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("agent.keelog");
/// # {
/// #     let run = Log::open(&path)?.0.session("order-17")?.start_run_in("v1")?;
/// #     run.user_message("Refund order 17")?;
/// #     let _lost = run.dispatch("c1", "refund", 17, Mode::Idempotent)?;
/// # }
/// let (log, recovery) = Log::open(&path)?;
/// for interrupted in recovery.interrupted() {
///     let session = log.recover(interrupted, "v1")?;
///     for call in session.open_calls()? {
///         call.retry()?.run(|op| Ok(format!("refunded under key {}", op.id())))??;
///     }
///     let (run, history) = session.resume()?;
///     assert_eq!(history.len(), 3);
///     run.finish()?;
/// }
/// # assert_eq!(recovery.interrupted().len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recovering<I: Io = Blocking> {
    run: Run<I>,
    environment: Option<Json<'static>>,
    drops_undispatched: bool,
}

impl<I: Io> Log<I> {
    /// Takes the lease of an interrupted session, after checking that its plan still stands, both
    /// digests included, and that `environment` is the one that its last run recorded, if any.
    /// Pass `()` for none.
    ///
    /// # Errors
    ///
    /// [`Error::StalePlan`], [`Error::EnvironmentChanged`] or [`Error::SessionBusy`].
    pub fn recover(
        &self,
        interrupted: &Interrupted,
        environment: impl Serialize,
    ) -> I::Out<Recovering<I>> {
        self.recover_with(interrupted, environment, None)
    }

    /// As [`recover`](Self::recover), but a different environment is accepted, and recorded with
    /// `note` before any tool can run.
    pub fn recover_overriding(
        &self,
        interrupted: &Interrupted,
        environment: impl Serialize,
        note: &str,
    ) -> I::Out<Recovering<I>> {
        self.recover_with(interrupted, environment, Some(note.into()))
    }

    fn recover_with(
        &self,
        interrupted: &Interrupted,
        environment: impl Serialize,
        note: Option<String>,
    ) -> I::Out<Recovering<I>> {
        let (planned, environment) = (interrupted.clone(), Json::encode(&environment));
        self.execute(Scope::Write(&[interrupted.session()]), move |log| {
            let (plan, given) = (planned.plan(), environment?);
            let lease = Arc::new(log.engine.acquire_planned_session(plan)?);
            let run = Run::new(&Session { log, lease }, &plan.last_run);
            let recorded =
                plan.environment.clone().filter(|it| it.canonical() != given.canonical());
            match (recorded, note) {
                (None, _) => {}
                (Some(recorded), None) => {
                    return Err(Error::EnvironmentChanged {
                        session: plan.session.clone(),
                        recorded,
                        given,
                    });
                }
                (Some(recorded), Some(note)) => {
                    let data = Json::encode(&Override { recorded, given: given.borrowed(), note })?;
                    run.stage(&mut [run.event(Body::Custom { kind: OVERRIDE.into(), data })])?
                        .wait()?;
                }
            }
            let environment = Some(given).filter(|it| *it != Json::NULL);
            Ok(Recovering { run: run.with_io(), environment, drops_undispatched: false })
        })
    }
}

#[derive(Serialize)]
struct Override<'a> {
    recorded: Json<'a>,
    given: Json<'a>,
    note: String,
}

impl<I: Io> Recovering<I> {
    /// The session.
    pub fn session(&self) -> &Session<I> {
        self.run.session()
    }

    /// The interrupted run, for an application that carries on in it or ends it by itself.
    pub fn run(&self) -> &Run<I> {
        &self.run
    }

    /// The calls that have no result, in order.
    pub fn open_calls(&self) -> I::Out<Vec<OpenCall<I>>> {
        self.run.open_calls()
    }

    /// The open call `call_id`, or an error that says why there is none.
    pub fn open_call(&self, call_id: &str) -> I::Out<OpenCall<I>> {
        self.run.open_call(call_id)
    }

    /// Lets [`resume`](Self::resume) trim the undispatched calls at the end of the history. It
    /// refuses otherwise, because they may be waiting for an approval.
    pub fn drop_undispatched(self) -> Self {
        Recovering { drops_undispatched: true, ..self }
    }

    /// Plans again and, in one batch, ends the old run as `interrupted` and starts one that
    /// records both digests. Returns that run, and what to show the model.
    ///
    /// # Errors
    ///
    /// [`Error::Blocked`] if a call still has no result, and nothing is written.
    pub fn resume(self) -> I::Out<(Run<I>, History)> {
        let Recovering { run, environment, drops_undispatched } = self;
        let old = run.with_io();
        run.session.execute(move |_| {
            let resumed =
                Pending::from_commit(stage_resume(&old, environment, drops_undispatched)).wait();
            resumed.map(|(run, history)| (run.with_io(), history))
        })
    }
}

fn stage_resume(
    old: &Run,
    environment: Option<Json<'_>>,
    drops_undispatched: bool,
) -> Result<(PendingCommit, (Run, History))> {
    let (session, name) = (old.session(), old.session().name());
    let engine = &session.log.engine;
    let (mut locked, live) = session.lease.lock_with_history(engine)?;
    if locked.resolver.last_run() != Some(old.name()) {
        return Err(Error::StalePlan(name.into()));
    }
    let mut ended = old.event(Body::RunEnded { status: RunStatus::Interrupted });
    (ended.seq, ended.ts) = (locked.resolver.last_seq() + 1, Some(engine.disk.now_ms()));
    let ended = (!locked.resolver.has_ended()).then_some(ended);

    let mut planner = live.build_planner();
    ended.iter().for_each(|ended| _ = planner.push(ended));
    let order =
        planner.replay_order().map_err(|block| Error::Blocked { session: name.into(), block })?;
    let mut waiting = planner.unanswered().into_iter().filter(|_| !drops_undispatched);
    if let Some(call) = waiting.find(|call| call.status == CallStatus::DefinitelyNotDispatched) {
        return Err(Error::refused(name, Refusal::Undispatched(call.call_id)));
    }
    let continues = planner.continuation();

    let run = Run::new(session, &locked.get_next_run_name());
    let mut events: Vec<_> =
        ended.into_iter().chain([run.event(Body::start_run(environment, continues))]).collect();
    let commit = locked.commit(&mut events, ValidationMode::Resume, Durability::Immediate)?;
    Ok((commit, (run, order.take(live.events))))
}
