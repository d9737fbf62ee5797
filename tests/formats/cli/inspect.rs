//! `sessions`, `show` and `tail`.

use std::io::{BufRead, BufReader};

use keelog::{Log, Mode};

use super::shell::{CHAT, CUT_OFF, Shell, event, said};

/// A run that was cut off in a call, settled and resumed, and cut off again while it talked.
fn crashed_twice() -> Shell {
    let shell = Shell::new();
    let (log, _) = Log::open(shell.0.path().join("log")).unwrap();
    let run = log.session("s").unwrap().start_run().unwrap();
    run.user_message("Pay").unwrap();
    drop((run.dispatch("c1", "pay", 5, Mode::NeverAutoRetry).unwrap(), run));
    let recovering = log.recover(&log.plan("s").unwrap().into(), ()).unwrap();
    recovering.open_call("c1").unwrap().settle("paid", "the bank says so").unwrap();
    let (run, _) = recovering.resume().unwrap();
    run.user_message("Thanks").unwrap();
    drop(run.tool_call("c2", "mail", ()).unwrap());
    shell
}

#[test]
fn sessions_are_listed_by_state() {
    let shell = crashed_twice();
    shell.feed(&format!("{CHAT}\n{CUT_OFF}"), "import log -", 0);
    let table = shell.run("sessions log", 0).out;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..4], ["s", "interrupted", "2", "9"]);
    assert_eq!(shell.sessions("log --state ended,blocked"), ["stdin-1", "stdin-2"]);
    let log = Log::open(shell.0.path().join("log")).unwrap().0;
    assert_eq!(shell.sessions("log --state interrupted"), ["s"]);
    let _lease = log.session("s").unwrap();
    assert_eq!(shell.sessions("log --state open"), ["s"]);
}

#[test]
fn the_timeline_marks_states_crashes_the_anchor_and_the_trimmed_part() {
    let shell = crashed_twice();
    let shown = shell.run("show log --session s", 0).out;
    let mut rest = &*shown;
    for part in [
        "[completed] c1 pay(5)",
        "cut off",
        "the bank says so",
        "r2 continues r1",
        "Thanks",
        "anchor",
        "[definitely_not_dispatched] [trimmed] c2",
        "cut off",
        "keelog resume",
    ] {
        rest =
            rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in its place: {shown}")).1;
    }
    shell.run("show log --html page.html", 0);
    let page = shell.read("page.html");
    let count = |class| page.matches(&format!("class=\"{class}")).count();
    assert_eq!(
        [
            count("bar settled"),
            count("bar definitely"),
            count("line crash"),
            count("line continuation")
        ],
        [1, 1, 2, 1]
    );
}

#[test]
fn stored_text_stays_text() {
    let shell = Shell::new();
    let nasty = r#"\u001b[2J\u009b\r\u202e</pre><script>x</script>\"><img src=x>"#;
    let (name, tool) = ("</title><script>", r#"\"><img src=x>"#);
    let call = event(
        name,
        &format!(r#""type":"tool_call","call_id":"<img>","tool":"{tool}","args":"{nasty}""#),
    );
    shell.feed(&(said(name, nasty) + &call), "append log", 0);
    for (args, code) in [("show log", 3), ("tail log", 0)] {
        let out = shell.run(args, code).out;
        assert!(
            out.contains("[2J") && !out.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']),
            "{out:?}"
        );
    }
    shell.run("show log --html page.html", 3);
    let page = shell.read("page.html");
    assert!(page.contains("&lt;script") && !page.contains("<script") && !page.contains("<img"));
}

#[test]
fn tail_prints_the_latest_and_then_each_new_event_once() {
    let shell = Shell::new();
    shell.feed(&[said("a", "1"), said("a", "2"), said("b", "3")].concat(), "append log", 0);
    let latest = shell.run("tail log -n 2 --json", 0).json_lines();
    assert_eq!(latest.iter().map(|it| &it["content"]).collect::<Vec<_>>(), ["2", "3"]);

    let mut child = shell.command("tail log -n 1 --follow --session a --json").spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut seen = vec![lines.next().unwrap().unwrap()];
    for text in ["4", "5"] {
        shell.feed(&(said("b", "other") + &said("a", text)), "append log", 0);
        seen.push(lines.next().unwrap().unwrap());
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let content =
        |line: &String| serde_json::from_str::<serde_json::Value>(line).unwrap()["content"].take();
    assert_eq!(seen.iter().map(content).collect::<Vec<_>>(), ["2", "4", "5"]);
}
