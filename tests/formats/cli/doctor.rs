//! `doctor`.

use super::shell::{CHAT, CUT_OFF, Shell, pretty};

#[test]
fn it_reports_the_path_and_its_copy_is_valid() {
    let shell = Shell::new();
    shell.write("in.jsonl", &format!("{CHAT}\n\n{CUT_OFF}\n"));
    let found = shell.run("doctor in.jsonl", 3).out;
    assert!(
        found.starts_with("line 3, messages[1].tool_calls[0]: call \"a\" to \"pay\" has no result"),
        "{found}"
    );
    assert_eq!(shell.run("doctor in.jsonl --json", 3).json_lines()[0]["kind"], "missing_result");

    shell.run("doctor in.jsonl --fix out.jsonl", 0);
    let copy = shell.read("out.jsonl");
    assert!(
        copy.starts_with(CHAT) && copy.contains("outcome unknown") && copy.lines().count() == 2
    );
    assert!(shell.run("doctor out.jsonl", 0).out.starts_with("0 problems in 2"));
    assert_eq!(shell.run("doctor in.jsonl --fix -", 0).out, copy);
}

#[test]
fn the_copy_has_the_layout_of_the_original() {
    let shell = Shell::new();
    let copy = shell.feed(&pretty(CUT_OFF), "doctor - --fix -", 0).out;
    let is_added = |line: &&str| {
        !pretty(CUT_OFF).lines().any(|it| it.trim_end_matches(',') == line.trim_end_matches(','))
    };
    assert_eq!(copy.lines().filter(is_added).count(), 3, "{copy}");

    let messages = serde_json::from_str::<serde_json::Value>(CUT_OFF).unwrap()["messages"].take();
    let ran = shell.feed(&format!("{}\n\n{}\n", messages[0], messages[1]), "doctor - --fix -", 0);
    assert_eq!(ran.json_lines()[2]["role"], "tool");
    assert!(ran.err.starts_with("line 3, [1]"), "{}", ran.err);
}

#[test]
fn it_loses_nothing_that_it_cannot_read() {
    let shell = Shell::new();
    let text = format!("{CHAT}\n{}\n", &CHAT[..16]);
    shell.write("in.jsonl", &text);
    assert!(shell.run("doctor in.jsonl --fix out.jsonl", 1).err.contains("line 2"));
    assert_eq!(shell.read("out.jsonl"), text);
    assert!(shell.run("doctor in.jsonl --fix ./in.jsonl", 1).err.contains("overwrite"));
}

#[test]
fn a_torn_last_line_is_removed_and_the_rest_is_repaired() {
    let shell = Shell::new();
    let messages = serde_json::from_str::<serde_json::Value>(CUT_OFF).unwrap()["messages"].take();
    let whole = format!("{}\n{}\n", messages[0], messages[1]);
    for torn in [&b"{\"role\":\"tool\",\"content\":\"\xf0\x9f"[..], b"{\"role\":", b"{\"ro\0\0"] {
        std::fs::write(shell.0.path().join("in"), [whole.as_bytes(), torn].concat()).unwrap();
        let found = shell.run("doctor in --json", 3).json_lines();
        assert_eq!([&found[0]["kind"], &found[1]["kind"]], ["missing_result", "torn_line"]);
        assert!(shell.run("doctor in --fix out", 0).out.contains("line 3: the last line is cut"));
        assert!(shell.run("doctor out", 0).out.starts_with("0 problems"));
        assert!(shell.run("import log in", 1).err.contains("doctor --fix"));
    }
    shell.feed(&format!("{whole}{{\"role\":\"\n{whole}"), "doctor -", 1);
}

#[test]
fn wrapped_messages_are_not_understood() {
    let shell = Shell::new();
    for line in [
        r#"{"type":"assistant","message":{"role":"assistant","content":"Hi"}}"#,
        r#"{"type":"entry","payload":{"type":"function_call","call_id":"a"}}"#,
    ] {
        for command in ["doctor", "import log"] {
            let args = format!("{command} - --from openai-responses");
            assert!(
                shell.feed(&format!("{line}\n{line}"), &args, 1).err.contains("not understood")
            );
        }
    }
}

#[test]
fn a_conversation_in_an_array_is_named_by_number() {
    let (shell, array) = (Shell::new(), pretty(&format!("[{CHAT},{CUT_OFF}]")));
    let first_line = 2 + pretty(CHAT).lines().count();
    let report = shell.feed(&array, "doctor -", 3).out;
    assert!(
        report.starts_with(&format!("line {first_line}, conversation 2, messages[1]")),
        "{report}"
    );
    assert_eq!(shell.feed(&array, "doctor - --json", 3).json_lines()[0]["conversation"], 2);
}

#[test]
fn nothing_is_written_into_a_log() {
    let shell = Shell::new();
    shell.write("in", CHAT);
    shell.run("import log in", 0);
    let (path, segment) = (|name| shell.0.path().join(name), "log/0000000001.seg");
    std::fs::hard_link(path(segment), path("hard")).unwrap();
    let mut outs = vec![segment, "log/lock", "log/../log/0000000002.seg", "hard"];
    #[cfg(unix)]
    std::os::unix::fs::symlink("log/new", path("soft")).map(|()| outs.push("soft")).unwrap();
    for out in outs {
        for command in ["show log --html", "doctor in --fix"] {
            assert!(shell.run(&format!("{command} {out}"), 1).err.contains("is in a log"));
        }
    }
    shell.run("verify log", 0);
}

#[test]
fn a_session_file_is_detected_repaired_and_imported() {
    for name in ["claude-code", "codex"] {
        let shell = Shell::new();
        let text =
            std::fs::read_to_string(crate::support::data_dir().join(format!("{name}.jsonl")))
                .unwrap();
        shell.write("whole", &text);
        assert_eq!(shell.run("import log whole --json", 0).json_lines()[0]["format"], name);
        assert_eq!(shell.run("doctor whole --fix -", 0).out, text);
        assert!(shell.run("doctor whole --from gemini", 1).err.contains("omit --from"));

        // The file ends within the record of a result.
        shell.write("cut", &text[..text.rfind("refunded").unwrap()]);
        let found = shell.run("doctor cut --json", 3).json_lines();
        assert_eq!([&found[0]["kind"], &found[1]["kind"]], ["missing_result", "torn_line"]);
        shell.run("doctor cut --fix out", 0);
        assert!(shell.run("doctor out", 0).out.starts_with(&format!("0 problems in 1 {name}")));
        assert_eq!(
            shell.run("import log out --json", 0).json_lines()[0]["blocked"],
            serde_json::json!([])
        );
    }
}

#[test]
fn an_error_recommends_only_an_option_that_helps() {
    let shell = Shell::new();
    let ui_message = r#"{"id":"1","role":"user","parts":[{"type":"text","text":"Hi"}]}"#;
    let bad_json = pretty(CUT_OFF).replacen("\"user\"", "NaN", 1);
    for (input, expected) in [
        (&*format!("[{ui_message}]"), "UIMessage"),
        (&format!("{ui_message}\n{ui_message}"), "UIMessage"),
        (&bad_json, "bad JSON"),
        (r#"{"type":"entry","text":"Hi"}"#, "not a supported format"),
    ] {
        for command in ["doctor -", "import log -"] {
            let error = shell.feed(input, command, 1).err;
            assert!(error.contains(expected) && !error.contains("--from"), "{error}");
        }
    }
    let plain = r#"{"messages":[{"role":"user","content":"Hi"}]}"#;
    let error = shell.feed(plain, "doctor -", 1).err;
    assert!(error.trim_end().ends_with("one of openai-chat, anthropic, ai-sdk"), "{error}");
}

#[test]
fn an_endless_line_on_a_pipe_is_refused_at_the_limit() {
    use std::io::Write;

    let shell = Shell::new();
    let mut child = shell.command("doctor -").stdin(std::process::Stdio::piped()).spawn().unwrap();
    let (mut pipe, chunk) = (child.stdin.take().unwrap(), vec![b'x'; 1 << 20]);
    let written_mib = (0..300).take_while(|_| pipe.write_all(&chunk).is_ok()).count();
    drop(pipe);
    let error = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(written_mib < 260 && error.contains("limit of 256 MiB"), "{written_mib}: {error}");
}
