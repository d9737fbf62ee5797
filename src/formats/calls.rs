//! Gives each call a unique id, and finds the call that a result answers.

use std::borrow::Cow;
use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use crate::event::json::unquote;
use crate::event::{Digest, check_name};

/// Bounds the search in a turn that has many calls with one id.
const MAX_CANDIDATES: usize = 128;

pub(super) struct Call<'a> {
    pub call_id: Cow<'a, str>,
    pub tool: Cow<'a, str>,
    /// The provider's id, as [`normalize_id`] returns it.
    provider_id: Cow<'a, str>,
    turn: usize,
    /// The types that its result may have, the correct one first. Empty if any type is accepted.
    result_types: &'static [&'static str],
    pub is_open: bool,
    /// Why it must not run.
    pub denial: Option<String>,
}

#[derive(Default)]
struct CallsWithSameId {
    open: SmallVec<usize, 1>,
    last_answered: Option<usize>,
}

/// What identifies the call of a result.
#[derive(Clone, Copy)]
pub(super) struct ResultKey<'a, 'k> {
    /// As JSON; `null` if absent.
    pub id: &'a str,
    pub tool: &'k str,
    pub result_type: &'k str,
    /// The call or the result may lack the id; they then pair by `tool` and order.
    pub is_id_optional: bool,
}

#[derive(Default)]
pub(super) struct Calls<'a> {
    pub all: Vec<Call<'a>>,
    by_provider_id: HashMap<Cow<'a, str>, CallsWithSameId>,
    used_ids: HashSet<Cow<'a, str>>,
    /// The indexes of the latest turn's calls.
    latest_turn: VecDeque<usize>,
}

impl<'a> Calls<'a> {
    /// Adds a call that an earlier batch recorded, and that has no result.
    pub(super) fn inherit(&mut self, call_id: &str, tool: &str) {
        let provider_id = strip_id_suffix(call_id).to_owned().into();
        self.insert(call_id.to_owned().into(), provider_id, tool.to_owned().into(), 0, &[]);
    }

    /// Adds a call. `id` is JSON.
    pub(super) fn open(
        &mut self,
        id: &'a str,
        tool: Cow<'a, str>,
        turn: usize,
        result_types: &'static [&'static str],
    ) -> &Call<'a> {
        let tool = if is_valid_name(&tool) { tool } else { "unknown".into() };
        let provider_id = normalize_id(id);
        self.insert(self.make_unique(provider_id.clone()), provider_id, tool, turn, result_types)
    }

    fn insert(
        &mut self,
        call_id: Cow<'a, str>,
        provider_id: Cow<'a, str>,
        tool: Cow<'a, str>,
        turn: usize,
        result_types: &'static [&'static str],
    ) -> &Call<'a> {
        let index = self.all.len();
        if self.all.last().is_some_and(|last| last.turn != turn) {
            self.latest_turn.clear();
        }
        self.latest_turn.push_back(index);
        self.used_ids.insert(call_id.clone());
        self.by_provider_id.entry(provider_id.clone()).or_default().open.push(index);
        let (is_open, denial) = (true, None);
        self.all.push(Call { call_id, tool, provider_id, turn, result_types, is_open, denial });
        &self.all[index]
    }

    /// The index of the open call that a result answers: of the latest turn's calls with its id,
    /// the first that best matches its type and tool.
    pub(super) fn find_open(&mut self, key: ResultKey<'a, '_>) -> Option<usize> {
        if !key.is_id_optional {
            return self.find_by_id(key);
        }
        let has_id = !matches!(key.id, "null" | "\"\"");
        has_id.then(|| self.find_by_id(key)).flatten().or_else(|| {
            while self.latest_turn.pop_front_if(|index| !self.all[*index].is_open).is_some() {}
            let missing_id = normalize_id("null");
            self.latest_turn.iter().copied().take(MAX_CANDIDATES).find(|index| {
                let call = &self.all[*index];
                call.is_open && call.tool == key.tool && (!has_id || call.provider_id == missing_id)
            })
        })
    }

    fn find_by_id(&self, key: ResultKey<'a, '_>) -> Option<usize> {
        let open = &self.by_provider_id.get(&normalize_id(key.id))?.open;
        let last_turn = self.all[*open.last()?].turn;
        let start = open.partition_point(|index| self.all[*index].turn < last_turn);
        let accepts_type = |index: &usize| {
            let types = self.all[*index].result_types;
            types.is_empty() || types.contains(&key.result_type)
        };
        let rank = |index: &usize| {
            let call = &self.all[*index];
            let name = call.tool.rsplit('.').next().unwrap_or_default();
            let is_other_type = call.result_types.first().is_some_and(|it| *it != key.result_type);
            (is_other_type, call.tool != key.tool && name != key.tool)
        };
        open[start..].iter().copied().take(MAX_CANDIDATES).filter(accepts_type).min_by_key(rank)
    }

    /// Closes the call that a result answers, and returns its `call_id` and tool. With no open
    /// call, the result is a duplicate or an orphan, which the resolver reports.
    pub(super) fn close(&mut self, key: ResultKey<'a, '_>) -> (Cow<'a, str>, Cow<'a, str>) {
        let found = self.find_open(key);
        let provider_id =
            found.map_or_else(|| normalize_id(key.id), |index| self.all[index].provider_id.clone());
        let answered = self.by_provider_id.get_mut(&provider_id).and_then(|calls| {
            if let Some(index) = found {
                if let Ok(position) = calls.open.binary_search(&index) {
                    calls.open.remove(position);
                }
                calls.last_answered = found;
            }
            calls.last_answered
        });
        match answered.map(|index| &mut self.all[index]) {
            Some(call) => {
                call.is_open = false;
                (call.call_id.clone(), call.tool.clone())
            }
            None => (self.make_unique(provider_id), "unknown".into()),
        }
    }

    fn make_unique(&self, id: Cow<'a, str>) -> Cow<'a, str> {
        if !self.used_ids.contains(&id) {
            return id;
        }
        let mut ids = (self.used_ids.len() + 1..).map(|number| format!("{id}~{number}"));
        ids.find(|id| !self.used_ids.contains(&**id)).unwrap_or_default().into()
    }
}

/// `call_id` without the `~N` suffixes that made it unique.
pub(super) fn strip_id_suffix(mut call_id: &str) -> &str {
    while let Some((stem, number)) = call_id.rsplit_once('~')
        && number.parse::<u64>().is_ok()
    {
        call_id = stem;
    }
    call_id
}

/// Maps a provider's id, given as JSON, to a valid `call_id`, the same in every batch. The
/// original stays in the event's `provider`.
fn normalize_id(id: &str) -> Cow<'_, str> {
    let text = if id == "null" { "".into() } else { unquote(id).unwrap_or(id.into()) };
    if is_valid_name(&text) {
        return text;
    }
    let digest = Digest::of(&*text).to_string();
    format!("call-{}", &digest["sha256:".len()..][..16]).into()
}

fn is_valid_name(text: &str) -> bool {
    // The rest of the limit on a name is reserved for a suffix.
    text.len() <= 512 && check_name("", text).is_ok()
}
