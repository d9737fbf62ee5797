//! Helpers that work on every back end.

use keelog::{Ack, Body, Error, Event, Json, Log, Mode, Options, Position, Reader, Refusal, Run};

/// Options that rotate the segment and write a checkpoint every few events.
pub fn small_segment_options() -> Options {
    Options::new().segment_bytes(8 << 10).checkpoint_bytes(3 << 10)
}

/// Appends one batch. Each of `events` is a list of JSON members for [`build_event_json`].
pub fn append_json(log: &Log, events: &[&str]) -> keelog::Result<Vec<Ack>> {
    let lines: Vec<_> = events.iter().map(|it| build_event_json(it)).collect();
    log.append(lines.iter().map(|line| Event::parse(line).unwrap()).collect::<Vec<_>>())
}

/// Returns a JSON event with `members`. The session defaults to `s`, and the run to `r1`.
pub fn build_event_json(members: &str) -> String {
    let session = if members.contains("\"session\"") { "" } else { r#""session":"s","# };
    let run =
        if members.replace("{\"run\"", "").contains("\"run\"") { "" } else { r#""run":"r1","# };
    format!("{{{session}{run}{members}}}")
}

pub fn expect_refusal<T: std::fmt::Debug>(result: keelog::Result<T>) -> Refusal {
    match result {
        Err(Error::Refused { refusal, .. }) => refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// Starts a run in `session`, and appends the user message "question of {session}".
pub fn start_run(log: &Log, session: &str) -> Run {
    let run = log.session(session).unwrap().start_run().unwrap();
    run.user_message(format!("question of {session}")).unwrap();
    run
}

/// Appends a completed run of seven events: start, user message, call, dispatch, response, reply
/// and end.
pub fn append_turn(log: &Log, session: &str, text: &str) {
    let run = log.session(session).unwrap().start_run().unwrap();
    run.user_message(format!("q {text}")).unwrap();
    run.dispatch("c", "tool", text, Mode::default()).unwrap().respond(format!("r {text}")).unwrap();
    run.reply(format!("a {text}")).unwrap();
    run.finish().unwrap();
}

/// Returns the text of each event in the history of `session`, or "call" for a tool call.
pub fn get_history_texts(log: &Log, session: &str) -> Vec<String> {
    let text = |event: &Event| {
        event.body.content().and_then(Json::as_str).unwrap_or("call".into()).into_owned()
    };
    log.history(session).unwrap().iter().map(text).collect()
}

pub fn export_events(reader: &Reader) -> Vec<(Position, String)> {
    let events = reader.all_events(Position::START).unwrap().into_iter().map(Result::unwrap);
    events.map(|(position, event)| (position, event.to_string())).collect()
}

pub fn read_events(reader: &Reader, session: &str) -> Vec<Event<'static>> {
    reader.events(session, 1).unwrap().to_vec().unwrap()
}

pub fn read_bodies(log: &Log, session: &str) -> Vec<Body<'static>> {
    read_events(&log.reader(), session).into_iter().map(|event| event.body).collect()
}

/// Abandons a new run in `session`, then resumes and finishes it.
pub fn crash_and_resume(log: &Log, session: &str) {
    drop(start_run(log, session));
    log.recover(&log.plan(session).unwrap().into(), ())
        .unwrap()
        .resume()
        .unwrap()
        .0
        .finish()
        .unwrap();
}

/// Appends runs `r1` to `r13` to session `s`. Each continues the previous one; two have an edit.
pub fn append_continued_runs(log: &Log) {
    drop(start_run(log, "s"));
    for round in 0..12 {
        let recovering = log.recover(&log.plan("s").unwrap().into(), ()).unwrap();
        let (run, _) = recovering.resume().unwrap();
        let seq = run.user_message(round).unwrap();
        match round {
            3 => _ = run.session().replace(2, "another question").unwrap(),
            5 => _ = run.session().rewind(seq - 1).unwrap(),
            _ => run.dispatch("c", "t", round, Mode::default()).unwrap().respond(2).unwrap(),
        }
    }
}

/// Appends a user message of `len` bytes to run `r` of `session`, and returns its `seq`.
pub fn append_message(log: &Log, session: &str, len: usize) -> keelog::Result<u64> {
    let content = Json::string(&"x".repeat(len));
    Ok(log.append([Event::new(session, "r", Body::UserMessage { content })])?[0].seq)
}

/// Returns a user message of `bytes` bytes for run `r` of `session`.
pub fn build_message(session: &str, bytes: usize) -> Event<'static> {
    let content = Json::string(&"x".repeat(bytes));
    Event::new(session.to_owned(), "r", Body::UserMessage { content })
}
