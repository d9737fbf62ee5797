//! Reads and corrupts a simulated disk's files directly, bypassing the `Disk` trait.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::SimDisk;
use super::image::Image;
use super::machine::Node;
use crate::fs::{SECTOR, if_found};

/// None of these is a step, and what they change is durable at once, with the rest of that file.
/// Each fails if what `path` names is not there.
impl SimDisk {
    /// The paths in a directory, in order.
    pub fn files(&self, dir: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
        let (machine, dir) = (self.0.lock(), dir.as_ref());
        Ok(machine.dir(machine.find(dir)?)?.cached.keys().map(|name| dir.join(name)).collect())
    }

    /// A file's bytes.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let machine = self.0.lock();
        let image = &machine.file(machine.find(path.as_ref())?)?.cached;
        Ok(image.to_vec(0, image.len()))
    }

    /// Replaces a file's bytes, or creates it in a directory that exists.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        let (mut machine, path) = (self.0.lock(), path.as_ref());
        if if_found(machine.find(path))?.is_none() {
            machine.add(path, Node::File(Arc::default()))?;
            let (parent, _) = machine.resolve_parent(path)?;
            machine.dir_mut(parent)?.sync();
        }
        drop(machine);
        self.damage(path, |image| {
            image.resize(0);
            image.write(0, bytes);
        })
    }

    /// Inverts one bit. Bit 0 is the lowest of the first byte.
    pub fn flip_bit(&self, path: impl AsRef<Path>, bit: usize) -> io::Result<()> {
        self.damage(path.as_ref(), |image| {
            image.write(bit / 8, &[image.to_vec(bit / 8, 1)[0] ^ 1 << (bit % 8)]);
        })
    }

    /// Fills one sector with zeros.
    pub fn zero_sector(&self, path: impl AsRef<Path>, sector: usize) -> io::Result<()> {
        self.damage(path.as_ref(), |image| image.write(sector * SECTOR, &[0; SECTOR]))
    }

    /// Copies one sector over another, as a misdirected write does.
    pub fn misplace_sector(
        &self,
        path: impl AsRef<Path>,
        from: usize,
        to: usize,
    ) -> io::Result<()> {
        self.damage(path.as_ref(), |it| it.write(to * SECTOR, &it.to_vec(from * SECTOR, SECTOR)))
    }

    /// Cuts a file to `len` bytes.
    pub fn truncate(&self, path: impl AsRef<Path>, len: usize) -> io::Result<()> {
        self.damage(path.as_ref(), |image| image.resize(len))
    }

    /// Removes a file.
    pub fn lose(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let mut machine = self.0.lock();
        machine.unlink(path.as_ref())?;
        let (parent, _) = machine.resolve_parent(path.as_ref())?;
        machine.dir_mut(parent).map(|dir| dir.sync())
    }

    fn damage(&self, path: &Path, damage: impl FnOnce(&mut Image)) -> io::Result<()> {
        let mut machine = self.0.lock();
        let id = machine.find(path)?;
        machine.file_mut(id).map(|file| file.damage(damage))
    }
}
