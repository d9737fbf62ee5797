//! What an operator relies on: suggested commands, exit statuses, and a follower that runs for long.
#![cfg(target_os = "linux")]

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::json;

use crate::Shell;

fn format_session(name: &str) -> String {
    json!([
        {"session": name, "run": "r1", "type": "user_message", "content": "Hi"},
        {"session": name, "run": "r1", "type": "run_ended", "status": "completed"},
    ])
    .to_string()
        + "\n"
}

#[test]
fn suggested_commands_run_as_they_are_displayed() {
    let names = ["\u{2068}Ann\u{2069}", "-\u{202e}%s\\n'\"$(x)", "a b!*", "é"];
    let paths = [&b"\xFF log"[..], b"two\nlines\n", b"\x1B[1m", b"log"];
    for (name, path) in names.into_iter().zip(paths.map(OsStr::from_bytes)) {
        let event = |kind: &str| json!({"session": name, "run": "r1", "type": kind, "call_id": name, "tool": "pay"});
        let (mut call, dispatch) = (event("tool_call"), event("tool_dispatch"));
        call["args"] = json!(1);
        let started =
            json!({"session": name, "run": "r1", "type": "run_started", "protocol": "dispatch_v1"});
        let message =
            json!({"session": name, "run": "r1", "type": "user_message", "content": "Hi"});
        let shell = Shell::with_log(&json!([started, message, call, dispatch]).to_string());
        std::fs::rename(shell.0.path().join("log"), shell.0.path().join(path)).unwrap();
        for expected in ["keelog settle ", "keelog resume "] {
            let status = shell.command("status").arg(path).output().unwrap().stdout;
            let status = String::from_utf8(status).unwrap();
            let command = status.lines().map(str::trim).find(|it| it.starts_with(expected));
            let script = command.unwrap().replacen("keelog", "\"$0\"", 1);
            let mut sh = Command::new("sh");
            sh.args(["-c", &script, env!("CARGO_BIN_EXE_keelog")]).current_dir(shell.0.path());
            assert!(sh.output().unwrap().status.success(), "{script}");
        }
    }
}

#[test]
fn repair_exits_4_if_the_new_log_has_a_gap() {
    let shell = Shell::with_log(&format_session("s"));
    shell.run("repair log --into whole", 0);
    let path = shell.0.path().join("log/0000000001.seg");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[4096..4200].fill(1);
    std::fs::write(path, bytes).unwrap();
    assert_eq!(shell.run("repair log --into salvaged --json", 4).json()[0]["has_gap"], true);
}

#[test]
fn a_follower_keeps_its_heap_bounded_and_reports_a_new_session_and_a_new_log() {
    let shell = Shell::with_log(&format_session("watched"));
    let mut follower = shell.command("tail log -f --session watched --json").spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut expect_session = || {
        for seq in [1, 2] {
            assert!(lines.next().unwrap().unwrap().contains(&format!("\"seq\":{seq}")));
        }
    };
    expect_session();
    for round in 0..8 {
        let sessions = (0..25_000).map(|index| format_session(&format!("{round}-{index}")));
        assert_eq!(shell.pipe("append log", String::from_iter(sessions)).status, 0);
        shell.run("delete log --session watched --yes", 0);
        assert_eq!(shell.pipe("append log", format_session("watched")).status, 0);
        expect_session();
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", follower.id())).unwrap();
    let heap = status.lines().find_map(|it| it.strip_circumfix("RssAnon:", "kB")).unwrap();
    assert!(heap.trim().parse::<u32>().unwrap() < 40 << 10, "{heap} KiB");

    std::fs::rename(shell.0.path().join("log"), shell.0.path().join("old")).unwrap();
    assert_eq!(shell.pipe("append log", format_session("watched")).status, 0);
    let output = follower.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.matches("new session").count()), (Some(1), 8));
    assert!(stderr.contains("was replaced"), "{stderr}");
}

#[test]
fn a_segment_that_is_truncated_behind_a_slow_pipe_is_an_error() {
    let line = format!(
        r#"{{"session":"s","run":"r","type":"user_message","content":"{}"}}"#,
        "x".repeat(99)
    );
    for arguments in ["export log", "export log --session s", "tail log -n 99999 --json"] {
        let shell = Shell::with_log(&format!("{line}\n").repeat(40_000));
        let mut child = shell.command(arguments).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        for entry in std::fs::read_dir(shell.0.path().join("log")).unwrap() {
            let file = std::fs::File::options().write(true).open(entry.unwrap().path()).unwrap();
            file.set_len(8192).unwrap();
        }
        let status = child.wait_with_output().unwrap().status;
        assert!(matches!(status.code(), Some(1 | 4)), "{arguments}: {status}");
    }
}

#[test]
fn deleting_an_open_call_needs_force_and_deleting_keys_needs_their_option() {
    let shell = Shell::with_log(crate::BLOCKED);
    assert!(
        shell
            .run(r#"delete log --session "it's" --yes --json"#, 1)
            .stderr
            .contains("delete_needs_force")
    );
    shell.run(r#"delete log --session "it's" --yes --force"#, 0);

    let tool = keelog::Tool::new(keelog::Mode::NeverAutoRetry, |_| {
        Err::<(), _>(keelog::ToolError::unknown("reset"))
    });
    let tools = keelog::Tools::new().with("pay", tool.with_key(|order: u32| order.to_string()));
    tools
        .call_keyed(&keelog::Log::open(shell.0.path().join("log")).unwrap().0, "pay", 17)
        .unwrap_err();
    let status = shell.run("status log", 3).stdout;
    assert!(status.contains("reset") && status.contains("keelog.key:pay:17"), "{status}");
    shell.run("settle log --session keelog.key:pay:17 --call call --result 1", 0);
    shell.run("status log", 0);
    assert_eq!(
        ["sessions log --json", "sessions log --keys --json"]
            .map(|it| shell.run(it, 0).json().len()),
        [0, 1]
    );
    let delete = |option| {
        shell.run(&format!("delete log --ended-before 2999-01-01 --yes --json {option}"), 0).json()
    };
    assert_eq!(delete("")[0]["deleted"], serde_json::json!([]));
    assert_eq!(delete("--keys")[0]["deleted"], serde_json::json!(["keelog.key:pay:17"]));
}
