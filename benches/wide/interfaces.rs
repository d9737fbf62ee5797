//! Runs a feature in a process of its own, so that none starts with memory that another warmed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::features::{FEATURES, Feature};
use crate::support::timed;
use crate::tasks;

const PYTHON_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/wide/features.py");
/// The inputs take turns, and the best of each counts.
const TURNS: usize = 3;

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// The process's peak, with the log's mapped pages.
    pub bytes: f64,
}

#[derive(Clone, Copy)]
pub enum Interface {
    Blocking,
    Async,
    CommandLine,
    Python,
}

pub const INTERFACES: [Interface; 4] =
    [Interface::Blocking, Interface::Async, Interface::CommandLine, Interface::Python];

impl Interface {
    /// The cost on each input; `None` if this interface does not have the feature.
    pub fn measure(self, feature: &Feature, dirs: [&Path; 2]) -> Option<[Cost; 2]> {
        let this = std::env::current_exe().unwrap().into_os_string().into_string().unwrap();
        let (python, name) = (python(), feature.name);
        let program: Vec<&str> = match self {
            Interface::Blocking => {
                feature.blocking.map(|_| vec![&this, "--child", "blocking", name])?
            }
            Interface::Async => tasks::of(name).map(|_| vec![&this, "--child", "async", name])?,
            Interface::CommandLine if name == "follow a writer" => {
                vec![&this, "--child", "tail", name]
            }
            Interface::CommandLine => command_line(feature.command?),
            Interface::Python => {
                vec![python.as_deref().filter(|_| name != "show")?, PYTHON_SCRIPT, name]
            }
        };
        let once = |dir: &Path| {
            let _ = fs::remove_dir_all(dir.join("work"));
            (feature.prepare)(dir);
            let input =
                if name == "append" { dir.join("events.jsonl") } else { "/dev/null".into() };
            run(dir, &program, &input)
        };
        let mut best = dirs.map(once);
        for _ in 1..TURNS {
            for (best, dir) in best.iter_mut().zip(dirs) {
                best.seconds = best.seconds.min(once(dir).seconds);
            }
        }
        Some(best)
    }
}

pub fn python() -> Option<String> {
    std::env::var("KEELOG_PYTHON").ok()
}

pub fn command_line(arguments: &str) -> Vec<&str> {
    [env!("CARGO_BIN_EXE_keelog")].into_iter().chain(arguments.split(' ')).collect()
}

/// A program that leaves its own time in the file `seconds` is not charged for starting up.
pub fn run(dir: &Path, program: &[&str], input: &Path) -> Cost {
    let _ = fs::remove_file(dir.join("seconds"));
    // A child starts with its parent's peak memory as its own, so a small program goes between.
    let mut command = Command::new("time");
    command.args(["-q", "-f", "%M", "-o", "peak"]).args(program).current_dir(dir);
    command.stdin(File::open(input).unwrap()).stdout(Stdio::null());
    let (seconds, output) = timed(|| command.output().expect("GNU time is installed"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(0 | 3)), "{program:?}: {errors}");
    let number = |name| fs::read_to_string(dir.join(name)).ok()?.trim().parse::<f64>().ok();
    Cost { seconds: number("seconds").unwrap_or(seconds), bytes: number("peak").unwrap() * 1024.0 }
}

pub fn child(interface: &str, name: &str) {
    let seconds = if interface == "async" {
        let (runtime, work) = (tokio::runtime::Runtime::new().unwrap(), tasks::of(name).unwrap());
        timed(|| runtime.block_on(work).unwrap()).0
    } else if interface == "tail" {
        tail_a_writer()
    } else {
        let work = FEATURES.iter().find(|it| it.name == name).and_then(|it| it.blocking).unwrap();
        timed(|| work(Path::new("."))).0
    };
    fs::write("seconds", seconds.to_string()).unwrap();
}

/// The seconds until `tail --follow` has printed all that another process appends.
fn tail_a_writer() -> f64 {
    let keelog = |arguments, input: Stdio, output: Stdio| {
        let program = command_line(arguments);
        Command::new(program[0]).args(&program[1..]).stdin(input).stdout(output).spawn().unwrap()
    };
    let export = || File::open("events.jsonl").unwrap();
    let bytes = export().metadata().unwrap().len();
    keelog("append work", Stdio::null(), Stdio::null()).wait().unwrap();
    let mut tail = keelog("tail work --follow --json -n 1000000000", Stdio::null(), Stdio::piped());
    let (seconds, ()) = timed(|| {
        let mut writer = keelog("append work", export().into(), Stdio::null());
        let mut printed = tail.stdout.take().unwrap().take(bytes);
        assert_eq!(io::copy(&mut printed, &mut io::sink()).unwrap(), bytes);
        assert!(writer.wait().unwrap().success());
    });
    tail.kill().and_then(|()| tail.wait()).unwrap();
    seconds
}
