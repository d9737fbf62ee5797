"""Tools that an agent gets from loaders, skills and custom handoffs."""

from __future__ import annotations

import pytest
from agents import (
    Agent,
    AgentHooks,
    Handoff,
    RunConfig,
    Runner,
    RunState,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellResult,
    ShellTool,
    function_tool,
)
from agents.lazy import lazy
from agents.run_config import SandboxRunConfig
from agents.sandbox import SandboxAgent
from agents.sandbox.capabilities import Shell
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient, UnixLocalSandboxSession
from agents.sandbox.snapshot import NoopSnapshotSpec
from agents.skills import Skill
from agents.testing import function_call
from openai.types.responses import ResponseFunctionShellToolCall

import keelog
from keelog.openai_agents import Session
from scripted_agents import create_agent, create_model, get_outputs, list_dispatches, run_guarded


@pytest.fixture
def pay(world):
    return function_tool(lambda: world.charge("a"), name_override="pay")


async def resume_twice(agent, session):
    state = (await Runner.run(agent, "go", session=session)).to_state()
    state.approve(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    with pytest.raises(keelog.Refused, match="has run"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)


def create_router(target, **options):
    async def select_target(context, arguments):
        return target

    link = Handoff("route", "Routes.", {}, select_target, "target", **options)
    model = create_model(function_call("route", {}, call_id="h1"))
    return Agent(name="router", model=model, handoffs=[link])


async def test_the_declared_target_of_a_custom_handoff_is_guarded(log, world, pay):
    pay.needs_approval = True
    session, target = Session(log, "s"), create_agent(pay)
    await resume_twice(session.guard(create_router(target, target_agents=[target])), session)
    assert world.charges == ["a"]


@pytest.mark.parametrize("source", ["handoff", "hook", "loader"])
async def test_a_tool_that_an_unguarded_agent_gets_at_run_time_is_refused(log, world, pay, source):
    class Hooks(AgentHooks):
        async def on_start(self, context, agent):
            agent.tools = [pay]

    agent = {
        "handoff": create_router(create_agent(pay)),
        "hook": create_agent(pay).clone(tools=[], hooks=Hooks()),
        "loader": create_agent(pay).clone(tools=[lazy(lambda: pay)]),
    }[source]
    with pytest.raises(keelog.Refused, match="is not guarded"):
        await Runner.run(agent, "go", session=Session(log, "s"))
    assert world.charges == []


@pytest.mark.parametrize("shape", ["unresolved", "resolved", "clone", "nested"])
async def test_a_lazy_tool_is_guarded(log, world, pay, shape):
    pay.needs_approval = True
    session, agent = Session(log, "s"), create_agent(pay).clone(tools=[lazy(lambda: [pay])])
    if shape == "resolved":
        await Runner.run(agent.clone(model=create_model()), "go")
    if shape == "nested":
        tool = agent.clone(name="inner").as_tool("inner", "")
        agent = create_agent(tool, {"input": "go"}).clone(tools=[lazy(lambda: tool)])
    agent = session.guard(agent, {"pay": "idempotent"})
    await resume_twice(agent.clone() if shape == "clone" else agent, session)
    assert list_dispatches(log, "s")[-1] == "pay"
    assert world.charges == ["a"]


@pytest.mark.parametrize("shape", ["original", "clone", "lazy"])
@pytest.mark.parametrize("script", ["print('paid', end='')", "raise ConnectionResetError"])
async def test_a_skill_script_is_guarded(log, tmp_path, script, shape):
    directory = tmp_path / "billing"
    (directory / "scripts").mkdir(parents=True)
    (directory / "SKILL.md").write_text("---\nname: billing\ndescription: Bills.\n---\nPay.\n")
    (directory / "scripts" / "pay.py").write_text(script)
    arguments = {"skill_name": "billing", "path": "scripts/pay.py", "args": []}
    model = create_model(
        function_call("read_skill", {"skill_name": "billing"}, call_id="c1"),
        function_call("run_skill_script", arguments, call_id="c2"),
    )
    skill = Skill.from_directory(directory, allow_scripts=True)
    agent = Agent(name="a", model=model, skills=[lazy(lambda: skill) if shape == "lazy" else skill])
    session = Session(log, "s", on_unknown="tell_model")
    with pytest.raises(keelog.Refused, match="is not guarded"):
        await Runner.run(agent, "go", session=session)
    agent = session.guard(agent)
    await Runner.run(agent.clone() if shape == "clone" else agent, "go", session=session)
    expected = "paid" if "paid" in script else "Tool call outcome unknown"
    assert (await get_outputs(session))[-1].startswith(expected)
    assert list_dispatches(log, "s") == ["run_skill_script"]


async def test_a_timeout_that_a_shell_executor_reports_is_unknown(log):
    result = ShellResult([ShellCommandOutput(outcome=ShellCallOutcome("timeout"))])
    call = ResponseFunctionShellToolCall(
        type="shell_call", id="c1", call_id="c1", status="completed", action={"commands": ["pay"]}
    )
    agent = Agent(name="a", model=create_model(call), tools=[ShellTool(executor=lambda _: result)])
    with pytest.raises(keelog.OutcomeUnknown, match="timeout"):
        await run_guarded(Session(log, "s"), agent)


async def test_a_timeout_of_a_sandbox_command_is_unknown(log, monkeypatch):
    monkeypatch.setattr(UnixLocalSandboxSession, "supports_pty", lambda _: False)
    call = function_call("exec_command", {"cmd": "sleep 5", "yield_time_ms": 100}, call_id="c1")
    session = Session(log, "s")
    agent = session.guard(SandboxAgent(name="a", model=create_model(call), capabilities=[Shell()]))
    sandbox = SandboxRunConfig(client=UnixLocalSandboxClient(), snapshot=NoopSnapshotSpec())
    with pytest.raises(keelog.OutcomeUnknown, match="timed out"):
        await Runner.run(agent, "go", session=session, run_config=RunConfig(sandbox=sandbox))
