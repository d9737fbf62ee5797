//! The string enums of events. A variant's index is its number on disk.

use super::EventError;
use super::field::{Field, Sink, Source, StringEnum, field};

/// Declares an enum whose values print and serialize as strings.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$value_doc:meta])* $value:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub enum $name {
            $($(#[$value_doc])* #[serde(rename = $text)] $value,)*
        }

        impl $name {
            /// The string for this value in JSON.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$value => $text,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
pub(crate) use string_enum;

/// As `string_enum!`, for an enum that is a field of an event.
macro_rules! stored_string_enum {
    ($(#[$doc:meta])* $name:ident in $key:literal { $($(#[$value_doc:meta])* $value:ident = $text:literal,)* }) => {
        string_enum! { $(#[$doc])* $name { $($(#[$value_doc])* $value = $text,)* } }

        impl StringEnum for $name {
            const ALL: &[Self] = &[$(Self::$value),*];
            const NAMES: &[&str] = &[$($text),*];
            fn index(self) -> usize {
                self as usize
            }
        }

        impl std::str::FromStr for $name {
            type Err = EventError;
            fn from_str(text: &str) -> Result<Self, EventError> {
                parse($key, text)
            }
        }

        field!(variant, $name => $name, |it| *it, it);
    };
}

pub(super) fn parse<W: StringEnum>(key: &'static str, text: &str) -> Result<W, EventError> {
    let index = W::NAMES.iter().position(|known| *known == text);
    let unknown = || EventError::UnknownWord { key, word: super::excerpt(text), known: W::NAMES };
    index.map(|index| W::ALL[index]).ok_or_else(unknown)
}

stored_string_enum! {
    /// What a tool promises about a second attempt.
    #[derive(Default)]
    Mode in "mode" {
        /// It has no side effect.
        ReplaySafe = "replay_safe",
        /// A second attempt with the same operation id has no further effect.
        Idempotent = "idempotent",
        /// Its effect can be looked up.
        Reconcile = "reconcile",
        /// Nothing: it must never run twice.
        #[default]
        NeverAutoRetry = "never_auto_retry",
    }
}

impl Mode {
    /// Whether a call that may have run can be run again.
    pub fn allows_retry(self) -> bool {
        matches!(self, Mode::ReplaySafe | Mode::Idempotent)
    }
}

stored_string_enum! {
    /// What an observer saw when it looked for a call's effect.
    Observation in "observation" {
        /// The effect is there.
        MatchesExpectedState = "matches_expected_state",
        /// The world is as it was before the call.
        MatchesPriorState = "matches_prior_state",
        /// The world is neither as before nor as expected.
        Diverged = "diverged",
        /// The observer could not look.
        Unreadable = "unreadable",
    }
}

stored_string_enum! {
    /// Recovery's decision about an observation.
    Disposition in "disposition" {
        /// The call is complete.
        Completed = "completed",
        /// Someone has to settle the call.
        Parked = "parked",
    }
}

stored_string_enum! {
    /// How a run ended.
    RunStatus in "status" {
        /// It did its work.
        Completed = "completed",
        /// It stopped on an error.
        Failed = "failed",
        /// It was told to stop.
        Cancelled = "cancelled",
        /// It was cut off, and a later run continues it.
        Interrupted = "interrupted",
    }
}
