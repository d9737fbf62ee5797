"""W12: tool steps on PostgreSQL beside DBOS and PostgresSaver, and their cost in a large log.

    pip install ./python dbos langgraph-checkpoint-postgres langgraph 'psycopg[binary,pool]'
    export KEELOG_POSTGRES_OPTIONS='-c fsync=on'
    tests/postgres/with-server python python/benches/postgres_peers.py steps growth

Contenders take short interleaved turns on one server, and each figure is a median.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import random
import statistics
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypedDict

import psycopg
from dbos import DBOS
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

import keelog

URL = os.environ["KEELOG_TEST_POSTGRES"]
ARGUMENT, RESULT = "a" * 200, "r" * 1024
TURN_COUNT, POOL_SIZE, EVENTS_PER_SESSION = 5, 16, 98
# Runs one workflow, thread or session of that many steps.
Task = Callable[[int], Awaitable[object]]


async def run_tool(text: str) -> str:
    return RESULT


@contextlib.asynccontextmanager
async def open_keelog() -> AsyncIterator[Task]:
    tool = keelog.tool(run_tool)

    async def run_task(step_count: int) -> None:
        async with log.run(uuid.uuid4().hex):
            for _ in range(step_count):
                await tool(ARGUMENT)

    with keelog.Log(URL) as log:
        yield run_task


@contextlib.asynccontextmanager
async def open_dbos() -> AsyncIterator[Task]:
    options = {"enable_otlp": False, "auto_upgrade": False, "log_level": "ERROR"}
    DBOS(
        config={
            "name": "w12",
            "system_database_url": URL.replace("postgres:", "postgresql:"),
            **options,
        }
    )
    step = DBOS.step()(run_tool)

    @DBOS.workflow()
    async def run_task(step_count: int) -> None:
        for _ in range(step_count):
            await step(ARGUMENT)

    DBOS.launch()
    yield run_task
    DBOS.destroy()


class State(TypedDict):
    steps_left: int
    result: str


@contextlib.asynccontextmanager
async def open_postgres_saver() -> AsyncIterator[Task]:
    async def run_node(state: State) -> State:
        return {"steps_left": state["steps_left"] - 1, "result": await run_tool(ARGUMENT)}

    async def choose_node(state: State) -> str:
        return "tool" if state["steps_left"] else END

    builder = StateGraph(State).add_node("tool", run_node).add_edge(START, "tool")
    builder.add_conditional_edges("tool", choose_node)
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(URL, min_size=POOL_SIZE, kwargs=options, open=False) as pool:
        await (saver := AsyncPostgresSaver(pool)).setup()
        graph = builder.compile(checkpointer=saver)

        def run_task(step_count: int) -> Awaitable[object]:
            config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 10_000}
            return graph.ainvoke({"steps_left": step_count}, config, durability="sync")

        yield run_task


async def measure_seconds(turns: list[Callable[[], Awaitable[object]]]) -> list[float]:
    """Returns the median duration of each turn. The first round only warms up."""
    durations: list[list[float]] = [[] for _ in turns]
    for _ in range(TURN_COUNT + 1):
        for turn, samples in zip(turns, durations, strict=True):
            start = time.perf_counter()
            await turn()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) for samples in durations]


async def compare_steps() -> None:
    async def run_tasks(task: Task, task_count: int, step_count: int) -> None:
        await asyncio.gather(*(task(step_count) for _ in range(task_count)))

    print(
        "| Tasks | keelog, steps/s | DBOS | PostgresSaver | Ratio | Target |", "|---" * 6, sep="\n"
    )
    async with open_keelog() as ours, open_dbos() as dbos, open_postgres_saver() as saver:
        for task_count, step_count, target in [(1, 300, 2), (64, 20, 15)]:
            tasks = [ours, dbos, saver]
            turns = [functools.partial(run_tasks, it, task_count, step_count) for it in tasks]
            rates = [task_count * step_count / it for it in await measure_seconds(turns)]
            cells = " | ".join(f"{rate:,.0f}" for rate in rates)
            print(f"| {task_count} | {cells} | {rates[0] / max(rates[1:]):.1f} | {target} |")


def fill_log(event_count: int) -> keelog.Log:
    """Opens a log of sessions `s1`, `s2`…, which are copied by SQL to save time."""
    schema, tool = f"events_{event_count}", keelog.tool(name="step")(lambda text: text)
    log = keelog.Log(f"{URL}?schema={schema}")
    if not log.session_info("s0"):
        with log.run("s0"):
            for _ in range(EVENTS_PER_SESSION // 3):
                tool("x")
        with psycopg.connect(URL) as connection:
            connection.execute(f"""
                set search_path = {schema};
                insert into sessions (name, last_seq, run_count)
                select 's' || n, {EVENTS_PER_SESSION}, 1
                from generate_series(1, {event_count // EVENTS_PER_SESSION}) n;
                insert into events
                    (session_id, seq, run_count, is_at_rest, session, run, type, event)
                select s.id, seq, 1, e.is_at_rest, name, run, type,
                    replace(event, '"s0"', '"' || name || '"')
                from sessions s, (select * from events offset 0) e where name <> 's0';
                analyze""")
    return log


async def compare_sizes() -> None:
    async def append(log: keelog.Log, names: list[str]) -> None:
        for name in random.sample(names, 10):
            with log.run(name) as run:
                for _ in range(10):
                    run.user_message(ARGUMENT)

    async def resume(log: keelog.Log, names: list[str]) -> None:
        for name in random.sample(names, 10):
            with log.recover(log.plan(name)) as recovering, recovering.resume().run:
                pass

    logs = {size: fill_log(size) for size in (100_000, 10_000_000)}
    names = {size: [f"s{n}" for n in range(size // EVENTS_PER_SESSION)] for size in logs}
    print("\n| Milliseconds | 100,000 events | 10M events |", "|---" * 3, sep="\n")
    for label, operation in [("a run of 10 appends", append), ("plan and resume", resume)]:
        turns = [functools.partial(operation, logs[size], names[size]) for size in logs]
        small, large = await measure_seconds(turns)
        print(f"| {label} | {small * 100:.1f} | {large * 100:.1f} |")


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["steps"]:
        asyncio.run({"steps": compare_steps, "growth": compare_sizes}[argument]())
