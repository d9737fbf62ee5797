//! The command line, as a shell would call it.
#![cfg(feature = "cli")]

mod commands;
mod errors;
mod input;
mod operator;
mod workers;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

const BLOCKED: &str = r#"{"session":"it's","run":"r1","type":"run_started","protocol":"dispatch_v1"}
{"session":"it's","run":"r1","type":"user_message","content":"Pay"}
[{"session":"it's","run":"r1","type":"tool_call","call_id":"-c","tool":"pay","args":{"cents":5}},{"session":"it's","run":"r1","type":"tool_dispatch","call_id":"-c","tool":"pay"}]
"#;

struct Shell(tempfile::TempDir);

struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn json(&self) -> Vec<Value> {
        self.stdout.split_terminator('\n').map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Shell {
    fn new() -> Self {
        Shell(tempfile::tempdir().unwrap())
    }

    fn with_log(events: &str) -> Self {
        let shell = Shell::new();
        assert_eq!(shell.pipe("append log", events).status, 0);
        shell
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_keelog"));
        command.args(shlex::split(arguments).unwrap()).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn pipe(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut child = self.command(arguments).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_vec());
        std::thread::spawn(move || stdin.write_all(&input));
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> Ran {
        let ran = self.pipe(arguments, "");
        assert_eq!(ran.status, status, "{arguments}: {}{}", ran.stdout, ran.stderr);
        ran
    }
}
