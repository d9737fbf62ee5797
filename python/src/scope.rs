//! Deterministic release. A session's lease lasts as long as any handle from it, and Python may
//! keep an object for ever, in a traceback for one. So all of them can be emptied at once.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::PyResult;

use crate::error::{exception, with_code};

trait Release: Send + Sync {
    fn release(&self);
}

impl<T: Send> Release for Mutex<Option<T>> {
    fn release(&self) {
        drop(self.lock().take());
    }
}

/// The handles that come from one session; `None` once it is closed.
#[derive(Clone)]
pub struct Scope(Arc<Mutex<Option<Members>>>);

type Members = Vec<Weak<dyn Release>>;

impl Scope {
    pub fn new() -> Self {
        Scope(Arc::new(Mutex::new(Some(Vec::new()))))
    }

    pub fn hold<T: Send + 'static>(&self, handle: T) -> Held<T> {
        let cell = Arc::new(Mutex::new(Some(handle)));
        match &mut *self.0.lock() {
            Some(members) => {
                if members.len() == members.capacity() {
                    members.retain(|member| member.strong_count() > 0);
                    members.reserve(members.len());
                }
                members.push(Arc::downgrade(&cell) as Weak<dyn Release>);
            }
            None => cell.release(),
        }
        Held { cell, scope: self.clone() }
    }

    pub fn close(&self) {
        let members = self.0.lock().take().unwrap_or_default();
        members.iter().filter_map(Weak::upgrade).for_each(|member| member.release());
    }
}

pub struct Held<T> {
    cell: Arc<Mutex<Option<T>>>,
    pub scope: Scope,
}

impl<T> Held<T> {
    pub fn take(&self) -> PyResult<T> {
        let handle = self.cell.lock().take();
        handle.ok_or_else(used_up)
    }

    pub fn with<R>(&self, read: impl FnOnce(&T) -> R) -> PyResult<R> {
        let value = self.cell.lock().as_ref().map(read);
        value.ok_or_else(used_up)
    }

    pub fn get(&self) -> PyResult<T>
    where
        T: Clone,
    {
        let handle = self.cell.lock().clone();
        handle.ok_or_else(used_up)
    }
}

fn used_up() -> pyo3::PyErr {
    let why = "this run, call or session is finished or closed; get a new one from the log";
    with_code("handle_closed", exception("Refused", why))
}
