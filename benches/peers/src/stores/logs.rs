use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_lite::{future::block_on, stream};
use okaywal::{Configuration, EntryId, LogManager, ReadChunkResult, SegmentReader, WriteAheadLog};
use protobuf::well_known_types::BytesValue;
use raft_engine::{Engine, LogBatch, MessageExt, ReadableSize};
use serde_json::value::RawValue;
use writeahead::{SimpleFile, WriteAhead, WriteAheadOptions};

use super::{Appender, BULK_BYTES, SESSIONS, Store};
use crate::support::look_at;

struct Okaywal {
    configuration: Configuration,
    log: Option<WriteAheadLog>,
}

/// okaywal hands its entries over as it recovers, and leaves it to this to check them.
#[derive(Clone, Debug, Default)]
struct Recovered(Arc<AtomicUsize>);

impl LogManager for Recovered {
    fn recover(&mut self, entry: &mut okaywal::Entry<'_>) -> io::Result<()> {
        while let ReadChunkResult::Chunk(mut chunk) = entry.read_chunk()? {
            self.0.fetch_add(look_at(&chunk.read_all()?), Relaxed);
            assert!(chunk.check_crc()?);
        }
        Ok(())
    }

    fn checkpoint_to(
        &mut self,
        _: EntryId,
        _: &mut SegmentReader,
        _: &WriteAheadLog,
    ) -> io::Result<()> {
        Ok(())
    }
}

/// It discards entries at a checkpoint, so it gets one large segment.
pub fn okaywal(dir: &Path, bytes: u64) -> Box<dyn Store> {
    let configuration = Configuration::default_for(dir).preallocate_bytes(bytes as u32);
    let configuration = configuration.checkpoint_after_bytes(u64::MAX).buffer_bytes(512 << 10);
    Box::new(Okaywal {
        log: Some(configuration.clone().open(Recovered::default()).unwrap()),
        configuration,
    })
}

impl Okaywal {
    fn commit<'a>(&self, payloads: impl Iterator<Item = &'a RawValue>) {
        let mut entry = self.log.as_ref().unwrap().begin_entry().unwrap();
        payloads.for_each(|payload| _ = entry.write_chunk(payload.get().as_bytes()).unwrap());
        entry.commit().unwrap();
    }
}

impl Store for Okaywal {
    fn appender(&self, _: usize) -> Appender<'_> {
        Box::new(|payload| self.commit([payload].into_iter()))
    }

    fn round(&mut self, _: usize, payloads: &[Box<RawValue>]) {
        self.commit(payloads.iter().map(|it| &**it));
    }

    fn read_all(&mut self) -> usize {
        self.log.take().unwrap().shutdown().unwrap();
        let bytes = Recovered::default();
        self.log = Some(self.configuration.clone().open(bytes.clone()).unwrap());
        bytes.0.load(Relaxed)
    }
}

struct Raft(Engine);

/// An entry is its index, then the payload.
impl MessageExt for Raft {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        u64::from_le_bytes(*entry.value.first_chunk().unwrap())
    }
}

/// It prefills from its second file on, so small loads get small files.
pub fn raft_engine<const COMPRESSES: bool>(dir: &Path, bytes: u64) -> Box<dyn Store> {
    let mut config = raft_engine::Config {
        dir: dir.to_str().unwrap().into(),
        target_file_size: ReadableSize(bytes / 8),
        prefill_for_recycle: bytes != BULK_BYTES,
        prefill_limit: Some(ReadableSize(bytes)),
        ..Default::default()
    };
    if !COMPRESSES {
        config.batch_compression_threshold = ReadableSize(0);
    }
    Box::new(Raft(Engine::open(config).unwrap()))
}

fn add(batch: &mut LogBatch, session: usize, index: usize, payload: &RawValue) {
    let value = [&(index as u64 + 1).to_le_bytes(), payload.get().as_bytes()].concat();
    batch
        .add_entries::<Raft>(session as u64 + 1, &[BytesValue { value, ..Default::default() }])
        .unwrap();
}

impl Store for Raft {
    fn appender(&self, session: usize) -> Appender<'_> {
        let (mut batch, mut indexes) = (LogBatch::default(), 0..);
        Box::new(move |payload| {
            add(&mut batch, session, indexes.next().unwrap(), payload);
            self.0.write(&mut batch, true).unwrap();
        })
    }

    fn round(&mut self, round: usize, payloads: &[Box<RawValue>]) {
        let mut batch = LogBatch::with_capacity(SESSIONS);
        payloads
            .iter()
            .enumerate()
            .for_each(|(session, payload)| add(&mut batch, session, round, payload));
        self.0.write(&mut batch, true).unwrap();
    }

    /// In the order written, in which its cache of one batch serves it best.
    fn read_all(&mut self) -> usize {
        let entry = |region, index| {
            look_at(&self.0.get_entry::<Raft>(region, index).unwrap().unwrap().value[8..])
        };
        let round = |index| (1..=SESSIONS as u64).map(|region| entry(region, index)).sum::<usize>();
        (1..=self.0.last_index(1).unwrap()).map(round).sum()
    }

    fn read_session(&self, session: usize) -> Option<usize> {
        let (region, mut entries) = (session as u64 + 1, Vec::new());
        self.0
            .fetch_entries_to::<Raft>(region, 1, self.0.last_index(region)? + 1, None, &mut entries)
            .unwrap();
        Some(entries.iter().map(|entry| look_at(&entry.value[8..])).sum())
    }

    fn compact(&mut self) {
        self.0.purge_expired_files().unwrap();
    }
}

pub fn writeahead(dir: &Path, _: u64) -> Box<dyn Store> {
    let mut log = WriteAhead::<SimpleFile>::with_options(WriteAheadOptions {
        log_dir: dir.into(),
        ..Default::default()
    });
    log.start().unwrap();
    Box::new(log)
}

impl Store for WriteAhead<SimpleFile> {
    fn appender(&self, _: usize) -> Appender<'_> {
        let writer = self.writer().unwrap();
        Box::new(move |payload| _ = block_on(writer.write(payload.get().into())).unwrap())
    }

    fn round(&mut self, _: usize, payloads: &[Box<RawValue>]) {
        block_on(self.write_batch(payloads.iter().map(|it| it.get().into()).collect())).unwrap();
    }

    fn read_all(&mut self) -> usize {
        stream::block_on(self.create_stream().unwrap())
            .map(|record| look_at(&record.unwrap().1))
            .sum()
    }
}
