//! Reading: plans, histories and events.

use std::path::PathBuf;

use keelog::{Body, Event, Interrupted, OwnedEvents, Position};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::decode::{Decoder, events, report};
use crate::encode::encode;
use crate::error::{OrRaise, detached};
use crate::formats::{Exported, exported, read_items};

/// Events cross to Python this many at a time, or up to a large one.
pub fn is_full(chunk: &[(Position, Event<'_>)]) -> bool {
    let payload = chunk.last().and_then(|(_, event)| match &event.body {
        Body::ToolCall { args: payload, .. } | Body::Custom { data: payload, .. } => Some(payload),
        body => body.content(),
    });
    chunk.len() >= 256 || payload.is_some_and(|it| it.text().len() > 64 << 10)
}

/// Events, each with its position.
pub type Chunk<'py> = Vec<(u64, Bound<'py, PyAny>)>;

pub fn chunk<'py>(py: Python<'py>, found: Vec<(Position, Event<'_>)>) -> PyResult<Chunk<'py>> {
    let (positions, found): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    Ok(positions.into_iter().map(u64::from).zip(events(py, &found)?).collect())
}

/// A progress callback. Its exception is reported as unraisable, since the work goes on.
pub fn tell(progress: Option<Py<PyAny>>) -> impl FnMut(u64, u64) + Send + 'static {
    move |done, total| {
        let Some(progress) = &progress else { return };
        Python::attach(|py| {
            if let Err(error) = progress.call1(py, (done, total)) {
                error.write_unraisable(py, Some(progress.bind(py)));
            }
        });
    }
}

/// The tail's verdict, whether there is a gap, and the interrupted sessions.
pub type Recovery = (String, bool, Vec<Plan>);

pub fn recovery(found: &keelog::Recovery) -> Recovery {
    let plans = found.interrupted().iter().cloned().map(Plan).collect();
    (found.tail().to_string(), found.has_gap(), plans)
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Plan(pub Interrupted);

#[pymethods]
impl Plan {
    #[getter]
    fn session(&self) -> &str {
        self.0.session()
    }

    #[getter]
    fn blocked(&self) -> Option<&'static str> {
        self.0.plan().outcome.as_ref().err().map(|block| block.reason.as_str())
    }

    #[getter]
    fn needs_fork(&self) -> bool {
        self.0.plan().needs_fork()
    }

    #[getter]
    fn last_seq(&self) -> u64 {
        self.0.plan().last_seq
    }

    fn environment<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &self.0.plan().environment)
    }

    fn unanswered<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &self.0.plan().unanswered)
    }

    fn as_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, self.0.plan())
    }

    fn __str__(&self) -> String {
        self.0.plan().to_string()
    }
}

#[pyfunction]
pub fn plan(py: Python<'_>, events: &Bound<'_, PyAny>) -> PyResult<Plan> {
    let text = encode(events, 2)?;
    detached(py, || Ok(Plan(keelog::plan(&Event::parse_batch(&text)?).into())))
}

#[pyfunction]
pub fn replay<'py>(py: Python<'py>, events: &Bound<'_, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let text = encode(events, 2)?;
    let history = detached(py, || {
        let events = Event::parse_batch(&text)?;
        keelog::replay(&events).map_err(|block| {
            let session = events.first().map(|it| it.session.to_string()).unwrap_or_default();
            keelog::Error::Blocked { session, block }
        })
    })?;
    crate::decode::events(py, &history)
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Reader(pub keelog::Reader);

#[pymethods]
impl Reader {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || keelog::Reader::open(path)).map(Reader)
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.refresh())
    }

    fn has_writer(&self, py: Python<'_>) -> PyResult<bool> {
        detached(py, || self.0.has_writer())
    }

    fn holders<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let holders = detached(py, || self.0.holders())?;
        let pids = holders.sessions().map(|session| (session, holders.get_pid(session)));
        report(py, &std::collections::BTreeMap::from_iter(pids))
    }

    fn end(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || self.0.end()).map(u64::from)
    }

    fn recovery(&self, py: Python<'_>) -> PyResult<Recovery> {
        Ok(recovery(&detached(py, || self.0.recovery())?))
    }

    fn sessions<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.sessions())?)
    }

    fn session<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.session(name))?)
    }

    fn plan(&self, py: Python<'_>, session: &str) -> PyResult<Plan> {
        Ok(Plan(detached(py, || self.0.plan(session))?.into()))
    }

    fn history<'py>(&self, py: Python<'py>, session: &str) -> PyResult<Vec<Bound<'py, PyAny>>> {
        events(py, &detached(py, || self.0.history(session))?)
    }

    fn history_as<'py>(
        &self,
        py: Python<'py>,
        session: &str,
        format: &str,
    ) -> PyResult<Exported<'py>> {
        let format = format.parse().or_raise()?;
        exported(py, &detached(py, || self.0.history_as(session, format))?)
    }

    /// The history as Responses items, each with its first `seq`.
    fn items<'py>(&self, py: Python<'py>, session: &str) -> PyResult<Chunk<'py>> {
        let items = detached(py, || read_items(&self.0, session))?;
        let mut decoder = Decoder::new(py);
        items.iter().map(|item| Ok((item.seq, decoder.decode(item.json.text())?))).collect()
    }

    fn verify<'py>(
        &self,
        py: Python<'py>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.verify_with_progress(tell(progress)))?)
    }

    fn backup<'py>(
        &self,
        py: Python<'py>,
        dest: PathBuf,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.backup_with_progress(dest, tell(progress)))?)
    }

    fn events(&self, py: Python<'_>, session: Option<&str>, start: u64) -> PyResult<Events> {
        let found = detached(py, || match session {
            Some(session) => self.0.events(session, start),
            None => self.0.all_events(Position::START.max(start.into())),
        })?;
        Ok(Events(Mutex::new(found.into_iter().peekable())))
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Events(Mutex<std::iter::Peekable<OwnedEvents>>);

#[pymethods]
impl Events {
    /// Empty at the end. The good events before a bad one come first, and the error next time.
    fn read<'py>(&self, py: Python<'py>) -> PyResult<Chunk<'py>> {
        let found = detached(py, || {
            let (mut events, mut found) = (self.0.lock(), Vec::new());
            while !is_full(&found)
                && let Some(event) = events.next_if(|it| it.is_ok() || found.is_empty())
            {
                found.push(event?);
            }
            Ok(found)
        })?;
        chunk(py, found)
    }
}
