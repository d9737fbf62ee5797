//! Payload fidelity and size limits.

use keelog::{Body, Error, Event, EventError, Json, MAX_DEPTH, MAX_EVENT_BYTES};

use super::fixture::*;
use crate::support::*;

#[apply(all_backends)]
fn payloads_round_trip_byte_for_byte(create_fixture: FixtureFactory) {
    let payload = r#"{"z":1.0,"a":12345678901234567890123,"n":"\u0000 \ud83d \/","z":-0,"e":1E400,"s":"a  b"}"#;
    let spaced = payload.replace(",\"", " ,\r\n\t\"").replace("\":", "\" : ");
    let fixture = create_fixture();
    append_json(&fixture.open(), &[&format!(r#""type":"user_message","content":{spaced}"#)])
        .unwrap();
    assert_eq!(read_events(&fixture.open_reader(), "s")[0].body.content().unwrap().text(), payload);
}

#[apply(all_backends)]
fn a_value_may_log_while_it_is_serialized(create_fixture: FixtureFactory) {
    struct LoggingValue<'a>(&'a keelog::Run);
    impl serde::Serialize for LoggingValue<'_> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq((0..2).map(|_| self.0.user_message("inner").unwrap()))
        }
    }
    let fixture = create_fixture();
    let run = fixture.open().session("s").unwrap().start_run().unwrap();
    run.user_message("a longer one, which leaves its bytes behind").unwrap();
    run.user_message(LoggingValue(&run)).unwrap();
    let events = read_events(&fixture.open_reader(), "s");
    let contents: Vec<_> = events[2..].iter().map(|it| it.body.content().unwrap().text()).collect();
    assert_eq!(contents, [r#""inner""#, r#""inner""#, "[3,4]"]);
}

#[apply(all_backends)]
fn limits_are_exact_and_leave_the_log_usable(create_fixture: FixtureFactory) {
    let nested = |depth| {
        build_event_json(&format!(
            r#""type":"thinking","content":{}{}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        ))
    };
    assert!(Event::parse_batch(&format!("[{}]", nested(MAX_DEPTH))).is_ok());
    assert!(matches!(Event::parse(&nested(MAX_DEPTH + 1)), Err(EventError::TooDeep)));
    assert!(matches!(Event::parse(&nested(1_000_000)), Err(EventError::TooDeep)));

    let fixture = create_fixture();
    let log = fixture.open();
    let digits = "1".repeat(MAX_EVENT_BYTES);
    let event = |content| Event::new("s", "r", Body::Thinking { content });
    let message = log.append([event(Json::parse(&digits).unwrap())]).unwrap_err().to_string();
    assert!(message.contains("64 MiB"), "{message}");
    let large = Json::parse(&digits[1000..]).unwrap();
    assert!(
        log.append(vec![event(large.borrowed()); 5]).unwrap_err().to_string().contains("256 MiB")
    );
    assert_eq!(log.append([event(large.borrowed())]).unwrap()[0].seq, 1);
    drop(log);
    assert!(read_events(&fixture.open_reader(), "s")[0].body.content() == Some(&large));
}

#[apply(all_backends)]
fn a_batch_past_the_limit_is_refused(create_fixture: FixtureFactory) {
    let content = Json::string(&"x".repeat(60 << 20));
    let event = Event::new("s", "r", Body::UserMessage { content: content.borrowed() });
    let fixture = create_fixture();
    let refused = fixture.open().append(vec![event; 5]);
    assert!(matches!(refused, Err(Error::Event(EventError::BatchTooLarge))));
}
