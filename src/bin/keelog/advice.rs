//! The exact commands that move a session on.

use std::path::Path;

use keelog::{CallStatus, Plan, Unanswered};

use crate::output::printable;

/// Quotes `bytes` as one word for a POSIX shell. Bytes that are not UTF-8, or that the output would
/// escape, are passed through `printf`, so that the command works as it is displayed.
fn quote(bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).ok().filter(|it| !it.contains('\n') && printable(it) == *it);
    if let Some(Ok(quoted)) = text.map(shlex::try_quote) {
        return quoted.into();
    }
    let escape = |&byte: &u8| match byte {
        b'/' | b'.' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"$(printf '{}')\"", String::from_iter(bytes.iter().map(escape)))
}

fn command(name: &str, log: &Path) -> String {
    let log = keelog::redact_location(log);
    let log = log.as_os_str().as_encoded_bytes();
    let prefix = if log.starts_with(b"-") { "./" } else { "" };
    // A command substitution would drop a newline at the end.
    let suffix: &[u8] = if log.ends_with(b"\n") { b"/" } else { b"" };
    format!("keelog {name} {prefix}{}", quote(&[log, suffix].concat()))
}

/// A value that begins with a dash must be joined to its option.
fn option(name: &str, value: &str) -> String {
    format!("--{name}{}{}", if value.starts_with('-') { "=" } else { " " }, quote(value.as_bytes()))
}

pub fn gap(log: &Path) -> String {
    format!(
        "The log has a gap: acknowledged events may be lost, so no tool can run. Check what your \
         tools did lately, then:\n    {} --accept-gap",
        command("settle", log)
    )
}

/// The plan for a person, followed by what to type next.
pub fn explain(plan: &Plan, log: &Path, is_interrupted: bool) -> String {
    [vec![plan.to_string()], list_commands(plan, log, is_interrupted, |_| false)]
        .concat()
        .join("\n    ")
}

/// What to type next, with remarks. No command is given for a call that `is_running`.
pub fn list_commands(
    plan: &Plan,
    log: &Path,
    is_interrupted: bool,
    is_running: impl Fn(&Unanswered) -> bool,
) -> Vec<String> {
    let session = option("session", &plan.session);
    let mut lines = Vec::new();
    if plan.needs_fork() {
        let name = option("as", &format!("{}-2", plan.session));
        lines.push(format!("{} {session} {name}", command("fork", log)));
    } else if plan.has_open_gap() {
        lines.push(format!("{} --accept-gap", command("settle", log)));
    } else if plan.outcome.is_err()
        || plan.unanswered.iter().any(|it| it.status == CallStatus::Paused)
    {
        for call in plan.unanswered.iter().filter(|call| !is_running(call)) {
            let settle =
                format!("{} {session} {}", command("settle", log), option("call", &call.call_id));
            lines.push(format!("{settle} --unknown"));
            if call.status == CallStatus::Paused {
                lines.push("  (only if its framework will never resume it)".into());
            } else if call.status != CallStatus::DefinitelyNotDispatched {
                lines
                    .push("  (or, if you have looked it up, --result JSON or --error TEXT)".into());
            }
        }
    } else if is_interrupted {
        lines.push(format!("{} {session}", command("resume", log)));
    }
    lines
}
