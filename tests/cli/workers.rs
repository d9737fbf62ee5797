//! Commands beside a running worker, which is the test's own process.
#![cfg(unix)]

use std::process::id as get_pid;
use std::time::Duration;

use keelog::{Body, Event, Log, Mode, Run, ToolError};
use serde_json::{Value, json};

use crate::{BLOCKED, Shell};

fn open_log(shell: &Shell) -> Log {
    Log::open(shell.0.path().join("log")).unwrap().0
}

fn start_run(log: &Log, session: &str) -> Run {
    let run = log.session(session).unwrap().start_run().unwrap();
    run.user_message("Pay").unwrap();
    run
}

/// Returns the only open call of `session`, once each command has described it in the same way.
#[track_caller]
fn get_open_call(shell: &Shell, session: &str, exit_status: i32) -> Value {
    let run_json = |command: &str, status| shell.run(&format!("{command} --json"), status).json();
    let find_row =
        |rows: &[Value]| rows.iter().find(|it| it["session"] == session).unwrap().clone();
    let [plan, show] = ["plan", "show"].map(|it| format!("{it} log --session {session}"));
    let call = find_row(run_json("status log", exit_status)[0]["open_calls"].as_array().unwrap());
    for other in [
        &find_row(&run_json("sessions log", 0))["open_calls"][0],
        &run_json(&plan, exit_status)[0]["open_calls"][0],
        run_json(&show, exit_status).iter().find_map(|it| it.get("open_call")).unwrap(),
    ] {
        for key in ["call_id", "state", "holder_pid", "cause"] {
            assert_eq!(other[key], call[key], "{key}");
        }
    }
    let expected =
        format!("{}: call {} to pay, age ", call["state"].as_str().unwrap(), call["call_id"]);
    for (command, status) in [
        ("status log", exit_status),
        ("sessions log", 0),
        (&plan, exit_status),
        (&show, exit_status),
    ] {
        let text = shell.run(command, status).stdout;
        assert!(text.contains(&expected), "{command}: {text}");
        assert_eq!(
            text.contains(&format!("holder pid {}", get_pid())),
            !call["holder_pid"].is_null()
        );
        assert_eq!(text.contains("keelog settle"), status == 3, "{command}: {text}");
    }
    shell.run("verify log", exit_status);
    call
}

#[test]
fn a_call_is_running_while_its_session_is_held_and_stuck_afterwards() {
    let shell = Shell::new();
    let log = open_log(&shell);
    let run = start_run(&log, "s");
    let dispatched = run.dispatch("c1", "pay", 5, Mode::NeverAutoRetry).unwrap();
    let call = get_open_call(&shell, "s", 0);
    assert_eq!((&call["state"], &call["holder_pid"]), (&json!("running"), &json!(get_pid())));
    let status = &shell.run("status log --json", 0).json()[0];
    assert_eq!((&status["interrupted"], &status["held"][0]["session"]), (&json!([]), &json!("s")));

    drop((dispatched, run));
    assert_eq!(get_open_call(&shell, "s", 3)["state"], "stuck");
    let status = &shell.run("status log --json", 3).json()[0];
    assert_eq!(
        (&status["writer"], &status["interrupted"][0]["session"]),
        (&json!(true), &json!("s"))
    );
}

#[test]
fn a_held_call_with_a_cause_is_stuck_unless_its_mode_allows_a_retry() {
    for (mode, state, exit_status) in
        [(Mode::NeverAutoRetry, "stuck", 3), (Mode::Idempotent, "running", 0)]
    {
        let shell = Shell::new();
        let run = start_run(&open_log(&shell), "s");
        let call = run.tool_call("c1", "pay", 5).unwrap();
        call.execute(mode, |_| Err::<(), _>(ToolError::unknown("reset"))).unwrap_err();
        let call = get_open_call(&shell, "s", exit_status);
        assert_eq!(call["state"], state);
        assert!(call["cause"].as_str().unwrap().contains("reset"), "{call}");
    }
}

#[test]
fn an_undispatched_call_is_listed_as_waiting() {
    let shell = Shell::new();
    let run = start_run(&open_log(&shell), "s");
    let _call = run.tool_call("c1", "pay", 5).unwrap();
    assert_eq!(get_open_call(&shell, "s", 0)["state"], "waiting");
}

#[test]
fn a_call_may_be_running_beside_a_writer_that_does_not_answer() {
    let shell = Shell::with_log(&BLOCKED.replace("it's", "s"));
    let lock = std::fs::File::open(shell.0.path().join("log/lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!(get_open_call(&shell, "s", 0)["state"], "maybe_running");
}

#[test]
fn the_age_of_a_call_is_that_of_its_last_attempt() {
    let dispatch = r#""type":"tool_dispatch","ts":1000,"mode":"idempotent","operation_id":"op""#;
    let shell = Shell::with_log(&BLOCKED.replace(r#""type":"tool_dispatch""#, dispatch));
    let get_age_ms =
        || shell.run("status log --json", 3).json()[0]["open_calls"][0]["age_ms"].as_u64().unwrap();
    assert!(get_age_ms() > 1 << 40);
    let retried = Event::new("it's", "r1", Body::ToolRetried { operation_id: "op".into() });
    open_log(&shell).append([retried]).unwrap();
    assert!(get_age_ms() < 60_000);
}

#[test]
fn resume_names_the_holder_of_a_running_call() {
    let shell = Shell::with_log(&BLOCKED.replace("it's", "s"));
    let log = open_log(&shell);
    let lease = log.session("s").unwrap();
    let error = shell.run("resume log --session s --json", 1).stderr;
    assert!(error.contains("session_busy") && error.contains(&get_pid().to_string()), "{error}");
    drop(lease);
    shell.run("resume log --session s", 3);
}

#[test]
fn each_writing_command_works_beside_a_worker_unless_it_holds_the_session() {
    let shell = Shell::new();
    let log = open_log(&shell);
    let live_run = start_run(&log, "live");
    assert_eq!(shell.pipe("append log", BLOCKED.replace("it's", "s")).status, 0);
    for command in [
        "settle log --session s --call=-c --result 1",
        "resume log --session s",
        "replace log --session s --seq 5 --content 2",
        "rewind log --session s --to 2",
        "summarize log --session s --through 2 --content 1",
        "delete log --session s --yes",
    ] {
        let lease = log.session("s").unwrap();
        let error = shell.run(&format!("{command} --json"), 1).stderr;
        assert!(
            error.contains("session_busy") && error.contains(&get_pid().to_string()),
            "{error}"
        );
        drop(lease);
        let before = log.reader().session("s").unwrap();
        shell.run(command, 0);
        assert_ne!(log.reader().session("s").unwrap(), before, "{command}");
        live_run.user_message(command).unwrap();
    }
    let event = r#"{"session":"live","run":"r1","type":"user_message","content":1}"#;
    let error = shell.pipe("append log --json", event).stderr;
    assert!(error.contains("session_busy") && error.contains(&get_pid().to_string()), "{error}");

    let chat = r#"{"messages":[{"role":"user","content":"Hi"}]}"#;
    assert_eq!(shell.pipe("import log - --from openai-chat", chat).status, 0);
    shell.run("fork log --session stdin-1 --as copy", 0);
    assert_eq!(log.history("copy").unwrap().len(), 1);
    assert!(shell.run("vacuum log --json", 0).json()[0]["bytes_removed"].as_u64().unwrap() > 0);
    live_run.finish().unwrap();
    shell.run("verify log", 0);
}

#[test]
fn a_call_that_ends_while_a_command_reads_is_never_stuck() {
    let shell = Shell::new();
    let log = open_log(&shell);
    start_run(&log, "s0").finish().unwrap();
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for command in ["status log", "plan log --session s0", "verify log"].repeat(20) {
                shell.run(command, 0);
            }
        });
        for index in (0..).take_while(|_| !operator.is_finished()) {
            let run = start_run(&log, &format!("s{}", index % 3));
            let call = run.tool_call("c1", "pay", 5).unwrap();
            let pay = |_: &_| {
                std::thread::sleep(Duration::from_millis(1));
                Ok("paid")
            };
            call.execute(Mode::NeverAutoRetry, pay).unwrap().unwrap();
            run.finish().unwrap();
        }
    });
}
