//! Every command, with a URL as its log.
#![cfg(feature = "cli")]

use std::process::Command;

use keelog::Mode;

use crate::server::{Server, run};
use crate::support::{append_turn, start_run};

#[test]
fn every_command_takes_a_url_and_shows_no_password() {
    let Some(server) = Server::start() else { return };
    let (url, log) = (server.get_url().replace("agent@", "agent:s3cret@"), server.open());
    append_turn(&log, "chat", "text");
    let _running = start_run(&log, "stuck").dispatch("c", "pay", (), Mode::default()).unwrap();
    server.expire_workers();
    let directory = server.directory.path();
    std::fs::write(
        directory.join("input"),
        r#"{"session":"fed","run":"r","type":"run_ended","status":"completed"}"#,
    )
    .unwrap();
    std::fs::write(directory.join("chat.json"), r#"[{"role":"user","content":"Hi"}]"#).unwrap();

    for (arguments, status, expected) in [
        ("status LOG", 3, "keelog settle 'postgres://agent@127.0.0.1"),
        ("plan LOG --session stuck", 3, "indeterminate"),
        ("settle LOG --session stuck --call c --error declined", 1, "may still be running"),
        ("settle LOG --session stuck --call c --error declined --force", 0, "is settled"),
        ("resume LOG --session stuck", 0, "continues in run r2"),
        ("append LOG", 0, "fed"),
        ("import LOG chat.json --from openai-chat --session imported", 0, "imported"),
        ("sessions LOG", 0, "imported"),
        ("show LOG --session chat", 0, "q text"),
        ("tail LOG -n 100", 0, "q text"),
        ("tail LOG -n 2", 0, "imported"),
        ("export LOG --session chat", 0, "q text"),
        ("replace LOG --session chat --seq 2 --content 1", 0, "is replaced"),
        ("fork LOG --session chat --as fork", 0, "fork"),
        ("rewind LOG --session fork --to 2", 0, "is rewound"),
        ("summarize LOG --session chat --through 7 --content 1", 0, "is summarized"),
        ("delete LOG --session fed --yes", 0, "deleted 1 session"),
        ("vacuum LOG", 0, "removed"),
        ("verify LOG", 0, "of 4 sessions"),
        ("backup LOG copy", 0, "copied"),
        ("backup copy LOG&schema=copy", 0, "schema=copy"),
        ("repair LOG --into repaired", 1, "restore a backup"),
        ("doctor LOG", 1, "agent@127.0.0.1"),
        ("status LOG LOG", 2, "unexpected argument"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_keelog"));
        command.args(arguments.replace("LOG", &url).split(' ')).current_dir(directory);
        let output =
            command.stdin(std::fs::File::open(directory.join("input")).unwrap()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains(expected) && !text.contains("s3cret"), "{arguments}: {text}");
        assert_eq!(output.status.code(), Some(status), "{arguments}: {text}");
    }
}

#[test]
fn the_pg_variables_supply_what_the_url_lacks() {
    let Some(server) = Server::start() else { return };
    append_turn(&server.open(), "chat", "text");
    let mut command = Command::new(env!("CARGO_BIN_EXE_keelog"));
    command.args(["sessions", &format!("postgres://127.0.0.1:{}?sslmode=disable", server.port)]);
    command.envs([("PGUSER", "agent"), ("PGDATABASE", "agent"), ("PGSSLMODE", "require")]);
    assert!(run(&mut command).contains("chat"));
}
