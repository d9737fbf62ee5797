"""Provider formats, as far as the binding translates them."""

import pytest

import keelog


@pytest.fixture
def run(tmp_path):
    with keelog.Log(tmp_path / "log") as log, log.run("s") as run:
        run.user_message("Go")
        yield run


def test_bedrock_binary_fields_are_bytes_in_python_and_base64_in_the_log(run):
    reasoning = {"reasoningContent": {"redactedContent": b"\x00\xff"}}
    use = {"toolUse": {"toolUseId": "t1", "name": "snapshot", "input": {"bytes": "AAAA"}}}
    message = {"role": "assistant", "content": [reasoning, use]}
    [_] = run.append_as("bedrock", {"output": {"message": message}, "stopReason": "tool_use"})
    image = {"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}
    result = {"role": "user", "content": [{"toolResult": {"toolUseId": "t1", "content": [image]}}]}
    run.append_as("bedrock", result)

    assert run.history_as("bedrock")["messages"][1:] == [message, result]
    [block] = run.history_as("anthropic")["messages"][2]["content"][0]["content"]
    assert block["source"]["data"] == "iVBORw=="


def test_a_run_reads_its_history_while_an_async_call_runs(run):
    item = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "", "async": True}
    [call] = run.append_as("openai-responses", {"output": [item]})
    dispatched = call.dispatch()
    assert run.history_as("openai-responses")["input"][1:] == [item]
    dispatched.respond("built")


def test_an_undetected_format_is_explained():
    with pytest.raises(ValueError, match="UIMessage"):
        keelog.doctor([{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}])
    with pytest.raises(ValueError, match=r"one of openai-chat, anthropic, ai-sdk$"):
        keelog.doctor({"messages": [{"role": "user", "content": "Hi"}]})


@pytest.mark.parametrize("data", [b"\x89PNG", "iVBORw=="])
def test_doctor_returns_bedrock_binary_fields_in_their_input_type(data):
    image = {"image": {"format": "png", "source": {"bytes": data}}}
    diagnosis = keelog.doctor({"messages": [{"role": "user", "content": [image, {"text": ""}]}]})
    assert diagnosis.mended == {"messages": [{"role": "user", "content": [image]}]}
