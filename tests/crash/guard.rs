//! The guard against a model: seeded interleavings of turns, pauses, retries, cancellations,
//! operators and crashes, and the explorer over a keyed tool.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use keelog::guard::*;
use keelog::testkit::{Crash, Explorer, Fault, SimDisk};
use keelog::{Error, Json, Log, Mode, Observed, Operation, Tool, Tools};

const MODES: [Mode; 4] =
    [Mode::NeverAutoRetry, Mode::Reconcile, Mode::Idempotent, Mode::ReplaySafe];
/// Each logical call is a number. The first half are identities in one session, and the rest keys.
const CALL_COUNT: usize = 16;

fn get_policy(call: usize) -> ToolPolicy {
    let mode = MODES[call % MODES.len()];
    ToolPolicy { mode, has_observer: mode == Mode::Reconcile, is_keyed: false }
}

fn is_key(call: usize) -> bool {
    call >= CALL_COUNT / 2
}

fn get_call(operation: &Operation) -> usize {
    operation.args().decode().unwrap()
}

/// What happened outside the log.
#[derive(Default)]
struct Bank(BTreeMap<usize, Vec<String>>);

impl Bank {
    fn apply_effect(&mut self, operation: &Operation) {
        let call = get_call(operation);
        let operation_ids = self.0.entry(call).or_default();
        operation_ids.push(operation.id().into());
        match get_policy(call).mode {
            Mode::ReplaySafe => {}
            Mode::Idempotent => {
                assert_eq!(operation_ids[0], operation.id(), "call {call} has two ids")
            }
            _ => assert_eq!(operation_ids.len(), 1, "call {call} ran twice"),
        }
    }

    fn has_effect(&self, call: usize) -> bool {
        self.0.contains_key(&call)
    }

    /// Settles each open call that is not running, truthfully.
    fn settle_all(&self, log: &Log, mut is_unknown: impl FnMut() -> bool) -> keelog::Result<()> {
        let mut sessions = log.recovery()?.interrupted().to_vec();
        // `recovery` omits a held session, but an operator can still name it.
        for name in log.reader().holders()?.sessions() {
            if log.reader().session(name)?.is_some() {
                sessions.push(log.plan(name)?.into());
            }
        }
        for interrupted in &sessions {
            for call in log.recover(interrupted, ())?.open_calls()? {
                match self.has_effect(call.args.decode()?) {
                    _ if call.status != keelog::CallStatus::Paused && is_unknown() => {
                        call.settle_unknown("test")?
                    }
                    true => call.settle("done", "test")?,
                    false => call.settle_error("no effect", "test")?,
                }
            }
        }
        Ok(())
    }
}

/// One request of a service.
struct Worker {
    turn: Guard,
    /// The effects that other turns have dispatched since this one read its history.
    is_stale: bool,
    call: Option<(usize, Guard, Action)>,
}

struct Simulation {
    rng: Rng,
    bank: Bank,
    /// The operation ids that have been handed to a tool.
    dispatched: BTreeSet<String>,
    coverage: BTreeSet<&'static str>,
}

fn build_options(busy_timeout: Duration) -> GuardOptions {
    let mut options = GuardOptions::default();
    options.busy_timeout = busy_timeout;
    options
}

fn begin_call(log: &Log, turn: &Guard, call: usize) -> keelog::Result<(Guard, Action)> {
    let options = build_options(Duration::MAX);
    let guard = if is_key(call) {
        log.guard_key("tool", &call.to_string(), options)
    } else {
        turn.with_options(options)
    };
    let mut request = CallRequest::new("c", "tool", Json::encode(&call)?);
    request.identity = Some(call.to_string());
    guard.begin_call(request, get_policy(call)).map(|action| (guard, action))
}

impl Simulation {
    fn choose_outcome(&mut self, operation: &Operation) -> AttemptOutcome {
        let (done, cause) = (Json::string("done"), String::from("cause"));
        let (has_effect, outcome) = match self.rng.u8(..9) {
            0 => (true, AttemptOutcome::Returned(done)),
            1 if !self.bank.has_effect(get_call(operation)) => {
                (false, AttemptOutcome::Failed(done))
            }
            1 | 2 => (false, AttemptOutcome::NoEffect(done)),
            3 | 4 => (false, AttemptOutcome::Paused),
            5 => (self.rng.bool(), AttemptOutcome::Cancelled(cause)),
            6 => (self.rng.bool(), AttemptOutcome::TimedOut(cause)),
            _ => (self.rng.bool(), AttemptOutcome::Unknown(cause)),
        };
        if has_effect {
            self.bank.apply_effect(operation);
        }
        outcome
    }

    /// Returns the call's next action, or `None` after its last.
    fn carry_out(
        &mut self,
        call: usize,
        guard: &Guard,
        action: Action,
    ) -> keelog::Result<Option<Action>> {
        let (name, next) = match action {
            Action::Execute(attempt) => {
                let outcome = self.choose_outcome(attempt.operation());
                let name = if attempt.operation().attempt() > 1 { "retry" } else { "execute" };
                (name, Some(guard.finish_attempt(attempt, outcome)?))
            }
            Action::Observe(probe) => {
                let is_found = self.bank.has_effect(call) && self.rng.bool();
                let observed = if is_found {
                    Observed::Happened(Json::string("done"))
                } else {
                    Observed::Unchanged
                };
                ("observe", Some(guard.finish_observation(probe, observed)?))
            }
            Action::Wait(delay) => ("wait", Some(guard.resume_after(delay)?)),
            Action::ReturnResult(result) => {
                assert!(
                    result.is_error || self.bank.has_effect(call),
                    "call {call} has a false result"
                );
                ("result", None)
            }
            Action::Pause => ("pause", None),
            Action::RaiseUnknown(_) => ("unknown", None),
        };
        self.coverage.insert(name);
        Ok(next)
    }

    fn step(&mut self, log: &Log, workers: &mut [Worker]) -> keelog::Result<()> {
        let index = self.rng.usize(..workers.len());
        let worker = &mut workers[index];
        let next = match (worker.call.take(), self.rng.u8(..20)) {
            (Some(_dropped), 0) => None,
            (Some((call, guard, action)), _) => {
                self.carry_out(call, &guard, action)?.map(|it| (call, guard, it))
            }
            (None, 0) => return self.bank.settle_all(log, || self.rng.u8(..4) == 0),
            (None, 1..8) => return worker.turn.begin_turn().map(|()| worker.is_stale = false),
            (None, _) => {
                let call = self.rng.usize(..CALL_COUNT);
                begin_call(log, &worker.turn, call)
                    .map(|(guard, action)| Some((call, guard, action)))?
            }
        };
        if let Some((call, _, Action::Execute(attempt))) = &next {
            let is_running = |it: &Worker| matches!(&it.call, Some((other, _, Action::Execute(_) | Action::Observe(_))) if other == call);
            assert!(!workers.iter().any(is_running), "two attempts of call {call} overlap");
            let is_new = self.dispatched.insert(attempt.operation().id().into());
            if is_new
                && !is_key(*call)
                && get_policy(*call).mode != Mode::ReplaySafe
                && attempt.operation().attempt() == 1
            {
                assert!(!workers[index].is_stale, "a stale turn dispatched call {call}");
                workers.iter_mut().for_each(|worker| worker.is_stale = true);
                workers[index].is_stale = false;
            }
        }
        workers[index].call = next;
        Ok(())
    }

    /// Runs one process until the disk halts, or for a number of steps.
    fn run_process(&mut self, disk: &SimDisk) -> keelog::Result<()> {
        let (log, _) = disk.options().open("/log")?;
        let mut workers = Vec::new();
        for _ in 0..3 {
            let turn = log.guard("s", build_options(Duration::ZERO));
            turn.begin_turn()?;
            workers.push(Worker { turn, is_stale: false, call: None });
        }
        for _ in 0..150 {
            match self.step(&log, &mut workers) {
                Err(
                    error @ (Error::StaleTurn(_) | Error::CallRunning(_) | Error::SessionBusy(_)),
                ) => {
                    self.coverage.insert(error.code());
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// After an operator has settled what is open, every call ends and every session is at rest.
    fn check_way_out(&mut self, disk: &SimDisk) {
        let (log, _) = disk.options().open("/log").unwrap();
        self.bank.settle_all(&log, || false).unwrap();
        let turn = log.guard("s", build_options(Duration::ZERO));
        for call in 0..CALL_COUNT {
            let (guard, mut action) = begin_call(&log, &turn, call).unwrap();
            if let Action::Execute(attempt) = action {
                self.bank.apply_effect(attempt.operation());
                action =
                    guard.finish_attempt(attempt, AttemptOutcome::Returned(Json::NULL)).unwrap();
            }
            let has_ended = matches!(
                action,
                Action::ReturnResult(_)
                    | Action::RaiseUnknown(UnknownCall { is_settled: true, .. })
            );
            assert!(has_ended, "call {call} is left with {action:?}");
        }
        assert_eq!(log.recovery().unwrap().interrupted(), []);
        log.reader().verify().unwrap();
    }
}

#[test]
fn p16_no_interleaving_repeats_an_effect_or_leaves_no_way_out() {
    let mut coverage = BTreeSet::new();
    for seed in 0..400 {
        let _context = crate::sim::scenario::Context(format!("seed {seed}"));
        let mut simulation = Simulation {
            rng: Rng::with_seed(seed),
            bank: Bank::default(),
            dispatched: BTreeSet::new(),
            coverage,
        };
        let mut disk = SimDisk::new(seed);
        for _ in 0..4 {
            disk.inject(simulation.rng.u64(..120), Fault::Halt);
            let result = simulation.run_process(&disk);
            assert!(result.is_ok() || disk.is_halted(), "{result:?}");
            disk =
                disk.after(if simulation.rng.bool() { Crash::Kill } else { Crash::PowerCut }, seed);
        }
        simulation.check_way_out(&disk);
        coverage = simulation.coverage;
    }
    let expected = [
        "call_running",
        "execute",
        "observe",
        "pause",
        "result",
        "retry",
        "session_busy",
        "stale_turn",
        "unknown",
        "wait",
    ];
    assert_eq!(Vec::from_iter(coverage), expected);
}

/// Each execution asks for the refund in a new session, as a model that asks again would.
#[test]
fn p16_a_keyed_tool_has_one_effect_at_every_crash_point() {
    type Effects = Arc<Mutex<Vec<String>>>;
    for mode in [Mode::NeverAutoRetry, Mode::Idempotent] {
        let run_agent = |disk: &SimDisk, effects: &Effects| {
            let (tool_disk, effects) = (disk.clone(), effects.clone());
            let refund = Tool::new(mode, move |operation| {
                Ok(tool_disk.effect(|| effects.lock().unwrap().push(operation.id().into()))?)
            });
            let tools =
                Tools::new().with("refund", refund.with_key(|order: u32| order.to_string()));
            let (log, _) = disk.options().open("/log")?;
            log.recover_all(&tools, ())?;
            let run = log.session(&format!("s{}", log.reader().sessions()?.len()))?.start_run()?;
            match tools.execute(run.tool_call("c1", "refund", 17)?) {
                Err(Error::OutcomeUnknown { .. }) if mode == Mode::NeverAutoRetry => Ok(()),
                outcome => Ok(outcome?.map(drop)?),
            }
        };
        let check_effects = |_: &SimDisk, effects: &Effects| {
            let effects = effects.lock().unwrap();
            match mode {
                Mode::Idempotent => assert_eq!(BTreeSet::from_iter(&*effects).len(), 1),
                _ => assert!(effects.len() <= 1),
            }
            Ok(())
        };
        let start = SimDisk::new(0);
        drop(start.options().open("/log").unwrap());
        let explorer = Explorer::new(Effects::default, run_agent, check_effects);
        assert!(explorer.starting_from(&start).explore().unwrap() > 1000);
    }
}

#[test]
fn an_effect_is_a_duplicate_until_its_model_has_seen_it_or_a_denial() -> keelog::Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let (log, _) = Log::open(directory.path().join("log"))?;
    let (guard, policy) = (log.guard("s", GuardOptions::default()), ToolPolicy::default());
    let build_request = |identity: &str, args: &str| {
        let mut request = CallRequest::new(identity, "refund", Json::string(args));
        request.identity = Some(identity.into());
        request
    };
    for (identity, outcome) in [
        ("effect", AttemptOutcome::Returned(Json::NULL)),
        ("failure", AttemptOutcome::Failed(Json::NULL)),
        ("no effect", AttemptOutcome::NoEffect(Json::NULL)),
    ] {
        let action = guard.begin_call(build_request(identity, r#"{"a":1,"b":2}"#), policy)?;
        let Action::Execute(attempt) = action else { panic!("expected an attempt") };
        guard.finish_attempt(attempt, outcome)?;
    }
    let args = r#"{"b": 2, "a": 1}"#;
    guard.deny_call(build_request("denial", args), "it never ran")?;
    let find_duplicate = |request: CallRequest, policy, seen_id: &str| {
        let found = guard.find_unseen_duplicate(&request, policy, |record| {
            if record.call_id == seen_id { Visibility::Seen } else { Visibility::Unseen }
        });
        found.unwrap().map(|record| record.call_id)
    };
    for (seen_id, expected) in [("failure", Some("effect")), ("effect", None), ("denial", None)] {
        assert_eq!(
            find_duplicate(build_request("new", args), policy, seen_id).as_deref(),
            expected
        );
    }
    assert_eq!(find_duplicate(build_request("new", "{}"), policy, ""), None);
    assert_eq!(find_duplicate(build_request("effect", args), policy, ""), None);
    let replay_safe = ToolPolicy { mode: Mode::ReplaySafe, ..policy };
    for policy in [replay_safe, ToolPolicy { is_keyed: true, ..policy }] {
        assert_eq!(find_duplicate(build_request("new", args), policy, ""), None);
    }
    Ok(())
}
