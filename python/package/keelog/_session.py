"""Sessions and their runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from . import _native
from ._calls import Call, Dispatched, OpenCall, check_tool, open_call_of
from ._errors import Error, NoSuchSession
from ._formats import Format, Request, plain
from ._io import Closing, Steps, block, commit, drive, io, work
from ._keyed import get_tool
from ._reader import Reader
from ._reports import Event, Mode, Plan, SideEffect
from ._tools import Origin, current_run

RunStatus: TypeAlias = Literal["completed", "failed", "cancelled", "interrupted"]


class Session(Closing):
    """A conversation, held for writing until it is closed. Nothing else can write it meanwhile."""

    def __init__(self, native: _native.Session, name: str, reader: Reader) -> None:
        self._native = native
        self._reader = reader
        self.name = name

    @io
    def start_run(self, environment: object = None) -> Steps[Run]:
        """Starts the next run; `Blocked` if the last one has to be recovered first.

        `environment` is any JSON that stands for the workspace and the tools. Recovery compares it
        before a tool can run again.
        """
        native = yield from commit(self._native.start_run(environment))
        return Run(native, self._reader, holds_session=False)

    @io
    def plan(self) -> Steps[Plan]:
        """The state of the session and of each of its calls."""
        return self._reader.plan.steps(self.name)

    @io
    def history(self) -> Steps[list[Event]]:
        """What the model is to be shown; empty for a new session."""
        try:
            return (yield from self._reader.history.steps(self.name))
        except NoSuchSession:
            return []

    @io
    def summarize(self, through: int, content: object) -> Steps[int]:
        """Shows the model `content` in place of all up to `through`, system messages aside."""
        return work(self._native.summarize, through, content)

    @io
    def replace(self, seq: int, content: object) -> Steps[int]:
        """Shows the model `content` in place of that of the message, or the result, at `seq`."""
        return work(self._native.replace, seq, content)

    @io
    def rewind(self, to: int) -> Steps[list[SideEffect]]:
        """Takes the messages after `to` out of the replay, and returns what their tools did."""
        return [SideEffect(**effect) for effect in (yield from work(self._native.rewind, to))]

    def close(self) -> None:
        """Lets go of the session, and of its runs and calls, once no tool is running."""
        self._native.close()

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"


class Run:
    """One attempt at a turn. Threads and tasks can share it. Messages return their `seq`.

    In its `with` block, durable tools record themselves in it. The block ends it: as `completed`,
    or after an exception as `failed` or `cancelled`.
    """

    def __init__(self, native: _native.Run, reader: Reader, *, holds_session: bool) -> None:
        self._native = native
        self._reader = reader
        self._holds_session = holds_session
        self._is_over = False
        self._outer: tuple[_native.Run, Origin] | None = None
        self._origin = Origin(reader.path, native.session_name)
        self.name = native.name
        self.session = Session(native.session(), native.session_name, reader)

    @io
    def system_message(self, content: object) -> Steps[int]:
        """Records instructions to the model."""
        return commit(self._native.message("system", content))

    @io
    def user_message(self, content: object) -> Steps[int]:
        """Records what the user said."""
        return commit(self._native.message("user", content))

    @io
    def assistant_message(self, content: object) -> Steps[int]:
        """Records what the model said on its way to an answer. A crash right after trims it."""
        return commit(self._native.message("assistant", content))

    @io
    def reply(self, content: object) -> Steps[int]:
        """Records the model's finished answer, which is never trimmed."""
        return commit(self._native.message("reply", content))

    @io
    def thinking(self, content: object) -> Steps[int]:
        """Records the model's reasoning."""
        return commit(self._native.message("thinking", content))

    @io
    def custom(self, kind: str, data: object) -> Steps[int]:
        """Records an event of the application's own, which the model never sees."""
        return commit(self._native.custom(kind, data))

    @io
    def tool_call(self, call_id: str, tool: str, args: object) -> Steps[Call]:
        """Records that the model asks for a tool. Nothing runs until the call is executed."""
        native = yield from commit(self._native.tool_call(call_id, tool, args))
        return Call(native, self._origin)

    @io
    def dispatch(
        self, call_id: str, tool: str, args: object, mode: Mode = "never_auto_retry"
    ) -> Steps[Dispatched]:
        """Records a call and its dispatch with one sync, for a caller that runs the tool itself."""
        native = yield from commit(self._native.dispatch(call_id, tool, args, mode))
        return Dispatched(native, self.session.name)

    @io
    def execute(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Steps[Any]:
        """Calls a durable or keyed tool in this run, from any thread or task."""
        durable = get_tool(tool)
        yield from check_tool(durable, durable.name)
        return (yield from durable._call(self._native, self._origin, args, kwargs))

    @io
    def append(self, events: Iterable[Mapping[str, Any]]) -> Steps[list[Call]]:
        """Appends events as one batch, and returns the calls among them that are left to run."""
        location = {"session": self.session.name, "run": self.name}
        calls = yield from commit(self._native.append([{**event, **location} for event in events]))
        return [Call(call, self._origin) for call in calls]

    @io
    def append_as(self, format: Format, messages: object) -> Steps[list[Call]]:
        """Records a provider's reply, or any of its messages, and returns the calls to run."""
        calls = yield from commit(self._native.append_as(format, plain(messages)))
        return [Call(call, self._origin) for call in calls]

    @io
    def history_as(self, format: Format) -> Steps[Request]:
        """What the model is to be shown now, as a request that the provider accepts."""
        return Request(*(yield from work(self._native.history_as, format)))

    @io
    def history(self) -> Steps[list[Event]]:
        """What the model is to be shown now."""
        return self.session.history.steps()

    @io
    def open_calls(self) -> Steps[list[OpenCall]]:
        """The calls that have no result, less those that are running right now."""
        calls = yield from work(self._native.open_calls)
        return [open_call_of(call, self._origin) for call in calls]

    @io
    def open_call(self, call_id: str) -> Steps[OpenCall]:
        """One of those, or `Refused` with the reason why it is not open."""
        return open_call_of((yield from work(self._native.open_call, call_id)), self._origin)

    @io
    def end(self, status: RunStatus = "completed") -> Steps[int]:
        """Ends the run. `completed` is refused while a call is open."""
        seq = yield from commit(self._native.end(status))
        self.leave()
        return seq

    def leave(self) -> None:
        """Leaves the run unfinished, as a crash would: to wait for an approval, for instance."""
        self._is_over = True
        if self._holds_session:
            self._native.close()

    def _exit(self, error: BaseException | None) -> Steps[None]:
        current_run.set(self._outer)
        try:
            if self._is_over:
                return
            if error is None:
                yield from self.end.steps()
                return
            # The application's exception matters more than one from a log that takes no writes.
            with contextlib.suppress(Error):
                yield from self.end.steps("failed" if isinstance(error, Exception) else "cancelled")
        finally:
            self.leave()

    def __enter__(self) -> Run:
        self._outer = current_run.get()
        current_run.set((self._native, self._origin))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block(self._exit(error))

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await drive(self._exit(error))

    def __repr__(self) -> str:
        return f"<Run {self.name!r} of {self.session.name!r}>"


class NewRun:
    """What `Log.run` returns. The run starts when a `with` or `async with` block is entered."""

    def __init__(self, start: Steps[Run]) -> None:
        self._start = start

    def __enter__(self) -> Run:
        self._run = block(self._start)
        return self._run.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Run:
        self._run = await drive(self._start)
        return self._run.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._run.__aexit__(kind, error, traceback)
