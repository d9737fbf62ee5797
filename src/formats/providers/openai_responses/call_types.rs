//! The types of Responses item that the application has to answer.

use crate::formats::object::Object;

pub(super) struct CallType {
    pub call: &'static str,
    /// The key of the arguments. `None` if they are spread over the item.
    pub arguments_key: Option<&'static str>,
    /// The types of result that pair with it, the correct one first.
    pub results: &'static [&'static str],
    /// The characters that the JSON of the result's payload may begin with.
    pub payload_starts: &'static [char],
}

const fn call_type(
    call: &'static str,
    arguments_key: Option<&'static str>,
    results: &'static [&'static str],
    payload_starts: &'static [char],
) -> CallType {
    CallType { call, arguments_key, results, payload_starts }
}

pub(super) const FUNCTION_OUTPUT: &str = "function_call_output";
const CUSTOM_OUTPUT: &str = "custom_tool_call_output";

static CALL_TYPES: [CallType; 9] = [
    call_type("function_call", Some("arguments"), &[FUNCTION_OUTPUT, CUSTOM_OUTPUT], &['"', '[']),
    call_type("custom_tool_call", Some("input"), &[CUSTOM_OUTPUT, FUNCTION_OUTPUT], &['"', '[']),
    call_type("computer_call", Some("action"), &["computer_call_output"], &['{']),
    // Codex answers it with a function's output.
    call_type(
        "local_shell_call",
        Some("action"),
        &["local_shell_call_output", FUNCTION_OUTPUT],
        &['"'],
    ),
    call_type("shell_call", Some("action"), &["shell_call_output"], &['[']),
    call_type("apply_patch_call", Some("operation"), &["apply_patch_call_output"], &['"']),
    call_type("tool_search_call", Some("arguments"), &["tool_search_output"], &['[']),
    call_type("video_metadata_call", None, &["video_metadata_call_output"], &['{']),
    call_type("video_read_call", None, &["video_read_call_output"], &['{']),
];

impl CallType {
    /// The type of a call or a result, whether the application or the provider runs it.
    pub(super) fn find(item: &Object<'_>) -> Option<&'static CallType> {
        let name = item.tag("type");
        CALL_TYPES.iter().find(|it| it.call == name || it.results[0] == name)
    }

    /// Whether the provider runs `item`, which is a call or a result of this type.
    pub(super) fn is_hosted(&self, item: &Object<'_>) -> bool {
        match self.call {
            "tool_search_call" => item.tag("execution") != "client",
            "shell_call" => !matches!(item.object("environment").tag("type"), "" | "local"),
            _ => item.tag("execution") == "server",
        }
    }

    /// Whether its result is text or content blocks, as that of a function is.
    pub(super) fn has_content_result(&self) -> bool {
        self.payload_starts.len() > 1
    }
}
