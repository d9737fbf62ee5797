//! Threads for work that an async caller must not do itself.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::LazyLock;

use async_task::{Builder, Runnable, Task};
use parking_lot::Mutex;

/// What a piece of work spends its time on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Workload {
    /// Commits, locks or the application's code. Each gets a thread, so that many share one sync.
    Blocking,
    /// Reading and hashing, where more threads than cores only add contention.
    Reading,
}

struct ReadQueue {
    runnables: VecDeque<Runnable>,
    spare_thread_count: usize,
}

/// The process that has the pool's threads.
static POOL_PID: LazyLock<u32> = LazyLock::new(std::process::id);

static READ_QUEUE: LazyLock<Mutex<ReadQueue>> = LazyLock::new(|| {
    // Twice the cores, since some reads do miss the page cache.
    let spare_thread_count = 2 * std::thread::available_parallelism().map_or(1, NonZero::get);
    Mutex::new(ReadQueue { runnables: VecDeque::new(), spare_thread_count })
});

/// Runs `work`, which may block, on a thread of its own.
pub(crate) fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    spawn(Workload::Blocking, async { work() })
}

pub(super) fn spawn<T: Send + 'static>(
    workload: Workload,
    future: impl Future<Output = T> + Send + 'static,
) -> Task<T> {
    let schedule: fn(Runnable) = match workload {
        // A pool would wait for idle threads that did not survive the fork.
        _ if *POOL_PID != std::process::id() => {
            |runnable| _ = std::thread::spawn(|| runnable.run())
        }
        Workload::Blocking => |runnable| blocking::unblock(|| runnable.run()).detach(),
        Workload::Reading => enqueue_read,
    };
    let (runnable, task) = Builder::new().propagate_panic(true).spawn(|()| future, schedule);
    runnable.schedule();
    task
}

fn enqueue_read(runnable: Runnable) {
    let mut queue = READ_QUEUE.lock();
    queue.runnables.push_back(runnable);
    if queue.spare_thread_count > 0 {
        queue.spare_thread_count -= 1;
        drop(queue);
        blocking::unblock(|| std::iter::from_fn(dequeue_read).for_each(|it| _ = it.run())).detach();
    }
}

/// With an empty queue, the calling thread counts as spare again.
fn dequeue_read() -> Option<Runnable> {
    let mut queue = READ_QUEUE.lock();
    let next = queue.runnables.pop_front();
    queue.spare_thread_count += usize::from(next.is_none());
    next
}
