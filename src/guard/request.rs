//! What an adapter asks of a guard.

use std::time::{Duration, Instant};

use super::policy::ToolPolicy;
use crate::event::Json;

/// A call that a framework is about to make.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallRequest {
    /// The framework's id for it. It need not be unique.
    pub call_id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    pub args: Json<'static>,
    /// Equal for requests that are the same call. With `None`, the call is always a new one.
    pub identity: Option<String>,
    /// The adapter's own data, which is recorded with a new call.
    pub notes: Option<Json<'static>>,
    /// The operation id of an enclosing call whose retry would make this one anew. Once this one
    /// may have had an effect, that one is not retried.
    pub parent: Option<String>,
    /// Recorded for the observer.
    pub evidence: Option<Json<'static>>,
    /// The operation ids of the attempts that the caller is inside, and so cannot wait for.
    pub enclosing: Vec<String>,
}

impl CallRequest {
    /// A request with none of the optional fields.
    pub fn new(call_id: &str, tool: &str, args: Json<'static>) -> Self {
        CallRequest {
            call_id: if call_id.is_empty() { "call" } else { call_id }.into(),
            tool: tool.into(),
            args,
            identity: None,
            notes: None,
            parent: None,
            evidence: None,
            enclosing: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub(super) enum Request {
    Begin {
        call: CallRequest,
        policy: ToolPolicy,
    },
    /// `seq` is that of the call.
    Close {
        seq: u64,
        policy: Option<ToolPolicy>,
        enclosing: Vec<String>,
    },
}

/// The schedule on which a busy session is tried again.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Polling {
    start: Option<Instant>,
}

impl Polling {
    /// Returns how long to sleep, or `None` once `timeout` has passed since the first call.
    pub(super) fn get_next_delay(&mut self, timeout: Duration) -> Option<Duration> {
        let elapsed = self.start.get_or_insert_with(Instant::now).elapsed();
        let delay = (elapsed / 4).clamp(Duration::from_micros(500), Duration::from_millis(50));
        timeout.checked_sub(elapsed).filter(|left| !left.is_zero()).map(|left| delay.min(left))
    }
}
