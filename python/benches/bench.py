"""Times the package against its peers, and alone. Run it through `python/benches/run`.

A disk's latency drifts, so contenders take short turns, and a ratio is the median over the turns.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import hashlib
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from agents import SQLiteSession

import keelog
from keelog import _guard
from keelog._guard_types import CallRequest
from keelog._io import block
from keelog._outcome import Outcome
from keelog.openai_agents import Session

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
TURNS = 25
ARGUMENT, RESULT = "a" * 200, "r" * 1000

Turn = Callable[[], Awaitable[float]]
"""Takes a turn, and returns the seconds that one operation took."""


def repeated(count: int, operation: Callable[[], Awaitable[object]]) -> Turn:
    async def turn() -> float:
        start = time.perf_counter()
        for _ in range(count):
            await operation()
        return (time.perf_counter() - start) / count

    return turn


async def compare(name: str, ours: Turn, theirs: Turn, target: str = "") -> None:
    times = [(await ours(), await theirs()) for _ in range(TURNS + 1)][1:]
    our, their = (median(column) * 1e6 for column in zip(*times, strict=True))
    ratio = median(their / our for our, their in times)
    print(f"| {name} | {our:,.0f} µs | {their:,.0f} µs | {ratio:.2f} | {target} |", flush=True)


def items_of_turn(number: int) -> list[dict[str, object]]:
    text = [{"type": "output_text", "text": "t" * 200, "annotations": []}]
    call = {"call_id": f"call_{number}", "name": "search", "arguments": f'{{"q":"{ARGUMENT}"}}'}
    return [
        {"content": "u" * 200, "role": "user"},
        {**call, "type": "function_call", "id": f"fc_{number}"},
        {"call_id": call["call_id"], "output": RESULT, "type": "function_call_output"},
        {"id": f"msg_{number}", "content": text, "role": "assistant", "type": "message"},
    ]


async def sessions(directory: Path) -> None:
    print("\n| Session | keelog | SQLiteSession | Speed ratio | Target |\n|---|---|---|---|---|")
    with keelog.Log(directory / "sessions") as log:

        def both(name: str) -> tuple[Session, SQLiteSession]:
            return Session(log, name), SQLiteSession(name, directory / "sqlite.db")

        for count in (1, 4):
            items = items_of_turn(0)[:count]
            turns = [
                repeated(40, lambda it=it, items=items: it.add_items(items))
                for it in both(f"add {count}")
            ]
            await compare(f"`add_items`, {count} at a time", *turns, "3")

        def together(group: tuple[Session, ...]) -> Turn:
            return repeated(4, lambda: asyncio.gather(*[it.add_items(items) for it in group]))

        groups = zip(*[both(f"task {number}") for number in range(32)], strict=True)
        await compare("`add_items`, 32 sessions at once", *map(together, groups), "3")

        for count in (20, 200, 2000):
            pair = both(f"get {count}")
            for session, number in itertools.product(pair, range(count // 4)):
                await session.add_items(items_of_turn(number))
            turns = [repeated(4000 // count, it.get_items) for it in pair]
            await compare(f"`get_items` of {count}", *turns, "3")

            def uncached(session: Session = pair[0]) -> Awaitable[object]:
                return Session(log, session.session_id).get_items()

            await compare(
                f"`get_items` of {count}, first read", repeated(2, uncached), turns[1], "1"
            )


@keelog.tool
def step(text: str) -> str:
    return RESULT


@keelog.tool
async def async_step(text: str) -> str:
    return RESULT


async def steps(directory: Path) -> None:
    print("\n| Tool step | Python | Rust | Speed ratio | Target |\n|---|---|---|---|---|")
    command = [TARGET / "release" / "examples" / "rust_step", directory / "rust"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        async def rust() -> float:
            child.stdin.write(b"100\n")
            child.stdin.flush()
            return float(child.stdout.readline()) / 100

        async def plain() -> None:
            step(ARGUMENT)

        with keelog.Log(directory / "python") as log, log.run("steps"):
            await compare("plain", repeated(100, plain), rust, "0.70")
            await compare("async", repeated(100, lambda: async_step(ARGUMENT)), rust, "0.70")


def repeat_blocking(count: int, operation: Callable[[], object]) -> Turn:
    async def turn() -> float:
        start = time.perf_counter()
        for _ in range(count):
            operation()
        return (time.perf_counter() - start) / count

    return turn


def build_plain_turn(log: keelog.Log, session: str, count: int) -> Turn:
    async def turn() -> float:
        with log.run(session):
            return await repeat_blocking(count, lambda: step(ARGUMENT))()

    return turn


def build_keyed_step(log: keelog.Log, keys: Iterator[str]) -> Callable[[], object]:
    @log.tool(key=lambda: next(keys))
    def keyed_step(text: str) -> str:
        return RESULT if text else ""

    return keyed_step


async def compare_keyed_steps(directory: Path, key_counts: list[int]) -> None:
    print("\n| Keyed step | Keyed | Plain | Speed ratio | Target |\n|---|---|---|---|---|")
    # Hashed, since real keys do not arrive in sorted order.
    keys = (hashlib.md5(b"%d" % index).hexdigest() for index in itertools.count())
    with keelog.Log(directory / "keys") as log:
        keyed_step, stored_count = build_keyed_step(log, keys), 0
        for key_count in key_counts:
            with ThreadPoolExecutor(32) as pool:
                while stored_count < key_count:
                    batch_size = min(10_000, key_count - stored_count)
                    stored_count += len(list(pool.map(keyed_step, [""] * batch_size)))
            keyed = repeat_blocking(40, lambda: keyed_step(ARGUMENT))
            plain = build_plain_turn(log, f"plain {key_count}", 40)
            await compare(f"at {key_count:,} keys", keyed, plain, "0.70")

            async def in_run(keyed: Turn = keyed) -> float:
                with log.run("outer"):
                    return await keyed()

            await compare(f"in a run, at {key_count:,} keys", in_run, plain, "0.70")
            stored_count += 80 * (TURNS + 1)


def build_guarded_step(
    log: keelog.Log, session: str, keyed_step: Callable[[str], object] | None = None
) -> Callable[[], object]:
    """What an adapter does for one call, without its framework."""

    def run_tool(attempt: object) -> Generator[None, None, Outcome]:
        yield from ()
        result = keyed_step(ARGUMENT) if keyed_step else RESULT
        return Outcome("returned", result, result)

    turn, call_ids = _guard.Turn(log, session, _guard.TurnOptions()), map(str, itertools.count())
    tool = _guard.Policy().build_tool("step", run_tool, is_keyed=keyed_step is not None)

    def run_step() -> object:
        call_id = next(call_ids)
        request = CallRequest(call_id, "step", {"text": ARGUMENT + call_id}, call_id)
        turn.guard.find_unseen_duplicate(request, tool.get_policy(), lambda _: "seen")
        return block(turn.run_call(request, tool))

    return run_step


async def compare_guarded_steps(directory: Path) -> None:
    print("\n| Guarded step | Guarded | Plain | Speed ratio | Target |\n|---|---|---|---|---|")
    with keelog.Log(directory / "guards") as log:
        sessions, plain = map(str, itertools.count()), build_plain_turn(log, "plain", 40)
        first = repeat_blocking(40, lambda: build_guarded_step(log, next(sessions))())
        await compare("a session's first call", first, plain, "0.70")
        run_step = build_guarded_step(log, "long")
        for _ in range(10_000):
            run_step()
        await compare("from its 10,000th call", repeat_blocking(40, run_step), plain, "0.70")
        run_step = build_guarded_step(log, "keyed", build_keyed_step(log, sessions))
        await compare("of a keyed tool", repeat_blocking(40, run_step), plain, "0.70")


def timed(operation: Callable[[], object], count: int = 5) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start)
    return median(times)


def operations_on(path: Path, size: int) -> dict[str, float]:
    """The seconds that each operation takes in a log with sessions of `size` tool steps."""
    names, times = map(str, itertools.count()), {}
    with keelog.Log(path) as log:
        for name in ("s", "deleted"):
            with log.run(name) as run:
                for number in range(size):
                    call = {"call_id": str(number), "tool": "step"}
                    events = [
                        {**call, "type": "tool_call", "args": ARGUMENT},
                        {**call, "type": "tool_dispatch"},
                        {**call, "type": "tool_response", "result": RESULT},
                    ]
                    run.append(events)
    times["open and close"] = timed(lambda: keelog.Log(path).close())
    with keelog.Log(path) as log:
        times["plan"] = timed(lambda: log.plan("s"))
        times["history"] = timed(lambda: log.history("s"))
        times["resume"] = timed(lambda: log.recover("s").resume().run.leave())
        times["fork"] = timed(lambda: log.fork("s", next(names)))
        times["follow, from the start"] = timed(
            lambda: list(itertools.islice(log.follow("s"), 3 * size))
        )
        with log.recover("s").resume().run as run:
            stream = log.follow_all(log.end_position())
            times["append, and follow it"] = timed(lambda: (run.reply("x"), next(stream)), 200)
            times["append"] = timed(lambda: run.user_message(ARGUMENT), 200)
            with ThreadPoolExecutor(16) as pool:
                many = timed(lambda: list(pool.map(run.user_message, [ARGUMENT] * 800)))
            times["append, from 16 threads"] = many / 800
        batch = [{"session": "b", "run": "r", "type": "user_message", "content": ARGUMENT}] * 1000
        times["append, in batches of 1,000"] = timed(lambda: log.append(batch)) / 1000
        log.delete("deleted")
        times["vacuum"] = timed(log.vacuum, 1)
    return times


async def operations(directory: Path) -> None:
    print("\n| Operation | 10 steps | 10,000 steps |\n|---|---|---|")
    small, large = (operations_on(directory / f"log{size}", size) for size in (10, 10_000))
    for name in small:
        print(f"| {name} | {small[name] * 1e6:,.1f} µs | {large[name] * 1e6:,.1f} µs |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sessions", "steps", "keys", "guards", "operations"])
    parser.add_argument("--keys", type=int, nargs="+", default=[1000, 1_000_000], help="key counts")
    parser.add_argument("--dir", default=TARGET, help="on the disk to measure")
    options = parser.parse_args()
    parts = {
        "sessions": sessions,
        "steps": steps,
        "keys": functools.partial(compare_keyed_steps, key_counts=options.keys),
        "guards": compare_guarded_steps,
        "operations": operations,
    }
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        for name, part in parts.items():
            if options.only in (None, name):
                asyncio.run(part(Path(directory)))


if __name__ == "__main__":
    main()
