use std::fs;

use serde_json::json;

use crate::{BLOCKED, Shell};

/// Runs the first command that `ran` printed.
fn follow_advice(shell: &Shell, printed: &str) {
    let advice = printed.lines().find_map(|line| line.trim().strip_prefix("keelog ")).unwrap();
    shell.run(advice, 0);
}

fn flip(shell: &Shell, text: &str) {
    let path = shell.0.path().join("log/0000000001.seg");
    let mut bytes = fs::read(&path).unwrap();
    let at = memchr::memmem::find(&bytes, text.as_bytes()).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn the_printed_commands_unblock_and_resume_a_session() {
    let shell = Shell::with_log(BLOCKED);
    let blocked = shell.run("status log", 3).stdout;
    assert!(blocked.contains(r#"call "-c" to pay({"cents":5}) is indeterminate"#));
    shell.run(r#"resume log --session "it's""#, 3);
    shell.run(r#"settle log --session "it's" --call other --unknown"#, 1);
    follow_advice(&shell, &blocked);
    assert!(
        shell
            .run(r#"settle log --session "it's" --call=-c --result 1"#, 1)
            .stderr
            .contains("completed")
    );

    let digest = shell.run("plan log --json", 0).json()[0]["digest"].clone();
    shell.run(r#"resume log --session "it's" --digest sha256:00"#, 1);
    let resumed = shell.run(&format!(r#"resume log --session "it's" --digest {digest} --json"#), 0);
    assert_eq!(resumed.json()[0]["run"], "r2");
    let boundary = shell.run("plan log --json", 0).json()[0]["boundary"]["digest"].clone();
    for status in [0, 1] {
        shell.run(&format!(r#"resume log --session "it's" --digest {boundary}"#), status);
    }
    shell.pipe(
        "append log",
        r#"{"session":"it's","run":"r3","type":"tool_call","call_id":"w","tool":"t","args":1}"#,
    );
    assert_eq!(
        shell.run(r#"resume log --session "it's" --json"#, 0).json()[0]["dropped"],
        json!(["w"])
    );
}

#[test]
fn damage_and_gaps_exit_4_until_they_are_dealt_with() {
    let shell = Shell::with_log(BLOCKED);
    flip(&shell, "sha256:");
    assert_eq!(shell.run("status log --json", 4).json()[0]["tail"], "damaged");
    assert_eq!(shell.run("status log --json", 4).json()[0]["code"], "damaged");
    for command in ["verify log", "plan log", "append log", "backup log copy"] {
        assert!(shell.run(command, 4).stderr.contains("0000000001.seg\" is damaged at offset"));
    }
    let repaired = shell.run("repair log --into new", 4).stdout;
    assert!(repaired.contains("may have lost its last events"));
    shell.run("status new", 4);
    follow_advice(&shell, &repaired);
    follow_advice(&shell, &shell.run("status new", 3).stdout);
    shell.run("verify new", 0);
}

#[test]
fn history_is_edited_and_a_session_removed() {
    let shell = Shell::with_log(&BLOCKED.replace("it's", "secret"));
    assert_eq!(
        shell.run("fork log --session secret --as f --json", 0).json()[0]["side_effects"][0]["tool"],
        "pay"
    );
    shell.run("rewind log --session secret --to 2", 1);
    shell.run("settle log --session secret --call=-c --result '\"paid\"'", 0);
    assert!(
        shell
            .run("summarize log --session secret --through 3 --content 1", 1)
            .stderr
            .contains("nearest legal seq is 2")
    );
    shell.run("replace log --session secret --seq 5 --content paid", 2);
    shell.run("replace log --session secret --seq 5 --content null", 0);
    assert!(shell.run("rewind log --session secret --to 2", 0).stdout.contains("not undone: pay"));
    shell.run("summarize log --session secret --through 7 --content 1", 0);
    assert_eq!(shell.run("plan log --session secret --json", 0).json()[0]["replay"], json!([8]));

    assert!(shell.run("delete log --session secret", 1).stderr.contains("--yes"));
    assert_eq!(
        shell.run("delete log --ended-before 2000-01-01 --yes --json", 0).json()[0]["deleted"],
        json!([])
    );
    assert_eq!(
        shell.run("delete log --ended-before 2999-01-01T00:00+02:00 --yes --json", 0).json()[0]["deleted"],
        json!(["f"])
    );
    shell.run("delete log --session secret --yes", 0);
    shell.run("vacuum log", 0);
    for file in fs::read_dir(shell.0.path().join("log")).unwrap() {
        let bytes =
            keelog::testkit::internals::expand_blocks(&fs::read(file.unwrap().path()).unwrap());
        assert_eq!(memchr::memmem::find(&bytes, b"secret"), None);
    }
}

#[test]
fn a_mistyped_path_never_becomes_a_log() {
    let shell = Shell::new();
    for command in [
        "status x",
        "plan x",
        "verify x",
        "vacuum x",
        "resume x --session s",
        "settle x --accept-gap",
        "repair x --into y",
        "backup x y",
    ] {
        shell.run(command, 1);
    }
    assert_eq!(fs::read_dir(shell.0.path()).unwrap().count(), 0);
    shell.run("settle x --session s --call c", 2);
}
