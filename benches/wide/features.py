"""Times one feature of the wide benchmark through the Python package, in the working directory."""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keelog

SESSION = "session-0000"


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def exported(file: str = "events.jsonl") -> Iterator[dict[str, Any]]:
    with Path(file).open("rb") as lines:
        yield from map(json.loads, lines)


def on(name: str, work: Callable[[keelog.Log], object]) -> Callable[[], None]:
    def feature() -> None:
        with keelog.Log(name) as log:
            work(log)

    return feature


def append(log: keelog.Log) -> None:
    buffered = log.buffered()
    drain(buffered.append([event]) for event in exported())


def durable_append(log: keelog.Log) -> None:
    drain(log.append([event]) for event in exported("first.jsonl"))


def import_sessions(log: keelog.Log) -> None:
    def session(event: dict[str, Any]) -> Any:
        return event["session"]

    buffered, events = log.buffered(), sorted(exported(), key=session)
    drain(buffered.import_events(group) for _, group in itertools.groupby(events, session))


def plan() -> None:
    reader = keelog.Reader("log")
    drain(reader.plan(session.name) for session in reader.sessions())


def follow(log: keelog.Log) -> None:
    events = log.follow_all()
    log.close()
    drain(events)


def follow_a_writer(log: keelog.Log) -> None:
    with ThreadPoolExecutor() as pool:
        follower = pool.submit(drain, log.follow_all())
        append(log)
        log.close()
        follower.result()


FEATURES: dict[str, Callable[[], object]] = {
    "append": on("work", append),
    "durable append": on("work", durable_append),
    "import": on("work", import_sessions),
    "open": on("log", lambda _: None),
    "plan": plan,
    "resume": on("work", lambda log: log.recover(SESSION).resume(drop_undispatched=True)),
    "recover_all": on("work", lambda log: log.recover_all([])),
    "export": lambda: drain(keelog.Reader("log").all_events()),
    "verify": lambda: keelog.Reader("log").verify(),
    "repair": lambda: keelog.repair("damaged", "work"),
    "backup": lambda: keelog.Reader("log").backup("work"),
    "index rebuild": on("work", lambda _: None),
    "vacuum": on("work", lambda log: log.vacuum()),
    "fork": on("work", lambda log: log.fork(SESSION, "new")),
    "follow": on("log", follow),
    "follow a writer": on("work", follow_a_writer),
    "sessions": lambda: keelog.Reader("log").sessions(),
}

if __name__ == "__main__":
    start = time.perf_counter()
    FEATURES[sys.argv[1]]()
    Path("seconds").write_text(str(time.perf_counter() - start))
