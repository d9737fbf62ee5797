//! Unix sockets that only their owner can reach, and that no forked child keeps open.

use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::fs::lchown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::disk::{Owner, if_found};
use super::lock::Registered;

/// A child's copy of a socket would hide its parent's death from the other end.
pub(crate) struct CloseOnFork<T> {
    socket: ManuallyDrop<T>,
    _descriptor: Registered,
}

impl<T: AsRawFd> CloseOnFork<T> {
    fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut socket = None;
        let descriptor = Registered::new(|| {
            let raw = socket.insert(ManuallyDrop::new(create()?)).as_raw_fd();
            // SAFETY: the descriptor is open, and `socket` never closes it. A child, which closes
            // it at the fork, is refused by every handle before it would use one.
            Ok(unsafe { File::from_raw_fd(raw) })
        })?;
        Ok(CloseOnFork { socket: socket.expect("it was created"), _descriptor: descriptor })
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

/// Replaces the socket at `path`. It is bound at `temporary` first, until it has its permissions.
pub(crate) fn listen(
    path: &Path,
    temporary: &Path,
    owner: Owner,
) -> io::Result<CloseOnFork<UnixListener>> {
    if_found(fs::remove_file(temporary))?;
    let listener = CloseOnFork::new(|| UnixListener::bind(temporary))?;
    listener.set_nonblocking(true)?;
    // Root may be in another user's directory, so neither call follows a symbolic link.
    set_private_mode(temporary)?;
    if rustix::process::geteuid().is_root() {
        _ = lchown(temporary, Some(owner.user_id), Some(owner.group_id));
    }
    fs::rename(temporary, path).map(|()| listener)
}

fn set_private_mode(path: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: `path` is a valid C string for the duration of the call.
    match unsafe { libc::fchmodat(libc::AT_FDCWD, path.as_ptr(), 0o600, libc::AT_SYMLINK_NOFOLLOW) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn connect(path: &Path) -> io::Result<CloseOnFork<UnixStream>> {
    CloseOnFork::new(|| UnixStream::connect(path))
}

/// Returns a stream that never blocks.
pub(crate) fn accept(listener: &UnixListener) -> io::Result<CloseOnFork<UnixStream>> {
    let stream = CloseOnFork::new(|| Ok(listener.accept()?.0))?;
    stream.set_nonblocking(true).map(|()| stream)
}

pub(crate) fn watch(socket: &impl AsFd, has_output: bool) -> PollFd<'_> {
    PollFd::new(socket, if has_output { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
}

/// Returns, for each socket, whether a read would not block. A signal ends the wait early.
pub(crate) fn wait_until_ready(mut sockets: Vec<PollFd<'_>>, timeout: Duration) -> Vec<bool> {
    _ = rustix::event::poll(&mut sockets, Timespec::try_from(timeout).ok().as_ref());
    sockets.iter().map(|it| !it.revents().difference(PollFlags::OUT).is_empty()).collect()
}
