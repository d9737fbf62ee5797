//! `SimDisk`: a test's handle to a simulated machine.

use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;

use super::machine::Machine;
use super::{Crash, Fault};
use crate::Options;

/// A seeded machine in memory: a file system, a clock and randomness. Clones share it.
///
/// It keeps what is synced apart from what is not, for data, lengths and directory entries. Only
/// `/` exists at first. Each operation that changes or syncs anything is one **step**; a crash
/// during a read would leave what a crash at the next step does.
///
/// ```
/// use keelog::testkit::{Crash, Fault, SimDisk};
///
/// let disk = SimDisk::new(7);
/// let run = disk.options().open("/log")?.0.session("s")?.start_run()?;
/// run.user_message("acknowledged")?;
/// disk.inject(disk.steps(), Fault::Halt);
/// assert!(run.user_message("in flight").is_err());
///
/// for seed in 0..20 {
///     let (log, recovery) = disk.after(Crash::PowerCut, seed).options().open("/log")?;
///     assert!(!recovery.has_gap());
///     assert!(matches!(log.history("s")?.len(), 1 | 2));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SimDisk(pub(super) Arc<Mutex<Machine>>);

impl SimDisk {
    /// An empty disk. The same seed and the same operations give the same bytes.
    pub fn new(seed: u64) -> Self {
        SimDisk::from_machine(Machine::new(seed))
    }

    fn from_machine(machine: Machine) -> Self {
        SimDisk(Arc::new(Mutex::new(machine)))
    }

    /// Whether files can be opened for [direct](crate::fs::Access::Direct) writes. Default: yes.
    pub fn with_direct_io(self, has_direct_io: bool) -> Self {
        self.0.lock().has_direct_io = has_direct_io;
        self
    }

    /// Whether keelog may use its background threads, which makes runs nondeterministic.
    /// Default: no.
    pub fn with_threads(self, allows_threads: bool) -> Self {
        self.0.lock().allows_threads = allows_threads;
        self
    }

    /// The default options, on this disk.
    pub fn options(&self) -> Options {
        Options::new().disk(self.clone())
    }

    /// How many steps have been taken, which is the number of the next.
    pub fn steps(&self) -> u64 {
        self.0.lock().process.steps
    }

    /// Schedules a fault.
    pub fn inject(&self, step: u64, fault: Fault) {
        self.0.lock().process.faults.insert(step, fault);
    }

    /// Whether a [`Fault::Halt`] has occurred.
    pub fn is_halted(&self) -> bool {
        self.0.lock().process.is_halted
    }

    /// Does something to the world outside the machine, such as a tool's side effect. There is a
    /// step before it and one after, so a crash can fall on either side.
    ///
    /// # Errors
    ///
    /// If the process has halted: before the effect, which then does not happen, or after it.
    pub fn effect<T>(&self, effect: impl FnOnce() -> T) -> io::Result<T> {
        self.0.lock().begin_atomic_step()?;
        let value = effect();
        self.0.lock().begin_atomic_step().map(|()| value)
    }

    /// A new machine, as the next process would find this one after a crash right now: at step 0,
    /// with no locks or faults. `seed` picks among the possible outcomes. This one is unchanged.
    #[must_use]
    pub fn after(&self, crash: Crash, seed: u64) -> SimDisk {
        SimDisk::from_machine(self.0.lock().after(crash, seed))
    }

    /// Runs `work`, and returns with its result a copy of the machine for each step that it took,
    /// halted in that step. So one run gives every crash point.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<SimDisk>) {
        self.0.lock().recorded = Some(Vec::new());
        let value = work();
        let recorded = self.0.lock().recorded.take();
        (value, recorded.into_iter().flatten().map(SimDisk::from_machine).collect())
    }
}

impl fmt::Debug for SimDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDisk").field("steps", &self.steps()).finish_non_exhaustive()
    }
}
