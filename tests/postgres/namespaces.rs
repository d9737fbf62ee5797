//! Two workers and a server, each in a network namespace of its own.

use std::process::Command;

use crate::child::require_feature;
use crate::load::Load;
use crate::server::{Server, run, wait_until};

struct Namespace(String);

impl Namespace {
    fn create(suffix: &str) -> Option<Namespace> {
        let name = format!("keelog-test-{}-{suffix}", std::process::id());
        let output = Command::new("ip").args(["netns", "add", &name]).output();
        output.is_ok_and(|it| it.status.success()).then(|| Namespace(name))
    }

    fn run_ip(&self, arguments: &str) {
        run(Command::new("ip").args(["-n", &self.0]).args(arguments.split(' ')));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}

#[test]
fn workers_on_separate_networks_take_over_through_kills_and_a_partition() {
    let namespaces = ["server", "0", "1"].map(Namespace::create);
    require_feature(namespaces.iter().all(Option::is_some), "root, and: apt install iproute2");
    let [Some(center), Some(first), Some(second)] = namespaces else { return };
    let Some(mut server) = Server::start() else { return };
    let hosts = [first, second];
    for (index, host) in hosts.iter().enumerate() {
        center.run_ip(&format!("link add link{index} type veth peer name uplink netns {}", host.0));
        center.run_ip(&format!("address add 10.0.{index}.1/24 dev link{index}"));
        center.run_ip(&format!("link set link{index} up"));
        host.run_ip(&format!("address add 10.0.{index}.2/24 dev uplink"));
        host.run_ip("link set uplink up");
    }
    server.write_file("data/pg_hba.conf", "local all all trust\nhost all all 10.0.0.0/16 trust\n");
    server.namespace = Some(center.0.clone());
    server.restart();

    let spawn_worker = |load: &Load, index: usize| {
        let url = server.get_url().replace("127.0.0.1", &format!("10.0.{index}.1"));
        load.spawn_worker(&url, Some(&hosts[index].0))
    };
    let mut load = Load::new();
    load.workers = vec![spawn_worker(&load, 0), spawn_worker(&load, 1)];
    // Injects `fault` until the other worker has taken over, and repairs it each time.
    let mut force_takeover =
        |index: usize, fault: &dyn Fn(&mut Load), repair: &dyn Fn(&mut Load)| {
            let takeover = format!("takeover by {} ", load.workers[1 - index].0.id());
            let takeover_count = load.count_records(&takeover);
            wait_until("the other worker takes over", || {
                load.wait_for_progress();
                fault(&mut load);
                std::thread::sleep(std::time::Duration::from_millis(1500));
                let has_taken_over = load.count_records(&takeover) > takeover_count;
                repair(&mut load);
                has_taken_over
            });
        };
    for index in [0, 1] {
        let kill = |load: &mut Load| load.workers[index].send_signal(libc::SIGKILL);
        force_takeover(index, &kill, &|load| load.workers[index] = spawn_worker(load, index));
        let set_link = |state| center.run_ip(&format!("link set link{index} {state}"));
        force_takeover(index, &|_| set_link("down"), &|_| set_link("up"));
    }
    load.wait_for_progress();
    assert!(load.count_records("resumed") > 0);
    load.check(&server.get_socket_url("agent", "agent"), &[]);
}
