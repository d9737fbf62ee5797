//! Claude Code's session files: records that form a tree by `uuid` and `parentUuid`.

use foldhash::{HashMap, HashSet};

use super::claude_tree::{Node, Tree};
use super::record::{Edits, Message, Placement, Record, RecordError, RepairedMessage};
use crate::event::Digest;
use crate::formats::object::{Object, is_array, with_member};

/// The members that a new record copies from its source.
const ENVELOPE_KEYS: [&str; 9] = [
    "parentUuid",
    "isSidechain",
    "userType",
    "cwd",
    "sessionId",
    "version",
    "gitBranch",
    "agentId",
    "slug",
];

pub(super) fn is_record(record: &Object<'_>) -> bool {
    let is_metadata = match record.tag("type") {
        "" => return false,
        "summary" => record.has("leafUuid"),
        "queue-operation" | "file-history-snapshot" => true,
        _ => false,
    };
    is_metadata || record.has("uuid") && record.has("parentUuid")
}

/// The live branch. With `merges_records`, a reply is one message, and so are its results.
/// Also returns the indexes of the branch's records whose parent is missing.
pub(super) fn select_messages(
    records: &[Record],
    merges_records: bool,
) -> Result<(Vec<Message<'_>>, Vec<usize>), RecordError> {
    let tree = Tree::build(records)?;
    let chain = tree.find_live_chain()?;
    let is_same_message = |a: &usize, b: &usize| {
        let (a, b) = (&tree.nodes[*a], &tree.nodes[*b]);
        let has_blocks = |node: &Node<'_>| {
            node.reply.is_some() && is_array(node.content) && node.content != "[]"
        };
        merges_records && (a.role, a.reply) == (b.role, b.reply) && has_blocks(a) && has_blocks(b)
    };
    let build_message = |indexes: &[usize]| {
        let mut json = format!(r#"{{"role":"{}","content":"#, tree.nodes[indexes[0]].role);
        for (position, content) in
            indexes.iter().map(|index| tree.nodes[*index].content).enumerate()
        {
            if position > 0 {
                json.pop();
                json.push(',');
            }
            json.push_str(&content[position.min(1)..]);
        }
        Message { record: indexes[0], json: (json + "}").into() }
    };
    let messages =
        tree.list_messages(&chain).chunk_by(is_same_message).map(build_message).collect();
    Ok((
        messages,
        chain.into_iter().filter(|index| tree.nodes[*index].has_missing_parent).collect(),
    ))
}

/// `orphans` are the indexes of the records whose parent is missing.
pub(super) fn build_edits(
    records: &[Record],
    messages: &[Message<'_>],
    repaired: &[RepairedMessage],
    orphans: &[usize],
) -> Result<Edits, RecordError> {
    let nodes = Tree::build(records)?.nodes;
    let live: HashSet<_> = messages.iter().map(|message| message.record).collect();
    let (mut removed, mut edits) = (live.clone(), Edits::default());
    let mut new_parents = HashMap::<usize, String>::default();
    // The latest record that stays, and the uuid of the last one inserted after it.
    let (mut anchor, mut inserted_uuid) = (None, None::<String>);
    for (position, message) in repaired.iter().enumerate() {
        let source = &messages[message.source];
        let text = records[source.record].json.text();
        if message.placement == Placement::Kept {
            removed.remove(&source.record);
            if message.json != source.json {
                edits
                    .replacements
                    .insert(source.record, Some(replace_content(text, &message.json)));
            }
            if let Some(uuid) = inserted_uuid.take() {
                // Records without a message, such as attachments, stay on the branch.
                let get_parent = |index: &usize| {
                    nodes[*index]
                        .parent
                        .filter(|it| it < index && Some(*it) > anchor && !live.contains(it))
                };
                let top = std::iter::successors(Some(source.record), get_parent).last();
                new_parents.insert(top.unwrap_or(source.record), uuid);
            }
            anchor = anchor.max(Some(source.record));
            continue;
        }
        let anchor = anchor.ok_or((source.record, "a repair needs a record before the first"))?;
        let mut record = match message.placement {
            Placement::Moved => replace_content(text, &message.json),
            _ => create_record(text, &message.json, position),
        };
        let parent = inserted_uuid.unwrap_or_else(|| nodes[anchor].uuid.into());
        record = with_member(&record, "parentUuid", &parent);
        if let Some(timestamp) = Object::new(records[anchor].json.text()).get("timestamp") {
            record = with_member(&record, "timestamp", timestamp);
        }
        inserted_uuid = Some(Object::new(&record).value("uuid").into());
        edits.insertions.entry(anchor).or_default().push(record);
    }

    // White space that pads a reply would be a blank message without the rest of that reply.
    let get_reply =
        |index: &usize| nodes[*index].reply.filter(|_| nodes[*index].role == "assistant");
    let mut removed_replies: HashSet<_> = removed.iter().filter_map(get_reply).collect();
    for reply in live.difference(&removed).filter_map(get_reply) {
        removed_replies.remove(&reply);
    }
    let is_padding =
        |index: &usize| get_reply(index).is_some_and(|it| removed_replies.contains(&it));
    removed.extend((0..nodes.len()).filter(is_padding));

    // The nearest ancestor that stays, for each record in file order.
    let mut survivors = Vec::<Option<usize>>::with_capacity(nodes.len());
    let orphans: HashSet<_> = orphans.iter().collect();
    for (index, node) in nodes.iter().enumerate() {
        let is_parent_removed =
            node.parent.is_some_and(|parent| parent < index && removed.contains(&parent));
        let parent = if is_parent_removed {
            node.parent.and_then(|parent| survivors[parent])
        } else {
            node.parent
        };
        survivors.push(parent);
        if is_parent_removed || orphans.contains(&index) {
            new_parents
                .entry(index)
                .or_insert_with(|| parent.map_or("null", |it| nodes[it].uuid).into());
        }
    }
    for (index, parent) in new_parents {
        let replacement = edits.replacements.entry(index).or_default();
        let text = replacement.as_deref().unwrap_or(records[index].json.text());
        *replacement = Some(with_member(text, "parentUuid", &parent));
    }
    edits.replacements.extend(removed.into_iter().map(|index| (index, None)));
    Ok(edits)
}

/// `record` with the content of `message`.
fn replace_content(record: &str, message: &str) -> String {
    let content = Object::new(message).value("content");
    with_member(
        record,
        "message",
        &with_member(Object::new(record).value("message"), "content", content),
    )
}

/// A record for `message`, with a uuid that depends only on `source` and `position`.
fn create_record(source: &str, message: &str, position: usize) -> String {
    let (mut record, role) = (Object::new(source), Object::new(message).value("role"));
    let digest = Digest::of(format!("{}{position}", record.value("uuid"))).to_string();
    let bits = u128::from_str_radix(&digest["sha256:".len()..][..32], 16).unwrap_or_default();
    let uuid = format!("\"{}\"", uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid());
    let message = match record.value("type") == role {
        true => {
            with_member(record.value("message"), "content", Object::new(message).value("content"))
        }
        false => message.into(),
    };
    record.retain(|key, _| ENVELOPE_KEYS.contains(&key));
    record.set("type", role);
    record.set("message", &message);
    record.set("uuid", &uuid);
    record.text()
}
