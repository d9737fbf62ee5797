//! The segments that one file holds, which its name tells.

/// Consecutive segment numbers. There are several only in a file that a vacuum has merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentRange {
    pub first: u32,
    pub last: u32,
}

impl SegmentRange {
    pub(crate) fn single(number: u32) -> Self {
        SegmentRange { first: number, last: number }
    }

    pub(crate) fn contains(self, number: u32) -> bool {
        (self.first..=self.last).contains(&number)
    }

    pub(crate) fn format_name(self) -> String {
        match self {
            SegmentRange { first, last } if first == last => format!("{first:010}.seg"),
            SegmentRange { first, last } => format!("{first:010}-{last:010}.seg"),
        }
    }

    fn parse_name(name: &str) -> Option<Self> {
        let numbers = name.strip_suffix(".seg")?;
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        let range = SegmentRange { first: first.parse().ok()?, last: last.parse().ok()? };
        ((1..=range.last).contains(&range.first) && range.format_name() == name).then_some(range)
    }

    /// Returns the segment files among `names`, in order.
    pub(crate) fn parse_names(names: &[String]) -> Vec<Self> {
        let mut files = Vec::from_iter(names.iter().filter_map(|name| Self::parse_name(name)));
        files.sort_unstable();
        files.dedup();
        files
    }

    /// Splits `files`, which are in order, into the log's and those that an interrupted merge has
    /// left. A merged file counts from the moment that the first file of its range is removed.
    pub(crate) fn partition_superseded(files: Vec<Self>) -> (Vec<Self>, Vec<Self>) {
        let mut last = 0;
        files.into_iter().partition(|file| {
            let is_current = file.first > last;
            last = if is_current { file.last } else { last };
            is_current
        })
    }
}
