//! Events to a provider's messages, in passes over [`Entry`]s.
//!
//! | Pass | Job |
//! |---|---|
//! | `grouping` | reads each event, and groups them into messages |
//! | `validation` | repairs text, names, arguments and results by the provider's limits |
//! | `pairing` | links calls and results, and puts each result after its call |
//! | `conversion` | encodes what was recorded in another format, or in none |
//! | `assembly` | fills the templates |

mod assembly;
mod call_ids;
mod conversion;
mod grouping;
mod pairing;
mod quotation;
mod validation;

pub(super) use assembly::{is_same_message, write_message};

use std::borrow::Cow;

use super::change::Report;
use super::entry::{Entry, Export, Origin, Repairs, Role};
use super::object::Object;
use super::{Change, ChangeKind, Format};
use crate::event::{Body, Event, Json};

/// The history as a request that the provider accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// An object with the format's messages, and its system prompt if there is one. For an
    /// imported conversation it has the imported request's other keys too.
    pub json: Json<'static>,
    /// Each way in which it differs from the stored history, in the order of the events.
    pub changes: Vec<Change>,
}

/// One message, or one Responses item.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Item {
    /// The first of the events that it is made of.
    pub seq: u64,
    /// The message.
    pub json: Json<'static>,
}

/// Runs every pass but assembly. Also returns the template of the request.
pub(super) fn build_entries<'a>(
    format: Format,
    events: &'a [Event<'_>],
    repairs: Repairs,
) -> (Export<'a>, Cow<'a, str>) {
    let provider = format.get_provider();
    let entries = grouping::group_events(format, events);
    let mut export = Export { format, repairs, entries, report: Report::default() };
    let mut template = Cow::Borrowed("");
    if repairs == Repairs::All {
        template = export.get_request_template(events).into();
    }
    if repairs != Repairs::None {
        export.replace_lone_surrogates(&mut template);
    }
    let last_message_seq = export.find_last_message();
    export.decode_foreign_entries();
    export.normalize_tool_names();
    export.link_results();
    if repairs != Repairs::None {
        provider.apply_early_rules(&mut export);
    }
    if repairs == Repairs::All {
        export.arrange_results(&Object::new(&template));
    }
    if repairs != Repairs::None {
        export.validate_payloads();
    }
    export.encode_entries();
    if repairs != Repairs::None {
        provider.apply_final_rules(&mut export);
    }
    if let Some(seq) = last_message_seq.filter(|_| repairs == Repairs::All) {
        export.ensure_message(seq);
    }
    (export, template)
}

pub(super) fn build_request(format: Format, events: &[Event<'_>]) -> Request {
    let (mut export, template) = build_entries(format, events, Repairs::All);
    let json = Json::trusted(export.write_request(Object::new(&template)));
    Request { json, changes: export.report.into_changes() }
}

pub(super) fn build_items(
    format: Format,
    events: &[Event<'_>],
    repairs: Repairs,
) -> (Vec<Item>, Vec<Change>) {
    let (provider, (export, _)) = (format.get_provider(), build_entries(format, events, repairs));
    let build_item = |entries: &[Entry<'_>]| {
        let mut text = String::new();
        write_message(provider, entries, &mut text);
        Item { seq: entries[0].seq, json: Json::trusted(text) }
    };
    let items = export.entries.chunk_by(|a, b| is_same_message(provider, a, b)).map(build_item);
    (items.collect(), export.report.into_changes())
}

impl<'a> Export<'a> {
    /// The template of the imported request, if that was in this format.
    fn get_request_template(&mut self, events: &'a [Event<'_>]) -> &'a str {
        let started = events.first().filter(|it| matches!(it.body, Body::RunStarted { .. }));
        let provider =
            Object::new(started.and_then(|it| it.provider.as_ref()).map_or("", Json::text));
        match Format::from_name(provider.tag("format")) {
            Some(source) if source == self.format => return provider.value("request"),
            Some(source) => {
                self.report.add_lost_keys(1, source, self.format, &provider.object("request"))
            }
            None => {}
        }
        ""
    }

    /// The `seq` of the last entry among the messages. An application that has logged only its
    /// system prompt may be about to add a message, so that does not count.
    fn find_last_message(&self) -> Option<u64> {
        let is_message = |it: &&Entry<'_>| {
            it.role != Role::System || !it.is_request_member() && it.origin != Origin::Plain
        };
        self.entries.iter().rfind(is_message).map(|it| it.seq)
    }

    /// No provider accepts a request with no message. `seq` is that of the last removed one.
    fn ensure_message(&mut self, seq: u64) {
        if self.entries.iter().all(|it| it.role == Role::System && it.is_request_member()) {
            let remedy = "a user's message says so";
            self.report.add(seq, ChangeKind::EmptyContent, "no message is left", remedy);
            self.entries.push(Entry::inserted(seq, "(no message)"));
        }
    }
}
