//! Replays each conversation of an `openai-chat` file through the API, in a process that is
//! killed at random points. `KEELOG_TRANSCRIPT` names the file.

use std::collections::HashMap;

use keelog::{Body, CallStatus, Event, Json, Log, Mode, Options, Reader, Run};

use crate::child;

/// Each step appends one event. Calls are numbered in the order that they are made.
enum Step {
    Start,
    Message(String, Json<'static>),
    Call(String, String, Json<'static>),
    Dispatch(usize),
    Respond(usize, Json<'static>),
    Finish,
}

fn parse_steps(conversation: &str) -> Vec<Step> {
    let get_field = |json: &Json, key| json.get(key).map_or(Json::NULL, Json::into_owned);
    let get_text = |json: &Json, key| get_field(json, key).as_str().unwrap().into_owned();
    let (mut steps, mut numbers, mut calls) = (vec![Step::Start], HashMap::new(), 0);
    for message in get_field(&Json::parse(conversation).unwrap(), "messages").elements() {
        let (role, content) = (get_text(&message, "role"), get_field(&message, "content"));
        if role == "tool" {
            steps.push(Step::Respond(numbers[&get_text(&message, "tool_call_id")], content));
            continue;
        }
        steps.push(Step::Message(role, content));
        let first = calls;
        for call in get_field(&message, "tool_calls").elements() {
            let function = get_field(&call, "function");
            numbers.insert(get_text(&call, "id"), calls);
            steps.push(Step::Call(
                get_text(&call, "id"),
                get_text(&function, "name"),
                get_field(&function, "arguments"),
            ));
            calls += 1;
        }
        steps.extend((first..calls).map(Step::Dispatch));
    }
    steps.push(Step::Finish);
    steps
}

#[test]
#[ignore = "a child process"]
fn replayer() {
    let Some((dir, name)) = child::get_arguments() else { return };
    let steps = parse_steps(&std::fs::read_to_string(dir.join("conversation")).unwrap());
    let (log, recovery) = Log::open(dir.join("log")).unwrap();
    let stored_count = log.reader().session(&name).unwrap().map_or(0, |info| info.events as usize);
    let run: Run = match recovery.interrupted() {
        [interrupted] => log.recover(interrupted, ()).unwrap().run().clone(),
        _ => log.session(&name).unwrap().start_run().unwrap(),
    };
    let mut ids: Vec<_> =
        log.plan(&name).unwrap().decisions.into_iter().map(|it| it.call_id).collect();
    let mut running = HashMap::new();
    for (index, step) in steps.iter().enumerate().skip(stored_count) {
        match step {
            Step::Start => {}
            Step::Message(role, content) if role == "user" => {
                _ = run.user_message(content).unwrap()
            }
            Step::Message(role, content) if role == "assistant" => {
                _ = run.assistant_message(content).unwrap()
            }
            Step::Message(_, content) => _ = run.system_message(content).unwrap(),
            Step::Call(id, tool, args) => {
                ids.push(run.tool_call(id, tool, args).unwrap().id().into())
            }
            Step::Dispatch(call) => {
                let waiting = run.open_call(&ids[*call]).unwrap().into_call().unwrap();
                running.insert(call, waiting.dispatch(Mode::default()).unwrap());
            }
            Step::Respond(call, result) => match running.remove(call) {
                Some(dispatched) => dispatched.respond(result).unwrap(),
                None => run.open_call(&ids[*call]).unwrap().settle(result, "late result").unwrap(),
            },
            Step::Finish => _ = run.clone().finish().unwrap(),
        }
        child::report_progress(index + 1);
    }
}

fn check_event(step: &Step, event: &Event) {
    match (step, &event.body) {
        (Step::Message(role, content), body) => {
            assert_eq!(
                (body.type_name(), body.content()),
                (&*format!("{role}_message"), Some(content))
            );
        }
        (Step::Call(_, name, input), Body::ToolCall { tool, args, .. }) => {
            assert_eq!((&**tool, args), (&**name, input))
        }
        (Step::Respond(_, input), Body::ToolResponse { result, .. }) => assert_eq!(result, input),
        (Step::Start, Body::RunStarted { .. })
        | (Step::Dispatch(_), Body::ToolDispatch { .. })
        | (Step::Finish, Body::RunEnded { .. }) => {}
        _ => panic!("{event} is not the step that was taken"),
    }
}

/// Checks the log against `steps`, and returns how many of them it contains.
fn check_log(path: &std::path::Path, name: &str, steps: &[Step], acknowledged: usize) -> usize {
    let read = Reader::open(path).unwrap().plan(name).unwrap();
    let open = || {
        Options::new()
            .open(path)
            .map(|(log, recovery)| (log.plan(name).unwrap(), recovery))
            .unwrap()
    };
    let ((plan, recovery), (again, _)) = (open(), open());
    assert!(plan == read && plan == again && !recovery.has_gap());

    let events = Reader::open(path).unwrap().events(name, 1).unwrap().to_vec().unwrap();
    assert!((acknowledged..=acknowledged + 1).contains(&events.len()));
    steps.iter().zip(&events).for_each(|(step, event)| check_event(step, event));
    let mut expected = Vec::new();
    for step in &steps[..events.len()] {
        match step {
            Step::Call(..) => expected.push(CallStatus::DefinitelyNotDispatched),
            Step::Dispatch(call) => expected[*call] = CallStatus::Indeterminate,
            Step::Respond(call, _) => expected[*call] = CallStatus::Completed,
            _ => {}
        }
    }
    assert_eq!(plan.decisions.iter().map(|it| it.status).collect::<Vec<_>>(), expected);
    assert_eq!(plan.outcome.is_err(), expected.contains(&CallStatus::Indeterminate));
    let unfinished = (events.len() < steps.len()).then_some(&plan);
    assert!(recovery.interrupted().iter().map(|it| it.plan()).eq(unfinished));
    events.len()
}

#[test]
fn every_kill_keeps_what_was_acknowledged() {
    let default_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/support-chat.jsonl");
    let text =
        std::fs::read_to_string(std::env::var("KEELOG_TRANSCRIPT").unwrap_or(default_path.into()))
            .unwrap();
    let conversations: Vec<_> = text.split_terminator('\n').collect();
    let (dir, mut random, mut kills) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1), 0);
    for (number, conversation) in
        conversations.iter().cycle().take(conversations.len().max(20)).enumerate()
    {
        let (name, steps, mut stored_count) = (format!("c{number}"), parse_steps(conversation), 0);
        std::fs::write(dir.path().join("conversation"), conversation).unwrap();
        while stored_count < steps.len() {
            let mut replayer =
                child::build_command("transcript::replayer", dir.path(), &name).spawn().unwrap();
            let mut progress = child::read_progress(&mut replayer);
            let last_reported =
                progress.by_ref().take(random.usize(1..5)).last().expect("it makes progress");
            replayer.kill().unwrap();
            replayer.wait().unwrap();
            stored_count = check_log(
                &dir.path().join("log"),
                &name,
                &steps,
                progress.last().unwrap_or(last_reported),
            );
            kills += usize::from(stored_count < steps.len());
        }
    }
    println!("{} conversations, {kills} kills in mid-conversation", conversations.len());
    assert!(kills > 0);
    assert!(Reader::open(dir.path().join("log")).unwrap().verify().unwrap().blocked.is_empty());
}
