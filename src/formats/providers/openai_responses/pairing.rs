//! Gives a result the type and the keys that its call requires.

use super::call_types::{CallType, FUNCTION_OUTPUT};
use crate::formats::ChangeKind;
use crate::formats::change::Report;
use crate::formats::entry::{Entry, Export, Kind, Origin};
use crate::formats::object::Object;
use crate::formats::rules::echo_member;

pub(super) fn get_call_type(entry: &Entry<'_>) -> Option<&'static CallType> {
    CallType::find(&Object::new(&entry.tool.template))
}

/// Whether it is a call or a result whose payload has a type of its own, such as a screenshot.
pub(super) fn has_structured_payload(entry: &Entry<'_>) -> bool {
    get_call_type(entry).is_some_and(|it| !it.has_content_result())
}

pub(super) fn adapt_result(call: &mut Entry<'_>, result: &mut Entry<'_>, report: &mut Report) {
    let template = Object::new(&call.tool.template);
    let call_type = CallType::find(&template);
    if result.is_native() {
        let actual = Object::new(&result.tool.template).tag("type");
        let is_accepted = call_type.map_or(actual == FUNCTION_OUTPUT, |it| {
            it.results[0] == actual || !it.has_content_result() && it.results.contains(&actual)
        });
        if !is_accepted {
            let problem = format!("the result of {} is of another type", result.describe_call());
            report.add(result.seq, ChangeKind::BadResult, problem, "given that of its call");
            (result.origin, result.tool.template) = (Origin::Plain, "".into());
        }
    }
    let Some(call_type) = call_type else { return };
    if !call_type.has_content_result() && !has_valid_payload(call_type, result) {
        convert_to_function(call, call_type, result.seq, report);
        (result.origin, result.tool.template) = (Origin::Plain, "".into());
        return;
    }
    if !result.is_native() {
        let members = match (call_type.call, result.tool.is_error) {
            ("apply_patch_call", true) => r#","status":"failed""#,
            ("apply_patch_call", false) => r#","status":"completed""#,
            ("tool_search_call" | "video_metadata_call", _) => r#","execution":"client""#,
            ("video_read_call", _) => r#","execution":"client","status":"completed""#,
            _ => "",
        };
        result.tool.template = format!(r#"{{"type":"{}"{members}}}"#, call_type.results[0]).into();
    }
    if template.object("caller").tag("type") == "program" {
        echo_member("caller", template.value("caller"), result, report);
    }
    if !call_type.has_content_result() {
        result.origin = Origin::Native;
    }
}

fn has_valid_payload(call_type: &CallType, result: &Entry<'_>) -> bool {
    result.is_native() && result.value == "null"
        || result.value.starts_with(call_type.payload_starts)
}

fn convert_to_function(call: &mut Entry<'_>, call_type: &CallType, seq: u64, report: &mut Report) {
    let problem = format!("the result of {} is no {}", call.describe_call(), call_type.results[0]);
    report.add(seq, ChangeKind::BadResult, problem, "both sent as those of a function");
    (call.origin, call.tool.template) = (Origin::Plain, "".into());
}

/// A synthesized result is text. A call that accepts no text becomes a function's now, so that the
/// rules for item ids see that it has lost its id.
pub(super) fn convert_unanswered_structured_calls(export: &mut Export<'_>) {
    let is_unanswered = |it: &&mut Entry<'_>| it.kind == Kind::Call && it.tool.partner.is_none();
    for call in export.entries.iter_mut().filter(is_unanswered) {
        if let Some(call_type) = get_call_type(call).filter(|it| !it.payload_starts.contains(&'"'))
        {
            convert_to_function(call, call_type, call.seq, &mut export.report);
        }
    }
}
