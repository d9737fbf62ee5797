//! A watch for sessions whose holder has died.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::detached;
use crate::reader::Plan;

#[pyclass(frozen, module = "keelog._native")]
pub struct Watch(pub Mutex<keelog::Watch>);

#[pymethods]
impl Watch {
    /// One plan; `None` if there is none yet, and an empty list at the end.
    fn read(&self, py: Python<'_>) -> PyResult<Option<Vec<Plan>>> {
        detached(py, || {
            let Some(mut watch) = self.0.try_lock() else { return Ok(None) };
            Ok(match watch.next_within(Duration::ZERO).transpose()? {
                Some(interrupted) => Some(vec![Plan(interrupted)]),
                None => watch.is_over().then(Vec::new),
            })
        })
    }
}
