//! Validates and repairs a transcript, with no log.

use std::fmt;

use foldhash::HashSet;
use serde::Serialize;

use super::import::parse_conversation;
use super::object::{Object, is_array, list};
use super::parser::{Location, Parser};
use super::text::without_lone_surrogates;
use super::unknown::list_unknown_members;
use super::{Change, ChangeKind, Format};
use crate::event::{EventError, Json, excerpt};

/// What is wrong with a conversation, and the conversation without it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// In the order of the conversation. None if the provider would accept it.
    pub findings: Vec<Finding>,
    /// In the format and the shape that it came in.
    pub mended: Json<'static>,
}

/// One thing that a provider would refuse.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Where it is, such as `messages[3].content[0]`. Indices count from 0.
    pub path: String,
    /// What sort of problem it is.
    pub kind: ChangeKind,
    /// What is wrong. Stored text in it is escaped.
    pub problem: String,
    /// How it is repaired.
    pub remedy: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.problem)
    }
}

impl Format {
    /// Finds what the provider would refuse in a request or an array of messages, and repairs it.
    /// Fails if a repair would discard text under a message's unknown key.
    ///
    /// ```
    /// use keelog::{Json, formats::{ChangeKind, Format}};
    ///
    /// let cut_off = Json::parse(
    ///     r#"[{"role":"assistant","content":[{"type":"tool_use","id":"t1","name":"pay","input":{}}]},
    ///         {"role":"user","content":"Hello?"}]"#,
    /// )?;
    /// let diagnosis = Format::Anthropic.doctor(&cut_off)?;
    /// assert_eq!(diagnosis.findings[0].kind, ChangeKind::MissingResult);
    /// assert_eq!(diagnosis.findings[0].path, "[0].content[0]");
    /// assert!(Format::Anthropic.doctor(&diagnosis.mended)?.findings.is_empty());
    /// # Ok::<(), keelog::EventError>(())
    /// ```
    pub fn doctor(self, conversation: &Json<'_>) -> Result<Diagnosis, EventError> {
        let parser = parse_conversation(self, conversation)?;
        let request = self.request(&parser.events);
        let finding = |Change { seq, kind, problem, remedy }| Finding {
            path: parser.locations[seq as usize - 1].to_string(),
            kind,
            problem,
            remedy,
        };
        let mut repaired = request.json;
        if !request.changes.is_empty() {
            check_unknown_keys_kept(&parser, repaired.text())?;
        }
        // An array stays one, unless something had to move out of it.
        if is_array(conversation.text()) && Object::new(repaired.text()).members().count() == 1 {
            let messages = Object::new(repaired.text())
                .value(self.get_provider().get_schema().messages_key)
                .to_owned();
            repaired = Json::trusted(messages);
        }
        Ok(Diagnosis {
            findings: request.changes.into_iter().map(finding).collect(),
            mended: repaired,
        })
    }
}

/// A repair that merges or replaces a message keeps only its content. Fails if the request
/// `repaired` therefore lacks an unknown member of a message that `parser` read.
fn check_unknown_keys_kept(parser: &Parser<'_>, repaired: &str) -> Result<(), EventError> {
    let messages_key = parser.format.get_provider().get_schema().messages_key;
    let messages: Vec<_> =
        list(Object::new(repaired).value(messages_key)).map(Object::new).collect();
    let kept_members: HashSet<_> =
        messages.iter().flat_map(|it| list_unknown_members(it, &[])).collect();
    for (event, location) in parser.events.iter().zip(&parser.locations) {
        let Some(provider) = event.provider.as_ref().filter(|_| location.index.is_some()) else {
            continue;
        };
        let template = Object::new(provider.text()).value("message");
        let sanitized = without_lone_surrogates(template);
        let message = Object::new(sanitized.as_deref().unwrap_or(template));
        // The keys of a whole response are removed by a rule of their own, which reports it.
        if message.has("stop_reason") || message.has("usage") {
            continue;
        }
        let mut members = list_unknown_members(&message, &[]);
        if let Some((key, _)) = members.find(|it| !kept_members.contains(it)) {
            let problem = format!(
                "a repair would discard the unknown key {:?}; remove it, or move its text into the content",
                excerpt(key)
            );
            let path = Location { block: None, ..*location }.to_string();
            return Err(EventError::Transcript { format: "repairable", path, problem });
        }
    }
    Ok(())
}
