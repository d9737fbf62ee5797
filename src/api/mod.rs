//! The public handles. They build events, order async operations, and call the engine.

mod call;
mod dispatched;
mod edit;
mod feed;
mod file_write;
mod log;
mod open_call;
mod operation;
mod options;
mod reader;
mod recover;
mod recovery;
mod run;
mod session;
mod subscription;
mod takeover;
mod watch;

pub use call::Call;
pub use dispatched::Dispatched;
pub(crate) use dispatched::{Claim, build_attempt_end, build_response};
pub use feed::Feed;
pub use file_write::FileWrite;
pub use log::Log;
pub use open_call::OpenCall;
pub(crate) use open_call::build_observation;
pub(crate) use operation::{CallDetails, parse_args};
pub use operation::{Observed, Operation, ToolError};
pub use options::Options;
pub use reader::{History, Reader, SessionInfo};
pub use recover::Recovering;
pub use recovery::{Interrupted, Recovery};
pub use run::Run;
pub use session::Session;
pub use subscription::Subscription;
pub use watch::Watch;
