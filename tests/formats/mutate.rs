//! Conversations broken at random, from a seed.

use fastrand::Rng;
use keelog::Json;
use keelog::formats::Format;
use serde_json::{Value, json};

use crate::support::{accepted, data_dir, lines};
use crate::{checker, invariants};

const CUT_EMOJI: &str = "cut emoji";

fn each_mutant(count: u64, mutate: fn(&mut Rng, &mut Value), check: impl Fn(Format, &Json<'_>)) {
    for format in Format::ALL {
        let originals = lines(&data_dir().join(format!("{format}.jsonl")));
        for seed in 0..count {
            let mut rng = Rng::with_seed(seed);
            let mut value = originals[rng.usize(..originals.len())].decode().unwrap();
            (0..rng.usize(1..5)).for_each(|_| mutate(&mut rng, &mut value));
            check(format, &Json::parse(&value.to_string().replace(CUT_EMOJI, r"\ud83d")).unwrap());
        }
    }
}

/// What crashes and careless edits do: messages and blocks are lost, repeated, moved or emptied.
fn damage(rng: &mut Rng, request: &mut Value) {
    let key = ["input", "contents"].into_iter().find(|key| request.get(key).is_some());
    let key = key.unwrap_or("messages");
    let Some(mut list) = request[key].as_array_mut().filter(|it| !it.is_empty()) else { return };
    let (at, inner) = (rng.usize(..list.len()), ["content", "tool_calls", "parts"][rng.usize(..3)]);
    if rng.bool() && list[at].get(inner).and_then(Value::as_array).is_some_and(|it| !it.is_empty())
    {
        list = list[at][inner].as_array_mut().unwrap();
    }
    let (at, to) = (rng.usize(..list.len()), rng.usize(..list.len()));
    match rng.u8(..6) {
        0 => drop(list.remove(at)),
        1 => list.insert(to, list[at].clone()),
        2 => list.swap(at, to),
        3 => list.truncate(at + 1),
        _ => {
            for key in [
                "text",
                "content",
                "output",
                "signature",
                "arguments",
                "id",
                "call_id",
                "name",
                "toolCallId",
            ] {
                if let Some(value) = list[at].get_mut(key).filter(|it| it.is_string() && rng.bool())
                {
                    *value = ["", " \n", CUT_EMOJI, "a.b"][rng.usize(..4)].into();
                }
            }
        }
    }
}

/// Any value anywhere becomes any other, or goes.
fn replace_random_value(rng: &mut Rng, value: &mut Value) {
    match value {
        Value::Array(list) if !list.is_empty() && rng.u8(..20) > 0 => {
            let at = rng.usize(..list.len());
            replace_random_value(rng, &mut list[at]);
        }
        Value::Object(object) if !object.is_empty() && rng.u8(..20) > 0 => {
            let key = object.keys().nth(rng.usize(..object.len())).unwrap().clone();
            if rng.u8(..6) == 0 {
                object.remove(&key);
            } else {
                replace_random_value(rng, &mut object[&key]);
            }
        }
        _ => {
            let values = json!([
                null,
                0,
                true,
                "",
                [],
                {},
                [{}],
                [0],
                "user",
                "assistant",
                "system",
                CUT_EMOJI
            ]);
            *value = values[rng.usize(..12)].clone();
        }
    }
}

#[test]
fn every_damaged_conversation_is_repaired_and_converts_to_valid_requests() {
    each_mutant(2000, damage, |format, broken| {
        let diagnosis = format.doctor(broken).unwrap();
        let verdict = checker::check(format.as_str(), diagnosis.mended.text());
        assert_eq!(verdict, Ok(()), "{broken} became {}", diagnosis.mended);
        let events = format.session("s", broken).unwrap();
        Format::ALL.into_iter().for_each(|target| drop(accepted(target, &target.request(&events))));
        invariants::check(broken);
    });
}

#[test]
fn arbitrary_values_are_refused_or_kept_and_never_silently_changed() {
    each_mutant(4000, replace_random_value, |_, document| invariants::check(document));
}
