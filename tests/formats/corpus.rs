//! Whole files of conversations: the project's own, and real ones where they are at hand.

use keelog::formats::Format;
use keelog::{BlockReason, Error, Json, Log};

use crate::checker;
use crate::support::{accepted, data_dir, get_messages_key, lines, new_log, real_dir};

/// The lines of the real Responses file with calls that have no result.
const UNANSWERED: [usize; 3] = [1, 2, 3];
/// And those with a result that has no call.
const ORPHANED: [usize; 4] = [9, 12, 35, 36];

struct Conversation {
    name: String,
    format: Format,
    json: Json<'static>,
    block: Option<BlockReason>,
}

fn conversations() -> Vec<Conversation> {
    let mut all = Vec::new();
    for (source, dir) in [("own", Some(data_dir())), ("real", real_dir())] {
        for (format, dir) in Format::ALL.into_iter().filter_map(|it| Some((it, dir.as_ref()?))) {
            let path = dir.join(format!("{format}.jsonl"));
            if source == "real" && !path.exists() {
                continue;
            }
            for (json, line) in lines(&path).into_iter().zip(1..) {
                let block = match (source, format) {
                    ("real", Format::OpenaiResponses) if UNANSWERED.contains(&line) => {
                        Some(BlockReason::ToolRecoveryUnsettled)
                    }
                    ("real", Format::OpenaiResponses) if ORPHANED.contains(&line) => {
                        Some(BlockReason::ToolRecoveryCorruption)
                    }
                    _ => None,
                };
                all.push(Conversation {
                    name: format!("{source}-{format}-{line}"),
                    format,
                    json,
                    block,
                });
            }
        }
    }
    all
}

#[test]
fn complete_conversations_come_back_byte_for_byte_and_the_others_say_why_not() {
    let (_dir, log) = new_log();
    for Conversation { name, format, json, block } in conversations() {
        log.buffered().import(format.session(&name, &json).unwrap()).unwrap();
        match log.history_as(&name, format) {
            Ok(request) => {
                assert_eq!((&request.changes[..], block), (&[][..], None), "{name}");
                assert!(request.json == json, "{name}: {:.3000}", request.json.text());
                accepted(format, &request);
                assert!(!log.reader().session(&name).unwrap().unwrap().is_interrupted, "{name}");
            }
            Err(Error::Blocked { block: found, .. }) => {
                assert_eq!(Some(found.reason), block, "{name}");
                let why = log.plan(&name).unwrap().diagnostics.join("\n");
                assert!(why.contains("orphan_response") || why.contains("indeterminate"), "{why}");
            }
            Err(error) => panic!("{name}: {error}"),
        }
    }
}

#[test]
fn a_format_is_never_mistaken_for_another() {
    for Conversation { name, format, json, .. } in conversations() {
        let has_calls =
            format.events(&json, []).unwrap().iter().any(|it| it.body.call_id().is_some());
        match Format::detect(&json) {
            Some(detected) => assert_eq!(detected, format, "{name}"),
            None => assert!(!has_calls, "{name}"),
        }
    }
}

#[test]
fn items_come_back_as_they_were_even_when_incomplete() {
    for Conversation { name, format, json, .. } in conversations() {
        let messages = json.get(get_messages_key(format)).unwrap();
        if messages.text().starts_with('[') {
            let items = format.items(&format.events(&messages, []).unwrap());
            assert!(items.into_iter().map(|it| it.json).eq(messages.elements()), "{name}");
        }
    }
}

#[test]
fn the_doctor_repairs_only_the_incomplete_ones() {
    for Conversation { name, format, json, block } in conversations() {
        let diagnosis = format.doctor(&json).unwrap();
        assert_eq!(
            diagnosis.findings.is_empty(),
            block.is_none(),
            "{name}: {:?}",
            diagnosis.findings
        );
        assert_eq!(checker::check(format.as_str(), json.text()).is_ok(), block.is_none(), "{name}");
        assert_eq!(checker::check(format.as_str(), diagnosis.mended.text()), Ok(()), "{name}");
    }
}

#[test]
fn requests_that_a_provider_refused_are_refused_by_the_checker_and_repaired() {
    let real = real_dir().map(|dir| lines(&dir.join("rejected.jsonl")));
    for request in
        lines(&data_dir().join("rejected.jsonl")).into_iter().chain(real.unwrap_or_default())
    {
        assert!(checker::check("openai-responses", request.text()).is_err(), "{request}");
        let diagnosis = Format::OpenaiResponses.doctor(&request).unwrap();
        assert_eq!(diagnosis.findings.len(), 1, "{:?}", diagnosis.findings);
        assert_eq!(checker::check("openai-responses", diagnosis.mended.text()), Ok(()));
    }
}

/// The complete conversation is one of the cuts, so this converts each to every format too.
#[test]
fn every_cut_exports_a_valid_request_in_every_format_once_it_is_settled() {
    let (_dir, log) = new_log();
    let log = log.buffered();
    let mut settled = 0;
    for Conversation { name, format, json, block } in conversations() {
        let events = format.session(&name, &json).unwrap();
        for cut in 1..=events.len() {
            let (name, mut events) = (format!("{name}-{cut}"), events[..cut].to_vec());
            events.iter_mut().for_each(|event| event.session = name.clone().into());
            let history = match keelog::replay(&events) {
                Ok(history) => history,
                Err(found) if found.reason == BlockReason::ToolRecoveryUnsettled => {
                    log.import(events).unwrap();
                    settled += settle(&log, &name);
                    log.history(&name).unwrap()
                }
                Err(found) => {
                    assert_eq!(Some(found.reason), block, "{name}");
                    continue;
                }
            };
            for target in Format::ALL {
                accepted(target, &target.request(&history));
            }
        }
    }
    assert!(settled >= 10);
}

fn settle(log: &Log, name: &str) -> usize {
    let session = log.recover(&log.plan(name).unwrap().into(), ()).unwrap();
    let calls = session.open_calls().unwrap();
    calls.iter().for_each(|call| call.settle_unknown("test").unwrap());
    calls.len()
}
