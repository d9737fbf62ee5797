//! The writer's handle.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use keelog::{Async, Event, Options};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::decode::{GcPause, events, report};
use crate::encode::{Value, encode};
use crate::error::{detached, with_code};
use crate::follow::Subscription;
use crate::formats::named_or_detected;
use crate::guard::{Guard, build_options};
use crate::pending::Pending;
use crate::reader::{Plan, Reader, Recovery, recovery, tell};
use crate::scope::Scope;
use crate::session::{Recovering, Run, Session};
use crate::tools::{PythonTool, registry};
use crate::watch::Watch;

#[pyclass(frozen, module = "keelog._native")]
pub struct Log(keelog::Log);

type Resumed<'py> = (Run, Vec<Bound<'py, PyAny>>);
type Left = (Plan, Vec<String>);

fn parse_timeout(name: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        let message = format!("{name} must be a finite, non-negative number, not {seconds}");
        with_code("invalid_argument", PyValueError::new_err(message))
    })
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "one for each option of `Log`")]
pub fn open_log(
    py: Python<'_>,
    path: PathBuf,
    create: bool,
    max_retries: Option<u32>,
    direct_io: bool,
    segment_bytes: Option<usize>,
    checkpoint_bytes: Option<usize>,
    leader_timeout: Option<f64>,
) -> PyResult<(Log, Recovery)> {
    let options = Options::new().create(create).direct_io(direct_io);
    let options = max_retries.into_iter().fold(options, Options::max_retries);
    let options = segment_bytes.into_iter().fold(options, Options::segment_bytes);
    let options = checkpoint_bytes.into_iter().fold(options, Options::checkpoint_bytes);
    let timeout = leader_timeout.map(|it| parse_timeout("leader_timeout", it)).transpose()?;
    let options = timeout.into_iter().fold(options, Options::leader_timeout);
    let (log, found) = detached(py, || options.open(path))?;
    Ok((Log(log), recovery(&found)))
}

/// Returns a database's URL without its password, or `None` for a directory's path.
#[pyfunction]
pub fn redact_url(location: PathBuf) -> Option<OsString> {
    keelog::is_database_url(&location).then(|| keelog::redact_location(&location).into())
}

#[pyfunction]
pub fn repair<'py>(
    py: Python<'py>,
    source: PathBuf,
    dest: PathBuf,
    progress: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    report(py, &detached(py, || Options::new().repair_with_progress(source, dest, tell(progress)))?)
}

#[pymethods]
impl Log {
    fn reader(&self) -> Reader {
        Reader(self.0.reader())
    }

    fn buffered(&self) -> Log {
        Log(self.0.buffered())
    }

    fn sync(&self) -> PyResult<Pending> {
        Pending::unit(|| self.0.with_io::<Async>().sync())
    }

    fn append<'py>(
        &self,
        py: Python<'py>,
        batch: &Bound<'py, PyAny>,
        as_is: bool,
        make_ack: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let text = encode(batch, 2)?;
        let acks = detached(py, || {
            let batch = Event::parse_batch(&text)?;
            if as_is { self.0.import(batch) } else { self.0.append(batch) }
        })?;
        let _pause = GcPause::new(py);
        let fields = acks.into_iter().map(|ack| (ack.seq, ack.operation_id, ack.duplicate));
        fields.map(|fields| make_ack.call1((fields,))).collect()
    }

    fn import_as(
        &self,
        py: Python<'_>,
        session: &str,
        conversation: Value,
        format: Option<&str>,
    ) -> PyResult<()> {
        let conversation = conversation.json()?;
        let format = named_or_detected(format, &conversation)?;
        detached(py, || self.0.import(format.session(session, &conversation)?)).map(drop)
    }

    fn session(&self, py: Python<'_>, name: &str, seconds: f64) -> PyResult<Session> {
        let timeout = parse_timeout("timeout", seconds)?;
        let session = detached(py, || match timeout {
            Duration::ZERO => self.0.session(name),
            _ => self.0.session_within(name, timeout),
        })?;
        Ok(Session(Scope::new().hold(session.with_io())))
    }

    fn recover(
        &self,
        py: Python<'_>,
        plan: &Plan,
        environment: Value,
        note: Option<&str>,
    ) -> PyResult<Recovering> {
        let log = self.0.with_io::<Async>();
        let recovering = detached(py, || match note {
            Some(note) => log.recover_overriding(&plan.0, environment.0, note).wait(),
            None => log.recover(&plan.0, environment.0).wait(),
        });
        recovering.map(Recovering::new)
    }

    fn recover_all<'py>(
        &self,
        py: Python<'py>,
        tools: Vec<PythonTool>,
        undispatched: &str,
        environment: Value,
    ) -> PyResult<(Vec<Resumed<'py>>, Vec<Left>)> {
        let tools = registry(tools, undispatched)?;
        let recovered = detached(py, || self.0.recover_all(&tools, environment.0))?;
        let resumed = recovered
            .resumed
            .into_iter()
            .map(|it| Ok((Run::new(&Scope::new(), it.run.with_io()), events(py, &it.history)?)));
        let left = recovered.left.into_iter().map(|it| {
            (Plan(it.interrupted), it.obstacles.iter().map(ToString::to_string).collect())
        });
        Ok((resumed.collect::<PyResult<_>>()?, left.collect()))
    }

    fn accept_gap(&self, py: Python<'_>, note: &str) -> PyResult<()> {
        detached(py, || self.0.accept_gap(note))
    }

    fn fork<'py>(
        &self,
        py: Python<'py>,
        parent: &str,
        name: &str,
        at: Option<u64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.fork(parent, name, at))?)
    }

    fn guard(
        &self,
        session: &str,
        tells_model: bool,
        busy_timeout: Option<f64>,
        retry_delay: Option<f64>,
    ) -> PyResult<Guard> {
        let options = build_options(tells_model, busy_timeout, retry_delay)?;
        Ok(Guard(self.0.with_io().guard(session, options)))
    }

    fn guard_key(
        &self,
        tool: &str,
        key: &str,
        busy_timeout: Option<f64>,
        retry_delay: Option<f64>,
    ) -> PyResult<Guard> {
        let options = build_options(false, busy_timeout, retry_delay)?;
        Ok(Guard(self.0.with_io().guard_key(tool, key, options)))
    }

    fn delete(&self, py: Python<'_>, session: &str, force: bool) -> PyResult<()> {
        detached(py, || if force { self.0.force_delete(session) } else { self.0.delete(session) })
    }

    fn delete_key(&self, py: Python<'_>, tool: &str, key: &str, force: bool) -> PyResult<()> {
        self.delete(py, &keelog::get_key_session(tool, key), force)
    }

    fn delete_keys_before(&self, py: Python<'_>, unix_ms: u64) -> PyResult<Vec<String>> {
        detached(py, || self.0.delete_keys_before(unix_ms))
    }

    fn delete_ended_before(&self, py: Python<'_>, unix_ms: u64) -> PyResult<Vec<String>> {
        detached(py, || self.0.delete_ended_before(unix_ms))
    }

    fn vacuum<'py>(
        &self,
        py: Python<'py>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        report(py, &detached(py, || self.0.vacuum_with_progress(tell(progress)))?)
    }

    fn follow(&self, session: Option<&str>, start: u64) -> Subscription {
        Subscription::new(match session {
            Some(session) => self.0.follow(session, start),
            None => self.0.follow_all(keelog::Position::START.max(start.into())),
        })
    }

    fn watch_interrupted(&self) -> Watch {
        Watch(self.0.watch_interrupted().into())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}
