//! Shares independent reading tasks among the cores.
//!
//! The threads live for one call, since a pool's would not survive a fork.

use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crate::error::Result;

/// Each holds a task's data in memory, so a machine with many cores must not use them all.
const MAX_THREAD_COUNT: usize = 4;

/// What `work` finds for each of `0..count`, or its first error, just as if it went in order.
/// `on_start` is called for the tasks that the calling thread takes.
pub(crate) fn filter_map<T: Send>(
    count: usize,
    max_thread_count: usize,
    work: impl Fn(usize) -> Result<Option<T>> + Sync,
    mut on_start: impl FnMut(usize),
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let run_tasks = |on_start: &mut dyn FnMut(usize)| {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let found = indexes.take_while(|index| *index < count).filter_map(|index| {
            on_start(index);
            let found = work(index).inspect_err(|_| next.store(count, Relaxed));
            Some((index, found.transpose()?))
        });
        Vec::from_iter(found)
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let mut found = thread::scope(|scope| {
        // The calling thread does the share of one that cannot be started.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, || run_tasks(&mut |_| {})).ok();
        let threads = cores.min(count).min(max_thread_count).min(MAX_THREAD_COUNT);
        let workers = Vec::from_iter((1..threads).filter_map(spawn));
        let mut found = run_tasks(&mut on_start);
        for worker in workers {
            found.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        found
    });
    found.sort_unstable_by_key(|(index, _)| *index);
    found.into_iter().map(|(_, found)| found).collect()
}
