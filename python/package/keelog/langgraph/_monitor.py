"""Observes each entry into a tool, and its exception, below every handler and middleware."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from .. import _errors
from .._actions import Attempt
from .._outcome import classify_exception
from ._context import compute_call_digest
from ._errors import Refused
from ._private_api import RETRY_TAG_PREFIX, copy_tool, is_argument_error

ORDER_REMEDY = "put the guard's middleware last, so that it is nearest to the tool"

# LangChain adds its value to the callbacks of each run that starts in this context.
current_monitor: ContextVar[ToolMonitor | None] = ContextVar("keelog.monitor", default=None)
register_configure_hook(current_monitor, inheritable=False)


class ToolMonitor(BaseCallbackHandler):
    """That of one attempt. `is_repeatable` takes the name of a tool that runs inside this one."""

    run_inline = raise_error = True

    def __init__(
        self,
        attempt: Attempt,
        tool_name: str,
        call_id: str | None,
        is_runnable: bool,
        is_repeatable: Callable[[str], bool],
    ) -> None:
        self._attempt, self._tool_name, self._call_id = attempt, tool_name, call_id
        self._is_runnable, self._is_repeatable = is_runnable, is_repeatable
        self._entry_id: UUID | None = None
        self._child_ids: set[UUID] = set()
        self._nested_error: BaseException | None = None
        self._retried_error: BaseException | None = None
        self._inner_digests: dict[UUID, str] = {}
        """Those of the calls that an unguarded graph inside the tool is running."""
        self._inner_errors: dict[str, BaseException] = {}
        """By digest, the exception of each such call whose outcome is unknown."""
        self.is_running = self.has_returned = self.has_bad_arguments = False
        self.output: Any = None
        self.error: BaseException | None = None
        self.refusal: Refused | None = None

    def instrument_tool(self, tool: BaseTool) -> BaseTool:
        """No callback reports an exception that the tool's own handlers turn into its output."""
        handlers = {
            name: partial(self._intercept_error, tool, name)
            for name in ("handle_tool_error", "handle_validation_error")
            if getattr(tool, name)
        }
        return copy_tool(tool, handlers) if handlers else tool

    def _intercept_error(self, tool: BaseTool, handler_name: str, error: Exception) -> Any:
        self._record_error(error)
        self.is_running = False  # No callback follows if the handler raises.
        handler = getattr(tool, handler_name)
        if handler is not True:
            return handler(error) if callable(handler) else handler
        if handler_name == "handle_validation_error":
            return "Tool input validation error"
        return error.args[0] if error.args else "Tool execution error"

    def _record_error(self, error: BaseException) -> None:
        if error is self.refusal and self._retried_error is not None:
            self.error = self._retried_error
        elif self.error is None:
            self.error, self.has_bad_arguments = error, is_argument_error(error)

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        **options: Any,
    ) -> None:
        name = serialized["name"]
        is_same_tool = name == self._tool_name
        is_same_call = options.get("tool_call_id") == self._call_id
        if self.is_running:
            is_entry = is_same_tool and is_same_call and parent_run_id != self._entry_id
        else:
            is_entry = self._entry_id is None or is_same_tool or is_same_call
        if not is_entry:
            if _is_retry(tags) and not self._is_repeatable(name):
                self._enter()
            if options.get("tool_call_id") is not None and not self._is_repeatable(name):
                self._begin_inner_call(run_id, name, options.get("inputs") or input_str)
            return
        if not is_same_tool:
            self._refuse(Refused(f"middleware below the guard runs {name} for it; {ORDER_REMEDY}"))
        self._enter()
        self._entry_id, self.is_running = run_id, True
        self.has_returned, self.error = False, None

    def _begin_inner_call(self, run_id: UUID, name: str, args: Any) -> None:
        """A guarded inner call has a monitor of its own, and never gets here."""
        digest = compute_call_digest({"name": name, "args": args, "id": None})
        if digest in self._inner_errors:
            self._retried_error = self._inner_errors[digest]
            self._refuse(
                Refused(
                    f"an unguarded graph inside {self._tool_name} repeats a call to {name} whose "
                    f'outcome is unknown; guard that graph, or declare {name} "replay_safe"'
                )
            )
        self._inner_digests[run_id] = digest

    def _record_inner_error(self, digest: str, error: BaseException) -> None:
        is_harmless = self._attempt.tool.mode == "replay_safe" or is_argument_error(error)
        if not (is_harmless or isinstance(error, GraphBubbleUp | _errors.Error)):
            tool = self._attempt.tool
            outcome = classify_exception(error, tool.mode, tool.fails_on, ToolException)
            if outcome.kind not in ("failed", "no_effect"):
                self._inner_errors[digest] = error

    def on_chain_start(
        self,
        serialized: dict[str, Any],
        inputs: dict[str, Any],
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        **options: Any,
    ) -> None:
        """Detects the retries of `runnable.with_retry().as_tool()`."""
        if self._is_runnable and parent_run_id == self._entry_id:
            self._child_ids.add(run_id)
        elif parent_run_id in self._child_ids and _is_retry(tags):
            self._enter()

    def _enter(self) -> None:
        try:
            if not self._attempt.tool.is_keyed:
                self._attempt.enter()
        except _errors.Refused as error:
            self._retried_error = self._retried_error or self._nested_error
            message = f"{error}. Remove with_retry from the tool, and {ORDER_REMEDY}"
            self._refuse(_errors.with_code(error.code, Refused(message)))

    def _refuse(self, refusal: Refused) -> None:
        self.refusal = refusal
        raise refusal

    def on_tool_end(self, output: Any, *, run_id: UUID, **options: Any) -> None:
        if run_id == self._entry_id:
            self.is_running, self.has_returned, self.output = False, self.error is None, output

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **options: Any) -> None:
        self._nested_error = error
        if (digest := self._inner_digests.pop(run_id, None)) is not None:
            self._record_inner_error(digest, error)
        if run_id == self._entry_id:
            self.is_running = False
            # An error with no traceback is LangChain's own, about the format of the tool's output.
            self.has_returned = self.error is None and error.__traceback__ is None
            if not self.has_returned:
                self._record_error(error)

    def on_chain_error(self, error: BaseException, **options: Any) -> None:
        self._nested_error = error


def _is_retry(tags: list[str] | None) -> bool:
    return any(tag.startswith(RETRY_TAG_PREFIX) for tag in tags or ())
