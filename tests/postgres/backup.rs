//! Copies between a directory and PostgreSQL.

use std::path::Path;

use keelog::{CallStatus, Log, Reader};

use crate::server::Server;
use crate::support::*;

/// Returns the log's events in order, and each session's details and plan.
fn describe_log(location: impl AsRef<Path>) -> impl PartialEq + std::fmt::Debug {
    let reader = Reader::open(location).unwrap();
    let sessions = reader.sessions().unwrap().into_iter().map(|info| {
        (
            info.name.clone(),
            (reader.plan(&info.name).unwrap(), read_events(&reader, &info.name), info),
        )
    });
    let sessions = std::collections::BTreeMap::from_iter(sessions);
    let verified = reader.verify().unwrap();
    let events = Vec::from_iter(export_events(&reader).into_iter().map(|(_, event)| event));
    (events, sessions, verified.has_gap, verified.blocked)
}

#[test]
fn a_log_moves_to_postgres_and_back_with_its_forks_and_digests() {
    let Some(server) = Server::start() else { return };
    let directory = tempfile::tempdir().unwrap();
    let [first, last] = ["first", "last"].map(|name| directory.path().join(name));
    let log = Log::open(&first).unwrap().0;
    append_continued_runs(&log);
    append_turn(&log, "root", "inherited");
    log.fork("root", "deleted", None).unwrap();
    append_turn(&log, "deleted", "inherited from a deleted session");
    log.session("deleted").unwrap().summarize(14, "summary").unwrap();
    log.fork("deleted", "fork", None).unwrap();
    log.fork("deleted", "early fork", Some(7)).unwrap();
    append_turn(&log, "deleted", "not inherited");
    append_turn(&log, "reused", "first generation");
    ["deleted", "reused"].iter().for_each(|name| log.delete(name).unwrap());
    for index in 0..12 {
        append_turn(&log, ["reused", "fork", "root"][index % 3], &"x".repeat(50_000));
    }
    drop(log);

    let (url, second_url) = (server.get_url(), format!("{}&schema=second", server.get_url()));
    let copies: [(&Path, &Path); _] =
        [(&first, url.as_ref()), (url.as_ref(), second_url.as_ref()), (second_url.as_ref(), &last)];
    for (source, destination) in copies {
        let (reader, mut steps) = (Reader::open(source).unwrap(), Vec::new());
        let backup =
            reader.backup_with_progress(destination, |done, total| steps.push((done, total)));
        assert!(!backup.unwrap().has_gap && steps.len() > 2 && steps.is_sorted());
        assert!(describe_log(destination) == describe_log(&first), "{destination:?}");
        assert_eq!(reader.backup(destination).unwrap_err().code(), "already_exists");
    }
    for copy in [url.as_ref(), &*last] {
        let log = Log::open(copy).unwrap().0;
        assert_eq!(log.vacuum().unwrap().kept_for_forks, ["deleted"]);
        append_turn(&log, "fork", "goes on");
    }
    assert_eq!(
        server.run_sql("select count(*) from keelog.events where event like '%not inherited%'"),
        "0"
    );
}

#[test]
fn a_copy_of_an_open_log_has_a_gap_and_an_interrupted_copy_cannot_be_opened() {
    let Some(server) = Server::start() else { return };
    let (directory, log) = (tempfile::tempdir().unwrap(), server.open());
    let _call = start_run(&log, "s").tool_call("c", "pay", ()).unwrap();
    let (url, reader) = (format!("{}&schema=copy", server.get_url()), log.reader());
    let interrupt = || reader.backup_with_progress(&url, |_, _| panic!("an interruption"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(interrupt)).is_err());
    assert_eq!(Log::open(&url).unwrap_err().code(), "not_a_log");

    for destination in [url.into(), directory.path().join("copy")] {
        assert!(reader.backup(&destination).unwrap().has_gap);
        let (_, recovery) = Log::open(destination).unwrap();
        assert!(recovery.has_gap());
        assert_eq!(
            recovery.interrupted()[0].plan().unanswered[0].status,
            CallStatus::Indeterminate
        );
    }
}
