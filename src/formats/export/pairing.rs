//! Links calls and results, and puts each turn's results directly after it.

use foldhash::HashMap;

use super::call_ids::CallIds;
use crate::formats::ChangeKind;
use crate::formats::entry::{Entry, Export, Kind, Role};
use crate::formats::object::{Object, is_string, strip_quotes};
use crate::recovery::CallStatus;

const STILL_RUNNING_TEXT: &str = "This tool call has not finished. Do not repeat it.";

/// The new order of the entries, as it is built.
struct Arrangement {
    order: Vec<usize>,
    is_ordered: Vec<bool>,
    /// The entries from this index on are synthesized results.
    stored_count: usize,
}

impl<'a> Export<'a> {
    pub(super) fn link_results(&mut self) {
        let provider = self.format.get_provider();
        let mut open_calls = HashMap::default();
        let (mut unlinked, mut links) = (Vec::new(), Vec::new());
        for (index, entry) in self.entries.iter().enumerate() {
            let identity = entry.tool.identity;
            let call = match entry.kind {
                Kind::Call => {
                    open_calls.insert(identity, index);
                    continue;
                }
                Kind::Result if entry.tool.is_progress => open_calls.get(&identity).copied(),
                Kind::Result => open_calls.remove(&identity),
                _ => continue,
            };
            match call {
                Some(call) => links.push((call, index)),
                None => unlinked.push(index),
            }
        }
        // A result may precede its call.
        links.extend(unlinked.into_iter().filter_map(|result| {
            let call = open_calls.remove(&self.entries[result].tool.identity)?;
            provider
                .can_answer(&self.entries[call], &self.entries[result])
                .then_some((call, result))
        }));
        for (call, result) in links {
            self.link(call, result);
        }
    }

    /// Gives a result the id of its call, and the shape that the call requires.
    fn link(&mut self, call_index: usize, result_index: usize) {
        let provider = self.format.get_provider();
        let indexes = [call_index, result_index];
        let Ok([call, result]) = self.entries.get_disjoint_mut(indexes) else { return };
        let is_late = call.tool.is_async && call.is_native() && result_index > call_index;
        result.is_detached = is_late || call.tool.partner.is_some();
        call.tool.partner.get_or_insert(result_index);
        (result.tool.partner, result.tool.name) = (Some(call_index), call.tool.name.clone());
        if !(result.is_native() && provider.get_schema().has_optional_ids) {
            let has_id = !strip_quotes(&call.tool.id).is_empty();
            if result.is_native() && has_id && !is_string(&result.tool.id) {
                let problem =
                    format!("the id in the result of {} is no string", call.describe_call());
                self.report.add(result.seq, ChangeKind::BadName, problem, "made one");
            }
            result.tool.id = call.tool.id.clone();
        }
        provider.adapt_result(call, result, self.repairs, &mut self.report);
    }

    /// Leaves no result missing, misplaced or without a call, and no invalid id.
    pub(super) fn arrange_results(&mut self, request: &Object<'_>) {
        let (provider, stored_count) = (self.format.get_provider(), self.entries.len());
        self.add_missing_results();
        let accepts_orphans = provider.accepts_orphans(request, &self.entries);
        let is_ordered = vec![false; self.entries.len()];
        let order = Vec::with_capacity(self.entries.len());
        let mut arrangement = Arrangement { order, is_ordered, stored_count };
        let (mut turn, mut ids) = (Vec::new(), CallIds::default());
        let mut first_results = HashMap::default();
        for index in 0..=stored_count {
            let entry = self.entries[..stored_count].get(index);
            if entry.is_some() && arrangement.is_ordered[index] {
                continue;
            }
            let ends_turn = |call: &usize| {
                entry.is_none_or(|it| it.role != Role::Assistant)
                    || provider.ends_turn(&self.entries, *call, index)
            };
            if turn.last().is_some_and(ends_turn) {
                ids.validate_turn(self, &turn);
                self.order_results(&turn, index, &mut arrangement);
                let results = turn.drain(..).filter_map(|call| self.entries[call].tool.partner);
                first_results.extend(results.map(|it| (self.entries[it].tool.identity, it)));
            }
            let Some(entry) = self.entries[..stored_count].get(index) else { break };
            match entry.kind {
                _ if arrangement.is_ordered[index] => continue,
                Kind::Call => turn.push(index),
                Kind::Result if entry.is_detached => {}
                Kind::Result if entry.tool.partner.is_some() => continue,
                Kind::Result if !accepts_orphans => {
                    let first = first_results.get(&entry.tool.identity).copied();
                    if !self.quote_result(index, first) {
                        continue;
                    }
                }
                _ => {}
            }
            arrangement.order.push(index);
        }
        self.copy_renamed_ids(&ids);
        let Arrangement { order, .. } = arrangement;
        if order.len() != self.entries.len() || !order.is_sorted() {
            let mut entries: Vec<_> = self.entries.drain(..).map(Some).collect();
            self.entries.extend(order.into_iter().filter_map(|index| entries[index].take()));
        }
    }

    fn copy_renamed_ids(&mut self, ids: &CallIds) {
        for index in 0..if ids.renamed_calls.is_empty() { 0 } else { self.entries.len() } {
            let partner = self.entries[index].tool.partner;
            if let Some(call) = partner.filter(|call| ids.renamed_calls.contains(call)) {
                self.entries[index].tool.id = self.entries[call].tool.id.clone();
            }
        }
    }

    fn add_missing_results(&mut self) {
        for index in 0..self.entries.len() {
            let call = &self.entries[index];
            let may_be_open = call.tool.may_be_open || call.tool.is_async && call.is_native();
            if call.kind != Kind::Call || call.tool.partner.is_some() || may_be_open {
                continue;
            }
            let (text, remedy) = match call.tool.is_async {
                true => (STILL_RUNNING_TEXT, "answered that it has not finished"),
                false => (
                    CallStatus::Indeterminate.standard_text(),
                    "answered that its outcome is unknown",
                ),
            };
            let problem = format!("{} to {:?} has no result", call.describe_call(), call.tool.name);
            self.report.add(call.seq, ChangeKind::MissingResult, problem, remedy);
            let mut result = Entry { kind: Kind::Result, ..Entry::inserted(call.seq, text) };
            result.tool.is_error = !call.tool.is_async;
            self.entries.push(result);
            self.link(index, self.entries.len() - 1);
        }
    }

    /// Appends the results of `calls` to `arrangement`, in log order, before the entry `next`.
    fn order_results(&mut self, calls: &[usize], mut next: usize, arrangement: &mut Arrangement) {
        let schema = self.format.get_provider().get_schema();
        let Arrangement { order, is_ordered, stored_count } = arrangement;
        let (stored_count, start) = (*stored_count, order.len());
        let partners = calls.iter().filter_map(|call| self.entries[*call].tool.partner);
        let mut results: Vec<_> = partners.filter(|it| !self.entries[*it].is_detached).collect();
        if results.is_empty() {
            return;
        }
        let is_tool_content = |index: &usize| {
            self.entries[*index].kind == Kind::Result || self.entries[*index].is_detached
        };
        let adjacent = (next..stored_count).take_while(is_tool_content);
        results.extend(adjacent.filter(|it| self.entries[*it].is_detached && !is_ordered[*it]));
        results.sort_unstable();
        let user_message =
            self.entries[..stored_count].get(next).filter(|it| it.role == Role::User);
        let mut group = user_message.map(|it| it.group);
        for index in results {
            next += is_ordered[next.min(stored_count)..stored_count]
                .iter()
                .take_while(|it| **it)
                .count();
            is_ordered[index] = true;
            let result = &mut self.entries[index];
            let role = Object::new(&result.message).tag("role");
            let is_split = schema.has_single_result_message && group != Some(result.group);
            let is_misplaced = index != next
                || matches!(role, "assistant" | "model" | "system" | "developer")
                || is_split && result.is_native() && order.len() > start;
            order.push(index);
            if index < stored_count && !is_misplaced {
                result.group =
                    if is_split { *group.get_or_insert(result.group) } else { result.group };
                group = Some(result.group);
                continue;
            }
            if index < stored_count && result.kind == Kind::Result {
                let problem =
                    format!("the result of {} does not follow it", result.describe_call());
                self.report.add(result.seq, ChangeKind::MisplacedResult, problem, "moved there");
            }
            (result.message, result.is_inserted) = ("".into(), true);
            result.group = *group.get_or_insert(usize::MAX - index);
        }
        // Without ids, only the order says which call a result answers.
        let is_rearranged =
            |it: &usize| !self.entries[*it].is_native() || self.entries[*it].is_inserted;
        if schema.has_optional_ids && order[start..].iter().any(is_rearranged) {
            order[start..].sort_by_key(|index| self.entries[*index].tool.partner);
        }
    }
}
