//! The two kinds of handle. Every operation builds a [`Pending`]: a blocking handle waits for it,
//! and an async handle returns it.

use super::pending::Pending;
use crate::error::Result;

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Blocking {}
    impl Sealed for super::Async {}
}

/// How a handle's methods wait for the disk: [`Blocking`] or [`Async`].
pub trait Io: sealed::Sealed + Copy + Send + Sync + 'static {
    /// What a method that yields a `T` returns: a `Result<T>`, or a future of one.
    type Out<T>;
    #[doc(hidden)]
    const IS_ASYNC: bool;
    #[doc(hidden)]
    fn out<T>(pending: Pending<T>) -> Self::Out<T>;
    #[doc(hidden)]
    fn pending<T>(out: Self::Out<T>) -> Pending<T>;
}

/// Methods block until they are done, and return a `Result`.
#[derive(Clone, Copy, Debug)]
pub struct Blocking;

/// Methods return a [`Pending`], which works on any runtime and never blocks its thread on the disk.
#[derive(Clone, Copy, Debug)]
pub struct Async;

impl Io for Blocking {
    type Out<T> = Result<T>;
    const IS_ASYNC: bool = false;

    fn out<T>(pending: Pending<T>) -> Result<T> {
        pending.wait()
    }

    fn pending<T>(out: Result<T>) -> Pending<T> {
        Pending::ready(out)
    }
}

impl Io for Async {
    type Out<T> = Pending<T>;
    const IS_ASYNC: bool = true;

    fn out<T>(pending: Pending<T>) -> Pending<T> {
        pending
    }

    fn pending<T>(out: Pending<T>) -> Pending<T> {
        out
    }
}

/// Awaits a method of a handle of the kind `I`. A blocking one has already finished.
macro_rules! await_out {
    ($call:expr) => {{
        let pending = I::pending($call);
        pending.await
    }};
}
pub(crate) use await_out;
