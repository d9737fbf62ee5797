//! Determines which file of a damaged log holds which segment, whatever the files are named.

use std::collections::BTreeMap;

use super::dir::LogDir;
use super::header::{BadHeader, Header};
use super::range::SegmentRange;
use crate::error::{AtPath, StorageError, StorageResult as Result};
use crate::fs::{Access, SECTOR};

/// A file, by the numbers in its name.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub file: SegmentRange,
    /// `None` if it is damaged.
    pub header: Option<Header>,
}

impl Candidate {
    /// Returns the segments that it holds.
    pub(super) fn get_range(&self) -> SegmentRange {
        self.header.map_or(self.file, |header| header.get_range())
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// By the number of each file's first segment.
    pub segments: BTreeMap<u32, Candidate>,
    /// The files that are of another log, or a second copy of a segment.
    pub foreign_files: Vec<SegmentRange>,
}

impl Survey {
    pub(super) fn of(dir: &LogDir) -> Result<Survey> {
        let candidate = |file| Ok(Candidate { file, header: read_header(dir, file)? });
        let (files, _) = SegmentRange::partition_superseded(dir.list_files()?);
        let mut candidates = files.into_iter().map(candidate).collect::<Result<Vec<_>>>()?;
        // A file that has its own name is preferred, and one with no header comes last.
        candidates.sort_by_key(|it| {
            it.header.map_or(2, |header| u8::from(header.get_range() != it.file))
        });

        let mut votes = BTreeMap::<_, usize>::new();
        let ids = candidates.iter().filter_map(|it| Some(it.header?.log_id));
        ids.clone().for_each(|id| *votes.entry(id).or_default() += 1);
        let log_id = ids.rev().max_by_key(|id| votes[id]);

        let mut survey = Survey::default();
        for candidate in candidates {
            let SegmentRange { first, last } = candidate.get_range();
            let is_taken = survey
                .segments
                .range(..=last)
                .next_back()
                .is_some_and(|(_, it)| it.get_range().last >= first);
            let is_foreign = candidate.header.is_some_and(|header| Some(header.log_id) != log_id);
            if is_foreign || !Header::is_number(last) || is_taken {
                survey.foreign_files.push(candidate.file);
            } else {
                survey.segments.insert(first, candidate);
            }
        }
        Ok(survey)
    }
}

fn read_header(dir: &LogDir, file: SegmentRange) -> Result<Option<Header>> {
    let (path, mut bytes) = (dir.path.join(file.format_name()), [0; SECTOR]);
    let read = dir.open_file(&file.format_name(), Access::Read)?.read_fully(0, &mut bytes);
    match Header::decode(&bytes[..read.at("read", &path)?]) {
        Err(BadHeader::Newer(version)) => Err(StorageError::NewerFormat { path, version }),
        header => Ok(header.ok()),
    }
}
