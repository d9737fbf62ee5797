//! `append_as` returns only calls that may run, and asynchronous calls may stay open.

use keelog::formats::Format::{
    self, AiSdk, Anthropic, Bedrock, Gemini, OpenaiChat, OpenaiResponses,
};
use keelog::{Error, Mode, Run};
use serde_json::{Value, json};

use crate::support::{accepted, new_log};

fn with_run(test: impl FnOnce(&keelog::Log, Run)) {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    run.user_message("Go").unwrap();
    test(&log, run);
}

fn tool_use(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "f", "input": {}})
}

fn function_call(id: &str, extra: Value) -> Value {
    let mut call = json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"});
    call.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    call
}

fn tool_call_part(id: &str) -> Value {
    json!({"type": "tool-call", "toolCallId": id, "toolName": "f", "input": {}})
}

fn decode_history(run: &Run, format: Format) -> Value {
    run.history_as(format).unwrap().json.decode().unwrap()
}

#[test]
fn a_call_of_an_unfinished_reply_is_recorded_as_never_run() {
    let chat = json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{"}}]});
    let anthropic = |reason| json!({"type": "message", "role": "assistant", "stop_reason": reason, "content": [tool_use("a")]});
    let gemini = json!({"role": "model", "parts": [{"functionCall": {"name": "f"}}]});
    let bedrock = json!({"role": "assistant", "content": [{"toolUse": {"toolUseId": "a", "name": "f", "input": {}}}]});
    let refusal = json!({"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]});
    for (format, reply) in [
        (OpenaiChat, json!({"choices": [{"message": chat, "finish_reason": "length"}]})),
        (OpenaiChat, json!({"choices": [{"message": chat, "finish_reason": "content_filter"}]})),
        (
            OpenaiResponses,
            json!({"status": "incomplete", "output": [function_call("a", json!({}))]}),
        ),
        (
            OpenaiResponses,
            json!({"status": "completed", "output": [refusal, function_call("a", json!({}))]}),
        ),
        (OpenaiResponses, function_call("a", json!({"status": "in_progress"}))),
        (Anthropic, anthropic(json!("max_tokens"))),
        (Anthropic, anthropic(json!("schema_enforcement_failed"))),
        (Anthropic, json!([anthropic(json!(null))])),
        (Gemini, json!({"candidates": [{"content": gemini, "finishReason": "MAX_TOKENS"}]})),
        (Gemini, json!({"candidates": [{"content": gemini}]})),
        (Gemini, json!({"candidates": [{"content": gemini, "finishReason": null}]})),
        (OpenaiResponses, json!([refusal, function_call("a", json!({}))])),
        (Bedrock, json!({"output": {"message": bedrock}, "stopReason": "guardrail_intervened"})),
        (
            AiSdk,
            json!({"finishReason": "length", "response": {"messages": [{"role": "assistant", "content": [tool_call_part("a")]}]}}),
        ),
    ] {
        with_run(|log, run| {
            assert!(run.append_as(format, &reply).unwrap().is_empty(), "{reply}");
            let request = accepted(format, &run.history_as(format).unwrap()).to_string();
            assert!(request.contains("This tool call never ran."), "{request}");
            assert!(log.plan("s").unwrap().unanswered.is_empty());
            run.finish().unwrap();
        });
    }
}

#[test]
fn a_call_that_the_provider_runs_is_not_returned() {
    let shell = json!({"type": "shell_call", "call_id": "a", "action": {}, "environment": {"type": "container_reference"}});
    let output = json!({"type": "shell_call_output", "call_id": "a", "output": []});
    let server_use =
        json!({"toolUse": {"toolUseId": "a", "name": "f", "input": {}, "type": "server_tool_use"}});
    let mut hosted_part = tool_call_part("a");
    hosted_part["providerExecuted"] = true.into();
    for (format, replies) in [
        (OpenaiResponses, vec![json!({"output": [shell]}), json!({"output": [output]})]),
        (
            OpenaiResponses,
            vec![json!({"type": "video_read_call", "call_id": "a", "execution": "server"})],
        ),
        (Bedrock, vec![json!([server_use])]),
        (AiSdk, vec![json!([hosted_part])]),
    ] {
        with_run(|_, run| {
            for reply in &replies {
                assert!(run.append_as(format, reply).unwrap().is_empty(), "{reply}");
            }
            assert_eq!(run.history_as(format).unwrap().changes, []);
        });
    }
}

#[test]
fn a_call_before_a_fallback_is_neither_run_nor_sent_back() {
    with_run(|_, run| {
        let fallback = json!({"type": "fallback"});
        let [call] = run
            .append_as(Anthropic, json!([tool_use("a"), fallback, tool_use("b")]))
            .unwrap()
            .try_into()
            .unwrap();
        call.execute(Mode::ReplaySafe, |_| Ok("B")).unwrap().unwrap();
        let messages = &decode_history(&run, Anthropic)["messages"];
        assert_eq!(messages[1]["content"], json!([fallback, tool_use("b")]));
        assert_eq!(
            messages[2]["content"],
            json!([{"type": "tool_result", "tool_use_id": "b", "content": "B"}])
        );
    });
}

#[test]
fn a_call_that_waits_for_approval_is_not_returned() {
    with_run(|_, run| {
        let request =
            json!({"type": "tool-approval-request", "approvalId": "p", "toolCallId": "a"});
        let content = json!([tool_call_part("a"), request]);
        assert!(run.append_as(AiSdk, &content).unwrap().is_empty());
        let response =
            json!([{"type": "tool-approval-response", "approvalId": "p", "approved": true}]);
        run.append_as(AiSdk, &response).unwrap();
        let expected = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": content}, {"role": "tool", "content": response}]);
        assert_eq!(decode_history(&run, AiSdk)["messages"], expected);
    });
}

#[test]
fn a_namespace_is_part_of_the_tool_name() {
    with_run(|_, run| {
        let reply =
            ["crm", "billing", "f"].map(|name| function_call(name, json!({"namespace": name})));
        let calls = run.append_as(OpenaiResponses, &reply).unwrap();
        assert!(calls.iter().map(|call| call.tool()).eq(["crm.f", "billing.f", "f"]));
        calls.into_iter().for_each(|call| call.deny("").unwrap());
        assert_eq!(decode_history(&run, OpenaiResponses)["input"].as_array().unwrap()[1..4], reply);
        assert_eq!(decode_history(&run, Anthropic)["messages"][1]["content"][0]["name"], "crm_f");
    });
}

#[test]
fn an_async_call_blocks_only_once_its_outcome_is_unknown() {
    with_run(|log, run| {
        let reply = ["a", "b"].map(|id| function_call(id, json!({"async": true})));
        let calls = run.append_as(OpenaiResponses, &reply).unwrap();
        let dispatched: Vec<_> =
            calls.into_iter().map(|it| it.dispatch(Mode::NeverAutoRetry).unwrap()).collect();
        let [first, second] = dispatched.try_into().unwrap();
        run.user_message("Status?").unwrap();
        first.respond("A").unwrap();
        let user = |text| json!({"role": "user", "content": text});
        let output = json!({"type": "function_call_output", "call_id": "a", "output": "A"});
        assert_eq!(
            decode_history(&run, OpenaiResponses)["input"],
            json!([user("Go"), reply[0], reply[1], user("Status?"), output])
        );
        assert!(
            accepted(Anthropic, &run.history_as(Anthropic).unwrap())
                .to_string()
                .contains("has not finished")
        );
        assert!(matches!(log.history_as("s", OpenaiResponses), Err(Error::Blocked { .. })));
        drop(second);
        assert!(matches!(run.history_as(OpenaiResponses), Err(Error::Blocked { .. })));
    });
}

#[test]
fn a_dispatched_synchronous_call_blocks_the_history() {
    with_run(|_, run| {
        let [call] = run.append_as(Anthropic, [tool_use("a")]).unwrap().try_into().unwrap();
        let _dispatched = call.dispatch(Mode::NeverAutoRetry).unwrap();
        assert!(matches!(run.history_as(Anthropic), Err(Error::Blocked { .. })));
    });
}

#[test]
fn a_running_result_keeps_its_call_open() {
    with_run(|_, run| {
        let [call] = run.append_as(Anthropic, [tool_use("a")]).unwrap().try_into().unwrap();
        let dispatched = call.dispatch(Mode::NeverAutoRetry).unwrap();
        let running = json!([{"type": "tool_result", "tool_use_id": "a", "status": "running", "content": "50%"}]);
        run.append_as(Anthropic, &running).unwrap();
        assert_eq!(decode_history(&run, Anthropic)["messages"][2]["content"], running);
        run.reply("Waiting.").unwrap();
        run.user_message("Well?").unwrap();
        dispatched.respond("A").unwrap();
        let last = json!([{"type": "tool_result", "tool_use_id": "a", "content": "A"}, {"type": "text", "text": "Well?"}]);
        assert_eq!(decode_history(&run, Anthropic)["messages"][4]["content"], last);
        assert_eq!(
            accepted(OpenaiChat, &run.history_as(OpenaiChat).unwrap())["messages"][2]["content"],
            "A"
        );
    });
}

#[test]
fn gemini_results_without_ids_follow_the_order_of_their_calls() {
    with_run(|_, run| {
        let parts =
            [17, 18].map(|order| json!({"functionCall": {"name": "f", "args": {"order": order}}}));
        for call in run.append_as(Gemini, &parts).unwrap().into_iter().rev() {
            call.execute(Mode::ReplaySafe, |it| Ok(it.parse_args::<Value>()?["order"].take()))
                .unwrap()
                .unwrap();
        }
        let expected = [17, 18]
            .map(|order| json!({"functionResponse": {"name": "f", "response": {"output": order}}}));
        assert_eq!(
            decode_history(&run, Gemini)["contents"][2],
            json!({"role": "user", "parts": expected})
        );
    });
}

#[test]
fn a_result_repeats_the_keys_that_its_call_requires() {
    let caller = json!({"type": "program", "caller_id": "p1"});
    let mut toolset_use = tool_use("a");
    toolset_use["toolset_name"] = "computer".into();
    for (format, reply, pointer, expected) in [
        (Anthropic, toolset_use, "/messages/2/content/0/toolset_name", json!("computer")),
        (OpenaiResponses, function_call("a", json!({"caller": caller})), "/input/2/caller", caller),
    ] {
        with_run(|_, run| {
            run.append_as(format, [reply]).unwrap().remove(0).deny("").unwrap();
            assert_eq!(decode_history(&run, format).pointer(pointer), Some(&expected));
        });
    }
}

#[test]
fn an_array_that_holds_no_gemini_part_is_not_recorded_as_a_reply() {
    let candidate = json!({"content": {"role": "model", "parts": [{"text": "Hi"}]}});
    with_run(|_, run| {
        for (reply, expected) in [
            (json!([{"candidates": [candidate]}]), "stream chunks"),
            (json!([candidate]), "a message must have"),
        ] {
            let Err(error) = run.append_as(Gemini, &reply) else { panic!("recorded {reply}") };
            assert!(error.to_string().contains(expected), "{error}");
        }
    });
}
