//! A queued append, which a thread can wait for and an event loop can poll.

use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{OrRaise, caught, detached, exception, with_code};

type Staged = Option<(Py<PyAny>,)>;

trait Job: Send {
    fn split_staged(self: Box<Self>, py: Python<'_>) -> PyResult<(Staged, Box<dyn Job>)>;
    fn is_in_background(&self) -> bool;
    fn wait(self: Box<Self>, py: Python<'_>) -> PyResult<Py<PyAny>>;
    fn poll(&mut self, py: Python<'_>, waker: &Waker) -> Poll<PyResult<Py<PyAny>>>;
}

impl<T, U, F> Job for (keelog::Pending<T>, F)
where
    T: Send + 'static,
    U: for<'py> IntoPyObject<'py>,
    F: Fn(T) -> U + Send + 'static,
{
    fn split_staged(self: Box<Self>, py: Python<'_>) -> PyResult<(Staged, Box<dyn Job>)> {
        let (pending, wrap) = *self;
        Ok(match pending.split_staged() {
            Ok((value, rest)) => {
                (Some((wrap(value).into_py_any(py)?,)), Box::new((rest, convert_unit)))
            }
            Err(pending) => (None, Box::new((pending, wrap))),
        })
    }

    fn is_in_background(&self) -> bool {
        self.0.is_in_background()
    }

    fn wait(self: Box<Self>, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (pending, wrap) = *self;
        wrap(detached(py, || pending.wait())?).into_py_any(py)
    }

    fn poll(&mut self, py: Python<'_>, waker: &Waker) -> Poll<PyResult<Py<PyAny>>> {
        let (pending, wrap) = self;
        let polled = caught(|| Pin::new(pending).poll(&mut Context::from_waker(waker)))?;
        polled.map(|result| wrap(result.or_raise()?).into_py_any(py))
    }
}

/// PyO3 would make `()` an empty tuple.
fn convert_unit((): ()) -> Option<bool> {
    None
}

#[pyclass(frozen, generic, module = "keelog._native")]
pub struct Pending(Mutex<Option<Box<dyn Job>>>);

impl Pending {
    /// Calls `stage`, which judges and queues a batch. A refusal is raised here, so that a caller
    /// knows at once what the log will hold. `wrap` makes the value for Python.
    pub fn new<T: Send + 'static, U: for<'py> IntoPyObject<'py>>(
        stage: impl FnOnce() -> keelog::Pending<T>,
        wrap: impl Fn(T) -> U + Send + 'static,
    ) -> PyResult<Self> {
        let pending = caught(stage)?.accepted().or_raise()?;
        Ok(Pending(Mutex::new(Some(Box::new((pending, wrap))))))
    }

    pub fn plain<T: Send + for<'py> IntoPyObject<'py> + 'static>(
        stage: impl FnOnce() -> keelog::Pending<T>,
    ) -> PyResult<Self> {
        Pending::new(stage, |value| value)
    }

    /// For a result that Python sees as `None`.
    pub fn unit(stage: impl FnOnce() -> keelog::Pending<()>) -> PyResult<Self> {
        Pending::new(stage, convert_unit)
    }

    fn take(&self) -> PyResult<Box<dyn Job>> {
        let job = self.0.lock().take();
        job.ok_or_else(|| {
            with_code(
                "handle_closed",
                exception("Refused", "this append has already been waited for"),
            )
        })
    }
}

#[pymethods]
impl Pending {
    fn is_in_background(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|job| job.is_in_background())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.take()?.wait(py)
    }

    /// The value in a tuple, before it is durable, or `None` if another process commits it. Keep
    /// this object until the next commit, which shares the sync: dropping it starts one.
    fn take_staged(&self, py: Python<'_>) -> PyResult<Staged> {
        let (staged, rest) = self.take()?.split_staged(py)?;
        *self.0.lock() = Some(rest);
        Ok(staged)
    }

    /// The value in a tuple, or `None` after arranging for `bell` to ring with `token`.
    fn poll(&self, py: Python<'_>, bell: &Bell, token: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let mut job = self.take()?;
        match job.poll(py, &bell.waker(token)) {
            Poll::Ready(value) => Ok(Some((value?,))),
            Poll::Pending => {
                *self.0.lock() = Some(job);
                Ok(None)
            }
        }
    }

    /// Stops waiting. The batch still becomes durable, and a claim on a call is given up.
    fn close(&self) {
        drop(self.0.lock().take());
    }
}

/// Wakes an event loop through a socket, so that the thread that commits never needs the GIL.
#[pyclass(frozen, module = "keelog._native")]
pub struct Bell(Arc<Wire>);

struct Wire {
    rung: Mutex<Vec<u64>>,
    sender: UnixStream,
    receiver: UnixStream,
}

struct Ring(Arc<Wire>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let mut rung = self.0.rung.lock();
        if rung.is_empty() {
            // It cannot be full: it holds one byte at most.
            _ = (&self.0.sender).write(&[0]);
        }
        rung.push(self.1);
    }
}

impl Bell {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Ring(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        receiver.set_nonblocking(true)?;
        Ok(Bell(Arc::new(Wire { rung: Mutex::default(), sender, receiver })))
    }

    fn fileno(&self) -> RawFd {
        self.0.receiver.as_raw_fd()
    }

    /// The tokens that have rung since the last call.
    fn take(&self) -> Vec<u64> {
        let mut rung = self.0.rung.lock();
        _ = std::io::Read::read(&mut &self.0.receiver, &mut [0]);
        std::mem::take(&mut rung)
    }
}
