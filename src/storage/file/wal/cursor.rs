//! Reads verified records, in order or by position.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use prefetch_index::prefetch_index;

use super::block::Records;
use super::dir::SegmentFile;
use super::mapping::Mapping;
use super::record::{FOOTER_LEN, Frame, HEADER_LEN, Kind};
use super::segment::{Segment, Segments, find_in};
use crate::error::{AtPath, Damage, StorageError, StorageResult as Result};
use crate::fs::BLOCK;
use crate::storage::position::{FIRST_OFFSET, Position};

/// How much of the newest segment is read at once, at first and at most.
const READ_AHEAD: Range<usize> = 2 << 10..256 << 10;
/// How much of a mapping a sequential read populates at once.
const POPULATE_AHEAD_BYTES: usize = 256 << 10;
const PREFETCHED_LINES: usize = 6;
/// In the order of the log, decompressed records lie far apart.
const PREFETCHED_RECORDS: usize = 6;

/// What comes next in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScanItem {
    /// Its payload is [`Cursor::payload`].
    Record(Position, Kind),
    /// Acknowledged records may be missing here.
    Gap,
}

/// Records of a compressed file, which the cursor reads instead of its window.
struct Decompressed {
    records: Arc<Records>,
    /// They are all of the file's, and not those of one block.
    is_whole_file: bool,
    next_index: usize,
}

pub(crate) struct Cursor {
    segments: Arc<Segments>,
    at: Position,
    end: Position,
    /// By the number of each file's first segment.
    pinned: BTreeMap<u32, Segment>,
    current: Option<Segment>,
    decompressed: Option<Decompressed>,
    /// The positions that are in memory, and their bytes.
    window: Range<Position>,
    bytes: Bytes,
    /// The mapping that `bytes` are part of, and their offset in it.
    mapping: Option<(Arc<Mapping>, usize)>,
    /// The part of `bytes` that can be read without a page fault.
    readable: Range<usize>,
    /// The second in which the window was loaded.
    loaded_at: u64,
    salt: u64,
    payload: Range<usize>,
}

impl Cursor {
    /// A cursor over the records from `at` up to `end`, which must be durable.
    pub(crate) fn new(segments: &Arc<Segments>, at: Position, end: Position) -> Self {
        Cursor {
            segments: segments.clone(),
            at,
            end,
            pinned: BTreeMap::new(),
            current: None,
            decompressed: None,
            window: at..at,
            bytes: Bytes::new(),
            mapping: None,
            readable: 0..0,
            loaded_at: 0,
            salt: 0,
            payload: 0..0,
        }
    }

    /// Keeps the segments ahead open, so that a vacuum cannot change what this cursor sees, and
    /// returns the latest vacuum that has rewritten one.
    ///
    /// Vacuum goes from old to new and this from new to old, so whatever is left of a deleted
    /// session comes with its tombstone. A bad file is reported when the cursor reaches it.
    pub(crate) fn pin(&mut self) -> u32 {
        let (last, mut latest_vacuum) = (self.end.segment(), 0);
        let mut number = last;
        while number >= self.at.segment().max(1) {
            if let Ok(segment) = self.segments.load(number, last) {
                let header = segment.get_header();
                (number, latest_vacuum) = (header.number, latest_vacuum.max(header.compacted_in));
                // A merged file replaces what is left of those that it was made from.
                self.pinned
                    .extract_if(number..=header.get_range().last, |_, _| true)
                    .for_each(drop);
                self.pinned.insert(number, segment);
            }
            number -= 1;
        }
        latest_vacuum
    }

    /// Returns the position of the next record.
    pub(crate) fn get_position(&self) -> Position {
        self.at
    }

    /// Moves the end further on.
    pub(crate) fn extend(&mut self, end: Position) {
        if end.segment() > self.end.segment() {
            self.pinned.remove(&self.end.segment());
            (self.current, self.window) = (None, self.at..self.at);
        }
        self.end = self.end.max(end);
    }

    /// Makes the next read check its file again. A caller that has paused calls this first.
    pub(crate) fn discard_window(&mut self) {
        (self.window, self.mapping) = (self.at..self.at, None);
    }

    /// Moves on to the first record at or after the current position, which may be any number.
    pub(crate) fn align(&mut self) -> Result<()> {
        let target = self.at.max(Position::start_of(self.at.segment().max(1)));
        self.at = target;
        if target >= self.end
            || self.select_file(target).is_ok_and(|it| it.as_compressed().is_some())
            || matches!(self.read_at("", target), Ok(Some(_)))
        {
            return Ok(());
        }
        self.at = Position::start_of(target.segment());
        while let Some(found) = self.next()? {
            match found {
                ScanItem::Record(position, _) if position >= target => {
                    self.at = position;
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<ScanItem>> {
        while self.at < self.end {
            if !self.window.contains(&self.at) {
                match self.next_outside_window()? {
                    None => continue,
                    item => return Ok(item),
                }
            }
            let position = self.at;
            // The processor's own prefetching stops at the end of each page.
            self.prefetch_from(self.get_index(position) + BLOCK / 2);
            let frame = self.read_frame(position, POPULATE_AHEAD_BYTES)?;
            self.at = position.plus(frame.len);
            return Ok(Some(ScanItem::Record(position, frame.kind)));
        }
        Ok(None)
    }

    /// Returns the next item, or else moves the window or the position on.
    #[inline(never)]
    fn next_outside_window(&mut self) -> Result<Option<ScanItem>> {
        if let Some(file) = self.select_file(self.at)?.as_compressed().cloned() {
            if self.decompressed.as_ref().is_none_or(|it| !it.is_whole_file) {
                // Two files' records need not be in memory at once.
                self.set_decompressed(Arc::default(), false);
                self.set_decompressed(Arc::new(file.read_all()?), true);
            }
            if let Some(position) = self.seek_decompressed(self.at) {
                let end = position.plus(HEADER_LEN + self.payload.len() + FOOTER_LEN);
                self.at = if position < self.end { end } else { self.end };
                return Ok(
                    (position < self.end).then_some(ScanItem::Record(position, Kind::LastData))
                );
            }
        } else {
            self.load(self.at, HEADER_LEN)?;
            if !self.window.is_empty() {
                self.at = self.at.max(self.window.start.min(self.end));
                return Ok(None);
            }
        }
        let (last, is_gap) = match &self.current {
            Some(Segment::Sealed(it)) => {
                (it.header.get_range().last, it.next.previous_tail.is_gap())
            }
            _ => (self.at.segment(), false),
        };
        self.at = Position::start_of(last + 1).min(self.end);
        Ok(is_gap.then_some(ScanItem::Gap))
    }

    /// Reads the record of `session` at `position`. `None` if a vacuum has removed it.
    #[inline(always)]
    pub(crate) fn read_at(&mut self, session: &str, position: Position) -> Result<Option<Kind>> {
        if !self.window.contains(&position) {
            if self.seek_decompressed(position) == Some(position) {
                return Ok(Some(Kind::LastData));
            }
            if !self.load_record(session, position)? {
                return Ok(None);
            }
            if self.decompressed.is_some() {
                return Ok(Some(Kind::LastData));
            }
        }
        self.read_frame(position, HEADER_LEN).map(|frame| Some(frame.kind))
    }

    /// Loads the window or the block that has the record, and returns whether there is one.
    fn load_record(&mut self, session: &str, position: Position) -> Result<bool> {
        let Some(file) = self.select_file(position)?.as_compressed().cloned() else {
            return self.load(position, HEADER_LEN).map(|()| self.window.contains(&position));
        };
        let Some(index) = file.get_directory()?.find_block(session, position) else {
            return Ok(false);
        };
        self.set_decompressed(self.segments.blocks.get(&file, index)?, false);
        Ok(self.seek_decompressed(position) == Some(position))
    }

    fn set_decompressed(&mut self, records: Arc<Records>, is_whole_file: bool) {
        self.discard_window();
        self.bytes = records.bytes.clone();
        self.decompressed = Some(Decompressed { records, is_whole_file, next_index: 0 });
    }

    /// Selects the payload of the first decompressed record at or after `position`.
    #[inline]
    fn seek_decompressed(&mut self, position: Position) -> Option<Position> {
        let Decompressed { records, is_whole_file, next_index } = self.decompressed.as_mut()?;
        let index = records.seek(position, *next_index);
        let (position, payload) = records.entries.get(index)?.clone();
        *next_index = index + 1;
        let ahead = records.entries.get(index + PREFETCHED_RECORDS).filter(|_| *is_whole_file);
        if let Some(start) = ahead.map(|entry| entry.1.start) {
            self.prefetch_from(start as usize);
        }
        self.payload = payload.start as usize..payload.end as usize;
        Some(position)
    }

    /// The payload of the record that was read last.
    #[inline]
    pub(crate) fn get_payload(&self) -> &[u8] {
        &self.bytes[self.payload.clone()]
    }

    /// The same, in a buffer that outlives the cursor's next move.
    pub(crate) fn share_payload(&self) -> Bytes {
        self.bytes.slice(self.payload.clone())
    }

    /// Prefetches the start of a record that is soon to be read. False if it is
    /// outside the window.
    #[inline]
    pub(crate) fn prefetch(&self, position: Position) -> bool {
        self.window.contains(&position) && {
            self.prefetch_from(self.get_index(position));
            true
        }
    }

    #[inline(always)]
    fn prefetch_from(&self, index: usize) {
        (0..PREFETCHED_LINES).for_each(|line| prefetch_index(&self.bytes[..], index + line * 64));
    }

    pub(crate) fn build_damage_error(&self, at: Position, damage: Damage) -> StorageError {
        self.segments.diagnose(self.segments.dir.build_damage_error(at, damage))
    }

    #[inline]
    fn get_index(&self, position: Position) -> usize {
        (position.offset() - self.window.start.offset()) as usize
    }

    /// The readable bytes from `position` on.
    #[inline]
    fn get_bytes_from(&self, position: Position) -> &[u8] {
        self.bytes.get(self.get_index(position)..self.readable.end).unwrap_or_default()
    }

    /// Reads the record at `position`. If it is not readable yet, `ahead` bytes are made so.
    #[inline(always)]
    fn read_frame(&mut self, position: Position, ahead: usize) -> Result<Frame> {
        if !self.readable.contains(&self.get_index(position)) {
            self.populate(position, ahead)?;
        }
        self.parse_in_window(position).map_or_else(|| self.parse_past_window(position, ahead), Ok)
    }

    /// Makes up to `len` bytes from `position` readable, if the window is mapped.
    #[inline]
    fn populate(&mut self, position: Position, len: usize) -> Result<()> {
        let Some((mapping, base)) = &self.mapping else { return Ok(()) };
        let (start, window_len) = (self.get_index(position), self.bytes.len());
        let range = base + start..base + start.saturating_add(len).min(window_len);
        match mapping.populate(range, self.loaded_at) {
            Ok(it) => self.readable = it.start.saturating_sub(*base)..window_len.min(it.end - base),
            Err(error) => return Err(self.segments.diagnose_mapping(position.segment(), error)),
        }
        Ok(())
    }

    #[inline(always)]
    fn parse_in_window(&mut self, position: Position) -> Option<Frame> {
        let frame = Frame::parse(self.get_bytes_from(position), self.salt, position.offset())?;
        let (index, payload) = (self.get_index(position), frame.get_payload_range());
        self.payload = index + payload.start..index + payload.end;
        Some(frame)
    }

    /// The record is longer than the readable bytes, or else it is bad.
    #[cold]
    fn parse_past_window(&mut self, position: Position, ahead: usize) -> Result<Frame> {
        self.make_readable(position, HEADER_LEN, ahead)?;
        let head = Frame::parse_header(self.get_bytes_from(position), self.salt, position.offset());
        if let Some(frame) = head.filter(|frame| frame.len > self.get_bytes_from(position).len()) {
            self.make_readable(position, frame.len, ahead)?;
        }
        self.parse_in_window(position)
            .ok_or_else(|| self.build_damage_error(position, Damage::BadRecord))
    }

    fn make_readable(&mut self, position: Position, len: usize, ahead: usize) -> Result<()> {
        // A sequential read checks the file's length again, since its caller may have paused.
        if ahead > HEADER_LEN || self.get_index(position) + len > self.bytes.len() {
            self.load(position, len)?;
        }
        self.populate(position, len.max(ahead))
    }

    /// Makes the file that has `position` the current one.
    #[inline]
    fn select_file(&mut self, position: Position) -> Result<&Segment> {
        let number = position.segment();
        if position >= self.end || position.offset() < FIRST_OFFSET {
            return Err(self.build_damage_error(position, Damage::BadRecord));
        }
        if self.current.as_ref().is_none_or(|it| !it.get_header().get_range().contains(number)) {
            self.decompressed = None;
            let first = find_in(&self.pinned, number).map(|it| it.get_header().number);
            self.current = Some(match first.and_then(|first| self.pinned.remove(&first)) {
                Some(segment) => segment,
                None => self.segments.get(number, self.end.segment())?,
            });
        }
        Ok(self.current.as_ref().expect("it was just set"))
    }

    /// Moves the window to the first bytes at or after `position` in its segment, if it has any.
    fn load(&mut self, position: Position, at_least: usize) -> Result<()> {
        let (number, offset) = (position.segment(), position.offset());
        let is_sequential =
            self.window.end.plus(READ_AHEAD.start) >= position && self.window.start <= position;
        let last_len = std::mem::take(&mut self.bytes).len();
        let (previous, previous_start) = (self.mapping.take(), self.window.start);
        (self.window, self.readable) = (position..position, 0..0);
        self.decompressed = None;
        self.select_file(position)?;
        let current = self.current.as_ref().expect("it was selected");
        let (start, mapping, range) = match current {
            Segment::Sealed(sealed) => {
                let Some(extent) = sealed.find_extent(offset) else { return Ok(()) };
                let stored = extent.stored_at as usize..(extent.stored_at + extent.len) as usize;
                self.salt = sealed.header.salt;
                (extent.offset, sealed.mapping.clone(), stored)
            }
            Segment::Open(open) => {
                let (SegmentFile { file, path, header, .. }, end) =
                    (&open.segment, self.end.offset());
                self.salt = header.salt;
                let Some((mapping, len)) = open.map_durable(offset as usize + at_least, end)?
                else {
                    let ahead = if is_sequential { last_len * 4 } else { 0 };
                    let target = ahead.clamp(READ_AHEAD.start, READ_AHEAD.end).max(at_least);
                    let left = end.min(header.size).saturating_sub(offset) as usize;
                    let mut buffer = vec![0; target.min(left)];
                    match file.read_fully(offset.into(), &mut buffer).at("read", path)? {
                        0 => return Err(self.build_damage_error(position, Damage::WrongLength)),
                        len => buffer.truncate(len),
                    }
                    self.window = position..position.plus(buffer.len());
                    (self.readable, self.bytes) = (0..buffer.len(), buffer.into());
                    return Ok(());
                };
                (FIRST_OFFSET, mapping, 0..len)
            }
        };
        let start = Position::new(number, start);
        // Moving to the next extent of a compacted segment needs no new check.
        if previous.is_none_or(|it| !Arc::ptr_eq(&it.0, &mapping)) || start == previous_start {
            mapping.check_length().map_err(|it| self.segments.diagnose_mapping(number, it))?;
            self.loaded_at = self.segments.dir.disk.steady_clock().as_secs();
        }
        self.window = start..start.plus(range.len());
        self.bytes = mapping.bytes.slice(range.clone());
        self.mapping = Some((mapping, range.start));
        Ok(())
    }
}
