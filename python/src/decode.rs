//! JSON text to Python values. The text has been checked and has no white space, and yet nothing
//! here panics on any other.

use keelog::{Event, Json, MAX_DEPTH};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyList, PyString};
use serde::Serialize;

use crate::encode::Value;
use crate::error::with_code;

/// A payload may lie this far inside a report or a conversation.
const DEPTH_MAX: usize = MAX_DEPTH + 16;
const KEY_SLOTS: usize = 64;

/// Decodes any number of values, which share the strings of their keys.
pub struct Decoder<'py> {
    py: Python<'py>,
    keys: [Option<Bound<'py, PyString>>; KEY_SLOTS],
    scratch: Vec<u8>,
}

pub fn decode<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
    Decoder::new(py).decode(text)
}

/// A report of the core's, as plain dicts and lists.
pub fn report<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    decode(py, &serde_json::to_string(value).map_err(|_| malformed())?)
}

pub fn events<'py>(py: Python<'py>, events: &[Event<'_>]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let (mut decoder, mut text, _pause) = (Decoder::new(py), String::new(), GcPause::new(py));
    let decoded = events.iter().map(|event| {
        text.clear();
        event.write_json(&mut text);
        decoder.decode(&text)
    });
    decoded.collect()
}

/// Keeps the collector from walking a long list of new values, none of them garbage, again and again.
pub struct GcPause<'py> {
    was_enabled: bool,
    _attached: Python<'py>,
}

impl<'py> GcPause<'py> {
    pub fn new(py: Python<'py>) -> Self {
        // SAFETY: the thread is attached to the interpreter, as `py` shows.
        GcPause { was_enabled: unsafe { pyo3::ffi::PyGC_Disable() } == 1, _attached: py }
    }
}

impl Drop for GcPause<'_> {
    fn drop(&mut self) {
        if self.was_enabled {
            // SAFETY: it is still attached, for as long as `_attached` lives.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}

/// A copy of a decoded value that shares only what cannot change. It is several times faster than
/// decoding again.
#[pyfunction]
pub fn copy<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    Ok(copy_container(value, DEPTH_MAX)?.unwrap_or_else(|| value.clone()))
}

/// A value as JSON text, which no later change to the value can reach.
#[pyclass(frozen, module = "keelog._native")]
pub struct Encoded(pub Json<'static>);

#[pymethods]
impl Encoded {
    #[new]
    fn new(value: Value) -> PyResult<Self> {
        value.json().map(Encoded)
    }

    /// The value as it would come back from the log: a tuple as a list, an enum as its value.
    fn decode<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.text())
    }
}

fn copy_container<'py>(
    value: &Bound<'py, PyAny>,
    depth_left: usize,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let depth_left = depth_left.checked_sub(1).ok_or_else(malformed)?;
    if value.is_exact_instance_of::<PyDict>() {
        let copy = value.cast::<PyDict>()?.copy()?;
        // Replacing values is allowed during a walk, and nobody else has the copy.
        for (key, member) in copy.iter() {
            if let Some(member) = copy_container(&member, depth_left)? {
                copy.set_item(key, member)?;
            }
        }
        Ok(Some(copy.into_any()))
    } else if value.is_exact_instance_of::<PyList>() {
        let copy = value.cast::<PyList>()?.get_slice(0, usize::MAX);
        for (index, item) in copy.iter().enumerate() {
            if let Some(item) = copy_container(&item, depth_left)? {
                copy.set_item(index, item)?;
            }
        }
        Ok(Some(copy.into_any()))
    } else {
        Ok(None)
    }
}

fn malformed() -> PyErr {
    with_code(
        "damaged",
        PyValueError::new_err("a stored value is not JSON; run `keelog verify` on the log"),
    )
}

fn eat(rest: &mut &str, token: &str) -> bool {
    rest.strip_prefix(token).map(|after| *rest = after).is_some()
}

impl<'py> Decoder<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Decoder { py, keys: [const { None }; KEY_SLOTS], scratch: Vec::new() }
    }

    pub fn decode(&mut self, mut text: &str) -> PyResult<Bound<'py, PyAny>> {
        self.value(&mut text, DEPTH_MAX)
    }

    fn value(&mut self, rest: &mut &str, depth_left: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, depth_left) = (self.py, depth_left.checked_sub(1).ok_or_else(malformed)?);
        Ok(if eat(rest, "\"") {
            self.string(rest, false)?.into_any()
        } else if eat(rest, "{") {
            let dict = PyDict::new(py);
            while !eat(rest, "}") {
                eat(rest, ",");
                eat(rest, "\"");
                let key = self.string(rest, true)?;
                eat(rest, ":");
                dict.set_item(key, self.value(rest, depth_left)?)?;
            }
            dict.into_any()
        } else if eat(rest, "[") {
            let list = PyList::empty(py);
            while !eat(rest, "]") {
                eat(rest, ",");
                list.append(self.value(rest, depth_left)?)?;
            }
            list.into_any()
        } else if eat(rest, "null") {
            py.None().into_bound(py)
        } else if eat(rest, "true") {
            PyBool::new(py, true).to_owned().into_any()
        } else if eat(rest, "false") {
            PyBool::new(py, false).to_owned().into_any()
        } else {
            self.number(rest)?
        })
    }

    fn number(&self, rest: &mut &str) -> PyResult<Bound<'py, PyAny>> {
        let end = rest.bytes().position(|byte| matches!(byte, b',' | b']' | b'}'));
        let text;
        (text, *rest) = rest.split_at(end.unwrap_or(rest.len()));
        if let Ok(small) = text.parse::<i64>() {
            Ok(small.into_pyobject(self.py)?.into_any())
        } else if text.is_empty() || text.contains(['.', 'e', 'E']) {
            Ok(PyFloat::new(self.py, text.parse().map_err(|_| malformed())?).into_any())
        } else {
            // `int` refuses a str of more than 4,300 digits; `Decimal` does not.
            self.py.import("decimal")?.call_method1("Decimal", (text,))?.call_method0("__int__")
        }
    }

    /// `rest` begins just after the opening quote.
    fn string(&mut self, rest: &mut &str, is_key: bool) -> PyResult<Bound<'py, PyString>> {
        self.scratch.clear();
        loop {
            let at = memchr::memchr2(b'"', b'\\', rest.as_bytes()).ok_or_else(malformed)?;
            let (plain, is_end) = (&rest[..at], rest.as_bytes()[at] == b'"');
            *rest = &rest[at + 1..];
            if is_end && self.scratch.is_empty() {
                return Ok(if is_key { self.key(plain) } else { PyString::new(self.py, plain) });
            }
            self.scratch.extend_from_slice(plain.as_bytes());
            if is_end {
                let bytes = PyBytes::new(self.py, &self.scratch);
                return PyString::from_encoded_object(&bytes, None, Some(c"surrogatepass"));
            }
            let code = unescape(rest).ok_or_else(malformed)?;
            match char::from_u32(code) {
                Some(scalar) => self.scratch.extend(scalar.encode_utf8(&mut [0; 4]).bytes()),
                // A lone surrogate, as UTF-8 would have it if it could.
                None => {
                    let bytes = [0xed, 0x80 | (code >> 6) & 0x3f, 0x80 | code & 0x3f];
                    self.scratch.extend(bytes.map(|byte| byte as u8));
                }
            }
        }
    }

    fn key(&mut self, name: &str) -> Bound<'py, PyString> {
        let hash = name.bytes().take(8).fold(name.len(), |hash, byte| hash * 31 + byte as usize);
        match &mut self.keys[hash % KEY_SLOTS] {
            Some(known) if *known == name => known.clone(),
            slot => slot.insert(PyString::new(self.py, name)).clone(),
        }
    }
}

/// The code point of the escape whose backslash was just before `rest`.
fn unescape(rest: &mut &str) -> Option<u32> {
    let hex = |text: &str| u32::from_str_radix(text.get(..4)?, 16).ok();
    let letter;
    (letter, *rest) = rest.split_at_checked(1)?;
    Some(match letter {
        "b" => 8,
        "t" => 9,
        "n" => 10,
        "f" => 12,
        "r" => 13,
        "u" => {
            let unit = hex(rest)?;
            *rest = &rest[4..];
            match (unit, rest.strip_prefix("\\u").and_then(hex)) {
                (0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => {
                    *rest = &rest[6..];
                    0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00)
                }
                _ => unit,
            }
        }
        itself => itself.chars().next()?.into(),
    })
}
