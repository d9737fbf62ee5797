//! Repairs text, tool names, arguments and results by the limits that a provider declares.

use std::borrow::Cow;

use crate::event::{Json, excerpt};
use crate::formats::ChangeKind;
use crate::formats::change::{OMITTED, Report};
use crate::formats::entry::{Entry, Export, Kind, Origin, Repairs};
use crate::formats::object::{Object, is_object, is_string};
use crate::formats::provider::{Schema, is_identifier};
use crate::formats::text::{lossy, quoted, stringified, without_lone_surrogates};

impl Export<'_> {
    pub(super) fn replace_lone_surrogates(&mut self, request: &mut Cow<'_, str>) {
        let is_signed = self.format.get_provider().get_schema().has_signed_thinking;
        let repair = |text: &mut Cow<'_, str>| {
            without_lone_surrogates(text).map(|repaired| *text = repaired.into()).is_some()
        };
        let mut last_group = None;
        self.retain(|entry, report| {
            let in_value = repair(&mut entry.value);
            if in_value && entry.kind == Kind::Thinking && is_signed {
                let problem = "thinking holds half of a surrogate pair, and is signed as it is";
                report.add(entry.seq, ChangeKind::UnsignedThinking, problem, OMITTED);
                return false;
            }
            let is_first = last_group.replace(entry.group) != Some(entry.group);
            let in_message = repair(&mut entry.message) && is_first;
            if in_value | in_message | repair(&mut entry.tool.template) | repair(&mut entry.tool.id)
            {
                report.add_lone_surrogate(entry.seq);
            }
            true
        });
        if repair(request) {
            self.report.add_lone_surrogate(1);
        }
    }

    /// Sets each call's `tool.name` to the name that the provider receives, and makes that valid.
    pub(super) fn normalize_tool_names(&mut self) {
        let provider = self.format.get_provider();
        let limits = provider.get_schema().name_limits;
        let (punctuation, max_length) = limits.unwrap_or(("_-", usize::MAX));
        let is_valid = |name: &str| {
            let is_in_limits = || name.len() <= max_length && is_identifier(name, punctuation);
            !name.is_empty() && (limits.is_none() || is_in_limits())
        };
        for call in self.entries.iter_mut().filter(|it| it.kind == Kind::Call) {
            // The event has "unknown" for a name that it cannot hold.
            if is_valid(&call.tool.name) && call.tool.name != "unknown" {
                continue;
            }
            let mut template = provider.open_call(Object::new(&call.tool.template));
            let field = template.fields.name;
            if call.is_native() && is_string(template.get(field)) {
                call.tool.name = lossy(template.get(field)).into_owned().into();
            }
            if is_valid(&call.tool.name) || call.is_native() && self.repairs == Repairs::None {
                continue;
            }
            let (problem, remedy, name) = if call.tool.name.is_empty() {
                let problem = format!("{} names no tool", call.describe_call());
                (problem, "named \"unknown\"", "unknown".to_owned())
            } else {
                let problem = format!("the tool name {:?} is malformed", excerpt(&call.tool.name));
                let is_allowed = |c: &char| c.is_ascii_alphanumeric() || punctuation.contains(*c);
                let name =
                    call.tool.name.chars().map(|c| Some(c).filter(is_allowed).unwrap_or('_'));
                (problem, "spelled with underscores", name.take(max_length).collect())
            };
            self.report.add(call.seq, ChangeKind::BadName, problem, remedy);
            if call.is_native() {
                let json = quoted(&name);
                template.fill(field, &json);
                call.tool.template = template.into_text().into();
            }
            call.tool.name = name.into();
        }
    }

    /// Repairs native arguments, and marks invalid native results for conversion.
    pub(super) fn validate_payloads(&mut self) {
        let provider = self.format.get_provider();
        let schema = provider.get_schema();
        for entry in self.entries.iter_mut().filter(|entry| entry.is_native()) {
            if entry.kind == Kind::Call && !provider.has_valid_arguments(entry) {
                let change_count = self.report.0.len();
                encode_arguments(schema, entry, &mut self.report);
                if self.report.0.len() == change_count {
                    let expected = if schema.has_text_arguments { "a string" } else { "an object" };
                    let call = entry.describe_call();
                    let problem = format!("the arguments of {call} are not {expected}");
                    self.report.add(entry.seq, ChangeKind::BadArguments, problem, "made one");
                }
            } else if entry.kind == Kind::Result && !provider.is_valid_result(entry) {
                let call = entry.describe_call();
                let problem = format!("the result of {call} has a shape that the provider rejects");
                self.report.add(entry.seq, ChangeKind::BadResult, problem, "converted");
                entry.origin = Origin::Plain;
                if entry.value == "null" {
                    entry.value = "\"\"".into();
                }
            }
        }
    }
}

/// Makes the arguments of `call` a string or an object, as `schema` requires.
pub(super) fn encode_arguments(schema: &Schema, call: &mut Entry<'_>, report: &mut Report) {
    let args = if call.value == "null" { "{}" } else { &call.value };
    if schema.has_text_arguments {
        call.value = stringified(args).into_owned().into();
        return;
    }
    let text = lossy(args);
    let object = match Json::parse(&text) {
        Ok(json) if is_object(json.text()) => json.text().to_owned(),
        _ if text.trim().is_empty() => "{}".into(),
        _ => {
            let problem = format!("the arguments of {} are no JSON object", call.describe_call());
            report.add(call.seq, ChangeKind::BadArguments, problem, "wrapped in one");
            format!(r#"{{"arguments":{args}}}"#)
        }
    };
    let repaired =
        without_lone_surrogates(&object).inspect(|_| report.add_lone_surrogate(call.seq));
    call.value = repaired.unwrap_or(object).into();
}
