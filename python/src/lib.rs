//! `keelog._native`: the core's handles, and JSON in and out. The package wraps them in the public
//! API, and `_native.pyi` gives their types. No rule lives here.

mod action;
mod call;
mod decode;
mod encode;
mod error;
mod follow;
mod formats;
mod guard;
mod log;
mod pending;
mod reader;
mod scope;
mod session;
mod tools;
mod watch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        action::{Attempt, CallResult, Delay, Probe, UnknownCall},
        call::{
            Call, Dispatched, OpenCall, Operation, allows_retry, check_mode, file_evidence,
            observe_file,
        },
        decode::{Encoded, copy},
        follow::Subscription,
        formats::{doctor, request},
        guard::{CallRecord, Guard, check_policy, classify_exception},
        log::{Log, open_log, redact_url, repair},
        pending::{Bell, Pending},
        reader::{Events, Plan, Reader, plan, replay},
        session::{Recovering, Run, Session},
        watch::Watch,
    };
}
