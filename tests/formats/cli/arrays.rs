//! A file that is one array of conversations.

use serde_json::{Value, json};

use super::shell::Shell;

fn create_conversation(text: &str) -> Value {
    json!({"contents": [{"role": "user", "parts": [{"text": text}]}]})
}

#[test]
fn the_copy_of_an_array_is_an_array_and_findings_have_their_own_line() {
    let valid = create_conversation("Hi");
    let mut invalid = valid.clone();
    invalid["contents"].as_array_mut().unwrap().push(json!({"role": "model", "parts": []}));
    let ran =
        Shell::new().feed(&format!("\u{feff}[{valid},\r\n\r\n{invalid}]\n"), "doctor - --fix -", 0);
    assert!(ran.err.starts_with("line 3, conversation 2, contents[1]:"), "{}", ran.err);
    assert_eq!(serde_json::from_str::<Value>(&ran.out).unwrap(), json!([valid, valid]));
}

#[test]
fn escapes_and_brackets_in_strings_do_not_end_an_element_at_any_buffer_offset() {
    for padding in 0..6 {
        let text = "x".repeat(padding) + &r#"\"],"#.repeat(100_000);
        let array = json!([create_conversation(&text), create_conversation("Hi")]);
        let ran = Shell::new().feed(&array.to_string(), "doctor - --fix -", 0);
        assert!(serde_json::from_str::<Value>(&ran.out).unwrap() == array, "padding {padding}");
    }
}

#[test]
fn a_malformed_array_is_bad_json() {
    let valid = create_conversation("Hi");
    for text in [format!("[{valid},]"), format!("[{valid},{valid}"), format!("[{valid} {valid}]")] {
        let ran = Shell::new().feed(&text, "doctor -", 1);
        assert!(ran.err.contains("bad JSON"), "{text}: {}", ran.err);
    }
}
