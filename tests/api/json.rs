//! JSON parsing, encoding and canonicalization, which need no log.

use keelog::{Event, EventError, Json, MAX_DEPTH, MAX_NAME_BYTES};

use crate::support::build_event_json;

#[test]
fn white_space_is_dropped_between_tokens_and_nowhere_else() {
    let mut random = fastrand::Rng::with_seed(7);
    let pieces =
        [" ", "a", "é", "[", "}", ", ", r#"\""#, r"\\", r"\n", "0123456789abcdef0123456789"];
    for _ in 0..3000 {
        let mut tokens = vec!["[".to_owned()];
        for _ in 0..random.usize(..8) {
            let inside = (0..random.usize(..40)).map(|_| random.choice(pieces).unwrap());
            let string = format!("\"{}\"", inside.collect::<String>());
            tokens.extend(["{", &string, ":", "[", "-1.0", "]", "}", ","].map(String::from));
        }
        tokens.extend(["null", "]"].map(String::from));
        let mut space = || random.choice(["", "", "", " ", "\r\n\t"]).unwrap();
        let spaced: String = tokens.iter().flat_map(|token| [space(), token, space()]).collect();
        assert_eq!(Json::parse(&spaced).unwrap().text(), tokens.concat(), "{spaced}");
    }
}

#[test]
fn brackets_in_strings_add_no_depth() {
    for shift in 0..130 {
        let string = format!(r#""{}\\\"{}\\""#, "x".repeat(shift), "[{".repeat(MAX_DEPTH));
        let nested = |depth| format!("[{string},{}{}]", "[".repeat(depth), "]".repeat(depth));
        assert!(Json::parse(&nested(MAX_DEPTH - 1)).is_ok());
        assert!(matches!(Json::parse(&nested(MAX_DEPTH)), Err(EventError::TooDeep)));
    }
}

#[test]
fn canonical_json_is_total() {
    for (input, canonical) in [
        (
            "[1.0,1e21,1e-7,1E2,0.000001,-0,-0.0,333333333.33333329]",
            "[1,1e+21,1e-7,100,0.000001,0,0,333333333.3333333]",
        ),
        (
            "[12345678901234567890123,1E400,true,false,null]",
            "[12345678901234567890123,1E400,true,false,null]",
        ),
        (r#""\u00E9\/\u000A\u001F\u0022\\u0041\uD83D\uDE00""#, r#""é/\n\u001f\"\\u0041😀""#),
        (r#"["\uD83D","\uDE00\uD83D\u0041"]"#, r#"["\ud83d","\ude00\ud83dA"]"#),
        (r#"{"b":1,"a":{"y":[],"x":{}},"b":0,"":2}"#, r#"{"":2,"a":{"x":{},"y":[]},"b":1,"b":0}"#),
        (
            r#"{"\ufb33":1,"😀":2,"\n":3,"\u0001":4,"a!":5,"a":6}"#,
            "{\"\\u0001\":4,\"\\n\":3,\"a\":6,\"a!\":5,\"😀\":2,\"\u{fb33}\":1}",
        ),
    ] {
        assert_eq!(Json::parse(input).unwrap().canonical(), canonical);
    }
}

#[test]
fn the_error_for_an_invalid_event_names_its_cause() {
    let long = "x".repeat(MAX_NAME_BYTES + 1);
    for (members, cause) in [
        (r#""type":"user_message""#, r#""content" is missing"#),
        (r#""type":"user_message","content":1,"colour":1"#, r#"unknown key "colour""#),
        (r#""type":"user_message","content":1,"final":true"#, r#"unknown key "final""#),
        (r#""type":"user_message","content":1,"content":2"#, "given twice"),
        (r#""type":"shout""#, r#"unknown event type "shout""#),
        (r#""type":"run_ended","status":"done""#, "use one of completed, failed"),
        (r#""type":"log_gap","id":"a\nb""#, "control characters"),
        (r#""type":"log_gap","id":"\u0085""#, "control characters"),
        (r#""type":"log_gap","id":"""#, "non-empty"),
        (r#""type":"log_gap","hidden":1"#, "true or false"),
        (r#""type":"summary","through":1,"content":1,"hidden":true"#, "false in an edit"),
        (r#""type":"log_gap","seq":0"#, "1 or more"),
        (r#""type":"log_gap","ts":1700000000000000"#, "milliseconds"),
        (r#""type":"gap_accepted","note":5"#, "a string"),
        (r#""type":"log_gap","#, "bad JSON"),
        (&format!(r#""type":"log_gap","id":"{long}""#), "1 KiB"),
    ] {
        let message = Event::parse(&build_event_json(members)).unwrap_err().to_string();
        assert!(message.contains(cause), "{members}: {message}");
    }
}

#[test]
fn only_the_white_space_of_json_may_surround_an_event() {
    let line = r#"{"session":"s","run":"r","type":"log_gap"}"#;
    assert!(keelog::Event::parse(&format!(" \t{line}\r\n")).is_ok());
    assert!(keelog::Event::parse(&format!("\x0c{line}")).is_err());
}

#[test]
fn encoding_counts_the_levels_of_a_value_and_of_raw_json_inside_it() {
    let wrapped = |levels, inside| (0..levels).fold(inside, |it, _| serde_json::json!([it]));
    assert!(Json::encode(&wrapped(MAX_DEPTH, 1.into())).is_ok());
    let too_deep = Json::encode(&wrapped(MAX_DEPTH, serde_json::json!({})));
    assert!(matches!(too_deep, Err(EventError::TooDeep)));

    let raw = |levels: usize| {
        let text = format!("{} \" \" {}", "[".repeat(levels), "]".repeat(levels));
        serde_json::value::RawValue::from_string(text).unwrap()
    };
    assert_eq!(Json::encode(&([1], [raw(1)])).unwrap().text(), r#"[[1],[[" "]]]"#);
    assert!(Json::encode(&[raw(MAX_DEPTH - 1)]).is_ok());
    assert!(matches!(Json::encode(&[raw(MAX_DEPTH)]), Err(EventError::TooDeep)));
}
