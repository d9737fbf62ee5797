//! Python values to JSON text, strictly: what is accepted comes back equal.

use std::fmt::{NumBuffer, Write};

use keelog::{Json, MAX_BATCH_BYTES, MAX_DEPTH};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde_json::value::RawValue;

use crate::error::{OrRaise, with_code};

/// An argument that must be JSON. It is converted before the method's body can write anything.
pub struct Value(pub Box<RawValue>);

impl Value {
    pub fn json(&self) -> PyResult<Json<'static>> {
        Json::encode(&self.0).or_raise()
    }
}

impl<'py> FromPyObject<'_, 'py> for Value {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let text = encode(&value, 0)?;
        // SAFETY: `encode` writes exactly one well-formed value, and no white space around it.
        Ok(Value(unsafe { RawValue::from_string_unchecked(text) }))
    }
}

/// The JSON text of `value`, whose payloads lie `levels` deep inside it.
pub fn encode(value: &Bound<'_, PyAny>, levels: usize) -> PyResult<String> {
    let mut out = String::with_capacity(512);
    match write(value, MAX_DEPTH + levels, &mut out) {
        Ok(()) => Ok(out),
        Err(Fault::Python(error)) => Err(error),
        Err(Fault::NotJson { why, path }) => {
            let place: String = path.iter().rev().take(8).map(String::as_str).collect();
            let more = if path.len() > 8 { "…" } else { "" };
            Err(with_code(
                "invalid_json",
                PyTypeError::new_err(format!("value{place}{more} is not JSON: {why}")),
            ))
        }
    }
}

enum Fault {
    /// `path` runs from the bad value outwards.
    NotJson {
        why: String,
        path: Vec<String>,
    },
    Python(PyErr),
}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Self {
        Fault::Python(error)
    }
}

impl Fault {
    fn new(why: String) -> Self {
        Fault::NotJson { why, path: Vec::new() }
    }

    fn inside(mut self, key: impl std::fmt::Debug) -> Self {
        if let Fault::NotJson { path, .. } = &mut self {
            path.push(format!("[{key:?}]"));
        }
        self
    }
}

fn write(value: &Bound<'_, PyAny>, depth_left: usize, out: &mut String) -> Result<(), Fault> {
    // A few lists that share their members can stand for more text than there is memory.
    if out.len() > MAX_BATCH_BYTES {
        let why = format!("the value is past the limit of {} MiB", MAX_BATCH_BYTES >> 20);
        return Err(with_code("batch_too_large", PyValueError::new_err(why)).into());
    }
    if let Ok(text) = value.cast::<PyString>() {
        write_string(text, out)?;
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        write_object(dict.iter(), deeper(depth_left)?, out)?;
    } else if let Ok(list) = value.cast::<PyList>() {
        write_array(list.iter(), deeper(depth_left)?, out)?;
    } else if value.is_none() {
        out.push_str("null");
    } else if let Ok(flag) = value.cast::<PyBool>() {
        out.push_str(if flag.is_true() { "true" } else { "false" });
    } else if value.is_instance_of::<PyInt>() {
        write_integer(value, out)?;
    } else if let Ok(float) = value.cast::<PyFloat>() {
        if !float.value().is_finite() {
            return Err(Fault::new(format!("JSON has no {}; use None or a str", float.value())));
        }
        _ = write!(out, "{:?}", float.value());
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        write_array(tuple.iter(), deeper(depth_left)?, out)?;
    } else if value.is_instance_of::<PyDict>() {
        // A subclass, such as OrderedDict, may keep an order of its own.
        let plain = value.py().get_type::<PyDict>().call1((value,))?;
        write(&plain, depth_left, out)?;
    } else {
        let name = value.get_type().name()?;
        let why = format!("its type is {name}; use dict, list, str, int, float, bool or None");
        return Err(Fault::new(why));
    }
    Ok(())
}

fn deeper(depth_left: usize) -> Result<usize, Fault> {
    let why = || format!("it contains itself, or is nested past the limit of {MAX_DEPTH} levels");
    depth_left.checked_sub(1).ok_or_else(|| Fault::new(why()))
}

fn write_array<'py>(
    items: impl Iterator<Item = Bound<'py, PyAny>>,
    depth_left: usize,
    out: &mut String,
) -> Result<(), Fault> {
    out.push('[');
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(&item, depth_left, out).map_err(|fault| fault.inside(index))?;
    }
    out.push(']');
    Ok(())
}

fn write_object<'py>(
    members: impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    depth_left: usize,
    out: &mut String,
) -> Result<(), Fault> {
    // Taken first: PyO3 panics if a dict changes while it is walked, and a subclass's code or
    // another thread could change it.
    let members: smallvec::SmallVec<_, 8> = members.collect();
    out.push('{');
    for (index, (key, value)) in members.iter().enumerate() {
        let Ok(name) = key.cast::<PyString>() else {
            return Err(Fault::new(format!("the key {key:?} is not a str")));
        };
        if index > 0 {
            out.push(',');
        }
        write_string(name, out)?;
        out.push(':');
        write(value, depth_left, out).map_err(|fault| fault.inside(key))?;
    }
    out.push('}');
    Ok(())
}

fn write_integer(value: &Bound<'_, PyAny>, out: &mut String) -> PyResult<()> {
    match value.extract::<i64>() {
        Ok(small) => out.push_str(small.format_into(&mut NumBuffer::new())),
        // `str` refuses an int of more than 4,300 digits; `Decimal` does not.
        Err(_) => {
            let decimal = value.py().import("decimal")?.call_method1("Decimal", (value,))?;
            out.push_str(decimal.str()?.to_str()?);
        }
    }
    Ok(())
}

fn write_string(text: &Bound<'_, PyString>, out: &mut String) -> PyResult<()> {
    out.push('"');
    match text.to_str() {
        Ok(text) => escape(text, out),
        Err(_) => {
            let encode = text.py().get_type::<PyString>().getattr("encode")?;
            let bytes = encode.call1((text, "utf-32-le", "surrogatepass"))?;
            for unit in bytes.cast::<PyBytes>()?.as_bytes().as_chunks().0 {
                let code = u32::from_le_bytes(*unit);
                match char::from_u32(code) {
                    Some(scalar) => escape(scalar.encode_utf8(&mut [0; 4]), out),
                    None => _ = write!(out, "\\u{code:04x}"),
                }
            }
        }
    }
    out.push('"');
    Ok(())
}

fn escape(mut text: &str, out: &mut String) {
    while let Some(at) = find_special(text.as_bytes()) {
        out.push_str(&text[..at]);
        match text.as_bytes()[at] {
            b'"' => out.push_str("\\\""),
            b'\\' => out.push_str("\\\\"),
            b'\n' => out.push_str("\\n"),
            b'\r' => out.push_str("\\r"),
            b'\t' => out.push_str("\\t"),
            control => _ = write!(out, "\\u{control:04x}"),
        }
        text = &text[at + 1..];
    }
    out.push_str(text);
}

fn find_special(bytes: &[u8]) -> Option<usize> {
    let is_special = |byte: &u8| (*byte < b' ') | (*byte == b'"') | (*byte == b'\\');
    // With no early exit inside a chunk, the compiler tests it all at once.
    let is_plain = |chunk: &&[u8; 16]| !chunk.iter().fold(false, |any, it| any | is_special(it));
    let plain = 16 * bytes.as_chunks().0.iter().take_while(is_plain).count();
    bytes[plain..].iter().position(is_special).map(|at| plain + at)
}
