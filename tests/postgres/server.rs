//! Throwaway PostgreSQL and PgBouncer servers, on loopback.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use keelog::Log;
use tempfile::TempDir;

use crate::child::require_feature;

static PROGRAMS: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/postgres/with-server");
    let output = Command::new(script).output().unwrap();
    output.status.success().then(|| str::from_utf8(&output.stdout).unwrap().trim().into())
});

/// Polls `condition`, and panics with `description` if it is still false after 60 s.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out until {description}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Returns the standard output of `command`, which must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn is_root() -> bool {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Returns a port below the ephemeral range, so that no client takes it while its server restarts.
pub fn find_free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Dropping it kills the process and its children, so that a failed test leaves none running.
pub struct Process(pub Child);

impl Process {
    pub fn send_signal(&self, signal: i32) {
        // SAFETY: the process is a child that has not been reaped.
        unsafe { libc::kill(self.0.id().cast_signed(), signal) };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            // Stopped first, so that it neither starts nor reaps a child meanwhile.
            self.send_signal(libc::SIGSTOP);
            let children =
                std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0.id()));
            for pid in children.unwrap_or_default().split_whitespace() {
                // SAFETY: `kill` has no preconditions.
                unsafe { libc::kill(pid.parse().unwrap(), libc::SIGKILL) };
            }
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}

/// It has the database `agent`, which the ordinary role `agent` owns.
pub struct Server {
    process: Option<Process>,
    pub port: u16,
    pub directory: TempDir,
    /// The network namespace that it runs in, where it listens on every address.
    pub namespace: Option<String>,
}

impl Server {
    /// Returns `None` if PostgreSQL is not installed.
    pub fn start() -> Option<Server> {
        require_feature(PROGRAMS.is_some(), "PostgreSQL: apt install postgresql").then_some(())?;
        let mut server = Server::create_directory();
        let options = "-D data -U postgres -A trust -E UTF8 --no-locale --no-sync";
        run(server.build_command("initdb").args(options.split(' ')));
        server.restart();
        server.run_sql_in("postgres", "create role agent login");
        server.run_sql_in("postgres", "create database agent owner agent");
        Some(server)
    }

    fn create_directory() -> Server {
        let directory = tempfile::tempdir().unwrap();
        if is_root() {
            run(Command::new("chown").arg("nobody").arg(directory.path()));
        }
        Server { process: None, port: find_free_port(), directory, namespace: None }
    }

    /// Builds a command that runs in the server's directory, as its owner. That cannot be root.
    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new("env");
        command.current_dir(self.directory.path());
        if let Some(namespace) = &self.namespace {
            command.args(["ip", "netns", "exec", namespace]);
        }
        if is_root() {
            command.args(["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]);
        }
        let own_program = PROGRAMS.as_ref().unwrap().join(program);
        command.arg(if own_program.exists() { &own_program } else { Path::new(program) });
        command
    }

    pub fn get_url(&self) -> String {
        format_url(self.port)
    }

    pub fn get_socket_url(&self, user: &str, database: &str) -> String {
        format!(
            "postgres://{user}@/{database}?host={}&port={}",
            self.directory.path().display(),
            self.port
        )
    }

    pub fn open(&self) -> Log {
        Log::open(self.get_url()).unwrap().0
    }

    #[track_caller]
    pub fn run_sql(&self, sql: &str) -> String {
        self.run_sql_in("agent", sql)
    }

    #[track_caller]
    fn run_sql_in(&self, database: &str, sql: &str) -> String {
        run(self.build_psql(database).args(["-c", sql]))
    }

    pub fn build_psql(&self, database: &str) -> Command {
        let mut command = self.build_command("psql");
        command.args([
            "-qAtX",
            "-v",
            "ON_ERROR_STOP=1",
            &self.get_socket_url("postgres", database),
        ]);
        command
    }

    /// Makes every worker's leases expire for good, as if it were paused.
    pub fn expire_workers(&self) {
        self.run_sql(
            "update keelog.workers set lease_timeout = least(lease_timeout, '1 microsecond')",
        );
    }

    /// Writes a file that only the server's owner can read, relative to its directory.
    pub fn write_file(&self, name: &str, contents: &str) {
        let path = self.directory.path().join(name);
        std::fs::write(&path, contents).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)).unwrap();
        if is_root() {
            run(Command::new("chown").arg("nobody").arg(path));
        }
    }

    /// Sends SIGKILL to each of its processes.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it, and starts it again. By its defaults, a kill loses the latest commits.
    pub fn restart(&mut self) {
        self.kill();
        let address = if self.namespace.is_some() { "0.0.0.0" } else { "127.0.0.1" };
        let options = format!(
            "-D data -F -h {address} -p {} -c synchronous_commit=off -c shared_buffers=16MB -c dynamic_shared_memory_type=mmap -k",
            self.port
        );
        wait_until("the server accepts connections", || {
            // It exits at once while a process of the last one is still there.
            if self.process.as_mut().is_none_or(|it| it.0.try_wait().unwrap().is_some()) {
                let mut command = self.build_command("postgres");
                command.args(options.split(' ')).arg(self.directory.path());
                command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
                self.process = Some(Process(command.spawn().unwrap()));
            }
            self.build_psql("postgres").args(["-c", "select"]).output().unwrap().status.success()
        });
    }

    /// Starts an asynchronous streaming replica.
    pub fn start_replica(&self) -> Server {
        let mut replica = Server::create_directory();
        let source = self.get_socket_url("postgres", "postgres");
        run(replica
            .build_command("pg_basebackup")
            .args(["-RN", "-c", "fast", "-D", "data", "-d", &source]));
        replica.restart();
        replica
    }

    /// On a replica: waits until it has replayed all that `primary` has flushed.
    pub fn catch_up_with(&self, primary: &Server) {
        let lsn = primary.run_sql("select pg_current_wal_flush_lsn()");
        let sql = format!("select pg_last_wal_replay_lsn() >= '{lsn}'");
        wait_until("the replica catches up", || self.run_sql(&sql) == "t");
    }

    /// Requires TLS, with a certificate for `localhost`. Returns the path of its root certificate.
    pub fn require_tls(&mut self) -> PathBuf {
        let root = self.create_root_certificate("root");
        self.create_certificate("data/server", "localhost");
        self.write_file(
            "data/pg_hba.conf",
            "local all all trust\nhostssl all all 127.0.0.1/32 trust\n",
        );
        self.run_sql("alter system set ssl = on");
        self.restart();
        root
    }

    pub fn create_root_certificate(&self, name: &str) -> PathBuf {
        self.run_openssl(name, name, "-addext keyUsage=keyCertSign");
        self.directory.path().join(format!("{name}.crt"))
    }

    /// Creates `name.crt` and `name.key`, signed by the root of [`require_tls`](Self::require_tls).
    pub fn create_certificate(&self, name: &str, subject: &str) {
        let extensions =
            format!("-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{subject}");
        self.run_openssl(name, subject, &format!("-CA root.crt -CAkey root.key {extensions}"));
    }

    fn run_openssl(&self, name: &str, subject: &str, options: &str) {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";
        let arguments = format!(
            "req -x509 {key} -subj /CN={subject} -keyout {name}.key -out {name}.crt {options}"
        );
        run(self.build_command("openssl").args(arguments.split(' ')));
    }

    /// Starts PgBouncer in transaction mode, with few server connections. Returns its URL too.
    pub fn start_pgbouncer(&self) -> Option<(Process, String)> {
        let is_installed = |program: &&str| Command::new(program).arg("-V").output().is_ok();
        let program = ["pgbouncer", "/usr/sbin/pgbouncer"].into_iter().find(is_installed);
        require_feature(program.is_some(), "PgBouncer: apt install pgbouncer");
        let port = find_free_port();
        self.write_file("users", r#""agent" """#);
        self.write_file("pgbouncer.ini", &format!(
            "[databases]\nagent = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
            listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n\
            pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n\
            server_reset_query_always = 1\n",
            self.port
        ));
        let mut command = self.build_command(program?);
        let process = Process(command.arg("pgbouncer.ini").stderr(Stdio::null()).spawn().unwrap());
        wait_until("PgBouncer listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Some((process, format_url(port)))
    }
}

pub fn format_url(port: u16) -> String {
    format!("postgres://agent@127.0.0.1:{port}/agent?application_name=test")
}
