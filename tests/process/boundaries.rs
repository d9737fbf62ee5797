//! An agent with a tool in each mode, in sequence and in parallel, is killed at every boundary,
//! and again at each of the first boundaries of its recovery.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use keelog::{
    Body, CallStatus, Log, Mode, Observed, Operation, Options, Reader, Run, RunStatus, Tool, Tools,
    Undispatched,
};

use crate::child;

const MODES: [Mode; 4] =
    [Mode::ReplaySafe, Mode::Idempotent, Mode::Reconcile, Mode::NeverAutoRetry];

/// The child's directory and its kill point: the name of a crash point, or the number of crash
/// points to pass first.
static ARGUMENTS: OnceLock<(PathBuf, String)> = OnceLock::new();
static POINTS_PASSED: AtomicUsize = AtomicUsize::new(0);

fn append_line(file: &str, line: &str) {
    let mut file =
        File::options().create(true).append(true).open(ARGUMENTS.wait().0.join(file)).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn read_lines(dir: &Path, file: &str) -> Vec<String> {
    fs::read_to_string(dir.join(file)).unwrap_or_default().lines().map(String::from).collect()
}

/// Records that `point` was reached, and returns whether it is the kill point.
fn record_crash_point(point: &str) -> bool {
    append_line("points", point);
    let kill_point = &ARGUMENTS.wait().1;
    *kill_point == point || kill_point.parse() == Ok(POINTS_PASSED.fetch_add(1, SeqCst))
}

/// Kills the process if this is its kill point.
fn pass_crash_point(name: &str, call: &str) {
    if record_crash_point(&format!("{name} {call}")) {
        child::kill_self();
    }
}

fn run_tool(operation: &Operation) -> Result<&'static str, keelog::ToolError> {
    let name: String = operation.parse_args()?;
    pass_crash_point("after the dispatch", &name);
    append_line("starts", &format!("{name} {}", operation.id()));
    pass_crash_point("inside the tool", &name);
    append_line("effects", &format!("{name} {}", operation.id()));
    pass_crash_point("after the effect", &name);
    Ok("done")
}

fn observe_effect(operation: &Operation) -> Observed {
    pass_crash_point("inside the observer", "");
    let found = read_lines(&ARGUMENTS.wait().0, "effects")
        .iter()
        .any(|line| line.ends_with(operation.id()));
    if found { Observed::happened("done").unwrap() } else { Observed::Unchanged }
}

fn build_tools() -> Tools {
    let tool = |mode| match mode {
        Mode::Reconcile => Tool::new(mode, run_tool).observer(observe_effect),
        _ => Tool::new(mode, run_tool),
    };
    let tools =
        MODES.iter().fold(Tools::new(), |tools, mode| tools.with(mode.as_str(), tool(*mode)));
    tools.on_undispatched(Undispatched::Run)
}

fn recover(log: &Log) -> Option<Run> {
    pass_crash_point("before recovery", "");
    let mut recovered = log.recover_all(&build_tools(), "v1").unwrap();
    pass_crash_point("after recovery", "");
    let Some(left) = recovered.left.pop() else { return recovered.resumed.pop().map(|it| it.run) };
    let session = log.recover(&left.interrupted, "v1").unwrap();
    for call in session.open_calls().unwrap() {
        call.settle_unknown("test").unwrap();
        pass_crash_point("after settling", "");
    }
    if record_crash_point("inside resume") {
        // The kernel stops the write partway through the batch, and kills the process.
        child::limit_file_size(
            u64::from(u64::from(log.reader().end().unwrap()) as u32) + 100,
            true,
        );
    }
    Some(session.resume().unwrap().0)
}

#[test]
#[ignore = "a child process"]
fn agent() {
    let Some(arguments) = child::get_arguments() else { return };
    let (dir, kill_point) = ARGUMENTS.get_or_init(|| arguments);
    // A direct write cannot stop in mid-sector, so recoveries take the other path.
    let log = Options::new()
        .direct_io(kill_point.parse::<usize>().is_err())
        .open(dir.join("log"))
        .unwrap()
        .0;
    let run = match (recover(&log), log.reader().session("s").unwrap()) {
        (Some(run), _) => run,
        (None, None) => log.session("s").unwrap().start_run_in("v1").unwrap(),
        (None, Some(_)) => return,
    };
    pass_crash_point("after the run starts", "");
    run.user_message("Go on.").unwrap();

    // Like a model, the agent requests each call that is missing from its history.
    let history = run.history().unwrap();
    let request_call = |prefix: &str, mode: Mode| {
        let name = format!("{prefix}-{mode}");
        history.iter().all(|event| event.body.call_id() != Some(&name)).then(|| {
            pass_crash_point("before the call", &name);
            let call = run.tool_call(&name, mode.as_str(), &name).unwrap();
            pass_crash_point("after the call", &name);
            call
        })
    };
    let execute = |call: keelog::Call| {
        let name = call.id().to_owned();
        build_tools().execute(call).unwrap().unwrap();
        pass_crash_point("after the response", &name);
    };
    MODES.iter().filter_map(|mode| request_call("sequential", *mode)).for_each(execute);
    let calls: Vec<_> = MODES.iter().filter_map(|mode| request_call("parallel", *mode)).collect();
    std::thread::scope(|scope| {
        calls.into_iter().for_each(|call| _ = scope.spawn(|| execute(call)))
    });
    run.reply("All done.").unwrap();
    pass_crash_point("before the run ends", "");
    run.finish().unwrap();
    pass_crash_point("after the run ends", "");
}

/// Runs the agent, asserts that no completed call ran again, and returns whether it was killed.
fn run_agent(dir: &Path, kill_point: &str) -> bool {
    let plan = Reader::open(dir.join("log")).and_then(|reader| reader.plan("s"));
    let decisions = plan.map(|plan| plan.decisions).unwrap_or_default();
    let starts_before = read_lines(dir, "starts").len();
    let status =
        child::build_command("boundaries::agent", dir, kill_point).output().unwrap().status;
    for done in decisions.iter().filter(|it| it.status == CallStatus::Completed) {
        assert!(
            !read_lines(dir, "starts")[starts_before..]
                .iter()
                .any(|line| line.starts_with(&done.call_id))
        );
    }
    assert!(
        status.success() || matches!(status.signal(), Some(libc::SIGKILL | libc::SIGXFSZ)),
        "{kill_point}: {status}"
    );
    !status.success()
}

fn finish_and_check(dir: &Path, scenario: &str) {
    assert!(!run_agent(dir, "never"), "{scenario}");
    let reader = Reader::open(dir.join("log")).unwrap();
    let last = reader.events("s", 1).unwrap().to_vec().unwrap().pop().unwrap();
    assert_eq!(last.body, Body::RunEnded { status: RunStatus::Completed }, "{scenario}");
    let mut response_count = 0;
    for event in reader.history("s").unwrap() {
        let Body::ToolResponse { call_id, tool, result, .. } = event.body else { continue };
        let read_call_lines =
            |file| read_lines(dir, file).into_iter().filter(|line| line.starts_with(&*call_id));
        let (effects, may_repeat) =
            (read_call_lines("effects").count(), tool.parse::<Mode>().unwrap().allows_retry());
        assert!(
            may_repeat || read_call_lines("starts").count() <= 1,
            "{scenario}: {call_id} ran twice"
        );
        assert!(
            read_call_lines("starts").collect::<BTreeSet<_>>().len() <= 1,
            "{scenario}: two operation ids"
        );
        let is_accurate = match &*result.as_str().unwrap() {
            "done" => effects >= 1,
            text => text.contains("outcome unknown") && !may_repeat,
        };
        assert!(
            is_accurate,
            "{scenario}: {call_id} had {effects} effects, and its result is {result}"
        );
        response_count += 1;
    }
    assert_eq!(response_count, 8, "{scenario}");
}

#[test]
fn no_kill_repeats_an_effect_or_records_a_false_result() {
    let baseline = tempfile::tempdir().unwrap();
    finish_and_check(baseline.path(), "no kill");
    let (mut kill_pair_count, mut fatal_points) = (0, BTreeSet::new());
    for first in read_lines(baseline.path(), "points") {
        let killed_once = tempfile::tempdir().unwrap();
        assert!(run_agent(killed_once.path(), &first), "{first}");
        for second in (0..12).map(|count| count.to_string()).chain([first.clone()]) {
            let killed_twice = tempfile::tempdir().unwrap();
            child::copy_directory(killed_once.path(), killed_twice.path());
            if run_agent(killed_twice.path(), &second) {
                fatal_points.extend(read_lines(killed_twice.path(), "points").pop());
                kill_pair_count += 1;
            }
            finish_and_check(killed_twice.path(), &format!("{first}, then {second}"));
        }
        finish_and_check(killed_once.path(), &first);
    }
    println!("{kill_pair_count} pairs of kills");
    assert!(
        ["inside resume", "inside the observer ", "after settling "]
            .iter()
            .all(|it| fatal_points.contains(*it))
    );
}
