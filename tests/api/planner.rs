//! Edge cases of `keelog::plan`, which needs no log.

use keelog::BlockReason;

use crate::event_builders::*;

#[test]
fn a_history_with_an_illegal_transition_is_corrupt() {
    let reconciled = r#""type":"tool_reconciled","operation_id":"op-a","observation":"diverged""#;
    let parked = r#""type":"recovery_decided","operation_id":"op-a","disposition":"parked""#;
    let bare_dispatch = r#""type":"tool_dispatch","call_id":"a","tool":"t""#;
    for events in [
        &[START, &build_call("a"), bare_dispatch][..],
        &[START, &build_call("a"), &build_dispatch("a"), reconciled, reconciled, parked],
        &[START, &build_call("a"), &build_dispatch("a"), parked, reconciled],
        &[START, USER, r#""type":"rewound","to":9"#],
    ] {
        let plan = plan_events(events);
        assert!(plan.to_string().ends_with("fork the session"));
        assert_eq!(plan.outcome.unwrap_err().reason, BlockReason::ToolRecoveryCorruption);
    }
}

#[test]
fn a_completed_run_keeps_all_but_its_unanswered_calls() {
    let thinking = r#""type":"thinking","content":"t""#;
    let replay =
        plan_events(&[START, USER, thinking, &build_call("a"), COMPLETED]).outcome.unwrap();
    assert_eq!((replay.events, replay.trimmed), (vec![2, 3], vec![4]));
}

#[test]
fn an_edit_boundary_is_legal_only_between_call_groups() {
    let (a, b, c) = (build_response("a", ""), build_response("b", ""), build_response("c", ""));
    let events = [
        START,
        USER,
        &build_call("a"),
        &build_call("b"),
        &b,
        &a,
        &build_call("c"),
        &c,
        USER,
        &build_call("d"),
    ];
    for (edit, expected_seqs) in [
        (r#""type":"rewound","to":"#, &[1, 2, 6, 8, 9, 10][..]),
        (r#""type":"summary","content":"s","through":"#, &[1, 2, 6, 8, 9]),
    ] {
        let is_legal = |seq: &u64| {
            let edit = format!("{edit}{seq}");
            plan_events(&[&events[..], &[&edit]].concat()).outcome.is_ok()
        };
        assert_eq!(Vec::from_iter((1..=11).filter(is_legal)), expected_seqs);
    }
}

#[test]
fn only_evidence_is_passed_to_an_observer() {
    let note = r#""type":"custom","kind":"note","data":1"#;
    assert_eq!(
        plan_events(&[START, &build_call("a"), note, &build_dispatch("a")]).unanswered[0].evidence,
        None
    );
}
