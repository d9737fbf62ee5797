use std::path::Path;

use keelog::{Log, Run};
use serde_json::value::RawValue;

use super::{Appender, SESSIONS, Store};
use crate::support::load::{self, Bulk};

struct Keelog {
    log: Log,
    bulk: Option<Bulk>,
}

struct FinishOnDrop(Run);

impl FinishOnDrop {
    fn append(&self, payload: &RawValue) {
        self.0.custom("step", payload).unwrap();
    }
}

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        self.0.clone().finish().unwrap();
    }
}

pub fn open(dir: &Path, _: u64) -> Box<dyn Store> {
    Box::new(Keelog { log: Log::open(dir).unwrap().0, bulk: None })
}

impl Store for Keelog {
    fn appender(&self, session: usize) -> Appender<'_> {
        let run = FinishOnDrop(load::start(&self.log, session));
        Box::new(move |payload| run.append(payload))
    }

    fn round(&mut self, _: usize, payloads: &[Box<RawValue>]) {
        let bulk = self.bulk.get_or_insert_with(|| Bulk::new(&self.log, 0..SESSIONS));
        bulk.round(payloads.iter().map(|it| &**it));
    }

    fn work_until_killed(&mut self, next_round: usize, payloads: &[Box<RawValue>]) {
        load::work_until_killed(&self.log, SESSIONS + next_round * 20, payloads);
    }

    fn read_all(&mut self) -> usize {
        load::read_all(&self.log.reader())
    }

    fn read_session(&self, session: usize) -> Option<usize> {
        Some(load::payload_bytes(
            self.log.reader().events(&load::session_name(session), 1).unwrap(),
        ))
    }

    fn compact(&mut self) {
        self.log.vacuum().unwrap();
    }
}

impl Drop for Keelog {
    fn drop(&mut self) {
        self.bulk.take().into_iter().for_each(Bulk::finish);
    }
}
