//! What holds for any input at all. The fuzz target `import` checks the same.

use keelog::Json;
use keelog::formats::{Format, SessionFile, SessionFormat, readable};

pub fn check(document: &Json<'_>) {
    Format::detect(document);
    _ = Format::list_candidates(document);
    readable(document);
    for format in Format::ALL {
        for item in format.items(&format.events(document, [("c1", "tool")]).unwrap_or_default()) {
            assert_eq!(Json::parse(item.json.text()).ok().as_ref(), Some(&item.json));
        }
        let Ok(events) = format.session("s", document) else { continue };
        keelog::plan(&events);
        for target in Format::ALL {
            let request = target.request(&events).json;
            if let Err(error) = request.decode::<serde::de::IgnoredAny>() {
                panic!("{format} as {target}: {error}: {request}");
            }
        }

        let diagnosis = match format.doctor(document) {
            Err(error) if error.to_string().contains("would discard the unknown key") => continue,
            other => other.expect("it was read above"),
        };
        if diagnosis.findings.is_empty() {
            assert_eq!(diagnosis.mended, *document, "{format} changed it, and did not say so");
        } else if let Ok(repaired) = Json::parse(diagnosis.mended.text()) {
            let findings = match format.doctor(&repaired) {
                // A repair can remove the only item of a known type from a bare array.
                Err(error) if error.to_string().contains("not understood") => continue,
                other => other.unwrap_or_else(|it| panic!("{it}: {repaired}")).findings,
            };
            assert_eq!(findings, [], "{format}: {document} became {repaired}");
        }
    }
}

/// `None` if a line of `text` is not JSON.
pub fn parse_session_file(format: SessionFormat, text: &str) -> Option<SessionFile> {
    let mut file = SessionFile::new(format);
    for (line, number) in text.lines().zip(1..) {
        file.push_record(number, line, Json::parse(line).ok()?);
    }
    Some(file)
}

/// `text` has a record on each line.
pub fn check_session_file(format: SessionFormat, text: &str) {
    let Some(file) = parse_session_file(format, text) else { return };
    if let Ok((conversation, lines)) = file.read_conversation() {
        assert_eq!(conversation.elements().count(), lines.len());
        conversation.decode::<serde::de::IgnoredAny>().unwrap();
    }
    let Ok(diagnosis) = file.doctor() else { return };
    if diagnosis.findings.is_empty() {
        assert!(
            diagnosis.repaired.split_terminator('\n').eq(text.lines()),
            "changed silently: {text}"
        );
    } else {
        let copy = parse_session_file(format, &diagnosis.repaired).expect("the copy is JSON");
        assert_eq!(copy.doctor().unwrap().findings, [], "{text}");
    }
}
