//! An operation that has started, and that a thread or a task can wait for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_task::Task;
use event_listener::EventListener;

use super::commit::PendingCommit;
use super::pool::{self, Workload};
use super::sequencer::Turn;
use crate::error::Result;

enum State<T> {
    Ready(Result<T>),
    Committing(PendingCommit, T, Option<EventListener>),
    Running(Background<T>),
    /// Yields the result once the other operation has succeeded.
    After(Box<Pending<()>>, Result<T>),
    Taken,
}

/// Work on the thread pool, which continues if this is dropped.
struct Background<T> {
    task: Option<Task<Option<Pending<T>>>>,
    /// The task holds a weak reference, to see whether anyone waits for its result.
    _waiter: Arc<()>,
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            task.detach();
        }
    }
}

/// An operation that is not acknowledged yet: `.await` it, or [`wait`](Self::wait) for it.
///
/// The operation starts when its method is called, and those on one session take effect in the
/// order of their calls. Dropping this does not cancel it: an append still becomes durable, and a
/// dispatch stays `indeterminate`.
#[must_use = "nothing is acknowledged until this is awaited or waited for"]
pub struct Pending<T>(State<T>);

impl<T> Pending<T> {
    pub(crate) fn ready(result: Result<T>) -> Self {
        Pending(State::Ready(result))
    }

    /// Yields the value once its commit is stored.
    #[inline(always)]
    pub(crate) fn from_commit(accepted: Result<(PendingCommit, T)>) -> Self {
        match accepted {
            Ok((commit, value)) => Pending(State::Committing(commit, value, None)),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// Calls `start`, whose error becomes that of the operation.
    pub(crate) fn try_start(start: impl FnOnce() -> Result<Self>) -> Self {
        start().unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// Yields `result` once `operation` has succeeded.
    pub(crate) fn after(operation: Pending<()>, result: Result<T>) -> Self {
        match (operation.0, result) {
            (State::Ready(first), result) => Pending::ready(first.and(result)),
            (State::Committing(commit, (), _), Ok(value)) => {
                Pending::from_commit(Ok((commit, value)))
            }
            (state, result) => Pending(State::After(Box::new(Pending(state)), result)),
        }
    }

    /// The error, if it is already known to have failed: an append is validated before it is queued.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let log = keelog::Log::open_async(dir.path().join("log")).wait()?.0;
    /// # let run = log.session("s").wait()?.start_run().wait()?;
    /// let _open = run.tool_call("c1", "refund", 17).accepted()?.wait()?;
    /// assert!(run.finish().accepted().is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn accepted(self) -> Result<Self> {
        match self.0 {
            State::Ready(Err(error)) => Err(error),
            _ => Ok(self),
        }
    }

    /// Whether it runs on the thread pool or in another process, and so may wait for more than the disk.
    pub fn is_in_background(&self) -> bool {
        match &self.0 {
            State::After(operation, _) => operation.is_in_background(),
            State::Committing(commit, ..) => commit.is_remote(),
            state => matches!(state, State::Running(_)),
        }
    }

    /// Takes the value of a commit that is queued in this process, and returns the rest of the wait.
    /// A later commit to the log shares its sync, and is acknowledged only after it.
    #[doc(hidden)]
    pub fn split_staged(self) -> Result<(T, Pending<()>), Self> {
        match self.0 {
            State::Committing(commit, value, _) if !commit.is_remote() => {
                Ok((value, Pending::from_commit(Ok((commit, ())))))
            }
            state => Err(Pending(state)),
        }
    }

    /// Blocks until it is done.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        match self.0 {
            State::Ready(result) => result,
            State::Committing(commit, value, _) => commit.wait().map(|()| value),
            State::Running(_) | State::After(..) => futures_lite::future::block_on(self),
            State::Taken => panic!("waited for a future that had finished"),
        }
    }
}

impl<T: Send + 'static> Pending<T> {
    /// Runs `work` on the thread pool when its `turn` comes. A read that nobody waits for any more
    /// is skipped.
    pub(crate) fn spawn(
        workload: Workload,
        turn: Turn,
        work: impl FnOnce() -> Self + Send + 'static,
    ) -> Self {
        let waiter = Arc::new(());
        let weak_waiter = Arc::downgrade(&waiter);
        let task = pool::spawn(workload, async move {
            turn.wait().await;
            let is_awaited = || weak_waiter.strong_count() > 0;
            // An unwanted result may hold a lease, so it is dropped before the next turn begins.
            let result = (workload == Workload::Blocking || is_awaited()).then(work);
            let result = result.filter(|_| is_awaited());
            drop(turn);
            result
        });
        Pending(State::Running(Background { task: Some(task), _waiter: waiter }))
    }
}

impl<T> Unpin for Pending<T> {}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        loop {
            match &mut self.0 {
                State::Running(Background { task, .. }) => {
                    let task = task.as_mut().expect("only a drop takes the task");
                    *self = ready!(Pin::new(task).poll(context)).expect("the result is awaited");
                }
                State::After(operation, _) => {
                    let result = ready!(Pin::new(operation).poll(context));
                    if let State::After(_, value) = std::mem::replace(&mut self.0, State::Taken) {
                        return Poll::Ready(result.and(value));
                    }
                }
                State::Committing(commit, _, listener)
                    if let Some(queue) = commit.get_queue_if_in_progress() =>
                {
                    if let Some(listening) = listener {
                        ready!(Pin::new(listening).poll(context));
                        *listener = None;
                    } else {
                        *listener = Some(queue.listen());
                        queue.clone().flush_in_background();
                    }
                }
                state => {
                    return Poll::Ready(Pending(std::mem::replace(state, State::Taken)).wait());
                }
            }
        }
    }
}
