//! The simulated machine as keelog sees it, through [`Disk`] and [`File`].

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::SimDisk;
use super::image::Image;
use super::machine::{Machine, Node, io_error};
use super::node::{NodeId, WriteLossModel, choose_torn_length};
use crate::fs::{Access, BLOCK, Disk, File, SECTOR, if_found};

impl SimDisk {
    fn lock_running(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.0.lock();
        machine.check_running().map(|()| machine)
    }

    fn step(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.0.lock();
        machine.begin_atomic_step().map(|()| machine)
    }
}

fn create(machine: &mut Machine, path: &Path, node: Node) -> io::Result<NodeId> {
    machine.begin_atomic_step()?;
    if machine.process.is_full {
        return Err(ErrorKind::StorageFull.into());
    }
    machine.add(path, node)
}

impl Disk for SimDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let mut machine = self.lock_running()?;
        match if_found(machine.find(path))? {
            Some(_) => Err(ErrorKind::AlreadyExists.into()),
            None => create(&mut machine, path, Node::Dir(Arc::default())).map(drop),
        }
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let machine = self.lock_running()?;
        // Backwards, so that nothing comes to rely on sorted names.
        Ok(machine.dir(machine.find(dir)?)?.cached.keys().rev().cloned().collect())
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn File>> {
        let mut machine = self.lock_running()?;
        let id = match (if_found(machine.find(path))?, access) {
            (None, Access::Create) => create(&mut machine, path, Node::File(Arc::default()))?,
            (None, _) => return Err(ErrorKind::NotFound.into()),
            (Some(_), Access::Direct) if !machine.has_direct_io => {
                return Err(ErrorKind::Unsupported.into());
            }
            (Some(id), Access::Create) => {
                machine.begin_atomic_step()?;
                machine.file_mut(id)?.resize(0);
                id
            }
            (Some(id), _) => machine.file(id).map(|_| id)?,
        };
        Ok(Box::new(SimFile { disk: self.clone(), id, access }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut machine = self.step()?;
        let id = machine.find(from)?;
        if machine.find(to).and_then(|it| machine.dir(it)).is_ok_and(|it| !it.cached.is_empty()) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        let ((source, old), (target, new)) =
            (machine.resolve_parent(from)?, machine.resolve_parent(to)?);
        if source == target {
            machine.dir_mut(source)?.edit(vec![(old, None), (new, Some(id))]);
        } else {
            machine.dir_mut(target)?.edit(vec![(new, Some(id))]);
            machine.dir_mut(source)?.edit(vec![(old, None)]);
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.step()?.unlink(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let mut machine = self.step()?;
        let id = machine.find(dir)?;
        machine.dir_mut(id).map(|dir| dir.sync())
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        let mut machine = self.lock_running()?;
        let id = match if_found(machine.find(path))? {
            Some(id) => id,
            None => create(&mut machine, path, Node::File(Arc::default()))?,
        };
        Ok(machine.process.locks.insert(id).then(|| Box::new(Lock(self.clone(), id)) as _))
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        let machine = self.lock_running()?;
        Ok(if_found(machine.find(path))?.is_some_and(|id| machine.process.locks.contains(&id)))
    }

    fn random(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.lock_running().map(|mut machine| machine.rng.fill(bytes))
    }

    fn now_ms(&self) -> u64 {
        let mut machine = self.0.lock();
        machine.now_ms += 1;
        machine.now_ms
    }

    fn steady_clock(&self) -> Duration {
        Duration::ZERO
    }

    fn allows_threads(&self) -> bool {
        self.0.lock().allows_threads
    }
}

struct Lock(SimDisk, NodeId);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.0.lock().process.locks.remove(&self.1);
    }
}

#[derive(Debug)]
struct SimFile {
    disk: SimDisk,
    id: NodeId,
    access: Access,
}

impl SimFile {
    fn with_image<T>(&self, read: impl FnOnce(&Image) -> T) -> io::Result<T> {
        Ok(read(&self.disk.lock_running()?.file(self.id)?.cached))
    }

    fn check_writable(&self) -> io::Result<()> {
        if self.access == Access::Read { Err(ErrorKind::PermissionDenied.into()) } else { Ok(()) }
    }
}

impl File for SimFile {
    fn size(&self) -> io::Result<u64> {
        self.with_image(|image| image.len() as u64)
    }

    fn data_end(&self) -> io::Result<u64> {
        self.with_image(|image| image.data_end() as u64)
    }

    /// Files differ, so that one run meets both kinds of disk.
    fn alignment(&self) -> usize {
        if self.id.is_multiple_of(3) { BLOCK } else { SECTOR }
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.with_image(|image| {
            let len = buffer.len().min(image.len().saturating_sub(offset as usize));
            image.read(offset as usize, &mut buffer[..len]);
            len
        })
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        self.check_writable()?;
        let (offset, is_direct) = (offset as usize, self.access == Access::Direct);
        let unit = if is_direct { self.alignment() } else { 1 };
        if ![offset, bytes.len(), bytes.as_ptr().addr()].iter().all(|it| it.is_multiple_of(unit)) {
            return Err(ErrorKind::InvalidInput.into());
        }
        let mut machine = self.disk.0.lock();
        let was_full = machine.process.is_full;
        let fails = machine.step(Some((self.id, offset, bytes)))?;
        if was_full {
            return Err(ErrorKind::StorageFull.into());
        }
        let is_short = fails || machine.process.is_full || machine.process.writes_short;
        let mut loss_model = WriteLossModel::new(machine.rng.u64(..));
        let file = machine.file_mut(self.id)?;
        let len = match is_short {
            true => choose_torn_length(&file.cached, offset, bytes, &mut loss_model.rng)
                .max(1)
                .next_multiple_of(unit),
            false => bytes.len(),
        };
        let written = &bytes[..len.min(bytes.len())];
        match (is_direct, fails) {
            (true, true) => file.fail_write_through(offset, bytes, &mut loss_model),
            (true, false) => file.write_through(offset, written),
            (false, _) => file.write(offset, written),
        }
        if fails { Err(io_error()) } else { Ok(written.len()) }
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.check_writable()?;
        self.disk.step()?.file_mut(self.id).map(|file| file.resize(size as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.disk.0.lock();
        if machine.step(None)? {
            let mut loss_model = WriteLossModel::new(machine.rng.u64(..));
            machine.file_mut(self.id)?.fail_sync(&mut loss_model);
            return Err(io_error());
        }
        machine.file_mut(self.id).map(|file| file.sync())
    }

    fn map(&self, offset: u64, len: usize) -> io::Result<Box<dyn AsRef<[u8]> + Send + Sync>> {
        self.with_image(|image| {
            // On a real machine this would be a SIGBUS, not an error that a caller could handle.
            assert!(offset as usize + len <= image.len(), "mapped past the end of a file");
            Box::new(image.to_vec(offset as usize, len)) as _
        })
    }
}
