"""What the framework adapters share: their options, and one turn of a session."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from . import _native
from ._actions import Attempt, Finished, ToolSpec, list_enclosing_operations, run_actions
from ._errors import OutcomeUnknown, with_code
from ._guard_types import CallRequest
from ._io import Steps, commit
from ._log import Log
from ._outcome import Exceptions, Outcome
from ._reports import Mode

OnUnknown: TypeAlias = Literal["raise", "tell_model"]
FailsOn: TypeAlias = Exceptions | Mapping[str, Exceptions]
Observer: TypeAlias = Callable[[_native.Operation], Any]

UNSEEN_HEADING = "Earlier calls were made whose results you have not seen."
DENIAL_PREFIX = "This tool call never ran."
"""A model has seen a denial only if this is left after any rewriting."""
DENIAL_HEADING = (
    f"{DENIAL_PREFIX} {UNSEEN_HEADING} They may be out of date. Read them, and make "
    "this call again only if it is still needed:"
)
_MAX_CHARACTERS = 2000


def format_notice(heading: str, calls: Iterable[tuple[str, Any, Any]]) -> str:
    """Lists each call's tool, arguments and result for a model."""

    def format_value(value: Any) -> str:
        return (value if isinstance(value, str) else json.dumps(value))[:_MAX_CHARACTERS]

    lines = [f"{name}({format_value(args)}): {format_value(it)}" for name, args, it in calls]
    return "\n- ".join([heading, *lines])


def contains_result(shown: Any, result: Any) -> bool:
    """Whether `shown` has all of `result`: unchanged, or inside other text, JSON or blocks."""
    if shown == result:
        return True
    if not isinstance(result, str):
        return isinstance(shown, list) and bool(result) and all(it in shown for it in result)
    if isinstance(shown, list):
        texts = (it.get("text") if isinstance(it, dict) else it for it in shown)
        return any(contains_result(text, result) for text in texts)
    if not (result and isinstance(shown, str)):
        return False
    spellings = {result, *(json.dumps(result, ensure_ascii=it)[1:-1] for it in (False, True))}
    # The boundaries keep "paid" from matching "unpaid".
    patterns = (rf"(?<!\w){re.escape(it)}(?!\w)" for it in spellings if it in shown)
    return any(re.search(pattern, shown) for pattern in patterns)


@dataclass(frozen=True)
class Policy:
    """What the application has declared about its tools."""

    modes: Mapping[str, Mode] = field(default_factory=dict)
    fails_on: FailsOn = ()
    observers: Mapping[str, Observer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for tool, mode in self.modes.items():
            _native.check_policy(tool, (mode, tool in self.observers, False))

    def list_tool_names(self) -> set[str]:
        """The tools that any option names."""
        fails_on = self.fails_on if isinstance(self.fails_on, Mapping) else {}
        return {*self.modes, *self.observers, *fails_on}

    def get_mode(self, tool: str) -> Mode:
        return self.modes.get(tool, "never_auto_retry")

    def build_tool(
        self,
        name: str,
        run: Callable[[Attempt], Steps[Outcome]],
        *,
        is_keyed: bool = False,
        uses_thread: bool = False,
    ) -> ToolSpec:
        fails_on = (
            self.fails_on.get(name, ()) if isinstance(self.fails_on, Mapping) else self.fails_on
        )
        observer = self.observers.get(name)
        return ToolSpec(run, self.get_mode(name), fails_on, observer, is_keyed, uses_thread)


@dataclass(frozen=True)
class TurnOptions:
    """Times are in seconds, and `None` is the core's default."""

    on_unknown: OnUnknown = "raise"
    busy_timeout: float | None = None
    retry_delay: float | None = None
    unknown_class: type[OutcomeUnknown] = OutcomeUnknown

    def __post_init__(self) -> None:
        if self.on_unknown not in ("raise", "tell_model"):
            message = f'on_unknown must be "raise" or "tell_model", not {self.on_unknown!r}'
            raise with_code("invalid_argument", ValueError(message))


class Turn:
    """One turn of a session: one run of an agent, or one invocation of a graph."""

    def __init__(self, log: Log, session: str, options: TurnOptions) -> None:
        self.log = log
        self.session = session
        self.options = options
        tells_model = options.on_unknown == "tell_model"
        self.guard = log._log.guard(session, tells_model, options.busy_timeout, options.retry_delay)

    def with_options(self, options: TurnOptions) -> Turn:
        """The same turn, with other options."""
        turn, tells_model = copy.copy(self), options.on_unknown == "tell_model"
        turn.options = options
        turn.guard = self.guard.with_options(tells_model, options.busy_timeout, options.retry_delay)
        return turn

    def begin(self) -> Steps[None]:
        """Waits for the running calls of other turns. Read the history after this."""
        return commit(self.guard.begin_turn())

    def run_call(self, request: CallRequest, tool: ToolSpec) -> Steps[Finished]:
        """Runs, resumes, retries, observes or replays the call with the request's `identity`."""
        pending = self.guard.begin_call(request, tool.get_policy(), list_enclosing_operations())
        return self._run_actions(pending, tool)

    def deny_call(self, request: CallRequest, message: str) -> Steps[None]:
        """Records a call with `message` as its error, and does not run it."""
        return commit(self.guard.deny_call(request, message))

    def close_call(self, record: _native.CallRecord, tool: ToolSpec | None) -> Steps[Finished]:
        """Gives a result to an unfinished call that the framework will not make again.

        With no `tool` it is neither retried nor observed. A paused call is never resumed by this.
        """
        policy = tool.get_policy() if tool else None
        pending = self.guard.close_call(record, policy, list_enclosing_operations())
        return self._run_actions(pending, tool)

    def _run_actions(
        self, pending: _native.Pending[_native._Action], tool: ToolSpec | None
    ) -> Steps[Finished]:
        return run_actions(self.guard, pending, tool, self.log.path, self.options.unknown_class)
