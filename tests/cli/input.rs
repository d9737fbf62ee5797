use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::{BLOCKED, Shell};

#[test]
fn append_acknowledges_each_line_before_the_next_comes() {
    let shell = Shell::new();
    let mut child = shell.command("append log").spawn().unwrap();
    let (mut stdin, mut acks) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut next = || serde_json::from_str::<Value>(&acks.next().unwrap().unwrap()).unwrap();
    for (line, seq) in BLOCKED.lines().zip(1..) {
        writeln!(stdin, "{line}").unwrap();
        assert_eq!(next(), json!({"session": "it's", "seq": seq}));
    }
    assert_eq!(next()["operation_id"].as_str().unwrap().len(), 36);

    assert_eq!(
        shell.run("status log --json", 0).json()[0]["writer"],
        true,
        "the call is in flight"
    );
    shell.run("verify log", 0);
    assert!(
        shell
            .run(r#"settle log --session "it's" --call=-c --unknown"#, 1)
            .stderr
            .contains(&child.id().to_string())
    );

    // A whole document, and then half of the next.
    let pretty =
        "{\n \"session\": \"b\", \"run\": \"r\", \"id\": \"1\",\n \"type\": \"log_gap\"\n}\n";
    writeln!(stdin, "{pretty}{pretty}{{").unwrap();
    assert_eq!(
        [next(), next()],
        [json!({"session": "b", "seq": 1}), json!({"session": "b", "seq": 1, "duplicate": true})]
    );
    child.kill().unwrap();
    child.wait().unwrap();
    shell.run("status log", 3);
}

#[test]
fn a_bad_line_is_named_and_what_came_before_it_stays() {
    let good = r#"{"session":"s","run":"r","type":"thinking","content":1}"#;
    for (bad, cause) in [
        (&b"{\"session\":"[..], "bad JSON"),
        (b"hello", "bad JSON"),
        (b"42", "JSON object"),
        (b"{\"session\":\"\xff\"}", "UTF-8"),
        (br#"{"session":"s","run":"r","type":"thinking","content":1,"\u001b[2J":1}"#, "unknown key"),
        (br#"[{"session":"s","run":"r","type":"log_gap"},{"session":"s","run":"r","type":"tool_retried","operation_id":"x"}]"#, "event 2"),
    ] {
        let shell = Shell::new();
        let ran = shell.pipe("append log", [good.as_bytes(), b"\n\n", bad, b"\n", good.as_bytes(), b"\n", good.as_bytes()].concat());
        assert!(ran.stderr.contains("line 3") && ran.stderr.contains(cause) && !ran.stderr.contains('\x1b'), "{}", ran.stderr);
        assert_eq!((ran.status, ran.json().len()), (1, 1));
        assert_eq!(shell.pipe("append log", good).json()[0]["seq"], 2);
    }
}

#[test]
fn a_file_plans_the_same_however_it_was_saved() {
    let (shell, clean) = (Shell::new(), include_str!("../conformance/keelog-events.jsonl"));
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let expected = shell.pipe("plan - --json", clean);
    assert_eq!((expected.status, expected.json().len()), (3, 25));
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
        clean.replace('\n', "\n \n\n").trim_end().into(),
        clean
            .replace("{\"session\"", "{\n  \"session\"")
            .replace(",\"run\":\"", ",\n  \"run\": \"")
            .into(),
        format!("[\n{}\n]", clean.trim_end().replace('\n', ",\n")).into(),
        utf16(&format!("\u{feff}{clean}")),
    ] {
        assert_eq!(shell.pipe("plan - --json", saved).stdout, expected.stdout);
    }
}
