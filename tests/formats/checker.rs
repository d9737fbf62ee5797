//! Rejects a request for the reasons that its provider gives.
//!
//! It works on a parsed tree, and uses nothing of keelog's.

use std::collections::HashSet;

use serde_json::Value;

type CheckResult = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($why:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($why)*));
        }
    };
}

pub fn check(format: &str, request: &str) -> CheckResult {
    // serde_json refuses a lone surrogate, as the providers' parsers do.
    let request: Value = serde_json::from_str(request).map_err(|error| error.to_string())?;
    match format {
        "openai-chat" => chat(all(&request["messages"])),
        "openai-responses" => responses(all(&request["input"])),
        "anthropic" => anthropic(&request),
        "gemini" => gemini(all(&request["contents"])),
        "bedrock" => bedrock(all(&request["messages"])),
        "ai-sdk" => ai_sdk(all(&request["messages"])),
        _ => panic!("no provider for {format}"),
    }
}

fn all(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text<'v>(value: &'v Value, key: &str) -> &'v str {
    value[key].as_str().unwrap_or("")
}

/// Text, or blocks of which none has one of the `foreign` types.
fn content(value: &Value, foreign: &[&str]) -> CheckResult {
    require!(value.is_string() || value.is_array(), "content is {value}");
    for block in all(value) {
        let name = text(block, "type");
        require!(!name.is_empty() && !foreign.contains(&name), "a block has the type {name:?}");
    }
    Ok(())
}

fn chat(messages: &[Value]) -> CheckResult {
    const FOREIGN: [&str; 7] = [
        "input_text",
        "output_text",
        "input_image",
        "image",
        "document",
        "tool_use",
        "tool_result",
    ];
    let mut open_calls = HashSet::new();
    for message in messages {
        let role = text(message, "role");
        let calls = all(&message["tool_calls"]);
        if role == "tool" {
            let id = text(message, "tool_call_id");
            require!(open_calls.remove(id), "tool message {id:?} answers no preceding call");
        } else {
            require!(open_calls.is_empty(), "the calls {open_calls:?} have no tool messages");
        }
        let roles = ["system", "developer", "user", "assistant", "tool", "function"];
        require!(roles.contains(&role), "the role is {role:?}");
        let may_be_silent = !calls.is_empty()
            || ["function_call", "refusal", "audio"].iter().any(|key| !message[key].is_null());
        if !(may_be_silent && message["content"].is_null()) {
            content(&message["content"], &FOREIGN)?;
            require!(may_be_silent || message["content"] != Value::Array(vec![]), "no content");
        }
        let has_image = all(&message["content"]).iter().any(|it| text(it, "type") == "image_url");
        require!(!has_image || role == "user", "an image is in a message of the {role}");
        for call in calls {
            require!(!text(call, "id").is_empty(), "a call has no id");
            require!(open_calls.insert(text(call, "id")), "two calls have one id");
            let args = [&call["function"]["arguments"], &call["custom"]["input"]];
            require!(args.iter().any(|it| it.is_string()), "arguments are not a string");
        }
    }
    require!(open_calls.is_empty(), "the calls {open_calls:?} have no tool messages");
    Ok(())
}

fn responses(items: &[Value]) -> CheckResult {
    let (mut open_calls, mut ids) = (HashSet::new(), HashSet::new());
    for (index, item) in items.iter().enumerate() {
        let (name, id, call_id) = (text(item, "type"), text(item, "id"), text(item, "call_id"));
        if ["rs_", "msg_", "fc_"].iter().any(|prefix| id.starts_with(prefix)) {
            require!(ids.insert(id), "there are two items {id}");
        }
        let name = match name {
            "tool_search_call" | "tool_search_output" if item["execution"] != "client" => "hosted",
            "tool_search_output" => "tool_search_call_output",
            _ => name,
        };
        let stem = name.trim_end_matches("_output").trim_end_matches("_call");
        let is_clients =
            ["function", "custom_tool", "computer", "shell", "apply_patch", "tool_search"]
                .contains(&stem);
        if is_clients && name.ends_with("_output") {
            require!(
                open_calls.remove(&(stem, call_id)),
                "no call found for the output {call_id:?}"
            );
            match stem {
                "function" | "custom_tool" => {
                    content(&item["output"], &["text", "image", "image_url"])?
                }
                "computer" => drop(item["output"].as_object().ok_or("no screenshot")?),
                "tool_search" => drop(item["tools"].as_array().ok_or("no tools")?),
                _ => {}
            }
        } else if is_clients {
            require!(!call_id.is_empty() && open_calls.insert((stem, call_id)), "a bad call_id");
            require!(stem != "function" || item["arguments"].is_string(), "arguments are not text");
        } else if name == "reasoning" {
            let next = items[index..].iter().find(|it| it["type"] != "reasoning");
            let next = next.ok_or("reasoning is the last item")?;
            let is_models = match text(next, "role") {
                "" => !text(next, "type").ends_with("_call_output"),
                "assistant" => !id.starts_with("rs_") || next["id"].is_string(),
                _ => false,
            };
            require!(is_models, "{id} was provided without its required following item");
        } else if name.is_empty() || name == "message" {
            require!(
                open_calls.is_empty() || id.starts_with("msg_"),
                "no output found for {open_calls:?}"
            );
            let wrong_text = if item["role"] == "assistant" { "input_text" } else { "output_text" };
            content(&item["content"], &[wrong_text, "text", "image", "image_url", "tool_use"])?;
        }
    }
    require!(open_calls.is_empty(), "no output found for {open_calls:?}");
    Ok(())
}

fn anthropic_blocks(value: &Value) -> CheckResult {
    content(value, &["input_text", "output_text", "input_image", "image_url", "reasoning"])?;
    let is_blank = |block: &Value| block["type"] == "text" && text(block, "text").trim().is_empty();
    require!(!all(value).iter().any(is_blank), "a text block is blank");
    Ok(())
}

fn anthropic(request: &Value) -> CheckResult {
    if !request["system"].is_null() {
        anthropic_blocks(&request["system"])?;
    }
    let messages = all(&request["messages"]);
    require!(messages.first().is_none_or(|it| it["role"] != "system"), "system is not top-level");
    let mut open_calls = HashSet::new();
    // The API joins consecutive messages of one role into a turn.
    for turn in messages.chunk_by(|a, b| a["role"] == b["role"]) {
        let role = text(&turn[0], "role");
        require!(["user", "assistant", "system"].contains(&role), "the role is {role:?}");
        let mut blocks = Vec::new();
        for message in turn {
            let content = &message["content"];
            anthropic_blocks(content)?;
            require!(
                message.as_object().is_some_and(|it| it.len() == 2),
                "a message has more keys"
            );
            let is_empty =
                content.as_str().map_or(all(content).is_empty(), |it| it.trim().is_empty());
            require!(!is_empty, "a message is empty");
            blocks.extend(content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice));
        }
        let results = blocks.iter().take_while(|it| it["type"] == "tool_result").count();
        for result in &blocks[..results] {
            let (id, content) = (text(result, "tool_use_id"), &result["content"]);
            require!(role == "user" && open_calls.remove(id), "unexpected tool_use_id {id:?}");
            result.get("content").map_or(Ok(()), anthropic_blocks)?;
            let is_empty = text(result, "content").is_empty() && all(content).is_empty();
            require!(!(is_empty && result["is_error"] == true), "an error has no content");
        }
        require!(open_calls.is_empty(), "{open_calls:?} have no tool_result immediately after");
        for block in &blocks[results..] {
            let id = text(block, "id");
            match text(block, "type") {
                "tool_result" => return Err("a tool_result is not first".into()),
                "tool_use" => {
                    let is_word = id.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
                    require!(is_word && !id.is_empty(), "the id {id:?} does not match the pattern");
                    require!(open_calls.insert(id), "tool_use ids must be unique");
                    require!(!text(block, "name").is_empty(), "a call has no name");
                    require!(block["input"].is_object(), "input is not an object");
                }
                "thinking" => {
                    require!(!text(block, "signature").is_empty(), "no signature");
                }
                _ => {}
            }
        }
        require!(
            blocks.last().is_none_or(|it| it["type"] != "thinking"),
            "thinking is the last block"
        );
    }
    require!(open_calls.is_empty(), "{open_calls:?} have no tool_result immediately after");
    Ok(())
}

/// The objects under `camel` or `snake` in the parts of a Gemini message.
fn list_gemini_parts<'v>(content: &'v Value, camel: &str, snake: &str) -> Vec<&'v Value> {
    all(&content["parts"]).iter().filter_map(|it| it.get(camel).or(it.get(snake))).collect()
}

fn gemini(contents: &[Value]) -> CheckResult {
    let mut open_calls = Vec::new();
    for (index, content) in contents.iter().enumerate() {
        let (role, parts) = (text(content, "role"), all(&content["parts"]));
        require!(["", "user", "model"].contains(&role), "the role is {role:?}");
        require!(!parts.is_empty(), "a message has no parts");
        require!(parts.iter().all(|it| it.is_object() && it["type"].is_null()), "a part is typed");
        let results = list_gemini_parts(content, "functionResponse", "function_response");
        require!(results.iter().all(|it| it["response"].is_object()), "a response is no object");
        let mut names: Vec<_> = results.iter().map(|it| text(it, "name")).collect();
        names.sort_unstable();
        require!(names == open_calls, "responses {names:?} follow the calls {open_calls:?}");
        let calls = list_gemini_parts(content, "functionCall", "function_call");
        require!(
            calls.is_empty() || role == "model" && index > 0,
            "no user's turn precedes a call"
        );
        require!(calls.iter().all(|it| it["args"].is_object() || it["args"].is_null()), "bad args");
        open_calls = calls.iter().map(|it| text(it, "name")).collect();
        open_calls.sort_unstable();
    }
    require!(open_calls.is_empty(), "the calls {open_calls:?} have no responses");
    Ok(())
}

fn bedrock_blocks(blocks: &Value) -> CheckResult {
    require!(blocks.is_array(), "content is {blocks}");
    for block in all(blocks) {
        require!(block.as_object().is_some_and(|it| it.len() == 1), "{block} is no union");
        require!(block["text"].is_null() || !text(block, "text").trim().is_empty(), "blank text");
        require!(block.get("json").is_none_or(Value::is_object), "json is no object");
    }
    Ok(())
}

fn bedrock(messages: &[Value]) -> CheckResult {
    let (mut open_calls, mut used_ids) = (HashSet::new(), HashSet::new());
    let matches = |text: &str, punctuation: &str| {
        (1..=64).contains(&text.len())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
    };
    let mut hosted_ids = HashSet::new();
    for message in messages {
        let blocks = all(&message["content"]);
        bedrock_blocks(&message["content"])?;
        require!(!blocks.is_empty(), "a message is empty");
        let has = |key| blocks.iter().any(|it| it.get(key).is_some());
        require!(!has("document") || has("text"), "a document has no text beside it");
        let calls = blocks.iter().filter_map(|it| it.get("toolUse"));
        let (hosted, calls): (Vec<_>, Vec<_>) =
            calls.partition(|it| it["type"] == "server_tool_use");
        hosted_ids.extend(hosted.iter().map(|it| text(it, "toolUseId")));
        for result in blocks.iter().filter_map(|it| it.get("toolResult")) {
            let id = text(result, "toolUseId");
            require!(hosted_ids.contains(id) || open_calls.remove(id), "unexpected result {id:?}");
            bedrock_blocks(&result["content"])?;
            require!(
                result["status"] != "error" || !all(&result["content"]).is_empty(),
                "empty error"
            );
        }
        require!(open_calls.is_empty(), "the next message has no result for {open_calls:?}");
        for call in calls {
            let id = text(call, "toolUseId");
            require!(matches(id, "_.:-") && used_ids.insert(id), "the id {id:?} is invalid");
            require!(matches(text(call, "name"), "_-") && call["input"].is_object(), "bad call");
            open_calls.insert(id);
        }
    }
    require!(open_calls.is_empty(), "the calls {open_calls:?} have no results");
    Ok(())
}

fn ai_sdk(messages: &[Value]) -> CheckResult {
    let mut open_calls = HashSet::new();
    for message in messages {
        let (role, parts) = (text(message, "role"), all(&message["content"]));
        content(&message["content"], &["input_text", "output_text", "image_url", "tool_use"])?;
        require!(message["content"] != Value::Array(vec![]), "a message is empty");
        let is_prompt = role == "user" || role == "system";
        require!(!is_prompt || open_calls.is_empty(), "results are missing for {open_calls:?}");
        for part in parts {
            let id = text(part, "toolCallId");
            match (role, text(part, "type")) {
                ("assistant", "tool-call") if part["providerExecuted"] != true => {
                    require!(open_calls.insert(id), "two calls have the id {id:?}");
                }
                // The SDK completes a call that waits for approval.
                ("assistant", "tool-approval-request") => drop(open_calls.remove(id)),
                ("tool", "tool-result") => {
                    let (output_type, value) =
                        (text(&part["output"], "type"), &part["output"]["value"]);
                    require!(!output_type.is_empty() && part["toolName"].is_string(), "bad result");
                    require!(
                        !output_type.ends_with("text") || value.is_string(),
                        "bad text output"
                    );
                    open_calls.remove(id);
                }
                ("tool", "tool-approval-response") | ("assistant", _) => {}
                ("user", "text" | "image" | "file") => {}
                (_, name) => return Err(format!("a {role} message has a {name} part")),
            }
        }
    }
    require!(open_calls.is_empty(), "results are missing for {open_calls:?}");
    Ok(())
}
