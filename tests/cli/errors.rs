use std::io::Write;

use serde_json::Value;

use crate::{BLOCKED, Shell};

/// The code and the message of the only line of `stderr`.
#[track_caller]
fn parse_error(stderr: &str) -> (String, String) {
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    let line: Value = serde_json::from_str(stderr).unwrap();
    ["code", "message"].map(|key| line["error"][key].as_str().unwrap().to_owned()).into()
}

#[test]
fn json_failures_print_a_code_and_the_same_message_on_stderr() {
    let shell = Shell::with_log(BLOCKED);
    for (command, status, expected_code) in [
        ("status missing", 1, "not_a_log"),
        ("plan missing.jsonl", 1, "io"),
        ("plan log --session missing", 1, "no_such_session"),
        (r#"resume log --session "it's""#, 3, "blocked"),
        (r#"delete log --session "it's""#, 1, "confirmation_required"),
        ("show log --html log/page.html", 1, "unsafe_destination"),
        ("doctor -", 1, "invalid_transcript"),
    ] {
        let failed = shell.run(&format!("{command} --json"), status);
        let (code, message) = parse_error(&failed.stderr);
        assert_eq!((&*code, &*failed.stdout), (expected_code, ""), "{command}");
        assert_eq!(shell.run(command, status).stderr, format!("error: {message}\n"));
    }
}

#[test]
fn usage_errors_are_json_but_help_is_not() {
    let shell = Shell::new();
    assert_eq!(parse_error(&shell.run("status --json", 2).stderr).0, "usage");
    assert!(shell.run("status -- --json extra", 2).stderr.starts_with("error: "));
    assert!(shell.run("status --json --help", 0).stdout.contains("Usage:"));
}

#[test]
fn bad_input_has_the_code_of_its_cause() {
    let shell = Shell::new();
    let event = r#"{"session":"s","run":"r","type":"user_message","content":1,"seq":7}"#;
    for (command, input, expected_code) in [
        ("append log", event.as_bytes(), "wrong_seq"),
        ("plan -", event.as_bytes(), "wrong_seq"),
        ("append log", b"{}", "missing_key"),
        ("append log", b"\"a\xff\"", "not_utf8"),
        ("import log - --from anthropic", b"{\"messages\":1}", "invalid_transcript"),
        ("doctor - --from anthropic", b"{\"messages\":x}", "invalid_json"),
    ] {
        let failed = shell.pipe(&format!("{command} --json"), input);
        assert_eq!((&*parse_error(&failed.stderr).0, failed.status), (expected_code, 1));
        assert!(!failed.stdout.contains("error"), "{}", failed.stdout);
    }
}

#[test]
fn a_message_with_control_characters_is_valid_json() {
    let failed = Shell::new().run("--json 'a\u{202e}\u{9b}'", 2);
    assert!(failed.stderr.is_ascii());
    assert!(parse_error(&failed.stderr).1.contains('\u{202e}'));
}

#[test]
fn a_failed_acknowledgement_has_a_code() {
    let shell = Shell::new();
    let mut child = shell.command("append log --json").spawn().unwrap();
    drop(child.stdout.take());
    // A process that another test is spawning can briefly hold the pipe open, so keep writing.
    let mut stdin = child.stdin.take().unwrap();
    let event = r#"{"session":"s","run":"r","type":"user_message","content":1}"#;
    while writeln!(stdin, "{event}").is_ok() {}
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(parse_error(str::from_utf8(&output.stderr).unwrap()).0, "io");
}
