"""Every path from the SDK to a tool is guarded or refused."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import subprocess
import sys

import pytest
from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    LocalShellTool,
    ProgrammaticToolCallingTool,
    RunConfig,
    Runner,
    RunState,
    ShellCommandOutput,
    ShellResult,
    ShellTool,
    SQLiteSession,
    ToolSearchTool,
    WebSearchTool,
    function_tool,
    handoff,
    tool_namespace,
)
from agents.mcp import MCPServerStdio
from agents.realtime import RealtimeAgent
from agents.sandbox import Capability, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from agents.sandbox.snapshot import NoopSnapshotSpec
from agents.testing import function_call
from agents.tool_context import ToolContext
from openai.types.responses import (
    ResponseApplyPatchToolCall,
    ResponseCustomToolCall,
    ResponseFunctionShellToolCall,
    ResponseFunctionToolCall,
)
from openai.types.responses.response_output_item import LocalShellCall, Program

import keelog
from harness import crash, die
from keelog.openai_agents import Session
from scripted_agents import (
    create_agent,
    create_model,
    get_outputs,
    list_dispatches,
    run_guarded,
    run_streamed,
)


@pytest.fixture
def effects():
    return []


@pytest.fixture
def pay(effects):
    @function_tool
    def pay() -> str:
        effects.append("pay")
        return "paid"

    return pay


@pytest.mark.parametrize("run", [Runner.run, run_streamed])
async def test_an_unguarded_agent_is_refused_before_its_tool_runs(log, pay, effects, run):
    router = Agent(name="router", model=create_model(), handoffs=[create_agent(pay)])
    for agent in (create_agent(pay), router):
        with pytest.raises(keelog.Refused, match=r"session\.guard\(agent\), or pass store_only"):
            await run(agent, "go", session=Session(log, "s"))
    assert (effects, log.sessions()) == ([], [])
    await run(create_agent(pay), "go", session=Session(log, "s", store_only=True))
    assert (effects, list_dispatches(log, "s")) == (["pay"], [])


async def test_an_agent_with_only_hosted_tools_needs_no_guard(log):
    agent = Agent(name="a", model=create_model(), tools=[WebSearchTool()])
    assert (await Runner.run(agent, "go", session=Session(log, "s"))).final_output == "done"


@pytest.mark.parametrize("kind", ["keelog", "sqlite", "none"])
async def test_a_guard_of_another_session_is_refused(log, pay, effects, kind):
    other = {"keelog": Session(log, "bob"), "sqlite": SQLiteSession("bob"), "none": None}[kind]
    with pytest.raises(keelog.Refused, match="guarded by session 'alice'"):
        await Runner.run(Session(log, "alice").guard(create_agent(pay)), "go", session=other)
    assert (effects, log.sessions()) == ([], [])


async def test_a_state_resumed_with_the_guard_of_another_session_is_refused(log, pay, effects):
    pay.needs_approval = True
    agent, bob = create_agent(pay), Session(log, "bob")
    state = (await Runner.run(bob.guard(agent), "go", session=bob)).to_state()
    state.approve(state.get_interruptions()[0])
    restored = await RunState.from_json(Session(log, "alice").guard(agent), state.to_json())
    with pytest.raises(keelog.Refused, match="'alice', which this run does not use"):
        await Runner.run(restored._starting_agent, restored, session=bob)
    assert (effects, log.session_info("alice")) == ([], None)


async def test_guarding_again_moves_the_whole_graph_to_the_new_session(log, pay):
    inner = create_agent(pay).as_tool("inner", "Pays.")
    target = create_agent(inner, '{"input":"go"}').clone(name="target")
    model = create_model(function_call("transfer_to_target", {}, call_id="h"))
    agent = Session(log, "alice").guard(Agent(name="a", model=model, handoffs=[handoff(target)]))
    await run_guarded(Session(log, "bob"), agent)
    assert (list_dispatches(log, "bob"), log.session_info("alice")) == (["inner", "pay"], None)


async def test_guarding_again_keeps_a_change_to_a_guarded_tool(log, pay, effects):
    session = Session(log, "s")
    agent = Session(log, "other").guard(create_agent(pay))
    agent.tools[0].needs_approval = True
    result = await Runner.run(session.guard(agent), "go", session=session)
    assert (len(result.interruptions), effects, pay.needs_approval) == (1, [], False)


async def test_an_inner_agent_needs_the_guard_of_its_own_session(log, pay, effects):
    def create_outer_agent(inner, **options):
        return create_agent(inner.as_tool("inner", "", **options), {"input": "go"})

    session, other = Session(log, "s"), Session(log, "other")
    with pytest.raises(keelog.Refused, match="run in session 'other'"):
        session.guard(create_outer_agent(create_agent(pay), session=other))
    inner = other.guard(create_agent(pay))
    with pytest.raises(keelog.Refused, match="run in session 's'"):
        session.guard(create_outer_agent(inner))
    assert await run_guarded(session, create_outer_agent(inner, session=other)) == ["done"]
    assert await get_outputs(other) == ["paid"]


async def test_a_tool_can_use_another_session(log):
    @function_tool
    async def audit() -> int:
        await Session(log, "audit").add_items([{"role": "user", "content": "noted"}])
        return len(await Session(log, "audit").get_items())

    assert await run_guarded(Session(log, "s"), create_agent(audit)) == ["1"]


@pytest.mark.parametrize("change", ["clone", "replace", "append", "subclass", "dynamic_handoff"])
async def test_a_tool_that_is_added_later_is_guarded(log, pay, change):
    class Discovering(Agent):
        async def get_all_tools(self, run_context):
            return [pay]

    async def choose_agent(context, arguments):
        return create_agent(pay)

    session, model = Session(log, "s"), create_agent(pay).model
    agent = session.guard(Agent(name="a", model=model))
    if change == "clone":
        agent = agent.clone(tools=[pay])
    elif change == "replace":
        agent = dataclasses.replace(agent, tools=[pay])
    elif change == "append":
        agent.tools.append(pay)
    elif change == "subclass":
        agent = session.guard(Discovering(name="a", model=model))
    else:
        transfer = Handoff("transfer", "", {}, choose_agent, "a")
        model = create_model(function_call("transfer", {}, call_id="h"))
        agent = session.guard(Agent(name="router", model=model, handoffs=[transfer]))
    await Runner.run(agent, "go", session=session)
    assert list_dispatches(log, "s") == ["pay"]


async def test_the_tools_of_a_sandbox_capability_are_guarded(log, pay):
    class Payments(Capability):
        type: str = "payments"

        def tools(self):
            return [pay]

    session = Session(log, "s")
    agent = SandboxAgent(name="a", model=create_agent(pay).model, capabilities=[Payments()])
    sandbox = SandboxRunConfig(client=UnixLocalSandboxClient(), snapshot=NoopSnapshotSpec())
    config = RunConfig(sandbox=sandbox)
    with pytest.raises(keelog.Refused, match="not guarded"):
        await Runner.run(agent, "go", session=session, run_config=config)
    await Runner.run(session.guard(agent), "go", session=session, run_config=config)
    assert list_dispatches(log, "s") == ["pay"]


async def test_a_sandbox_reports_a_bad_patch_to_the_model(log):
    patches = [
        "*** Begin Patch\n*** Add File: a.txt\n+one\n*** End Patch\n",
        "not a patch",
        "*** Begin Patch\n*** Update File: a.txt\n@@\n-two\n+three\n*** End Patch\n",
    ]
    calls = [
        ResponseCustomToolCall(
            type="custom_tool_call", call_id=f"c{index}", name="apply_patch", input=patch
        )
        for index, patch in enumerate(patches)
    ]
    session, expected = Session(log, "s"), SQLiteSession("s")
    sandbox = SandboxRunConfig(client=UnixLocalSandboxClient(), snapshot=NoopSnapshotSpec())
    for store in (session, expected):
        agent = SandboxAgent(name="a", model=create_model(*calls), capabilities=[Filesystem()])
        agent = session.guard(agent) if store is session else agent
        await Runner.run(agent, "go", session=store, run_config=RunConfig(sandbox=sandbox))
    assert await get_outputs(session) == await get_outputs(expected)
    assert list_dispatches(log, "s") == ["apply_patch"] * 3


async def test_a_namespaced_tool_behind_tool_search_has_its_qualified_name(log):
    @function_tool(defer_loading=True)
    def find() -> str:
        raise KeyError

    tools = [*tool_namespace(name="crm", description="CRM.", tools=[find]), ToolSearchTool()]
    model = create_model(function_call("find", {}, call_id="c1", namespace="crm"))
    agent = Agent(name="a", model=model, tools=tools)
    outputs = await run_guarded(Session(log, "s"), agent, {"crm.find": "replay_safe"})
    assert outputs == ["An error occurred while running the tool."]
    assert list_dispatches(log, "s") == ["crm.find"]


@pytest.mark.parametrize("on_stream", [None, lambda event: None], ids=["plain", "streamed"])
async def test_each_call_of_an_agent_that_is_a_tool_has_its_own_operation(log, on_stream):
    operation_ids = []

    @function_tool
    def refund(order: int) -> str:
        operation_ids.append(keelog.operation().id)
        return "refunded"

    calls = [function_call("refund", {"order": it}, call_id=f"i{it}") for it in (1, 2)]
    inner = Agent(name="billing", model=create_model(*calls), tools=[refund])
    tool = inner.as_tool("billing", "Refunds.", on_stream=on_stream)
    agent = create_agent(tool, '{"input":"go"}')
    assert await run_guarded(Session(log, "s"), agent, {"refund": "idempotent"}) == ["done"]
    recorded = [it["operation_id"] for it in log.events("s") if it["type"] == "tool_dispatch"]
    assert recorded[1:] == operation_ids
    assert len(set(recorded)) == 3
    assert inner.tools == [refund]


async def test_a_failure_of_an_agent_after_an_effect_is_not_a_definite_failure(log, pay, effects):
    inner = create_agent(pay).as_tool("inner", "Pays.", max_turns=1)
    with pytest.raises(keelog.OutcomeUnknown):
        agent = create_agent(inner, '{"input":"go"}')
        await run_guarded(Session(log, "s"), agent, fails_on=Exception)
    assert effects == ["pay"]


def test_tools_with_no_hook_are_refused_unless_exempt(log):
    hosted = HostedMCPTool({"type": "mcp", "server_label": "bank", "connector_id": "bank"})
    for tool in (ComputerTool(lambda run_context: None), hosted):
        agent = Agent(name="a", tools=[tool])
        with pytest.raises(keelog.Refused, match=rf"exempt=\['{tool.name}'\]"):
            Session(log, "s").guard(agent)
        assert Session(log, "s").guard(agent, exempt=[tool.name]).tools == [tool]


async def test_an_exempt_tool_runs_unguarded(log, pay):
    assert await run_guarded(Session(log, "s"), create_agent(pay), exempt=["pay"]) == ["paid"]
    assert list_dispatches(log, "s") == []


async def test_realtime_is_refused(log, pay, effects):
    session, realtime_agent = Session(log, "s"), RealtimeAgent(name="a", tools=[pay])
    with pytest.raises(keelog.Refused, match="RealtimeAgent"):
        session.guard(realtime_agent)
    [tool] = session.guard(create_agent(pay)).tools
    arguments = {"tool_name": "pay", "tool_call_id": "c1", "tool_arguments": "{}"}
    with pytest.raises(keelog.Refused, match="realtime"):
        await tool.on_invoke_tool(ToolContext(None, agent=realtime_agent, **arguments), "{}")
    assert effects == []
    assert await tool.on_invoke_tool(ToolContext(None, **arguments), "{}") == "paid"
    assert list_dispatches(log, "s") == ["pay"]


@pytest.mark.parametrize(
    "options",
    [
        {"modes": {"pya": "idempotent"}},
        {"fails_on": {"pya": KeyError}},
        {"observers": {"pya": print}},
        {"exempt": ["pya"]},
    ],
)
def test_a_misspelt_name_is_refused_behind_a_handoff(log, pay, options):
    with pytest.raises(ValueError, match="pya"):
        Session(log, "s").guard(Agent(name="a", handoffs=[handoff(create_agent(pay))]), **options)


async def invoke_twice(invoke, context, arguments):
    await invoke(context, arguments)
    return await invoke(context, arguments)


@pytest.mark.parametrize("kind", ["closure", "partial", "tool"])
def test_a_layer_around_the_invoker_of_a_tool_is_refused(log, pay, kind):
    invoke = pay.on_invoke_tool
    layer = {
        "closure": lambda context, text: invoke_twice(invoke, context, text),
        "partial": functools.partial(invoke_twice, invoke),
        "tool": lambda context, text: invoke_twice(pay.on_invoke_tool, context, text),
    }[kind]
    agent = create_agent(FunctionTool("pay", "", pay.params_json_schema, layer))
    with pytest.raises(keelog.Refused, match="wraps another tool's") as raised:
        Session(log, "s").guard(agent)
    assert raised.value.code == "retry_below_guard"
    Session(log, "s").guard(agent, {"pay": "replay_safe"})


async def test_encryption_above_the_guard_is_refused(log, pay, effects):
    encrypt = pytest.importorskip("agents.extensions.memory.encrypt_session")
    session = Session(log, "s")
    encrypted = encrypt.EncryptedSession("s", session, encryption_key="test key")
    with pytest.raises(keelog.Refused, match="plaintext"):
        await Runner.run(session.guard(create_agent(pay)), "go", session=encrypted)
    assert effects == []
    session = Session(log, "s", store_only=True)
    encrypted = encrypt.EncryptedSession("s", session, encryption_key="test key")
    await Runner.run(create_agent(pay), "go", session=encrypted)
    assert await get_outputs(encrypted) == ["paid"]
    assert "paid" not in str(list(log.events("s")))


async def test_a_recovered_programmatic_call_names_no_missing_program(log):
    @function_tool(allowed_callers=["programmatic"])
    async def charge() -> str:
        raise ConnectionError

    program = Program(type="program", id="prog_1", call_id="p1", code="x", fingerprint="f")
    caller = {"type": "program", "caller_id": "p1"}
    call = ResponseFunctionToolCall(
        type="function_call", call_id="c1", name="charge", arguments="{}", caller=caller
    )
    tools = [charge, ProgrammaticToolCallingTool()]
    session = Session(log, "s")
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(
            session, Agent(name="a", model=create_model([program, call]), tools=tools)
        )
    log.settle("s", "c1", result="charged")
    _, recovered_call, output = await session.get_items()
    assert ("caller" in recovered_call, "caller" in output) == (False, False)
    assert output["output"] == "charged"


def create_executor_agent(kind, function, **options):
    """An agent that makes one call to a tool of `kind`, which runs `function`."""

    class Editor:
        def create_file(self, operation):
            return function(operation.path)

    common = {"id": "item_1", "call_id": "c1", "status": "completed"}
    if kind == "shell":
        tool = ShellTool(lambda it: function(it.data.action.commands[0]), **options)
        action = {"commands": ["a"]}
        call = ResponseFunctionShellToolCall(type="shell_call", action=action, **common)
    elif kind == "local_shell":
        tool = LocalShellTool(lambda it: function(it.data.action.command[0]))
        action = {"type": "exec", "command": ["a"], "env": {}}
        call = LocalShellCall(type="local_shell_call", action=action, **common)
    elif kind == "apply_patch":
        tool = ApplyPatchTool(Editor(), **options)
        operation = {"type": "create_file", "path": "a", "diff": "+a"}
        call = ResponseApplyPatchToolCall(type="apply_patch_call", operation=operation, **common)
    else:
        tool = CustomTool("custom", "", lambda context, text: function(text), **options)
        call = ResponseCustomToolCall(type="custom_tool_call", call_id="c1", name=kind, input="a")
    return Agent(name="a", model=create_model(call), tools=[tool])


EXECUTOR_KINDS = ["shell", "local_shell", "apply_patch", "custom"]


def raise_error(error, _):
    raise error


@pytest.mark.parametrize("kind", EXECUTOR_KINDS)
async def test_an_executor_stores_the_same_items_as_without_the_guard(log, kind):
    session, expected = Session(log, "s"), SQLiteSession("s")
    await run_guarded(session, create_executor_agent(kind, "ran {}".format))
    await Runner.run(create_executor_agent(kind, "ran {}".format), "go", session=expected)
    assert await session.get_items() == await expected.get_items()
    assert list_dispatches(log, "s") == [kind]


@pytest.mark.parametrize(
    ("kind", "run"), [*[(it, Runner.run) for it in EXECUTOR_KINDS], ("apply_patch", run_streamed)]
)
async def test_an_unknown_outcome_of_an_executor_never_reaches_the_model(log, kind, run):
    session = Session(log, "s")
    agent = create_executor_agent(kind, functools.partial(raise_error, ConnectionResetError()))
    with pytest.raises(keelog.OutcomeUnknown):
        await run(session.guard(agent), "go", session=session)
    assert len(agent.model.calls) == 1
    log.settle("s", "c1", result="it ran")
    [output] = await get_outputs(session)
    assert "it ran" in str(output)


@pytest.mark.parametrize("kind", EXECUTOR_KINDS)
async def test_a_definite_failure_of_an_executor_goes_to_the_model(log, kind):
    agent = create_executor_agent(kind, functools.partial(raise_error, keelog.ToolFailed("denied")))
    [output] = await run_guarded(Session(log, "s"), agent)
    assert "denied" in str(output)


@pytest.mark.parametrize("kind", EXECUTOR_KINDS)
async def test_a_hidden_effect_of_an_executor_is_denied(log, effects, kind):
    session = Session(log, "s", session_settings={"limit": 0})
    for _ in range(2):
        agent = session.guard(create_executor_agent(kind, lambda _: effects.append(1) or "ran"))
        await Runner.run(agent, "go", session=session)
    assert "never ran" in str((await get_outputs(Session(log, "s")))[-1])
    assert effects == [1]


@pytest.mark.parametrize("kind", EXECUTOR_KINDS)
def test_an_idempotent_executor_is_retried_after_a_crash(path, kind):
    def run_turn(function, **changes):
        with keelog.Log(path) as log:
            agent = create_executor_agent(kind, function).clone(**changes)
            asyncio.run(
                run_guarded(Session(log, "s", retry_delay=0.001), agent, {kind: "idempotent"})
            )
            return agent.model.calls[0].input

    crash(lambda: run_turn(lambda _: die()))
    _, call, output, _ = run_turn("ran {}".format, model=create_model())
    assert (output["type"], output["call_id"]) == (f"{call['type']}_output", call["call_id"])
    assert "ran a" in str(output["output"])


@pytest.mark.parametrize("kind", ["shell", "apply_patch", "custom"])
async def test_an_approved_executor_runs_once(log, effects, kind):
    session = Session(log, "s")
    agent = session.guard(create_executor_agent(kind, effects.append, needs_approval=True))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    state.approve(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    with pytest.raises(keelog.Refused, match="has run"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert effects == ["a"]


MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")
@server.tool()
def charge(amount: int) -> str:
    return "charged"
server.run()
"""


async def test_an_mcp_server(log):
    def create_mcp_agent(*arguments):
        calls = [function_call("charge", it, call_id="c1") for it in arguments]
        return Agent(name="a", model=create_model(*calls), mcp_servers=[server])

    parameters = {"command": sys.executable, "args": ["-c", MCP_SERVER]}
    async with MCPServerStdio(parameters, client_session_timeout_seconds=60) as server:
        session = Session(log, "clone")
        agent = session.guard(create_mcp_agent({"amount": 1})).clone(instructions="Be brief.")
        await Runner.run(agent, "go", session=session)
        assert list_dispatches(log, "clone") == ["charge"]

        outputs = await run_guarded(Session(log, "bad arguments"), create_mcp_agent({}))
        assert outputs == ["An error occurred while running the tool."]

        # A later turn retries the call, although the SDK reads the session before it lists tools.
        call_tool, modes = server.call_tool, {"charge": "idempotent"}
        server.call_tool = lambda *_: raise_error(ConnectionResetError(), None)
        with pytest.raises(keelog.OutcomeUnknown):
            agent = create_mcp_agent({"amount": 1})
            await run_guarded(Session(log, "outage", retry_delay=0.001), agent, modes)
        server.call_tool = call_tool
        session = Session(log, "outage", retry_delay=0.001)
        assert "charged" in str(await run_guarded(session, create_mcp_agent(), modes))

        server.max_retry_attempts = 2
        with pytest.raises(keelog.Refused, match="max_retry_attempts"):
            await run_guarded(Session(log, "retries"), create_mcp_agent({"amount": 1}))
        assert list_dispatches(log, "retries") == []
        agent = create_mcp_agent({"amount": 1})
        outputs = await run_guarded(Session(log, "retries"), agent, {"charge": "replay_safe"})
        assert "charged" in str(outputs)


def test_an_sdk_without_a_private_api_fails_the_import():
    name = "_DEFAULT_FAILURE_HANDLED_ATTR"
    code = f"import agents.tool; del agents.tool.{name}; import keelog.openai_agents"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: keelog cannot guard openai-agents" in child.stderr
    assert name in child.stderr.splitlines()[-1]


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize(
    ("kind", "result"),
    [
        *[(it, " ran\n") for it in EXECUTOR_KINDS],
        ("shell", ShellResult([ShellCommandOutput("ran\n", "warning", command="a")])),
    ],
)
async def test_a_cleared_output_of_an_executor_is_unseen(log, effects, kind, result, is_cleared):
    def filter_input(data):
        for item in data.model_data.input:
            if is_cleared and "output" in item:
                item["output"] = [{"stdout": "cleared"}] if kind == "shell" else "cleared"
        return data.model_data

    session, config = Session(log, "s"), RunConfig(call_model_input_filter=filter_input)
    for _ in range(2):
        agent = session.guard(create_executor_agent(kind, lambda _: effects.append(1) or result))
        await Runner.run(agent, "go", session=session, run_config=config)
    assert len(effects) == (1 if is_cleared else 2)
