//! Faults under load that lose no commit.

use std::time::Duration;

use crate::load::Load;
use crate::proxy::{CUTS, Proxy};
use crate::server::{Server, wait_until};

/// Kills the first worker until another one has taken over, and replaces it each time.
fn kill_worker(load: &mut Load, url: &str) {
    let takeover_count = load.count_records("resumed");
    wait_until("a survivor resumes a session", || {
        load.workers[0] = load.spawn_worker(url, None);
        load.wait_for_progress();
        load.count_records("resumed") > takeover_count
    });
}

#[test]
fn survivors_take_over_from_killed_workers() {
    let Some(server) = Server::start() else { return };
    let mut load = Load::start(&server.get_url());
    kill_worker(&mut load, &server.get_url());
    load.workers.swap(0, 1);
    kill_worker(&mut load, &server.get_url());
    load.check(&server.get_url(), &[]);
}

#[test]
fn a_worker_that_is_stopped_past_its_lease_repeats_nothing() {
    let Some(server) = Server::start() else { return };
    let load = Load::start(&server.get_url());
    wait_until("a stopped worker's write is refused", || {
        for worker in &load.workers {
            worker.send_signal(libc::SIGSTOP);
            std::thread::sleep(Duration::from_millis(1500));
            worker.send_signal(libc::SIGCONT);
            load.wait_for_progress();
        }
        load.count_records("error lease_lost") > 0 && load.count_records("resumed") > 0
    });
    load.check(&server.get_url(), &[]);
}

#[test]
fn a_killed_server_loses_nothing_although_its_default_is_asynchronous() {
    let Some(mut server) = Server::start() else { return };
    let load = Load::start(&server.get_url());
    for _ in 0..4 {
        server.restart();
        load.wait_for_progress();
    }
    load.check(&server.get_url(), &[]);
}

#[test]
fn cut_connections_fail_no_commit_and_repeat_none() {
    let Some(server) = Server::start() else { return };
    let proxy = Proxy::start(server.port);
    let load = Load::start(&proxy.get_url());
    for cut in CUTS.repeat(15) {
        *proxy.next_cut.lock() = Some(cut);
        load.wait_for_records("ack", 3);
        wait_until("a connection is cut", || proxy.next_cut.lock().is_none());
    }
    load.check(&server.get_url(), &[]);
}

#[test]
fn workers_take_over_through_pgbouncer_in_transaction_mode() {
    let Some(server) = Server::start() else { return };
    let Some((_pgbouncer, url)) = server.start_pgbouncer() else { return };
    let mut load = Load::start(&url);
    kill_worker(&mut load, &url);
    load.check(&url, &[]);
}

#[test]
fn workers_take_over_and_reconnect_over_tls() {
    let Some(mut server) = Server::start() else { return };
    let root = server.require_tls();
    let url = format!("{}&sslmode=verify-full&sslrootcert={}", server.get_url(), root.display());
    let url = url.replace("127.0.0.1", "localhost");
    let mut load = Load::start(&url);
    server.restart();
    kill_worker(&mut load, &url);
    load.check(&url, &[]);
}
