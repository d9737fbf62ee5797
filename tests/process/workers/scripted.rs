//! A worker process that executes one command for each line of its standard input.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use keelog::{Log, Mode, Run, Tool, Tools};

use crate::child;

/// Stores one finished run in `session`.
pub fn write_run(log: &Log, session: &str) -> keelog::Result<()> {
    let run = log.session(session)?.start_run()?;
    run.user_message("Hi").and_then(|_| run.finish()).map(drop)
}

/// Starts a run in `session`, and leaves a call in it with no result.
pub fn start_call(log: &Log, session: &str) -> keelog::Result<Run> {
    let run = log.session(session)?.start_run()?;
    run.user_message("Pay")?;
    drop(run.dispatch("c1", "pay", session, Mode::Idempotent)?);
    Ok(run)
}

fn execute_command(log: &Log, runs: &mut Vec<Run>, line: &str) -> keelog::Result<String> {
    match line.split_once(' ').unwrap_or((line, "")) {
        ("write", session) => write_run(log, session)?,
        ("hold", session) => runs.push(start_call(log, session)?),
        ("abandon", session) => drop(start_call(log, session)?),
        ("finish", _) => {
            let run = runs.pop().unwrap();
            run.open_call("c1")?.settle("paid", "test")?;
            run.finish()?;
        }
        ("recover", _) => {
            let tool = Tool::new(Mode::Idempotent, |_| Ok("paid"));
            let recovered = log.recover_all(&Tools::new().with("pay", tool), ())?;
            assert!(recovered.left.is_empty(), "{:?}", recovered.left);
            runs.extend(recovered.resumed.into_iter().map(|it| it.run));
            return Ok(Vec::from_iter(runs.iter().map(|run| run.session().name())).join(" "));
        }
        _ => panic!("unknown command {line:?}"),
    }
    Ok("ok".into())
}

#[test]
#[ignore = "a child process"]
fn serve_commands() {
    let Some((path, _)) = child::get_arguments() else { return };
    let (log, mut runs) = (Log::open(path).unwrap().0, Vec::new());
    println!("reply ready");
    for line in std::io::stdin().lines() {
        let reply = execute_command(&log, &mut runs, &line.unwrap());
        println!("reply {}", reply.unwrap_or_else(|error| format!("error: {error}")));
    }
}

/// Dropping it kills the process.
pub struct Worker {
    process: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    /// Returns once the worker has opened the log. The first to do so is the leader.
    pub fn spawn(log_path: &Path) -> Worker {
        let mut command = child::build_command("workers::scripted::serve_commands", log_path, "");
        let mut process = command.stdin(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut worker = Worker { process, replies };
        assert_eq!(worker.read_reply(), "ready");
        worker
    }

    pub fn get_pid(&self) -> u32 {
        self.process.id()
    }

    pub fn send_command(&mut self, command: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    pub fn read_reply(&mut self) -> String {
        let reply = self.replies.find_map(|line| Some(line.ok()?.strip_prefix("reply ")?.into()));
        reply.expect("the worker exited with no reply")
    }

    #[track_caller]
    pub fn run_command(&mut self, command: &str) {
        self.send_command(command);
        assert_eq!(self.read_reply(), "ok", "{command}");
    }

    /// Sends SIGSTOP, and returns once every thread has stopped.
    pub fn stop_process(&self) {
        let pid = self.get_pid().cast_signed();
        // SAFETY: `pid` is a child that has not been reaped, and the status pointer may be null.
        unsafe {
            assert_eq!(libc::kill(pid, libc::SIGSTOP), 0);
            assert_eq!(libc::waitpid(pid, std::ptr::null_mut(), libc::WUNTRACED), pid);
        }
    }

    pub fn continue_process(&self) {
        // SAFETY: the process is a child that has not been reaped.
        assert_eq!(unsafe { libc::kill(self.get_pid().cast_signed(), libc::SIGCONT) }, 0);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
