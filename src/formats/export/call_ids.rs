//! Replaces the call ids that a provider rejects, identically in every export.

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};

use crate::formats::ChangeKind;
use crate::formats::entry::Export;
use crate::formats::fields::Field;
use crate::formats::object::{Object, strip_quotes};
use crate::formats::text::quoted;

#[derive(Default)]
pub(super) struct CallIds {
    turn: usize,
    last_turn_by_id: HashMap<CompactString, usize>,
    generated: HashSet<String>,
    /// The indexes of the calls whose id was replaced.
    pub renamed_calls: HashSet<usize>,
}

impl CallIds {
    /// `turn` has the indexes of one turn's calls.
    pub(super) fn validate_turn(&mut self, export: &mut Export<'_>, turn: &[usize]) {
        let provider = export.format.get_provider();
        self.turn += 1;
        for &index in turn {
            let call = &export.entries[index];
            let id = strip_quotes(&call.tool.id);
            let needs_no_id = || {
                let fields = || provider.get_call_fields(&Object::new(&call.tool.template));
                provider.get_schema().has_optional_ids || matches!(fields().id, Field::Absent)
            };
            if call.is_native() && matches!(&*call.tool.id, "null" | "\"\"") && needs_no_id() {
                continue;
            }
            let is_valid = !id.is_empty() && provider.is_valid_call_id(id, call.is_native());
            let may_repeat = || {
                let result = call.tool.partner.map(|index| &export.entries[index]);
                call.is_native() && provider.allows_repeated_id(result)
            };
            let last_turn = self.last_turn_by_id.insert(id.into(), self.turn);
            let is_in_use = last_turn.is_some_and(|turn| turn == self.turn || !may_repeat())
                || self.generated.contains(id);
            if is_valid && !is_in_use {
                continue;
            }
            let problem = match (&*call.tool.id, is_valid) {
                ("null", _) => format!("a call to {:?} has no id", call.tool.name),
                (_, true) => format!("the id of {} is in use", call.describe_call()),
                _ => format!("the id of {} is malformed or too long", call.describe_call()),
            };
            export.report.add(call.seq, ChangeKind::BadName, problem, "given a new one");
            export.entries[index].tool.id = quoted(&self.generate(call.seq)).into();
            self.renamed_calls.insert(index);
        }
    }

    fn generate(&mut self, seq: u64) -> String {
        let mut ids = (1..).map(|attempt| format!("call_{seq}_{attempt}"));
        let id = ids
            .find(|id| !self.last_turn_by_id.contains_key(&**id) && !self.generated.contains(id));
        self.generated.extend(id.clone());
        id.unwrap_or_default()
    }
}
