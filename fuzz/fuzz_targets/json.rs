//! JSON lines and canonical JSON, with serde_json as the second opinion.

#![no_main]

use keelog::testkit::SimDisk;
use keelog::{Event, Json, Position};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let is_json = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    match Json::parse(text) {
        Ok(json) => check_value(text, &json),
        Err(_) => assert!(!is_json || text.matches(['[', '{']).count() > keelog::MAX_DEPTH),
    }
    if let Ok(events) = Event::parse_batch(text) {
        assert!(is_json);
        check_events(events);
    }
});

fn check_value(text: &str, json: &Json) {
    assert_eq!(json.text(), without_white_space(text));
    let canonical = json.canonical();
    assert_eq!(Json::parse(&canonical).unwrap().canonical(), canonical);
    if let Ok(value) = serde_json::from_str::<Value>(text) {
        assert!(is_same(&value, &serde_json::from_str(&canonical).unwrap()), "{canonical}");
    }
}

fn without_white_space(text: &str) -> String {
    let (mut in_string, mut is_escaped) = (false, false);
    let keep = |letter: &char| {
        in_string ^= *letter == '"' && !is_escaped;
        is_escaped = *letter == '\\' && !is_escaped;
        in_string || !letter.is_ascii_whitespace()
    };
    text.chars().filter(keep).collect()
}

/// Equal, except in how numbers are spelled.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_same(a, b))
        }
        _ => a == b,
    }
}

/// Events come back the same from their printed form, and from a log.
fn check_events(mut events: Vec<Event>) {
    for event in &events {
        assert_eq!(Event::parse(&event.to_string()).unwrap(), *event);
    }
    let disk = SimDisk::new(0);
    let (log, _) = disk.options().open(sim::LOG).unwrap();
    if log.import(&mut events).is_ok() {
        assert_eq!(log.reader().all_events(Position::START).unwrap().to_vec().unwrap(), events);
    }
    sim::check::drop_without_close(&disk, log);
}
