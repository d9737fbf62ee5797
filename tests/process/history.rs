//! Compares a log with the journal in which its workers recorded their acknowledgements, leases and
//! effects (P12, P13, P14, P16).

use std::collections::{HashMap, HashSet};

use keelog::{Body, Position, Reader};

/// Returns the location of each message by its token, and the subject of each tool's result.
fn read_history(reader: &Reader) -> (HashMap<String, String>, HashSet<String>) {
    let (mut messages, mut results) = (HashMap::new(), HashSet::new());
    for event in reader.all_events(Position::START).unwrap().to_vec().unwrap() {
        match &event.body {
            Body::UserMessage { content } => {
                let location = format!("{}:{}", event.session, event.seq);
                let earlier = messages.insert(content.as_str().unwrap().into_owned(), location);
                assert_eq!(earlier, None, "{event} is stored twice");
            }
            Body::ToolResponse { result, .. } => {
                let text = result.as_str().unwrap_or_default();
                if let Some(subject) = text.strip_prefix("done ") {
                    assert!(results.insert(subject.to_owned()), "{event} is stored twice");
                }
            }
            _ => {}
        }
    }
    (messages, results)
}

/// Returns the number of journal records of each kind. Each is a line `kind subject value`.
pub fn check_history(reader: &Reader, journal: &str) -> HashMap<String, u64> {
    let (messages, results) = read_history(reader);
    let (mut operation_ids, mut holders) = (HashMap::new(), HashMap::new());
    let (mut leases, mut resumed_runs) = (HashSet::new(), HashSet::new());
    let mut record_counts = HashMap::new();
    for record in journal.lines().map(str::trim_end) {
        let [kind, subject, value] = Vec::from_iter(record.split(' '))[..] else {
            panic!("malformed record {record:?}")
        };
        let is_valid = match kind {
            "ack" => messages.get(subject).is_some_and(|location| location == value),
            "result" => results.contains(subject),
            "effect" => operation_ids.insert(subject, value).is_none(),
            "attempt" => *operation_ids.entry(subject).or_insert(value) == value,
            // A lease that recurs after another's has overlapped it.
            "hold" => holders.insert(subject, value) == Some(value) || leases.insert(value),
            "resumed" => resumed_runs.insert((subject, value)),
            "unknown" => !results.contains(subject),
            _ => false,
        };
        assert!(is_valid, "the record {record:?} contradicts the log or an earlier record");
        *record_counts.entry(kind.to_owned()).or_default() += 1;
    }
    for subject in &results {
        assert!(operation_ids.contains_key(&**subject), "{subject} has a result and no effect");
    }
    for session in [reader.sessions(), reader.key_sessions()].into_iter().flat_map(Result::unwrap) {
        let plan = reader.plan(&session.name).unwrap();
        assert!(!plan.needs_fork(), "{plan}");
    }
    record_counts
}
