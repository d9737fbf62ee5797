//! A registry of an application's tools, so that keelog can run them and recover their calls.

use std::collections::BTreeMap;

use futures_lite::future::block_on;
use serde::Serialize;

use super::action::Action;
use super::request::CallRequest;
use super::tool::{Outcome, Tool, convert_outcome};
use crate::api::{Call, Log, ToolError};
use crate::error::{Error, Result};
use crate::event::Json;
use crate::runtime::{Async, Io};

/// What [`recover_all`](crate::Log::recover_all) does with a call that was never dispatched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Undispatched {
    /// Nothing, since it may be waiting for an approval. Its session is left interrupted.
    #[default]
    Leave,
    /// Run it.
    Run,
    /// Tell the model that it never ran.
    Deny,
}

/// An application's tools, by name.
#[derive(Clone, Default)]
pub struct Tools {
    tools: BTreeMap<String, Tool>,
    pub(super) undispatched: Undispatched,
}

impl Tools {
    /// No tools yet.
    pub fn new() -> Self {
        Tools::default()
    }

    /// Adds a tool.
    pub fn with(mut self, name: &str, tool: Tool) -> Self {
        self.tools.insert(name.into(), tool);
        self
    }

    /// Sets what recovery does with a call that was never dispatched. Default: leave it.
    pub fn on_undispatched(self, undispatched: Undispatched) -> Self {
        Tools { undispatched, ..self }
    }

    pub(super) fn get(&self, name: &str) -> Result<&Tool> {
        self.tools.get(name).ok_or_else(|| Error::UnknownTool(name.into()))
    }

    /// [Executes](Call::execute) a call with the tool that it names.
    pub fn execute(&self, call: Call) -> Result<Outcome> {
        block_on(self.get(call.tool())?.execute(call))
    }

    /// As [`execute`](Self::execute), for an async log.
    pub async fn execute_async(&self, call: Call<Async>) -> Result<Outcome> {
        self.get(call.tool())?.execute(call).await
    }

    /// Calls a tool that has a [key](Tool::with_key), with no session or run. It runs unless the key
    /// has a result, and waits if the key is running elsewhere.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`], whose message names the session to settle the call in, or
    /// [`Error::KeyConflict`] if the key was used with other arguments.
    pub fn call_keyed(&self, log: &Log, tool: &str, args: impl Serialize) -> Result<Outcome> {
        block_on(self.call_keyed_with(log, tool, Json::encode(&args)?))
    }

    /// As [`call_keyed`](Self::call_keyed), for an async log.
    pub async fn call_keyed_async(
        &self,
        log: &Log<Async>,
        tool: &str,
        args: impl Serialize,
    ) -> Result<Outcome> {
        let args = Json::encode(&args)?;
        self.call_keyed_with(log, tool, args).await
    }

    async fn call_keyed_with<I: Io>(
        &self,
        log: &Log<I>,
        tool: &str,
        args: Json<'static>,
    ) -> Result<Outcome> {
        let request = CallRequest::new("", tool, args);
        let call_id = request.call_id.clone();
        match self.get(tool)?.call_keyed(log, request, |_| Ok(())).await? {
            Ok(Action::RaiseUnknown(call)) if call.is_settled => Err(Error::OutcomeUnknown {
                call_id,
                message: format!(
                    "it was settled as unknown in {:?}, and never runs again",
                    call.session
                ),
            }),
            Ok(action) => convert_outcome(action.into(), &call_id),
            Err(why) => Ok(Err(ToolError::failed(why))),
        }
    }
}
