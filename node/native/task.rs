//! Futures that the event loop polls. No other thread touches a JavaScript value.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;
use napi::bindgen_prelude::{Either, ToNapiValue, Unknown};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Status};
use napi_derive::napi;

use crate::failure::{Failure, Fallible, require_open};

/// A function that any thread can call, and that does not keep the process alive.
pub type Callback<T> = ThreadsafeFunction<T, (), T, Status, false, true>;

type Converter = Box<dyn for<'env> FnOnce(&'env Env) -> napi::Result<Unknown<'env>>>;

/// Tells an event loop the id of each task that it should poll again.
#[napi]
pub struct Notifier(Arc<Callback<u32>>);

#[napi]
impl Notifier {
    #[napi(constructor)]
    pub fn new(callback: Callback<u32>) -> Self {
        Notifier(Arc::new(callback))
    }
}

struct TaskWaker(Arc<Callback<u32>>, u32);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        // This fails only if the event loop has ended.
        self.0.call(self.1, ThreadsafeFunctionCallMode::NonBlocking);
    }
}

/// The result of every method that can fail or wait.
#[napi]
pub struct Task(Option<BoxedLocal<Fallible<Converter>>>);

impl Task {
    pub fn from_future<U: ToNapiValue + 'static>(
        future: impl Future<Output = Fallible<U>> + 'static,
    ) -> Self {
        Task(Some(Box::pin(async move {
            let value = future.await?;
            let converter: Converter = Box::new(move |env| value.into_unknown(env));
            Ok(converter)
        })))
    }

    /// For the result of work that never waits.
    pub fn from_result<U: ToNapiValue + 'static>(result: Fallible<U>) -> Self {
        Task::from_future(std::future::ready(result))
    }
}

#[napi]
impl Task {
    /// Returns the value in an array, the failure, or `None` while it is pending. A `notifier` is
    /// then given `id` when the task can make progress.
    #[napi]
    pub fn poll<'env>(
        &mut self,
        env: &'env Env,
        notifier: Option<&Notifier>,
        id: Option<u32>,
    ) -> napi::Result<Option<Either<Vec<Unknown<'env>>, Failure>>> {
        let waker = match notifier.zip(id) {
            Some((notifier, id)) => Arc::new(TaskWaker(notifier.0.clone(), id)).into(),
            None => Waker::noop().clone(),
        };
        let polled = require_open(self.0.as_mut()).and_then(|future| {
            catch_unwind(AssertUnwindSafe(|| future.poll(&mut Context::from_waker(&waker))))
                .map_err(Failure::from_panic)
        });
        let result = match polled {
            Ok(Poll::Pending) => return Ok(None),
            Ok(Poll::Ready(result)) => result,
            Err(failure) => Err(failure),
        };
        self.cancel();
        Ok(Some(match result {
            Ok(convert) => Either::A(vec![convert(env)?]),
            Err(failure) => Either::B(failure),
        }))
    }

    /// Stops the wait. A batch that is queued still becomes durable.
    #[napi]
    pub fn cancel(&mut self) {
        self.0 = None;
    }
}
