//! Runs a log's operations in the order of their calls, on a thread of the pool.
//!
//! Starting an operation validates and hashes its payload, and can block on another process. So the
//! event loop starts none. The thread that starts a group of commits also writes them, with one sync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_lite::future::{Boxed, ready};
use keelog::Pending;
use napi::bindgen_prelude::ToNapiValue;
use parking_lot::Mutex;

use crate::failure::{Failure, Fallible, require_open};
use crate::task::Task;

/// How long the thread polls for the next operation. Waking it would cost about as much.
const SPIN_TIMEOUT: Duration = Duration::from_micros(150);

/// Starts an operation, and returns the function that completes it.
type Job = Box<dyn FnOnce() -> Box<dyn FnOnce()> + Send>;

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    has_thread: bool,
}

#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<State>>);

impl Queue {
    /// Calls `start` after every earlier job, and yields the result of its operation.
    pub fn submit<T: Send + 'static, F: FnOnce() -> Fallible<Pending<T>> + Send + 'static>(
        &self,
        start: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        self.schedule(start, |pending| match pending.is_in_background() {
            // It may wait for a lease or for another process, which must not delay later jobs.
            true => async { Ok(pending.await?) }.boxed(),
            false => ready(pending.wait().map_err(Failure::from)).boxed(),
        })
    }

    /// The same, for `work` that returns its result itself.
    pub fn run<T: Send + 'static, F: FnOnce() -> Fallible<T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        self.schedule(work, |value| ready(Ok(value)).boxed())
    }

    fn schedule<S: 'static, T: 'static, F: FnOnce() -> Fallible<S> + Send + 'static>(
        &self,
        start: F,
        complete: fn(S) -> Boxed<Fallible<T>>,
    ) -> impl Future<Output = Fallible<T>> + use<S, T, F> {
        let (sender, receiver) = async_channel::bounded(1);
        self.push(Box::new(move || {
            let started = catch_panic(start);
            Box::new(move || _ = sender.try_send(catch_panic(|| started.map(complete))))
        }));
        async move { require_open(receiver.recv().await.ok())??.await }
    }

    fn push(&self, job: Job) {
        let mut state = self.0.lock();
        state.jobs.push(job);
        if !std::mem::replace(&mut state.has_thread, true) {
            let queue = self.clone();
            blocking::unblock(move || queue.drain()).detach();
        }
    }

    fn drain(&self) {
        while let Some(jobs) = self.take_jobs() {
            let completions = Vec::from_iter(jobs.into_iter().map(|job| job()));
            completions.into_iter().for_each(|complete| complete());
        }
    }

    /// Returns `None` once this thread has stopped serving the queue.
    fn take_jobs(&self) -> Option<Vec<Job>> {
        let start = Instant::now();
        loop {
            let mut state = self.0.lock();
            if !state.jobs.is_empty() {
                return Some(std::mem::take(&mut state.jobs));
            }
            if start.elapsed() > SPIN_TIMEOUT {
                state.has_thread = false;
                return None;
            }
            drop(state);
            std::thread::yield_now();
        }
    }
}

fn catch_panic<T>(work: impl FnOnce() -> Fallible<T>) -> Fallible<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(Failure::from_panic).flatten()
}

/// A value of the crate that only its log's queue touches. It is empty once it is used or closed,
/// since a lease cannot wait for garbage collection.
pub struct Handle<T> {
    value: Arc<Mutex<Option<T>>>,
    queue: Queue,
}

impl<T: Send + 'static> Handle<T> {
    pub fn new(queue: &Queue, value: T) -> Self {
        Handle { value: Arc::new(Mutex::new(Some(value))), queue: queue.clone() }
    }

    /// Starts an operation that borrows the value, and converts its result on the event loop.
    pub fn submit<R: Send + 'static, U: ToNapiValue + 'static>(
        &self,
        start: impl FnOnce(&T) -> Fallible<Pending<R>> + Send + 'static,
        convert: impl FnOnce(&Queue, R) -> U + 'static,
    ) -> Task {
        self.submit_with(|value| start(require_open(value.as_ref())?), convert)
    }

    /// The same, for an operation that consumes the value.
    pub fn consume<R: Send + 'static, U: ToNapiValue + 'static>(
        &self,
        start: impl FnOnce(T) -> Fallible<Pending<R>> + Send + 'static,
        convert: impl FnOnce(&Queue, R) -> U + 'static,
    ) -> Task {
        self.submit_with(|value| start(require_open(value.take())?), convert)
    }

    fn submit_with<R: Send + 'static, U: ToNapiValue + 'static>(
        &self,
        start: impl FnOnce(&mut Option<T>) -> Fallible<Pending<R>> + Send + 'static,
        convert: impl FnOnce(&Queue, R) -> U + 'static,
    ) -> Task {
        let (value, queue) = (self.value.clone(), self.queue.clone());
        let result = self.queue.submit(move || start(&mut value.lock()));
        Task::from_future(async move { Ok(convert(&queue, result.await?)) })
    }

    pub fn run(&self, work: impl FnOnce(&T) -> Fallible<()> + Send + 'static) -> Task {
        let value = self.value.clone();
        Task::from_future(self.queue.run(move || work(require_open(value.lock().as_ref())?)))
    }

    /// Drops the value after every earlier job, whether or not the task is awaited.
    pub fn close(&self) -> Task {
        let value = self.value.clone();
        Task::from_future(self.queue.run(move || {
            value.lock().take();
            Ok(())
        }))
    }
}
