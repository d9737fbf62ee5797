//! An open directory of the machine's own file system, on Unix.

use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Dir, OFlags, fstatvfs, renameat, unlinkat};

use super::disk::{Access, CURRENT_DIRECTORY, Directory, File, LockGuard, Metadata, Owner};
use super::real_file::RealFile;
use super::{lock, platform};

/// Resolves each name relative to its descriptor, so renaming the directory changes nothing.
#[derive(Debug)]
pub(super) struct RealDirectory(fs::File, PathBuf);

impl RealDirectory {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let directory = platform::open_with_flags(CWD, path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(RealDirectory(directory, path.into()))
    }

    fn open_to_read(&self, name: &str) -> io::Result<fs::File> {
        platform::open_with_flags(&self.0, name.as_ref(), OFlags::RDONLY)
    }
}

impl Directory for RealDirectory {
    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.0)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        platform::open_at(&self.0, name.as_ref(), access).map(RealFile::boxed)
    }

    fn open_unsynced(&self, name: &str) -> io::Result<Box<dyn File>> {
        platform::open_direct(&self.0, name.as_ref(), false).map(RealFile::boxed)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(renameat(&self.0, from, &self.0, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.0, name, AtFlags::empty())?)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn sync_parent(&self) -> io::Result<()> {
        match self.open_to_read("..") {
            // Syncing a directory takes read permission, which using a path through it does not.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                platform::sync_file_system(&self.0)
            }
            parent => parent?.sync_all(),
        }
    }

    fn lock(&self, name: &str) -> io::Result<Option<LockGuard>> {
        lock::acquire(|| match name {
            CURRENT_DIRECTORY => self.open_to_read(name),
            _ => platform::open_or_create_at(&self.0, name.as_ref()),
        })
    }

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        lock::is_held(self.open_to_read(name))
    }

    fn get_metadata(&self, name: &str) -> io::Result<Metadata> {
        platform::get_metadata(&self.0, name)
    }

    fn set_owner(&self, name: &str, owner: Owner) -> io::Result<()> {
        let current = self.get_metadata(name)?.owner;
        if current == owner {
            return Ok(());
        }
        let file =
            platform::open_with_flags(&self.0, name.as_ref(), OFlags::RDONLY | OFlags::NOFOLLOW)?;
        let is_root = rustix::process::geteuid().is_root();
        match fchown(&file, is_root.then_some(owner.user_id), Some(owner.group_id)) {
            // Only a member may give a file to a group, and another group must not get its access.
            Err(_) if !is_root => Ok(()),
            Ok(()) if name != CURRENT_DIRECTORY => {
                file.set_permissions(fs::Permissions::from_mode(owner.permissions))
            }
            changed => changed,
        }
    }

    fn get_available_bytes(&self) -> io::Result<u64> {
        let status = fstatvfs(&self.0)?;
        // A file system with no limit, such as ramfs, reports no blocks at all.
        let available_blocks = if status.f_blocks == 0 { u64::MAX } else { status.f_bavail };
        Ok(available_blocks.saturating_mul(status.f_frsize))
    }

    fn get_socket_path(&self, name: &str) -> Option<PathBuf> {
        Some(platform::get_short_path(&self.0).unwrap_or_else(|| self.1.clone()).join(name))
    }

    fn allocate(&self, name: &str, len: u64) -> io::Result<()> {
        let file = platform::open_or_create_at(&self.0, name.as_ref())?;
        file.set_len(len)?;
        if len == 0 { Ok(()) } else { platform::allocate(&file, len) }
    }
}
