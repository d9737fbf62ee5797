//! Runs one of this binary's ignored tests as a child process.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

/// A filter that matches no test would make a child succeed without running anything.
static CHILD_TESTS: LazyLock<String> = LazyLock::new(|| {
    let mut command = Command::new(std::env::current_exe().unwrap());
    String::from_utf8(command.args(["--list", "--ignored"]).output().unwrap().stdout).unwrap()
});

#[test]
#[should_panic = "no child test"]
fn an_unknown_child_test_is_refused() {
    build_command("child::misspelled", Path::new("."), "");
}

/// Returns whether a test that needs `feature` can run. With `CI` set, no test may be skipped.
pub fn require_feature(is_available: bool, feature: &str) -> bool {
    assert!(is_available || std::env::var_os("CI").is_none(), "this test needs {feature}");
    if !is_available {
        eprintln!("skipped: this test needs {feature}");
    }
    is_available
}

pub fn build_command(test: &str, dir: &Path, argument: &str) -> Command {
    let is_known = CHILD_TESTS.lines().any(|line| line.strip_suffix(": test") == Some(test));
    assert!(is_known, "no child test is named {test:?}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--ignored", "--nocapture", "--quiet"]);
    command.env("CHILD_DIR", dir).env("CHILD_ARGUMENT", argument).stdout(Stdio::piped());
    command
}

pub fn run_to_completion(test: &str, dir: &Path, argument: &str) {
    assert!(
        build_command(test, dir, argument)
            .spawn()
            .unwrap()
            .wait_with_output()
            .unwrap()
            .status
            .success()
    );
}

/// Returns the child's directory and argument, or `None` if this process is not a child.
pub fn get_arguments() -> Option<(PathBuf, String)> {
    Some((std::env::var_os("CHILD_DIR")?.into(), std::env::var("CHILD_ARGUMENT").ok()?))
}

/// Sends `number` from the child to [`read_progress`] in the parent.
pub fn report_progress(number: usize) {
    println!("progress {number}");
}

pub fn read_progress(child: &mut Child) -> impl Iterator<Item = usize> + use<> {
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.filter_map(|line| line.strip_prefix("progress ")?.parse().ok())
}

pub fn kill_self() -> ! {
    // SAFETY: `raise` has no preconditions.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

/// Makes a write past offset `bytes` fail, or kill the process if `is_fatal`.
pub fn limit_file_size(bytes: u64, is_fatal: bool) {
    let limit = |rlim_cur| libc::rlimit { rlim_cur, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointers are to live values, and the handlers are the system's own.
    unsafe {
        libc::signal(libc::SIGXFSZ, if is_fatal { libc::SIG_DFL } else { libc::SIG_IGN });
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit(bytes)), 0);
    }
}

/// Skips the socket that a killed leader leaves, which cannot be copied.
pub fn copy_directory(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let file_type = entry.file_type().unwrap();
        if file_type.is_dir() {
            copy_directory(&entry.path(), &to.join(entry.file_name()));
        } else if file_type.is_file() {
            std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}
