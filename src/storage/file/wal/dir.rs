//! A log's open directory: its file names, and how a file is installed in it.

use std::io::{self, ErrorKind};
#[cfg(unix)]
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::header::{self, BadHeader, Header, SEAL_LEN, SEAL_OFFSET};
use super::range::SegmentRange;
use crate::error::{AtPath, Damage, StorageError, StorageResult as Result};
#[cfg(unix)]
use crate::fs::socket::{self, CloseOnFork};
use crate::fs::{self, Access, CURRENT_DIRECTORY, Directory, Disk, File, Owner};
use crate::storage::position::Position;

pub(super) const LOCK: &str = "lock";
pub(super) const RESERVE: &str = "reserve";
pub(crate) const INDEX: &str = "index.redb";
pub(crate) const INDEX_SUMS: &str = "index.sums";
pub(crate) const SOCKET: &str = "socket";
pub(crate) const HOLDER_PREFIX: &str = "holder-";
pub(super) const TEMPORARY: &str = ".tmp";

#[derive(Clone, Debug)]
pub(crate) struct LogDir {
    pub disk: Arc<dyn Disk>,
    pub handle: Arc<dyn Directory>,
    /// Where it was when it was opened. Only messages use this, since it may have been renamed.
    pub path: Arc<Path>,
}

/// A segment's file, with its header checked.
pub(crate) struct SegmentFile {
    pub file: Box<dyn File>,
    pub path: PathBuf,
    pub header: Header,
    pub is_sealed: bool,
}

impl LogDir {
    pub(crate) fn open(disk: &Arc<dyn Disk>, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).at("resolve", path)?;
        let why = match disk.clone().open_directory(&path) {
            Ok(handle) => return Ok(LogDir { disk: disk.clone(), handle, path: path.into() }),
            Err(error) if error.kind() == ErrorKind::NotFound => "it does not exist",
            Err(error) if error.kind() == ErrorKind::NotADirectory => "it is not a directory",
            Err(error) => return Err(error).at("open", &path),
        };
        Err(StorageError::NotALog { path, why })
    }

    pub(crate) fn open_or_create(disk: &Arc<dyn Disk>, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).at("resolve", path)?;
        match disk.create_dir(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(error).at("create", &path)
            }
            _ => LogDir::open(disk, &path),
        }
    }

    /// Returns a function that adds `action` and the path of the file `name` to an I/O error.
    pub(crate) fn wrap_error(
        &self,
        action: &'static str,
        name: &str,
    ) -> impl FnOnce(io::Error) -> StorageError {
        move |error| {
            let path = self.path.join(name).components().collect();
            StorageError::Io { action, path, error }
        }
    }

    pub(crate) fn format_segment_name(number: u32) -> String {
        SegmentRange::single(number).format_name()
    }

    /// Returns the segment files, superseded ones too, in order.
    pub(crate) fn list_files(&self) -> Result<Vec<SegmentRange>> {
        Ok(SegmentRange::parse_names(&self.list_names()?))
    }

    /// Returns the oldest file that has the segment `number`, which is the one with the fewest.
    fn find_file(&self, number: u32) -> Result<Option<SegmentRange>> {
        let files = self.list_files()?.into_iter().filter(|file| file.contains(number));
        Ok(files.min_by_key(|file| file.last - file.first))
    }

    /// Returns the path of the file that has the segment `number`, or should, for a message.
    pub(crate) fn find_segment_path(&self, number: u32) -> PathBuf {
        let file = self.find_file(number).ok().flatten();
        self.path.join(file.unwrap_or(SegmentRange::single(number)).format_name())
    }

    pub(crate) fn build_damage_error(&self, at: Position, damage: Damage) -> StorageError {
        let (path, offset) = (self.find_segment_path(at.segment()), at.offset().into());
        StorageError::Damaged { path, offset, damage }
    }

    fn build_not_a_log_error(&self, why: &'static str) -> StorageError {
        StorageError::NotALog { path: self.path.to_path_buf(), why }
    }

    pub(crate) fn list_names(&self) -> Result<Vec<String>> {
        Ok(fs::if_found(self.handle.list()).at("list", &self.path)?.unwrap_or_default())
    }

    /// Fails if the directory, which held a log, now has no segment.
    pub(crate) fn check_not_removed(&self) -> Result<()> {
        let has_segment = self.handle.get_metadata(&LogDir::format_segment_name(1)).is_ok()
            || !self.list_files()?.is_empty();
        if has_segment { Ok(()) } else { Err(StorageError::Removed(self.path.to_path_buf())) }
    }

    /// Fails if this directory was moved or removed, and another is at its path.
    pub(crate) fn check_path(&self) -> Result<()> {
        let get_id = |it: &dyn Directory| Some(it.get_metadata(CURRENT_DIRECTORY).ok()?.file_id);
        match self.disk.clone().open_directory(&self.path) {
            Ok(current) if get_id(&*current) != get_id(&*self.handle) => {
                Err(StorageError::Replaced(self.path.to_path_buf()))
            }
            _ => Ok(()),
        }
    }

    /// Returns the owner of the first segment, or of the directory if there is none.
    pub(super) fn get_owner(&self) -> Result<Owner> {
        let get_metadata = |file: SegmentRange| self.handle.get_metadata(&file.format_name()).ok();
        let metadata = get_metadata(SegmentRange::single(1))
            .or_else(|| self.list_files().ok()?.into_iter().find_map(get_metadata));
        let get_directory_owner = || {
            let directory =
                self.handle.get_metadata(CURRENT_DIRECTORY).at("examine", &self.path)?;
            // A new log is private, whoever may read its directory.
            Ok(Owner { permissions: 0o600, ..directory.owner })
        };
        metadata.map_or_else(get_directory_owner, |it| Ok(it.owner))
    }

    /// Gives the file `name` to the log's owner, who could not open one that root created.
    pub(crate) fn inherit_owner(&self, name: &str) -> Result<()> {
        match self.handle.set_owner(name, self.get_owner()?) {
            // A root user who may not change owners can still create a log of its own.
            Err(_) if self.check_not_removed().is_err() => Ok(()),
            changed => changed.map_err(self.wrap_error("change the owner of", name)),
        }
    }

    /// Opens the file `name`. One that is created gets the log's owner.
    pub(crate) fn open_file(&self, name: &str, access: Access) -> Result<Box<dyn File>> {
        let action = if access == Access::Create { "create" } else { "open" };
        let file = self.handle.open(name, access).map_err(self.wrap_error(action, name))?;
        if access == Access::Create {
            self.inherit_owner(name)?;
        }
        Ok(file)
    }

    /// The newest segment's number, once none is seen to be missing. `None` for a log that was
    /// begun and has no segment yet, or, if it `may_be_empty`, for an empty directory.
    pub(crate) fn find_last_segment(&self, may_be_empty: bool) -> Result<Option<u32>> {
        let mut names = self.list_names()?;
        let (files, _) = SegmentRange::partition_superseded(SegmentRange::parse_names(&names));
        let Some(&SegmentRange { last, .. }) = files.last() else {
            // The leader of a new log listens before it makes the first segment.
            names.retain(|name| name != "lost+found" && name.trim_end_matches(TEMPORARY) != SOCKET);
            let first = LogDir::format_segment_name(1) + TEMPORARY;
            return if names.iter().any(|name| name == INDEX_SUMS) {
                Err(self.build_damage_error(Position::new(1, 0), Damage::MissingSegment))
            } else if names.iter().any(|name| name != LOCK && *name != first) {
                Err(self.build_not_a_log_error("it holds other files, and no segments"))
            } else if names.is_empty() && !may_be_empty {
                Err(self.build_not_a_log_error("it is empty"))
            } else {
                Ok(None)
            };
        };
        // A listing can miss a file that is renamed meanwhile, so open it before reporting it missing.
        let mut number = 1;
        for file in files {
            while number < file.first {
                number = self.open_segment(number)?.header.get_range().last + 1;
            }
            number = number.max(file.last.saturating_add(1));
        }
        Ok(Some(last))
    }

    /// Opens the file that has the segment `number`.
    pub(crate) fn open_segment(&self, number: u32) -> Result<SegmentFile> {
        let mut range = SegmentRange::single(number);
        // A vacuum may rename or remove the file at any moment, and a listing may then miss it.
        for _ in 0..4 {
            let name = range.format_name();
            let file = fs::if_found(self.handle.open(&name, Access::Read));
            if let Some(file) = file.map_err(self.wrap_error("open", &name))? {
                return self.read_header(range, file);
            }
            range = self.find_file(number)?.unwrap_or(range);
        }
        Err(self.build_damage_error(Position::new(number, 0), Damage::MissingSegment))
    }

    fn read_header(&self, range: SegmentRange, file: Box<dyn File>) -> Result<SegmentFile> {
        let path = self.path.join(range.format_name());
        let damaged = |damage| StorageError::Damaged { path: path.clone(), offset: 0, damage };
        let mut bytes = [0; SEAL_OFFSET + SEAL_LEN];
        let len = file.read_fully(0, &mut bytes).at("read", &path)?;
        match Header::decode(&bytes[..len]) {
            Ok(header) if header.get_range() == range => {
                let is_sealed = bytes[SEAL_OFFSET..] == header.seal();
                Ok(SegmentFile { file, path, header, is_sealed })
            }
            Ok(_) => Err(damaged(Damage::ForeignSegment)),
            Err(BadHeader::Damaged) => Err(damaged(Damage::BadHeader)),
            Err(BadHeader::Newer(version)) => Err(StorageError::NewerFormat { path, version }),
        }
    }

    /// Removes what [`install`](Self::install) left at a crash. It holds no data that the log lacks.
    pub(crate) fn remove_temporaries(&self) -> Result<()> {
        let is_ours = |name: &&String| {
            name.strip_suffix(TEMPORARY).is_some_and(|it| it.ends_with(".seg") || it == INDEX_SUMS)
        };
        self.list_names()?.iter().filter(is_ours).try_for_each(|name| self.remove(name))
    }

    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        fs::if_found(self.handle.remove(name)).map(drop).map_err(self.wrap_error("remove", name))
    }

    /// Makes the file `name` appear whole or not at all. It is durable after [`sync`](Self::sync).
    pub(crate) fn replace(
        &self,
        name: &str,
        fill: impl FnOnce(&dyn File) -> io::Result<()>,
    ) -> Result<()> {
        let temporary = format!("{name}{TEMPORARY}");
        let file = self.open_file(&temporary, Access::Create)?;
        fill(&*file).map_err(self.wrap_error("write", &temporary))?;
        file.sync().map_err(self.wrap_error("sync", &temporary))?;
        drop(file);
        self.handle.rename(&temporary, name).map_err(self.wrap_error("rename", &temporary))
    }

    /// Makes the file `name` appear whole or not at all, and durably.
    pub(crate) fn install(
        &self,
        name: &str,
        fill: impl FnOnce(&dyn File) -> io::Result<()>,
    ) -> Result<()> {
        self.replace(name, fill)?;
        self.sync()
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.handle.sync().at("sync", &self.path)
    }

    /// Makes the directory's own name durable.
    pub(crate) fn sync_parent(&self) -> Result<()> {
        self.handle.sync_parent().at("sync the parent of", &self.path)
    }

    /// Installs an empty segment.
    pub(crate) fn install_segment(&self, header: &Header) -> Result<()> {
        self.install(&LogDir::format_segment_name(header.number), |file| {
            file.set_size(header.size.into())?;
            file.write_all(0, &header.encode())
        })?;
        self.seal_predecessor(header)
    }

    /// Makes sure that the loss of the only segment would not look like a new log. Until the first
    /// checkpoint replaces it, an empty file says that there was one.
    pub(super) fn create_marker_file(&self) -> Result<()> {
        match self.handle.get_metadata(INDEX_SUMS) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.open_file(INDEX_SUMS, Access::Create).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Makes sure that the loss of a durable new segment would be noticed.
    pub(super) fn seal_predecessor(&self, header: &Header) -> Result<()> {
        if header.number == 1 {
            return self.sync_parent();
        }
        self.overwrite(header.number - 1, SEAL_OFFSET as u64, &header::seal(header.previous_salt))
    }

    /// Writes exactly these bytes into a segment, durably.
    pub(super) fn overwrite(&self, number: u32, offset: u64, bytes: &[u8]) -> Result<()> {
        let name = LogDir::format_segment_name(number);
        let (path, file) = (self.path.join(&name), self.open_file(&name, Access::Write)?);
        file.write_all(offset, bytes).at("write", &path)?;
        file.sync().at("sync", &path)
    }

    pub(crate) fn has_sockets(&self) -> bool {
        self.handle.get_socket_path(SOCKET).is_some()
    }

    /// Only the holder of the writer's lock may call this.
    #[cfg(unix)]
    pub(crate) fn listen(&self) -> io::Result<CloseOnFork<UnixListener>> {
        let get_path = |name: &str| self.handle.get_socket_path(name).ok_or(ErrorKind::Unsupported);
        // In a directory whose log is being removed, a new file would make that fail.
        self.handle.get_metadata(LOCK)?;
        let owner = self.get_owner().map_err(io::Error::other)?;
        socket::listen(&get_path(SOCKET)?, &get_path(&format!("{SOCKET}{TEMPORARY}"))?, owner)
    }

    #[cfg(unix)]
    pub(crate) fn connect(&self) -> io::Result<CloseOnFork<UnixStream>> {
        socket::connect(&self.handle.get_socket_path(SOCKET).ok_or(ErrorKind::Unsupported)?)
    }

    pub(crate) fn random<const N: usize>(&self) -> Result<[u8; N]> {
        fs::generate_random(&*self.disk).at("get random bytes for", &self.path)
    }
}
