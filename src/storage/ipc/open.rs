//! Opens a log as its leader, or else as a client.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::Client;
use super::connection::Connection;
use super::holder::{self, SlotKind};
use super::host::Host;
use super::local::LocalBackend;
use super::protocol::{Request, Response};
use super::remote::RemoteBackend;
use super::remote_reader::RemoteReader;
use crate::error::{Error, Result, StorageError};
use crate::fs;
use crate::storage::backend::Backend;
use crate::storage::file::{self, wal::LogDir, wal::WriterLock};
use crate::storage::holders::{HolderSource, Holders};
use crate::storage::options::StorageOptions;

/// How long a writer may hold the lock with no socket: while it starts or closes, or after someone
/// has removed the socket. Release 0.1.0 never has one.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a reader waits for the leader's list of holders.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn open(
    path: &Path,
    options: &StorageOptions,
) -> Result<(Arc<dyn Backend>, HolderSource)> {
    let dir = file::open_directory(path, options)?;
    let (client, mut last_connected_at) = (Client::new(&dir, options), Instant::now());
    let start = last_connected_at;
    loop {
        let locked = match Host::start(&dir, options) {
            Err(locked @ Error::Storage(StorageError::Locked { .. })) if dir.has_sockets() => {
                locked
            }
            host => return client.close().and(host).map(open_local),
        };
        if let Some(connection) = Connection::open(&dir, options.leader_timeout) {
            // The leader of a new log listens before it has made the first segment.
            let has_segment = dir.check_not_removed().is_ok();
            if has_segment && client.try_connect(connection).inspect_err(|_| _ = client.close())? {
                return Ok(open_remote(client));
            }
            last_connected_at = Instant::now();
        }
        if last_connected_at.elapsed() > SOCKET_TIMEOUT || start.elapsed() > options.leader_timeout
        {
            return Err(locked).inspect_err(|_| _ = client.close());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn open_local(host: Host) -> (Arc<dyn Backend>, HolderSource) {
    let (leader, fork_count) = (&host.leader, fs::get_fork_count());
    let (dir, commits) = (leader.dir.clone(), leader.backend.subscribe());
    let (registry, reader) = (leader.registry.clone(), leader.reader.clone());
    let list_holders = move || match fork_count == fs::get_fork_count() && !commits.is_closed() {
        true => Ok(registry.lock().list_holders(&*reader)),
        false => query_holders(&dir),
    };
    (Arc::new(LocalBackend { host, fork_count }), Arc::new(list_holders))
}

fn open_remote(client: Arc<Client>) -> (Arc<dyn Backend>, HolderSource) {
    let reader = Arc::new(RemoteReader { client: client.clone(), store: Arc::default() });
    let backend = RemoteBackend { client: client.clone(), reader };
    let list_holders = move || match client.call(Request::ListHolders) {
        Ok(Response::Holders(holders)) => Ok(holders),
        Err(error) if !client.is_closed() => Err(error),
        _ => query_holders(&client.dir),
    };
    (Arc::new(backend), Arc::new(list_holders))
}

/// For a process that only reads.
pub(crate) fn open_holder_source(dir: LogDir) -> HolderSource {
    Arc::new(move || query_holders(&dir))
}

fn query_holders(dir: &LogDir) -> Result<Holders> {
    let connection = Connection::open(dir, QUERY_TIMEOUT);
    if let Some(Ok(Some(Response::Holders(holders)))) =
        connection.map(|mut it| it.greet(dir, &Request::ListHolders, QUERY_TIMEOUT))
    {
        return Ok(holders);
    }
    let mut holders = Holders { unlisted_writer: WriterLock::is_held(dir)?, ..Holders::default() };
    for (name, pid) in
        holder::list_holders(dir)?.into_iter().filter(|(name, _)| holder::is_alive(dir, name))
    {
        let leases =
            holder::read_slots(dir, &name)?.into_iter().filter(|slot| slot.1 == SlotKind::Lease);
        holders.pids.extend(leases.map(|(_, _, session)| (session, pid)));
    }
    Ok(holders)
}
