"""Agents of the OpenAI Agents SDK with scripted models."""

from __future__ import annotations

from agents import Agent, Runner
from agents.testing import ScriptedModel, assistant_message, function_call


def create_model(*responses):
    """Makes each of the responses, which is one item or a list, and then says "done"."""
    steps = [it if isinstance(it, list) else [it] for it in responses]
    return ScriptedModel([*steps, [assistant_message("done")]])


def create_agent(tool, arguments="{}", **options):
    """An agent that calls `tool` once."""
    model = create_model(function_call(tool.name, arguments, call_id="c1"))
    return Agent(name="a", model=model, tools=[tool], **options)


def list_outputs(items):
    return [item["output"] for item in items if "output" in item]


async def get_outputs(session):
    return list_outputs(await session.get_items())


async def run_guarded(session, agent, *modes, **options):
    await Runner.run(session.guard(agent, *modes, **options), "go", session=session)
    return await get_outputs(session)


async def run_streamed(agent, text, **options):
    result = Runner.run_streamed(agent, text, **options)
    async for _ in result.stream_events():
        pass
    return result


def list_dispatches(log, session):
    return [event["tool"] for event in log.events(session) if event["type"] == "tool_dispatch"]
