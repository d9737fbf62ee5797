"""Several workers on one log, which serve one session or thread at the same time."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import random
import signal
import time
import uuid

import pytest
from agents import Agent, Runner, RunState, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver

import keelog
import keelog.langgraph
from graphs import BUY, THREAD, build_model
from keelog.openai_agents import Session
from processes import TIMEOUT_SECONDS

CONTEXT = multiprocessing.get_context("fork")
WORKER_COUNT = 3


def sleep_randomly():
    time.sleep(random.choice([0, 0, 0.002, 0.01, 0.04]))


def is_informed(model_input):
    sleep_randomly()
    return any(text in str(model_input) for text in ("charged a", "outcome unknown"))


def build_charge(world):
    def charge(item: str) -> str:
        """Charges."""
        sleep_randomly()
        return world.charge(item)

    return charge


def run_openai_turn(log, world, step, saved=None):
    def respond(call):
        if is_informed(call.input):
            return [assistant_message("done")]
        return [function_call("charge", {"item": "a"}, call_id=uuid.uuid4().hex)]

    async def run():
        session = Session(log, "order", on_unknown="tell_model")
        tools = [function_tool(build_charge(world), needs_approval=step != "start")]
        model = ScriptedModel([ModelStep.respond(respond)] * 5)
        agent = session.guard(Agent(name="a", model=model, tools=tools))
        given = await RunState.from_json(agent, saved) if step == "resume" else "Buy"
        state = (await Runner.run(agent, given, session=session)).to_state()
        for interruption in state.get_interruptions():
            state.approve(interruption)
        return state.to_json()

    return asyncio.run(run())


def run_langgraph_turn(log, world, step, saved=None):
    def respond(messages):
        call = {"name": "charge", "args": {"item": "a"}, "id": uuid.uuid4().hex}
        return AIMessage("done") if is_informed(messages) else AIMessage("", tool_calls=[call])

    middleware = [keelog.langgraph.middleware(log, on_unknown="tell_model")]
    with SqliteSaver.from_conn_string(f"{world.path}.db") as saver:
        tools = [tool(build_charge(world))]
        agent = create_agent(build_model(respond), tools, middleware=middleware, checkpointer=saver)
        pauses = ["tools"] if step == "pause" else None
        agent.invoke(None if step == "resume" else BUY, THREAD, interrupt_before=pauses)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_killed", [False, True], ids=["alive", "killed"])
@pytest.mark.parametrize("step", ["start", "resume"])
@pytest.mark.parametrize("run_turn", [run_openai_turn, run_langgraph_turn])
def test_simultaneous_workers_have_one_effect(path, world, run_turn, step, is_killed, seed):
    with SqliteSaver.from_conn_string(f"{world.path}.db") as saver:
        saver.setup()
    with keelog.Log(path) as log:
        saved = run_turn(log, world, "pause") if step == "resume" else None
    world.fatal = ("after_effect", "a") if is_killed else None
    barrier = CONTEXT.Barrier(WORKER_COUNT)

    def run_worker(index):
        random.seed(seed * WORKER_COUNT + index)
        with keelog.Log(path) as log:
            barrier.wait(TIMEOUT_SECONDS)
            sleep_randomly()
            # A worker whose leader dies during a commit gets `StorageError`.
            with contextlib.suppress(keelog.Refused, keelog.Busy, keelog.StorageError):
                run_turn(log, world, step, saved)

    workers = [CONTEXT.Process(target=run_worker, args=[it]) for it in range(WORKER_COUNT)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
        worker.kill()
    assert sorted(it.exitcode for it in workers) == [-signal.SIGKILL * is_killed, 0, 0]
    assert world.charges == ["a"]
    world.fatal = None
    with keelog.Log(path) as log:
        run_turn(log, world, "start")
    assert world.charges == ["a"]
