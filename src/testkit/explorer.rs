//! Runs an agent with a crash at every step, and again at every step of each recovery.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;

use super::{Crash, Fault, SimDisk};

/// What an agent or an invariant returns. A panic counts as an error.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

type Check<'a, W> = Box<dyn Fn(&SimDisk, &W) -> Outcome + 'a>;

const CRASHES: [(Crash, &str); 2] = [(Crash::Kill, "kill"), (Crash::PowerCut, "power")];

/// Tests an agent against every crash point. The [module](super) has an example.
pub struct Explorer<'a, W> {
    world: Box<dyn Fn() -> W + 'a>,
    agent: Check<'a, W>,
    invariant: Check<'a, W>,
    start: SimDisk,
    seeds: Range<u64>,
    depth: usize,
}

impl<'a, W> Explorer<'a, W> {
    /// - `world` makes whatever outlives a crash and is not on the disk, such as a mock bank.
    /// - `agent` is one execution of the process: it opens the log, recovers, and does the work that
    ///   is left. It must be deterministic, and change the world only in [`SimDisk::effect`].
    ///   After a crash, its I/O and its effects fail, and what it returns is ignored.
    /// - `invariant` checks the disk and the world, once an execution has ended with no crash.
    pub fn new(
        world: impl Fn() -> W + 'a,
        agent: impl Fn(&SimDisk, &W) -> Outcome + 'a,
        invariant: impl Fn(&SimDisk, &W) -> Outcome + 'a,
    ) -> Self {
        let (world, agent, invariant) = (Box::new(world), Box::new(agent), Box::new(invariant));
        Explorer { world, agent, invariant, start: SimDisk::new(0), seeds: 0..2, depth: 2 }
    }

    /// Begins each history on a copy of `disk` as it is now, so that setting up is neither
    /// repeated nor crashed. Default: an empty disk.
    pub fn starting_from(self, disk: &SimDisk) -> Self {
        Explorer { start: disk.after(Crash::Kill, 0), ..self }
    }

    /// Each seed loses different bytes at a crash. Even ones have direct I/O and odd ones do not,
    /// so any two in a row cover both write paths. Default: `0..2`.
    ///
    /// # Panics
    ///
    /// If there are none, since nothing would be tested.
    pub fn seeds(self, seeds: Range<u64>) -> Self {
        assert!(!seeds.is_empty(), "the explorer needs at least one seed");
        Explorer { seeds, ..self }
    }

    /// The most crashes in one history. Each more multiplies the work by about twice the agent's
    /// steps. Default: 2, so that every recovery is crashed too.
    pub fn depth(self, depth: usize) -> Self {
        Explorer { depth, ..self }
    }

    /// Tries every crash point, those with fewer crashes first. Returns how many there were.
    ///
    /// # Errors
    ///
    /// The first at which the invariant fails, or the agent fails without a crash.
    pub fn explore(&self) -> Result<u64, Failure> {
        let uncrashed = |seed| CrashPoint { seed, crashes: Vec::new() };
        let mut queue: VecDeque<_> = self.seeds.clone().map(uncrashed).collect();
        let mut count = 0;
        while let Some(point) = queue.pop_front() {
            let steps = self.run(&point)?;
            count += 1;
            if point.crashes.len() < self.depth {
                // The step past the last is a crash after the agent has returned.
                let next = (0..=steps).flat_map(|step| CRASHES.map(|(crash, _)| (crash, step)));
                let deeper = next.map(|crash| [&point.crashes[..], &[crash]].concat());
                queue.extend(deeper.map(|crashes| CrashPoint { seed: point.seed, crashes }));
            }
        }
        Ok(count)
    }

    /// Runs one crash point again, such as `"0:kill@12".parse()?`.
    ///
    /// # Errors
    ///
    /// As [`explore`](Self::explore), or if the agent no longer takes that many steps.
    pub fn replay(&self, point: &CrashPoint) -> Result<(), Failure> {
        self.run(point).map(drop)
    }

    /// Returns the step count of the last execution.
    fn run(&self, point: &CrashPoint) -> Result<u64, Failure> {
        let failure = |message| Failure { point: point.clone(), message };
        let is_direct = point.seed.is_multiple_of(2);
        let mut disk = self.start.after(Crash::Kill, point.seed).with_direct_io(is_direct);
        let world = (self.world)();
        for &(crash, step) in &point.crashes {
            disk.inject(step, Fault::Halt);
            let result = catch_failure(|| (self.agent)(&disk, &world));
            if !disk.is_halted() {
                result.map_err(failure)?;
                if step > disk.steps() {
                    let steps = disk.steps();
                    return Err(failure(format!("there is no step {step} in a life of {steps}")));
                }
            }
            disk = disk.after(crash, step);
        }
        catch_failure(|| (self.agent)(&disk, &world)).map_err(failure)?;
        let steps = disk.steps();
        catch_failure(|| (self.invariant)(&disk, &world)).map_err(failure)?;
        Ok(steps)
    }
}

fn catch_failure(work: impl FnOnce() -> Outcome) -> Result<(), String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(panic) => Err(match panic.downcast::<String>() {
            Ok(message) => *message,
            Err(panic) => (*panic.downcast_ref::<&str>().unwrap_or(&"a panic")).into(),
        }),
    }
}

/// One history of crashes. It prints and parses as `SEED:kill@STEP:power@STEP`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CrashPoint {
    /// The disk's seed.
    pub seed: u64,
    /// How each execution but the last ends, and in which of its steps.
    pub crashes: Vec<(Crash, u64)>,
}

impl fmt::Display for CrashPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.seed)?;
        let name = |crash: Crash| CRASHES[crash as usize].1;
        self.crashes.iter().try_for_each(|(crash, step)| write!(f, ":{}@{step}", name(*crash)))
    }
}

/// The text is not a [`CrashPoint`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a crash point, which looks like \"0:kill@12:power@3\"")]
pub struct BadCrashPoint(String);

impl FromStr for CrashPoint {
    type Err = BadCrashPoint;

    fn from_str(text: &str) -> Result<Self, BadCrashPoint> {
        let crash = |part: &str| {
            let (name, step) = part.split_once('@')?;
            Some((CRASHES.iter().find(|it| it.1 == name)?.0, step.parse().ok()?))
        };
        let mut parts = text.split(':');
        let seed = parts.next().and_then(|seed| seed.parse().ok());
        let point = seed.zip(parts.map(crash).collect());
        point.map(|(seed, crashes)| CrashPoint { seed, crashes }).ok_or(BadCrashPoint(text.into()))
    }
}

/// A history of crashes that the agent does not survive.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message} (seed {}; to reproduce it, replay the crash point \"{point}\")", point.seed)]
#[non_exhaustive]
pub struct Failure {
    /// What to give [`Explorer::replay`].
    pub point: CrashPoint,
    /// The error or the panic.
    pub message: String,
}

/// The same as `Display`, since this is what `unwrap` and a failed test print.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
