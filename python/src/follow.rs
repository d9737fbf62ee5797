//! A subscription, for a thread or for an event loop.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::StreamExt;
use keelog::{Event, Position};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{OrRaise, caught, exception, with_code};
use crate::pending::Bell;
use crate::reader::{Chunk, chunk, is_full};

type Item = keelog::Result<(Position, Event<'static>)>;

enum Source {
    Blocking(keelog::Subscription),
    Async(futures_lite::stream::Boxed<Item>),
    Failed(keelog::Error),
    Over,
}

/// Both methods give `None` if nothing has come yet, and an empty chunk at the end.
#[pyclass(frozen, module = "keelog._native")]
pub struct Subscription(Mutex<Source>);

impl Subscription {
    pub fn new(subscription: keelog::Subscription) -> Self {
        Subscription(Mutex::new(Source::Blocking(subscription)))
    }

    /// Takes what `next` has ready. An error is kept until the events before it are handed on.
    fn gather<'py>(
        &self,
        py: Python<'py>,
        mut next: impl FnMut(&mut Source, bool) -> Poll<Option<Item>> + Send,
    ) -> PyResult<Option<Chunk<'py>>> {
        let busy = || {
            with_code(
                "subscription_busy",
                exception("Busy", "another thread is reading this subscription"),
            )
        };
        let gather = || {
            let (mut source, mut found) = (self.0.try_lock()?, Vec::new());
            while !is_full(&found) && !matches!(*source, Source::Failed(_) | Source::Over) {
                match next(&mut source, found.is_empty()) {
                    Poll::Ready(Some(Ok(event))) => found.push(event),
                    Poll::Ready(Some(Err(error))) => *source = Source::Failed(error),
                    Poll::Ready(None) => *source = Source::Over,
                    Poll::Pending if found.is_empty() => return Some(Ok(None)),
                    Poll::Pending => break,
                }
            }
            if found.is_empty()
                && let Source::Failed(error) = std::mem::replace(&mut *source, Source::Over)
            {
                return Some(Err(error));
            }
            Some(Ok(Some(found)))
        };
        let found = caught(|| py.detach(gather))?.ok_or_else(busy)?.or_raise()?;
        found.map(|found| chunk(py, found)).transpose()
    }
}

#[pymethods]
impl Subscription {
    fn read<'py>(&self, py: Python<'py>, seconds: f64) -> PyResult<Option<Chunk<'py>>> {
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        if self.0.try_lock().is_some_and(|source| matches!(*source, Source::Async(_))) {
            return Err(with_code(
                "invalid_argument",
                exception("Refused", "this subscription is async; use `async for`"),
            ));
        }
        self.gather(py, |source, is_first| {
            let Source::Blocking(events) = source else { return Poll::Pending };
            match events.next_within(if is_first { timeout } else { Duration::ZERO }) {
                None if !events.is_over() => Poll::Pending,
                next => Poll::Ready(next),
            }
        })
    }

    fn poll<'py>(
        &self,
        py: Python<'py>,
        bell: &Bell,
        token: u64,
    ) -> PyResult<Option<(Chunk<'py>,)>> {
        let waker = bell.waker(token);
        let found = self.gather(py, |source, _| {
            let mut stream = match std::mem::replace(source, Source::Over) {
                Source::Blocking(events) => events.into_stream().boxed(),
                Source::Async(stream) => stream,
                Source::Failed(_) | Source::Over => return Poll::Ready(None),
            };
            let next = stream.poll_next(&mut Context::from_waker(&waker));
            *source = Source::Async(stream);
            next
        })?;
        Ok(found.map(|found| (found,)))
    }
}
