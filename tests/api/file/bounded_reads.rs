//! Operations that must not read old events. Each test damages one, so that a read of it fails.

use keelog::{Body, Refusal};

use super::support::*;
use crate::support::*;

#[test]
fn a_summarized_session_resumes_without_reading_summarized_events() {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    (0..30).for_each(|n| append_turn(&log, "s", &format!("old {n}")));
    log.session("s").unwrap().summarize(210, "summary").unwrap();
    drop(log);
    flip_bit_in_text(&test_dir.log_path(), "q old 3");
    crash_and_resume(&test_dir.open(), "s");
    assert!(test_dir.open_reader().verify().unwrap_err().is_damage());
}

#[test]
fn validating_a_continuation_reads_only_new_events() {
    let (source_dir, copy_dir) = (TestDir::new(), TestDir::new());
    let source = source_dir.open();
    append_continued_runs(&source);

    let copy = copy_dir.open_with_small_segments();
    for event in read_events(&source.reader(), "s") {
        let mut mismatched = event.clone();
        if let Body::RunStarted { continues: Some(continues), .. } = &mut mismatched.body
            && ["r3", "r6", "r13"].contains(&&*event.run)
        {
            continues.replay_digest = keelog::Digest::of("other").to_string();
            if event.run == "r13" {
                // Validation fails with a damage error if it reads this early event.
                flip_bit_in_text(&copy_dir.log_path(), "question of s");
            }
            assert_eq!(expect_refusal(copy.append([mismatched])), Refusal::StaleContinuation);
            if event.run == "r13" {
                flip_bit_in_text(&copy_dir.log_path(), "puestion of s");
            }
        }
        copy.append([event]).unwrap();
    }
    assert_eq!(copy.plan("s").unwrap(), source.plan("s").unwrap());
}
