//! `resume` and `settle`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use keelog::{Json, Log, Plan, Recovering};
use serde_json::json;

use crate::error::{print_error, with_code};
use crate::exit::Exit;
use crate::output::Output;
use crate::{advice, input};

/// The command line runs no tool, so it keeps the environment that was recorded.
fn recover(log: &Log, plan: &Plan) -> keelog::Result<Recovering> {
    log.recover(&plan.clone().into(), &plan.environment)
}

/// Start the run that continues a session; undispatched calls at its end are dropped
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog resume agent.keelog --session order-17")]
pub struct Resume {
    /// The log
    log: PathBuf,
    /// The session
    #[arg(long)]
    session: String,
    /// Resume only if this is still the plan's replay digest, or its boundary digest, which is good once
    #[arg(long)]
    digest: Option<String>,
}

impl Resume {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let log = input::existing_log(&self.log)?;
        let plan = log.plan(&self.session)?;
        let Ok(replay) = &plan.outcome else {
            // In a held session the open call may be running, and must not be settled.
            drop(log.session(&self.session)?);
            print_error(
                &with_code("blocked", advice::explain(&plan, &self.log, true)),
                out.is_json,
            );
            return Ok(Exit::of_gap(log.reader().has_gap()?).max(Exit::Blocked));
        };
        if let Some(given) = self
            .digest
            .filter(|it| !replay.digest.matches(it) && !replay.boundary.digest.matches(it))
        {
            bail!(with_code(
                "stale_plan",
                format!("the replay digest is {}, not {given}; plan again", replay.digest)
            ));
        }
        let (run, _) = recover(&log, &plan)?.drop_undispatched().resume()?;
        let dropped: Vec<_> = plan.unanswered.iter().map(|call| &call.call_id).collect();
        let report = json!({"session": self.session, "run": run.name(), "digest": replay.digest, "dropped": dropped});
        let calls = plan.unanswered.iter().map(|call| format!("\n  dropped: {call}"));
        let text = format!("session {:?} continues in run {}", self.session, run.name());
        out.either(&report, text + &String::from_iter(calls))?;
        log.close()?;
        Ok(Exit::Fine)
    }
}

/// Give an open call its result, or accept the log's gap
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("answer").required(true),
    after_help = r#"Examples:
  keelog settle agent.keelog --session order-17 --call c1 --result '{"refunded":true}'
  keelog settle agent.keelog --accept-gap --note 'checked the bank statement'"#
)]
pub struct Settle {
    /// The log
    log: PathBuf,
    /// The session
    #[arg(long, required_unless_present = "accept_gap")]
    session: Option<String>,
    /// The call's id, as `status` prints it
    #[arg(long, value_name = "ID", required_unless_present = "accept_gap")]
    call: Option<String>,
    /// It succeeded, with this result
    #[arg(long, group = "answer", value_name = "JSON", value_parser = input::json, allow_negative_numbers = true)]
    result: Option<Json<'static>>,
    /// It failed, with this message
    #[arg(long, group = "answer", value_name = "TEXT")]
    error: Option<String>,
    /// Tell the model what is known: that it never ran, or that its outcome is unknown
    #[arg(long, group = "answer")]
    unknown: bool,
    /// Take responsibility for whatever the log's gap may have lost
    #[arg(long, group = "answer", conflicts_with_all = ["session", "call"])]
    accept_gap: bool,
    /// Allow --error for a call that was taken from a PostgreSQL worker; stop that worker first
    #[arg(long, requires = "error")]
    force: bool,
    /// Who decided, or why; it is recorded
    #[arg(long, default_value = "operator")]
    note: String,
}

impl Settle {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let log = input::existing_log(&self.log)?;
        let Some((session, call_id)) = self.session.zip(self.call) else {
            log.accept_gap(&self.note)?;
            out.either(&json!({"gap": "accepted"}), "the gap is accepted")?;
            return Ok(log.close().map(|()| Exit::Fine)?);
        };
        let call = recover(&log, &log.plan(&session)?)?.open_call(&call_id)?;
        match (self.result, self.error) {
            (Some(result), _) => call.settle(result, &self.note)?,
            (_, Some(error)) if self.force => call.force().settle_error(error, &self.note)?,
            (_, Some(error)) => call.settle_error(error, &self.note)?,
            _ => call.settle_unknown(&self.note)?,
        }
        let plan = log.plan(&session)?;
        let is_interrupted = log.reader().session(&session)?.is_some_and(|it| it.is_interrupted);
        let report = json!({"session": session, "call_id": call_id, "seq": plan.last_seq, "replayable": plan.outcome.is_ok()});
        out.either(
            &report,
            format_args!(
                "call {call_id:?} is settled\n{}",
                advice::explain(&plan, &self.log, is_interrupted)
            ),
        )?;
        log.close()?;
        Ok(Exit::Fine)
    }
}
