"""Recovery: of one session by hand, or of all as far as is provably safe."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _native
from ._actions import with_operation
from ._calls import OpenCall
from ._errors import ToolFailed, with_code
from ._io import Closing, Step, Steps, block, drive, invoke, io, work
from ._keyed import KeyedTool, get_tool
from ._outcome import describe_exception
from ._reader import Reader
from ._reports import Event, Plan
from ._session import Run
from ._tools import Observed, Tool


class Resumed(NamedTuple):
    """A session's new run, and what to show the model. Use the run in a `with` block."""

    run: Run
    history: list[Event]


class Left(NamedTuple):
    """A session that needs a decision: a fresh plan, and a sentence for each obstacle."""

    plan: Plan
    obstacles: list[str]


@dataclass(frozen=True)
class Recovered:
    """What `Log.recover_all` did."""

    resumed: list[Resumed]
    left: list[Left]


class Recovering(Closing):
    """An interrupted session, held for writing: give its open calls results, then resume it."""

    def __init__(self, native: _native.Recovering, reader: Reader) -> None:
        self._native = native
        self._reader = reader
        self.run = Run(native.run(), reader, holds_session=True)
        """The interrupted run, for an application that carries on in it or ends it."""
        self.session = self.run.session

    @io
    def open_calls(self) -> Steps[list[OpenCall]]:
        """The calls that have no result, in order."""
        return self.run.open_calls.steps()

    @io
    def open_call(self, call_id: str) -> Steps[OpenCall]:
        """One of those, or `Refused` with the reason why it is not open."""
        return self.run.open_call.steps(call_id)

    @io
    def resume(self, *, drop_undispatched: bool = False) -> Steps[Resumed]:
        """Ends the old run and starts one that records both digests, which now holds the session.

        A call that was never dispatched may await an approval, so it is dropped only if you say so.
        """
        run, history = yield from work(self._native.resume, drop_undispatched)
        return Resumed(Run(run, self._reader, holds_session=True), history)

    def close(self) -> None:
        """Lets go of the session, unless it has been resumed."""
        self.run.leave()


def recover_all(
    log: _native.Log,
    reader: Reader,
    callables: Iterable[Callable[..., Any]],
    undispatched: str,
    environment: object,
) -> Steps[Recovered]:
    tools = [get_tool(function) for function in callables]
    functions: dict[str, object] = {}
    for tool in tools:
        function = (tool.function, tool.instance if isinstance(tool, KeyedTool) else None)
        if functions.setdefault(tool.name, function) != function:
            raise with_code(
                "invalid_argument",
                ValueError(f"two tools are named {tool.name}; a retry could run the wrong one"),
            )

    def recover(finish: Callable[[Steps[Any]], Any]) -> Any:
        return log.recover_all([_register(it, finish) for it in tools], undispatched, environment)

    def wait() -> Any:
        for tool in tools:
            tool._check_blocking()
        return recover(block)

    async def arrive() -> Any:
        # The core works on another thread, and the tools run here, where they can be cancelled.
        loop, running = asyncio.get_running_loop(), []
        is_cancelled = False

        def finish(steps: Steps[Any]) -> Any:
            running.append(asyncio.run_coroutine_threadsafe(drive(steps), loop))
            if is_cancelled:
                running[-1].cancel()
            return running[-1].result()

        try:
            return await asyncio.to_thread(recover, finish)
        finally:
            is_cancelled = True
            for future in running[-1:]:
                future.cancel()

    resumed, left = yield Step(wait, arrive)
    return Recovered(
        [Resumed(Run(run, reader, holds_session=True), history) for run, history in resumed],
        [Left(Plan(plan), obstacles) for plan, obstacles in left],
    )


def _register(tool: Tool[..., Any], finish: Callable[[Steps[Any]], Any]) -> Any:
    """A tool as the core's registry takes it. What is not an `Exception` stops the recovery."""

    def run_function(args: Any) -> Steps[tuple[str, Any]]:
        try:
            arguments = tool._decode_arguments(args)
        except ToolFailed as error:
            return "no_effect", error.result
        outcome = yield from tool._run_function(arguments)
        if outcome.kind == "cancelled" and outcome.error is not None:
            raise outcome.error
        if outcome.kind == "paused":
            return "no_effect", "it paused for input, which recover_all cannot supply"
        return outcome.kind, outcome.value

    def prepare(compute: Callable[[dict[str, Any]], Steps[Any]], args: Any) -> Steps[Any]:
        try:
            return "returned", (yield from compute(tool._decode_arguments(args)))
        except Exception as error:
            return "no_effect", describe_exception(error)

    def call_observer(observer: Callable[..., Any], operation: _native.Operation) -> Steps[Any]:
        try:
            kind, result = Observed(*(yield from invoke(observer, operation)))
            return kind, tool._codecs.result.encode(result)
        except Exception:
            return Observed("unreadable")

    def run(operation: _native.Operation) -> Any:
        return finish(with_operation(operation, run_function(operation.args)))

    def identify_call(args: Any) -> Any:
        assert isinstance(tool, KeyedTool)
        return finish(prepare(lambda arguments: invoke(tool.identify_call, arguments), args))

    observer = tool.observer
    observe = observer and (lambda operation: finish(call_observer(observer, operation)))
    gather = tool.evidence and (lambda args: finish(prepare(tool._gather_evidence, args)))
    identify = identify_call if isinstance(tool, KeyedTool) else None
    return tool.name, tool.mode, run, observe, gather, identify
