//! What an application declares about its tools and its turns.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::event::Mode;

/// What is declared about one tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ToolPolicy {
    /// What it promises about a second attempt.
    pub mode: Mode,
    /// Whether [`Action::Observe`](super::Action::Observe) can be carried out for it.
    pub has_observer: bool,
    /// It only calls a keyed tool, so it can always run again: the key decides about the effect.
    pub is_keyed: bool,
}

impl ToolPolicy {
    /// Refuses a policy that a guard cannot honour.
    pub fn check(self, tool: &str) -> Result<()> {
        match self.mode == Mode::Reconcile && !self.has_observer && !self.is_keyed {
            true => Err(Error::MissingObserver(tool.into())),
            false => Ok(()),
        }
    }

    pub(super) fn get_dispatch_mode(self) -> Mode {
        if self.is_keyed { Mode::Idempotent } else { self.mode }
    }
}

/// What happens to a call that may have run, and can be neither retried nor looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnUnknown {
    /// It stays open until someone settles it.
    #[default]
    Raise,
    /// Its result is that its outcome is unknown.
    TellModel,
}

/// How a guard waits, and what it does with an unknown outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuardOptions {
    /// Default: [`OnUnknown::Raise`]. A key ignores it.
    pub on_unknown: OnUnknown,
    /// How long to wait for a call that is running elsewhere. Default: 30 s.
    pub busy_timeout: Duration,
    /// The longest backoff before the first retry. It doubles with each. Default: 200 ms.
    pub retry_delay: Duration,
}

impl Default for GuardOptions {
    fn default() -> Self {
        GuardOptions {
            on_unknown: OnUnknown::Raise,
            busy_timeout: Duration::from_secs(30),
            retry_delay: Duration::from_millis(200),
        }
    }
}

/// Who drives a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Driver {
    /// A framework's adapter.
    Turn(OnUnknown),
    Key,
    /// `recover_all`, in a run that it then resumes.
    Recovery,
}
