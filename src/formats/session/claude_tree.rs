//! The tree of records in a Claude Code session file, and its live branch.

use foldhash::{HashMap, HashSet};

use super::record::{Record, RecordError};
use crate::formats::object::{Object, is_object, list};
use crate::formats::text::is_blank;

#[derive(Default)]
pub(super) struct Node<'a> {
    /// As JSON. Empty if the record is not in the tree.
    pub uuid: &'a str,
    pub parent: Option<usize>,
    /// `parentUuid` names no record, so `parent` is the previous record.
    pub has_missing_parent: bool,
    /// `user` or `assistant`; empty if the record has no message for the model.
    pub role: &'a str,
    pub content: &'a str,
    pub is_result: bool,
    /// The index of the first record of the reply that it is part of, or answers.
    pub reply: Option<usize>,
    message_id: &'a str,
    is_sidechain: bool,
}

pub(super) struct Tree<'a> {
    records: &'a [Record],
    /// One for each record. A parent precedes its children, unless the file is out of order.
    pub nodes: Vec<Node<'a>>,
    index_by_uuid: HashMap<&'a str, usize>,
}

impl<'a> Tree<'a> {
    pub(super) fn build(records: &'a [Record]) -> Result<Self, RecordError> {
        let mut tree = Tree { records, nodes: Vec::new(), index_by_uuid: HashMap::default() };
        let mut parent_uuids = Vec::new();
        for (index, record) in records.iter().enumerate() {
            let record = Object::new(record.json.text());
            let node = parse_node(&record).map_err(|problem| (index, problem))?;
            // A resumed session can repeat records.
            let is_new = !node.uuid.is_empty()
                && *tree.index_by_uuid.entry(node.uuid).or_insert(index) == index;
            tree.nodes.push(if is_new { node } else { Node::default() });
            parent_uuids.push(record.string("parentUuid").filter(|_| is_new));
        }
        // The latest record of the main chain, and of a sidechain.
        let mut previous = [None; 2];
        for (index, parent_uuid) in parent_uuids.into_iter().enumerate() {
            let node = &mut tree.nodes[index];
            let previous = &mut previous[usize::from(node.is_sidechain)];
            if let Some(uuid) = parent_uuid {
                let parent = tree.index_by_uuid.get(uuid).copied();
                node.has_missing_parent = parent.is_none() && previous.is_some();
                node.parent = parent.or(*previous);
            }
            *previous = (!node.uuid.is_empty()).then_some(index).or(*previous);
            tree.assign_reply(index);
        }
        Ok(tree)
    }

    fn assign_reply(&mut self, index: usize) {
        let node = &self.nodes[index];
        let inherited = node.parent.and_then(|parent| self.nodes[parent].reply);
        let is_same_reply = |first: &usize| {
            !node.message_id.is_empty() && self.nodes[*first].message_id == node.message_id
        };
        self.nodes[index].reply = match node.role {
            "assistant" => inherited.filter(is_same_reply).or(Some(index)),
            "user" if !node.is_result => None,
            _ => inherited,
        };
    }

    /// The records from the root to the last message. A compaction starts a new root.
    pub(super) fn find_live_chain(&self) -> Result<Vec<usize>, RecordError> {
        let find_last = |is_sidechain| {
            self.nodes.iter().rposition(|it| !it.role.is_empty() && it.is_sidechain == is_sidechain)
        };
        let Some(leaf) = find_last(false).or_else(|| find_last(true)) else {
            return Ok(Vec::new());
        };
        let mut chain = self.list_ancestors(leaf, None)?;
        // A compaction may keep the latest records, which still name their old parents.
        let root = Object::new(self.records[chain[0]].json.text());
        let segment = root.object("compactMetadata").object("preservedSegment");
        let find = |key| self.index_by_uuid.get(segment.value(key)).copied();
        if let (Some(head), Some(tail), Some(anchor)) =
            (find("headUuid"), find("tailUuid"), find("anchorUuid"))
            && let Some(position) = chain.iter().position(|index| *index == anchor)
            && !chain.contains(&head)
        {
            let preserved = self.list_ancestors(tail, Some(head))?;
            if preserved[0] == head {
                chain.splice(position + 1..position + 1, preserved);
            }
        }
        Ok(chain)
    }

    /// The records from `top`, or else the root, to `leaf`.
    fn list_ancestors(&self, leaf: usize, top: Option<usize>) -> Result<Vec<usize>, RecordError> {
        let get_parent = |index: &usize| self.nodes[*index].parent.filter(|_| Some(*index) != top);
        let mut chain: Vec<_> =
            std::iter::successors(Some(leaf), get_parent).take(self.nodes.len() + 1).collect();
        if chain.len() > self.nodes.len() {
            return Err((leaf, r#"the "parentUuid" links form a cycle"#));
        }
        chain.reverse();
        Ok(chain)
    }

    /// The records with the messages of `chain`. Parallel calls and their results branch off it, so
    /// each reply is completed from the whole tree.
    pub(super) fn list_messages(&self, chain: &[usize]) -> Vec<usize> {
        let mut members = HashMap::<usize, Vec<usize>>::default();
        for (index, node) in self.nodes.iter().enumerate().filter(|it| !it.1.role.is_empty()) {
            node.reply.into_iter().for_each(|reply| members.entry(reply).or_default().push(index));
        }
        let on_chain: HashSet<_> = chain.iter().copied().collect();
        let list_result_ids = |index: usize| {
            list(self.nodes[index].content).filter_map(|it| Object::new(it).string("tool_use_id"))
        };
        let mut messages = Vec::new();
        for &index in chain {
            let node = &self.nodes[index];
            if node.role == "user" {
                messages.push(index);
            } else if let Some(members) =
                node.reply.filter(|_| node.role == "assistant").and_then(|it| members.remove(&it))
            {
                let (results, parts): (Vec<_>, Vec<_>) =
                    members.into_iter().partition(|it| self.nodes[*it].is_result);
                // Replies have a block of white space before their thinking, and sessions continue.
                let is_padding = |index: &usize| is_whitespace_block(self.nodes[*index].content);
                let has_content = !parts.iter().all(is_padding);
                messages.extend(parts.iter().filter(|it| !(has_content && is_padding(it))));
                let (linked, branched): (Vec<_>, Vec<_>) =
                    results.into_iter().partition(|it| on_chain.contains(it));
                if !branched.is_empty() {
                    let blocks = parts.iter().flat_map(|it| list(self.nodes[*it].content));
                    let mut open_ids: HashSet<_> =
                        blocks.filter_map(|it| Object::new(it).string("id")).collect();
                    linked
                        .into_iter()
                        .flat_map(list_result_ids)
                        .for_each(|id| _ = open_ids.remove(id));
                    messages.extend(
                        branched
                            .into_iter()
                            .filter(|it| list_result_ids(*it).all(|id| open_ids.remove(id))),
                    );
                }
            }
        }
        messages
    }
}

fn is_whitespace_block(content: &str) -> bool {
    let mut blocks = list(if content.len() < 256 { content } else { "" }).map(Object::new);
    let text = blocks.next().map_or("", |block| block.value("text"));
    blocks.next().is_none() && is_blank(text) && text != "\"\""
}

fn parse_node<'a>(record: &Object<'a>) -> Result<Node<'a>, &'static str> {
    let uuid = record.string("uuid").unwrap_or_default();
    let node =
        Node { uuid, is_sidechain: record.value("isSidechain") == "true", ..Node::default() };
    // An API error is stored as an assistant's message, for display only.
    if !matches!(record.tag("type"), "user" | "assistant")
        || record.value("isApiErrorMessage") == "true"
    {
        return Ok(node);
    } else if uuid.is_empty() || !record.has("parentUuid") || !is_object(record.value("message")) {
        return Err(r#"a message's record must have "uuid", "parentUuid" and "message""#);
    }
    let (message, role) = (record.object("message"), record.tag("type"));
    let content = message.get("content").ok_or(r#"a message must have "content""#)?;
    let is_result = role == "user"
        && list(content).any(|block| Object::new(block).tag("type") == "tool_result");
    Ok(Node { role, content, is_result, message_id: message.tag("id"), ..node })
}
