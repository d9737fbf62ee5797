//! A TCP proxy in front of a server, which cuts connections around commits.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::time::Duration;

use parking_lot::Mutex;

use crate::server::format_url;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The server never gets the commit.
    BeforeCommit,
    /// The server stores the commit, and its answer is lost.
    AfterCommit,
    /// The server gets the commit only after the client has had time to send it again.
    WithCommitInFlight,
}

pub const CUTS: [Cut; 3] = [Cut::BeforeCommit, Cut::AfterCommit, Cut::WithCommitInFlight];

#[derive(Default)]
pub struct Proxy {
    port: u16,
    /// Where new connections go. With 0 they are closed.
    pub server_port: AtomicU16,
    /// What happens to the next commit. It is `None` again once that has happened.
    pub next_cut: Mutex<Option<Cut>>,
    /// Held while a commit is delayed.
    pub in_flight: Mutex<()>,
}

impl Proxy {
    pub fn start(server_port: u16) -> Arc<Proxy> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Arc::new(Proxy { port, server_port: server_port.into(), ..Proxy::default() });
        let shared = proxy.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = shared.clone();
                std::thread::spawn(move || proxy.serve(&client));
            }
        });
        proxy
    }

    pub fn get_url(&self) -> String {
        format_url(self.port)
    }

    fn serve(&self, client: &TcpStream) {
        let port = Some(self.server_port.load(SeqCst)).filter(|port| *port != 0);
        let Some(Ok(server)) = port.map(|port| TcpStream::connect(("127.0.0.1", port))) else {
            return;
        };
        let is_cut = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| forward(&server, client, |_| !is_cut.load(SeqCst)));
            forward(client, &server, |bytes| {
                let is_commit = memchr::memmem::find(bytes, b".commit_group(").is_some();
                let cut = self.next_cut.lock().take_if(|_| is_commit);
                match cut {
                    Some(Cut::BeforeCommit) => false,
                    Some(Cut::AfterCommit) => !is_cut.swap(true, SeqCst),
                    Some(Cut::WithCommitInFlight) => {
                        self.delay_commit(client, &server, bytes);
                        false
                    }
                    None => true,
                }
            });
        });
    }

    fn delay_commit(&self, client: &TcpStream, mut server: &TcpStream, bytes: &[u8]) {
        let _in_flight = self.in_flight.lock();
        _ = client.shutdown(Shutdown::Both);
        std::thread::sleep(Duration::from_millis(200));
        _ = server.write_all(bytes);
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Copies until either side closes or `may_forward` is false, and then closes both.
fn forward(mut from: &TcpStream, mut to: &TcpStream, mut may_forward: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 64 << 10];
    _ = to.set_nodelay(true);
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && may_forward(&buffer[..length])
        && to.write_all(&buffer[..length]).is_ok()
    {}
    _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
