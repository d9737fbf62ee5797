//! Provider transcripts to events and back.
//!
//! Hand a run the provider's reply as it came, run the calls that it returns, and ask for the
//! next request:
//!
//! ```
//! use keelog::formats::Format;
//! use keelog::{Log, Mode};
//! use serde_json::json;
//!
//! # let dir = tempfile::tempdir()?;
//! # let (log, _) = Log::open(dir.path().join("log"))?;
//! let run = log.session("order-17")?.start_run()?;
//! run.user_message("Refund order 17")?;
//!
//! let reply = json!({"type": "message", "role": "assistant", "stop_reason": "tool_use", "content": [
//!     {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"order": 17}},
//! ]});
//! for call in run.append_as(Format::Anthropic, &reply)? {
//!     call.execute(Mode::Idempotent, |_| Ok("refunded"))??;
//! }
//!
//! let request: serde_json::Value = run.history_as(Format::Anthropic)?.json.decode()?;
//! assert_eq!(request["messages"][2]["content"][0]["tool_use_id"], "toolu_1");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | record messages in a live run | [`Run::append_as`](crate::Run::append_as) |
//! | get a request that the provider accepts | [`Reader::history_as`](crate::Reader::history_as), [`Format::request`] |
//! | import a conversation | [`Format::detect`], [`Format::session`] |
//! | repair a transcript | [`Format::doctor`] |
//! | read or repair a session file of Claude Code or Codex | [`SessionFile`] |
//! | convert with no log, and repair nothing | [`Format::events`], [`Format::items`] |

mod api;
mod calls;
mod change;
mod content;
mod detect;
mod doctor;
mod documents;
mod entry;
mod export;
mod fields;
mod format;
mod import;
mod live;
mod object;
mod parser;
mod part;
mod provider;
mod providers;
mod rules;
mod session;
mod text;
mod unknown;
mod unsupported;

pub use change::{Change, ChangeKind};
pub use content::readable;
pub use doctor::{Diagnosis, Finding};
pub use documents::{Documents, ReadError};
pub use export::{Item, Request};
pub use format::Format;
pub use session::{SessionDiagnosis, SessionFile, SessionFormat};
