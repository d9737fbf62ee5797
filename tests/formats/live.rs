//! Replies recorded as they came, in a live run, and histories that were edited since.

use keelog::formats::Format::{
    self, AiSdk, Anthropic, Bedrock, Gemini, OpenaiChat, OpenaiResponses,
};
use keelog::{Async, Body, CallStatus, Json, Mode};
use serde_json::{Value, json};

use crate::support::{accepted, get_messages_key, new_log};

/// A whole response, and the part of it that goes into the next request.
fn reply(format: Format) -> (Value, Value) {
    match format {
        OpenaiChat => {
            let call = json!({"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{\"n\": 1}"}});
            let message = json!({"role": "assistant", "content": null, "refusal": null, "tool_calls": [call]});
            (json!({"id": "chatcmpl-1", "choices": [{"index": 0, "message": message}]}), message)
        }
        OpenaiResponses => {
            let call = json!({"type": "function_call", "call_id": "c1", "name": "add", "arguments": "{\"n\": 1}"});
            (
                json!({"object": "response", "error": null, "instructions": "x", "output": [call]}),
                call,
            )
        }
        Gemini => {
            let call = json!({"functionCall": {"id": "c1", "name": "add", "args": {"n": 1}}, "thoughtSignature": "c2ln"});
            let content = json!({"role": "model", "parts": [call]});
            (json!({"candidates": [{"content": content, "finishReason": "STOP"}]}), content)
        }
        Bedrock => {
            let call = json!({"toolUse": {"toolUseId": "c1", "name": "add", "input": {"n": 1}}});
            let message = json!({"role": "assistant", "content": [call]});
            (json!({"output": {"message": message}, "stopReason": "tool_use"}), message)
        }
        AiSdk => {
            let call = json!({"type": "tool-call", "toolCallId": "c1", "toolName": "add", "input": {"n": 1}});
            let message = json!({"role": "assistant", "content": [call]});
            (json!({"finishReason": "tool-calls", "responseMessages": [message]}), message)
        }
        _ => {
            let content =
                json!([{"type": "tool_use", "id": "c1", "name": "add", "input": {"n": 1}}]);
            let whole = json!({"id": "msg_1", "type": "message", "role": "assistant", "content": content, "usage": {}});
            (whole, json!({"role": "assistant", "content": content}))
        }
    }
}

fn messages(format: Format, run: &keelog::Run) -> Vec<Value> {
    let request = accepted(format, &run.history_as(format).unwrap());
    request[get_messages_key(format)].as_array().unwrap().clone()
}

#[test]
fn a_reply_gives_its_calls_each_time_that_an_id_repeats() {
    for format in Format::ALL {
        let (_dir, log) = new_log();
        let run = log.session("s").unwrap().start_run().unwrap();
        run.user_message("Add").unwrap();
        let (whole, part) = reply(format);
        let least = match format {
            Anthropic | Bedrock | AiSdk => part["content"].clone(),
            Gemini => part["parts"].clone(),
            _ => json!([part]),
        };
        for (turn, reply) in [&whole, &part, &least].into_iter().enumerate() {
            let [call] = run.append_as(format, reply).unwrap().try_into().unwrap();
            let add = |op: &keelog::Operation| {
                Ok(op.parse_args::<Value>()?["n"].as_u64().unwrap() + turn as u64)
            };
            assert_eq!(call.execute(Mode::ReplaySafe, add).unwrap(), Ok(turn as u64 + 1));
        }
        let messages = messages(format, &run);
        // These two providers require ids to be unique in a request.
        let ids = match format {
            Anthropic | Bedrock => ["c1", "call_6_1", "call_9_1"],
            _ => ["c1"; 3],
        };
        for (turn, id) in ids.into_iter().enumerate() {
            assert_eq!(messages[2 * turn + 1].to_string(), part.to_string().replace("c1", id));
            let result = messages[2 * turn + 2].to_string();
            let has_value = [format!("\"{}\"", turn + 1), format!(":{}}}", turn + 1)]
                .iter()
                .any(|it| result.contains(it));
            assert!(has_value && result.contains(id), "{result}");
        }
        let renamed_count = ids.iter().filter(|id| **id != "c1").count();
        assert_eq!(run.history_as(format).unwrap().changes.len(), renamed_count);
    }
}

#[test]
fn a_result_in_a_later_batch_answers_the_open_call_with_its_id() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    let call = reply(OpenaiResponses).1;
    let output = |text| json!({"type": "function_call_output", "call_id": "c1", "output": text});
    drop(run.append_as(OpenaiResponses, &call).unwrap());
    assert_eq!(run.append_as(OpenaiResponses, json!([output("1"), call])).unwrap().len(), 1);
    assert!(run.append_as(OpenaiResponses, output("2")).unwrap().is_empty());
    assert_eq!(messages(OpenaiResponses, &run), [call.clone(), output("1"), call, output("2")]);
    assert!(run.append_as(OpenaiResponses, output("3")).is_err());
}

#[test]
fn a_bad_reply_stores_nothing() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    let half =
        json!([{"type": "text", "text": "Hi"}, {"type": "tool_use", "id": "a", "input": {}}]);
    for (reply, why) in
        [(half, "name"), (json!({"type": "error", "error": {}}), "provider's error")]
    {
        assert!(run.append_as(Anthropic, reply).unwrap_err().to_string().contains(why));
    }
    assert_eq!(log.plan("s").unwrap().last_seq, 1);
}

#[test]
fn only_a_reply_with_no_call_is_final() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    let text = json!({"type": "text", "text": "Hi"});
    run.append_as(
        Anthropic,
        json!({"system": "Be brief.", "messages": [{"role": "user", "content": "Go"}]}),
    )
    .unwrap();
    run.append_as(Anthropic, json!([text, text])).unwrap();
    drop(run.append_as(Anthropic, json!([text, reply(Anthropic).1["content"][0], text])).unwrap());
    let answers: Vec<_> = (log.reader().events("s", 1).unwrap().to_vec().unwrap().iter())
        .filter(|it| matches!(it.body, Body::AssistantMessage { is_final: true, .. }))
        .map(|it| it.seq)
        .collect();
    assert_eq!(answers, [5]);
}

#[test]
fn an_imported_call_with_no_result_may_have_run() {
    let conversation = Json::encode(&[reply(OpenaiChat).1]).unwrap();
    let events = OpenaiChat.session("s", &conversation).unwrap();
    assert_eq!(keelog::plan(&events).decisions[0].status, CallStatus::Indeterminate);
    assert_eq!(events.last().unwrap().body.type_name(), "tool_call");
}

#[test]
fn a_replaced_image_is_gone_and_its_neighbours_stay() {
    let image =
        json!({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}});
    let text = |text| json!({"type": "text", "text": text});
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    run.append_as(Anthropic, json!({"role": "user", "content": [image, text("What is it?")]}))
        .unwrap();
    run.session().replace(2, "[removed]").unwrap();
    let content = [text("[removed]"), text("What is it?")];
    assert_eq!(messages(Anthropic, &run), [json!({"role": "user", "content": content})]);

    let answered = run.reply("A cat.").unwrap();
    run.session().summarize(answered, "They saw a cat.").unwrap();
    for format in [OpenaiChat, OpenaiResponses, Anthropic, AiSdk] {
        assert_eq!(messages(format, &run), [json!({"role": "user", "content": "They saw a cat."})]);
    }
}

#[test]
fn an_item_whose_reasoning_was_replaced_loses_its_id() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    let message = json!({"type": "message", "id": "msg_1", "role": "assistant", "content": "Hi"});
    run.append_as(OpenaiResponses, json!([{"type": "reasoning", "id": "rs_1"}, message])).unwrap();
    run.session().replace(2, "[removed]").unwrap();
    assert_eq!(
        messages(OpenaiResponses, &run),
        [json!({"type": "message", "role": "assistant", "content": "Hi"})]
    );
}

#[tokio::test]
async fn an_async_run_does_the_same() {
    let (_dir, log) = new_log();
    let run = log.with_io::<Async>().session("s").await.unwrap().start_run().await.unwrap();
    for call in run.append_as(OpenaiChat, reply(OpenaiChat).0).await.unwrap() {
        call.execute(Mode::ReplaySafe, |_| async { Ok(2) }).await.unwrap().unwrap();
    }
    let request = accepted(OpenaiChat, &run.history_as(OpenaiChat).await.unwrap());
    assert_eq!(
        request["messages"][1],
        json!({"role": "tool", "tool_call_id": "c1", "content": "2"})
    );
}

#[test]
fn a_summary_that_cuts_a_reply_is_reported() {
    let message = json!({"type": "message", "id": "msg_1", "role": "assistant", "content": "Hi"});
    let thinking = json!({"type": "thinking", "thinking": "Hm", "signature": "s"});
    for (format, reply) in [
        (OpenaiResponses, json!([{"type": "reasoning", "id": "rs_1"}, message])),
        (Anthropic, json!([thinking, reply(Anthropic).1["content"][0]])),
    ] {
        let (_dir, log) = new_log();
        let run = log.session("s").unwrap().start_run().unwrap();
        for call in run.append_as(format, reply).unwrap() {
            call.execute(Mode::ReplaySafe, |_| Ok(2)).unwrap().unwrap();
        }
        run.session().summarize(2, "So far").unwrap();
        assert_eq!(messages(format, &run)[1].get("id"), None);
        let changes = run.history_as(format).unwrap().changes;
        let changes: Vec<_> = changes.iter().map(|it| (it.seq, it.kind.as_str())).collect();
        assert_eq!(changes, [(3, "dangling_reasoning")]);
    }
}

#[test]
fn a_replaced_block_stays_between_its_neighbours() {
    for (format, name) in
        [(OpenaiChat, "text"), (OpenaiResponses, "input_text"), (Anthropic, "text")]
    {
        let said = |texts: [&str; 3]| json!({"role": "user", "content": texts.map(|text| json!({"type": name, "text": text}))});
        let (_dir, log) = new_log();
        let run = log.session("s").unwrap().start_run().unwrap();
        run.append_as(format, said(["a", "b", "c"])).unwrap();
        run.session().replace(3, "x").unwrap();
        assert_eq!(messages(format, &run), [said(["a", "x", "c"])]);
    }
}

#[test]
fn a_result_in_a_later_batch_finds_a_call_whose_id_is_no_name() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    let call = |id| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": ""});
    let output = |id| json!({"type": "function_call_output", "call_id": id, "output": id});
    drop(run.append_as(OpenaiResponses, [call("a\n"), call("b\n")]).unwrap());
    run.append_as(OpenaiResponses, [output("b\n"), output("a\n")]).unwrap();
    assert_eq!(messages(OpenaiResponses, &run)[2..], [output("b\n"), output("a\n")]);
}
