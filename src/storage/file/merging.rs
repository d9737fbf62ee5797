//! Which files a vacuum rewrites as one.

use super::wal::{FileSummary, SegmentRange};

/// A file that holds less than this part of the largest size is merged whenever a neighbour is rewritten.
const SMALL_FILE_DIVISOR: u64 = 32;

/// Consecutive files that are to become one.
pub(super) struct Group {
    pub files: Vec<SegmentRange>,
    plain_bytes: u64,
    stored_bytes: u64,
    needs_rewrite: bool,
}

impl Group {
    pub(super) fn new(file: &FileSummary, needs_rewrite: bool) -> Self {
        let &FileSummary { range, plain_bytes, stored_bytes, .. } = file;
        Group { files: vec![range], plain_bytes, stored_bytes, needs_rewrite }
    }

    pub(super) fn get_range(&self) -> SegmentRange {
        SegmentRange { first: self.files[0].first, last: self.files[self.files.len() - 1].last }
    }
}

#[derive(Clone, Copy)]
pub(super) struct MergeLimits {
    /// Bounds the memory of a vacuum, and of a scan.
    pub plain_bytes: u64,
    /// What fits on the disk beside the files that it replaces.
    pub stored_bytes: u64,
}

impl MergeLimits {
    fn allows(self, a: &Group, b: &Group) -> bool {
        // A file that could stay is rewritten only for one of a like size. So each record is
        // rewritten a few times at most, however many small vacuums follow.
        let is_worthwhile = |group: &Group, other: &Group| {
            group.needs_rewrite
                || group.plain_bytes <= self.plain_bytes / SMALL_FILE_DIVISOR
                || other.needs_rewrite && group.plain_bytes <= 2 * other.plain_bytes
        };
        a.plain_bytes + b.plain_bytes <= self.plain_bytes
            && a.stored_bytes + b.stored_bytes <= self.stored_bytes
            && is_worthwhile(a, b)
            && is_worthwhile(b, a)
    }
}

/// Merges neighbours among `files`, and returns the groups that have to be written, in order.
pub(super) fn plan_groups(files: Vec<Group>, limits: MergeLimits) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    for mut group in files {
        while let Some(mut earlier) = groups.pop_if(|earlier| limits.allows(earlier, &group)) {
            earlier.files.append(&mut group.files);
            earlier.plain_bytes += group.plain_bytes;
            earlier.stored_bytes += group.stored_bytes;
            group = Group { needs_rewrite: true, ..earlier };
        }
        groups.push(group);
    }
    groups.retain(|group| group.needs_rewrite);
    groups
}
