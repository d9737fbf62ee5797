//! Groups the events that a model sees into messages.

use std::borrow::Cow;

use crate::event::Event;
use crate::formats::Format;
use crate::formats::entry::{Entry, Kind, Origin, Role};
use crate::formats::object::is_object;

pub(super) fn group_events<'a>(format: Format, events: &'a [Event<'_>]) -> Vec<Entry<'a>> {
    let provider = format.get_provider();
    let mut entries = Vec::<Entry<'a>>::with_capacity(events.len());
    // The template of the message that the latest entry was recorded in.
    let mut current_template = Cow::Borrowed("");
    for (index, event) in events.iter().enumerate() {
        let seq = if event.seq == 0 { index as u64 + 1 } else { event.seq };
        let Some(mut entry) = Entry::from_event(format, event, seq) else { continue };
        entry.group = index;
        if entry.is_continuation() && entry.is_message() {
            regroup_replaced_blocks(&mut entries, &entry);
        }
        if let Some(previous) = entries.last()
            && previous.role == entry.role
            && !previous.is_request_member()
            && !entry.is_request_member()
            && provider.joins_group(previous, &entry)
        {
            entry.group = previous.group;
            // Any entry may be removed, so each has the template.
            if previous.is_native() && entry.is_native() {
                entry.message = previous.message.clone();
            }
        }
        if !entry.is_native() || !entry.message.is_empty() {
            current_template = if entry.is_native() { entry.message.clone() } else { "".into() };
        } else if entry.kind == Kind::Result && !provider.is_standalone(&entry) {
            // It may be in an assistant's message, which only that template shows.
            entry.message = current_template.clone();
        }
        entries.push(entry);
    }
    entries
}

/// A replaced block has no `provider`. If `next` continues a user's message, the plain entries
/// between it and an earlier block belong to the same message.
fn regroup_replaced_blocks(entries: &mut [Entry<'_>], next: &Entry<'_>) {
    let is_user_content = |it: &Entry<'_>| {
        it.role == Role::User && it.is_message() && !it.is_summary && !it.is_request_member()
    };
    let is_replaced = |it: &&Entry<'_>| is_user_content(it) && it.origin == Origin::Plain;
    let start = entries.len() - entries.iter().rev().take_while(is_replaced).count();
    let (earlier, replaced) = entries.split_at_mut(start);
    if let Some(block) = earlier.last().filter(|it| is_user_content(it) && is_object(&it.value))
        && is_user_content(next)
    {
        replaced.iter_mut().for_each(|it| it.group = block.group);
    }
}
