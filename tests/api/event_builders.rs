//! Event sequences for the tests of the resolver's rules, as lists of JSON members.

use keelog::{Event, Plan};

use crate::support::build_event_json;

pub const START: &str = r#""type":"run_started","protocol":"dispatch_v1""#;
pub const USER: &str = r#""type":"user_message","content":"q""#;
pub const COMPLETED: &str = r#""type":"run_ended","status":"completed""#;
pub const GAP: &str = r#""type":"log_gap""#;

pub fn build_call(id: &str) -> String {
    format!(r#""type":"tool_call","call_id":"{id}","tool":"t","args":1"#)
}

pub fn build_dispatch(id: &str) -> String {
    let digest = keelog::Digest::of_call("t", &keelog::Json::parse("1").unwrap());
    let fields = format!(r#""operation_id":"op-{id}","args_digest":"{digest}","mode":"reconcile""#);
    format!(r#""type":"tool_dispatch","call_id":"{id}","tool":"t",{fields}"#)
}

pub fn build_response(id: &str, extra_members: &str) -> String {
    format!(r#""type":"tool_response","call_id":"{id}","tool":"t","result":2{extra_members}"#)
}

pub fn parse_events(events: &[&str]) -> Vec<Event<'static>> {
    events.iter().map(|it| Event::parse(&build_event_json(it)).unwrap().into_owned()).collect()
}

pub fn plan_events(events: &[&str]) -> Plan {
    keelog::plan(&parse_events(events))
}
