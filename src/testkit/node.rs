//! Files and directories, each with its cached state, its durable state and its unsynced changes.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::image::Image;
use crate::fs::SECTOR;

pub(super) type NodeId = usize;

/// Decides which unsynced changes reach the medium.
pub(super) struct WriteLossModel {
    pub rng: Rng,
    /// The probability that a change persists, in eighths.
    persist_eighths: u8,
}

impl WriteLossModel {
    pub(super) fn new(seed: u64) -> WriteLossModel {
        let mut rng = Rng::with_seed(seed);
        WriteLossModel { persist_eighths: [0, 2, 4, 4, 6, 7, 7, 8][rng.usize(..8)], rng }
    }

    fn should_persist(&mut self) -> bool {
        self.rng.u8(..8) < self.persist_eighths
    }
}

#[derive(Clone)]
enum Change {
    Write { offset: usize, bytes: Vec<u8> },
    Resize(usize),
}

impl Change {
    fn apply(&self, image: &mut Image) {
        match self {
            Change::Write { offset, bytes } => image.write(*offset, bytes),
            Change::Resize(len) => image.resize(*len),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct FileNode {
    pub cached: Image,
    stored: Image,
    /// The cache without the unsynced changes. Only a failed sync makes it differ from `stored`.
    clean: Image,
    unsynced: Vec<Change>,
    has_failed_a_sync: bool,
}

impl FileNode {
    fn from_image(image: Image) -> FileNode {
        FileNode {
            cached: image.clone(),
            clean: image.clone(),
            stored: image,
            ..Default::default()
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.cached.write(offset, bytes);
        match self.unsynced.last_mut() {
            // A short write and its continuation give each sector one new version.
            Some(Change::Write { offset: start, bytes: first })
                if *start + first.len() == offset =>
            {
                first.extend_from_slice(bytes);
            }
            _ => self.unsynced.push(Change::Write { offset, bytes: bytes.into() }),
        }
    }

    /// A write that is durable at once. It makes nothing else so.
    pub(super) fn write_through(&mut self, offset: usize, bytes: &[u8]) {
        for image in [&mut self.cached, &mut self.clean, &mut self.stored] {
            image.write(offset, bytes);
        }
        // An older write to the same range must not overwrite this one.
        for change in &mut self.unsynced {
            if let Change::Write { offset, bytes } = change {
                self.cached.read(*offset, bytes);
            }
        }
    }

    /// A direct write that fails: some of its sectors are stored, and the cache hides nothing.
    pub(super) fn fail_write_through(
        &mut self,
        offset: usize,
        bytes: &[u8],
        loss_model: &mut WriteLossModel,
    ) {
        for (index, sector) in
            bytes.chunks(SECTOR).enumerate().filter(|_| loss_model.should_persist())
        {
            self.write_through(offset + index * SECTOR, sector);
        }
    }

    pub(super) fn resize(&mut self, len: usize) {
        self.cached.resize(len);
        self.unsynced.push(Change::Resize(len));
    }

    pub(super) fn sync(&mut self) {
        self.write_back(|| true);
    }

    /// Stores only some sectors. The rest look clean from now on, so no later sync stores them.
    pub(super) fn fail_sync(&mut self, loss_model: &mut WriteLossModel) {
        self.write_back(|| loss_model.should_persist());
        self.has_failed_a_sync = true;
    }

    /// Stores each written version of each sector for which `should_persist` returns true.
    fn write_back(&mut self, mut should_persist: impl FnMut() -> bool) {
        let FileNode { stored, clean, unsynced, .. } = self;
        for change in unsynced.drain(..) {
            change.apply(clean);
            let Change::Write { offset, bytes } = change else {
                should_persist().then(|| change.apply(stored));
                continue;
            };
            let end = offset + bytes.len();
            for start in
                (offset - offset % SECTOR..end).step_by(SECTOR).filter(|_| should_persist())
            {
                stored.write(start, &clean.to_vec(start, SECTOR.min(clean.len() - start)));
            }
            // The length can be stored ahead of the data.
            if end > stored.len() && should_persist() {
                stored.resize(end);
            }
        }
    }

    pub(super) fn cut_power(&mut self, loss_model: &mut WriteLossModel) {
        // A disk that has lost whole sectors of a write does not go on to tear one at a byte.
        let stops_at_a_byte = !self.has_failed_a_sync && loss_model.rng.bool();
        match self.unsynced.pop_if(|it| stops_at_a_byte && matches!(it, Change::Write { .. })) {
            Some(Change::Write { offset, bytes }) => {
                self.sync();
                let len = choose_torn_length(&self.stored, offset, &bytes, &mut loss_model.rng);
                self.stored.write(offset, &bytes[..len]);
            }
            _ => self.write_back(|| loss_model.should_persist()),
        }
        *self = FileNode::from_image(self.stored.clone());
    }

    /// Drops the clean pages, and keeps the dirty ones.
    pub(super) fn evict(&mut self) {
        let mut written_back = self.clone();
        written_back.sync();
        written_back.stored.resize(self.cached.len());
        (self.cached, self.clean) = (written_back.stored, self.stored.clone());
    }

    /// Whether a power cut would change nothing.
    pub(super) fn is_durable(&self) -> bool {
        self.unsynced.is_empty() && !self.has_failed_a_sync
    }

    /// Changes the medium under the file system.
    pub(super) fn damage(&mut self, damage: impl FnOnce(&mut Image)) {
        damage(&mut self.cached);
        *self = FileNode::from_image(self.cached.clone());
    }
}

/// How many bytes of a write are stored. Padding would take most of a uniform choice, so the cut
/// falls among the bytes that the write changes.
pub(super) fn choose_torn_length(old: &Image, offset: usize, bytes: &[u8], rng: &mut Rng) -> usize {
    let old = old.to_vec(offset, bytes.len());
    let sectors = || old.chunks(SECTOR).zip(bytes.chunks(SECTOR));
    let differs = |(old, new): (&[u8], &[u8])| old != new;
    let (Some(first), Some(last)) = (sectors().position(differs), sectors().rposition(differs))
    else {
        return rng.usize(..=bytes.len());
    };
    let span = first * SECTOR..bytes.len().min((last + 1) * SECTOR);
    let changed = || span.clone().filter(|at| old[*at] != bytes[*at]);
    rng.usize(changed().next().unwrap_or(0)..=changed().next_back().map_or(0, |at| at + 1))
}

pub(super) type Entries = BTreeMap<String, NodeId>;
/// Names that are bound, or with `None` removed, in one step.
type Edit = Vec<(String, Option<NodeId>)>;

#[derive(Clone, Default)]
pub(super) struct DirNode {
    pub cached: Entries,
    stored: Entries,
    unsynced: Vec<Edit>,
}

impl DirNode {
    pub(super) fn edit(&mut self, edit: Edit) {
        apply(&edit, &mut self.cached);
        self.unsynced.push(edit);
    }

    pub(super) fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|edit| apply(&edit, &mut self.stored));
    }

    pub(super) fn cut_power(&mut self, loss_model: &mut WriteLossModel) {
        self.unsynced.retain(|_| loss_model.should_persist());
        self.sync();
        self.cached = self.stored.clone();
    }

    pub(super) fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }
}

fn apply(edit: &Edit, entries: &mut Entries) {
    for (name, id) in edit {
        match id {
            Some(id) => entries.insert(name.clone(), *id),
            None => entries.remove(name),
        };
    }
}
