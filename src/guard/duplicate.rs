//! The rule that no model repeats an effect whose result it has not seen.

use std::hash::{DefaultHasher, Hash, Hasher};

use foldhash::HashMap;

use super::record::{CallRecord, RecordState};
use crate::event::{Json, Mode};

/// What the model that has made a call knows of an equal, recorded one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Visibility {
    /// The model's input had the recorded result.
    Seen,
    /// It did not.
    Unseen,
    /// The two calls are of one reply, or of agents that run in parallel.
    Concurrent,
}

/// Equal for calls that ask for the same effect.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Signature {
    /// The `asked` note, with which an adapter identifies a call whose arguments it may change.
    Declared(String),
    /// The tool, and the canonical arguments.
    Derived(String, String),
}

impl Signature {
    pub(super) fn new(tool: &str, args: &Json<'_>, notes: Option<&Json<'_>>) -> Self {
        if let Some(asked) = notes.and_then(|notes| notes.get("asked")) {
            return Signature::Declared(asked.text().into());
        }
        // Providers send arguments as JSON text, whose spacing and key order vary.
        let decoded = args.as_str().and_then(|text| Some(Json::parse(&text).ok()?.canonical()));
        Signature::Derived(tool.into(), decoded.unwrap_or_else(|| args.canonical()))
    }

    fn from_record(record: &CallRecord) -> Self {
        Signature::new(&record.tool, &record.args, record.notes.as_ref())
    }

    fn compute_hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// The indexes of a ledger's records, by the hash of their signature. Lookups extend it.
#[derive(Default)]
pub(super) struct SignatureIndex {
    record_count: usize,
    by_hash: HashMap<u64, Vec<usize>>,
}

impl SignatureIndex {
    /// Returns the latest effect or denial before `before_seq` that has `signature`.
    pub(super) fn find_latest<'a>(
        &mut self,
        records: &'a [CallRecord],
        signature: &Signature,
        before_seq: u64,
    ) -> Option<&'a CallRecord> {
        for (index, record) in records.iter().enumerate().skip(self.record_count) {
            let hash = Signature::from_record(record).compute_hash();
            self.by_hash.entry(hash).or_default().push(index);
        }
        self.record_count = records.len();
        let indexes = self.by_hash.get(&signature.compute_hash())?;
        let end = indexes.partition_point(|index| records[*index].seq < before_seq);
        indexes[..end].iter().rev().map(|index| &records[*index]).find(|record| {
            (record.state == RecordState::Denied || may_have_had_effect(record))
                && Signature::from_record(record) == *signature
        })
    }
}

/// An error that the tool itself has reported is a definite failure.
fn may_have_had_effect(record: &CallRecord) -> bool {
    record.state == RecordState::Completed
        && record.mode != Some(Mode::ReplaySafe)
        && (!record.is_error || record.is_settled)
}
