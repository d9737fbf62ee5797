"""The hooks around each tool call of a graph, and before each model call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage, SystemMessage, convert_to_messages
from langgraph.config import get_config
from langgraph.prebuilt.tool_node import ToolCallRequest

from .._actions import Finished, current_attempt
from .._errors import with_code
from .._guard import FailsOn, Observer, OnUnknown, Policy, TurnOptions
from .._guard_types import CallRequest
from .._io import Step, Steps, block, drive, io
from .._log import Log
from .._reports import Mode
from .._tools import has_running_loop
from ._attempt import ToolRunner, is_keyed, uses_thread
from ._context import NodeContext, ToolCallContext
from ._coverage import check_new_results, check_tool_nodes, mark_guarded
from ._dropped import close_call, close_dropped_calls, list_unseen_calls
from ._errors import OutcomeUnknown, Refused, convert_errors
from ._identity import match_call
from ._invocation import Invocation, get_invocation
from ._markers import restore_deleted_calls, run_marked_attempt
from ._messages import get_messages
from ._nested import record_in_enclosing_sessions
from ._prompt import build_denial, repair_messages
from ._results import is_restored
from ._visibility import ModelObserver, find_unseen_duplicate, record_model_input

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest


class Guard:
    """Pass it as `wrap_tool_call`, its `aio` as `awrap_tool_call`, or use its `middleware()`."""

    def __init__(
        self, log: Log, policy: Policy, options: TurnOptions, exempt: set[str], session_prefix: str
    ) -> None:
        self._log = log
        self._policy = policy
        self._options = options
        self._exempt = exempt
        self._session_prefix = session_prefix

    def __call__(self, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Any:
        if has_running_loop():
            # Waiting for the checkpoint here would block the event loop that has to save it.
            raise Refused("this graph runs async; give ToolNode awrap_tool_call=guard.aio too")
        return block(self._guard_call(request, execute))

    async def aio(
        self, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        """The same guard, for a graph that runs async."""
        return await drive(self._guard_call(request, execute))

    @io
    def prepare_messages(self, messages: Sequence[Any]) -> Steps[list[BaseMessage]]:
        """Returns what to send to the model. Call it in a model node; async, await its `aio`.

        It closes the calls that the graph has dropped, and adds their results.
        """
        converted = convert_to_messages(messages)
        context = NodeContext("the model", get_config(), converted)
        if context.runs[0].is_async and has_running_loop():
            yield Step(_refuse_blocking_call, lambda: asyncio.sleep(0))
        check_new_results(context, self._get_invocation(context), self._may_run_unguarded)
        repaired = yield from convert_errors(self._repair_messages(context, converted))
        yield from record_model_input(context, repaired)
        return repaired

    def middleware(self) -> AgentMiddleware[Any, Any]:
        """The same guard, for `create_agent`. Put it last, so that it is nearest to the tool."""
        from langchain.agents.middleware import AgentMiddleware

        guard = self

        class KeelogMiddleware(AgentMiddleware[Any, Any]):
            def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
                return guard(request, handler)

            async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
                return await guard.aio(request, handler)

            def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
                return block(guard._call_model(request, handler))

            async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
                return await drive(guard._call_model(request, handler))

        return KeelogMiddleware()

    def _may_run_unguarded(self, tool_name: str) -> bool:
        return tool_name in self._exempt or self._policy.get_mode(tool_name) == "replay_safe"

    def _get_invocation(self, context: NodeContext) -> Invocation:
        check_tool_nodes(context, self._may_run_unguarded)
        session = self._session_prefix + context.thread
        return get_invocation(context, self._log, session, self._options)

    def _call_model(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Steps[Any]:
        context = NodeContext("the model", get_config(), get_messages(request.state))
        messages = [*filter(None, [request.system_message]), *request.messages]
        repaired = yield from convert_errors(self._repair_messages(context, messages))
        if repaired and isinstance(repaired[0], SystemMessage):
            request = request.override(system_message=repaired[0], messages=repaired[1:])
        else:
            request = request.override(messages=repaired)
        observer = ModelObserver(repaired)
        with observer:
            response = yield Step(partial(handler, request), partial(handler, request))
        yield from record_model_input(context, observer.messages)
        return response

    def _repair_messages(self, context: NodeContext, messages: list[Any]) -> Steps[list[Any]]:
        invocation = self._get_invocation(context)
        turn = yield from invocation.begin_turn(self._options, reads_history=True)
        yield from close_dropped_calls(turn, self._policy, context)
        unseen = yield from list_unseen_calls(invocation, context)
        return repair_messages(messages, unseen, invocation, context)

    def _guard_call(self, request: ToolCallRequest, execute: Callable[..., Any]) -> Steps[Any]:
        tool_name = request.tool.name if request.tool else request.tool_call["name"]
        mark_guarded(request)
        if tool_name in self._exempt:
            return (yield Step(lambda: execute(request), lambda: execute(request)))
        context = ToolCallContext(request, tool_name)
        runner = ToolRunner(request, execute, context, self._may_run_unguarded)
        finished = yield from convert_errors(self._run_call(request, context, runner))
        return runner.deliver_output(finished)

    def _run_call(
        self, request: ToolCallRequest, context: ToolCallContext, runner: ToolRunner
    ) -> Steps[Finished]:
        invocation, call = self._get_invocation(context), context.call
        invocation.call_ids.add(call["id"])
        context.turn = turn = yield from invocation.begin_turn(self._options, reads_history=False)
        yield from restore_deleted_calls(context, turn)
        identity, record, others = match_call(invocation, context)
        if any(map(is_restored, filter(None, [record, *others]))):
            raise context.build_refusal(
                f"call {call['id']!r} was dispatched before, and session {turn.session!r} no "
                "longer has its record; check its effect, and answer it with a ToolMessage in "
                f"update_state(config, …, as_node={context.node!r}), or start a new thread"
            )
        # A key's record is in a session of its own.
        needs_marker = not (self._may_run_unguarded(context.tool_name) or is_keyed(request.tool))
        run_marked = partial(run_marked_attempt, context, runner, identity)
        tool = self._policy.build_tool(
            context.tool_name,
            run_marked if needs_marker else runner.run_attempt,
            is_keyed=is_keyed(request.tool),
            uses_thread=uses_thread(request.tool),
        )
        if record is not None and "twin" in record.notes:
            context.notes["twin"] = record.notes["twin"]  # It determines a subgraph's namespace.
        call_request = CallRequest(
            call["id"] or "call",
            context.tool_name,
            call["args"],
            identity,
            context.notes,
            parent.operation.id if (parent := current_attempt.get()) else None,
        )
        if tool.mode != "replay_safe" and (record is None or record.state == "no_effect"):
            context.check_checkpointed()
            yield from context.wait_until_saved()
            for other in others:
                if other.state == "open":
                    yield from close_call(turn, self._policy, other)
            yield from close_dropped_calls(turn, self._policy, context)
            unseen = yield from list_unseen_calls(invocation, context)
            told_seqs = [it.seq for it in unseen]
            duplicate = yield from find_unseen_duplicate(context, turn, call_request, tool)
            if duplicate and duplicate.seq not in told_seqs:
                unseen.append(duplicate)
            if unseen:
                context.notes["tells"] = told_seqs
                yield from turn.deny_call(call_request, build_denial(unseen, context))
            elif not tool.is_keyed:
                yield from record_in_enclosing_sessions(context, turn)
        return (yield from turn.run_call(call_request, tool))


def _refuse_blocking_call() -> None:
    raise Refused("this node would block its event loop; await guard.prepare_messages.aio(…)")


def guard(
    log: Log,
    modes: Mapping[str, Mode] | None = None,
    *,
    on_unknown: OnUnknown = "raise",
    fails_on: FailsOn = (),
    observers: Mapping[str, Observer] | None = None,
    exempt: Iterable[str] = (),
    busy_timeout: float | None = None,
    retry_delay: float | None = None,
    session_prefix: str = "",
) -> Guard:
    """Makes a graph's tool calls crash-safe. Each thread is the session `session_prefix + id`.

    - `modes`: what each tool promises about a second attempt. Any other tool never runs twice.
    - `on_unknown`: what happens to a call that may have run, and cannot be retried or observed.
    - `fails_on`: the exceptions, besides `ToolException`, that prove that an attempt had no
      effect; for all tools, or by tool name.
    - `observers`: by tool name, a function that looks up the effect of an `Operation`.
    - `exempt`: the names of tools that run with no record and no check.
    - `busy_timeout`: the seconds to wait for a call of another invocation of the thread.
    - `retry_delay`: the seconds before the first retry. It doubles with each retry.
    """
    policy = Policy(dict(modes or {}), fails_on, dict(observers or {}))
    options = TurnOptions(on_unknown, busy_timeout, retry_delay, OutcomeUnknown)
    exempt_names = {exempt} if isinstance(exempt, str) else set(exempt)
    if conflicts := sorted(exempt_names & policy.list_tool_names()):
        message = f"exempt names {conflicts}, which modes, fails_on or observers also name"
        raise with_code("invalid_argument", ValueError(message))
    return Guard(log, policy, options, exempt_names, session_prefix)


def aguard(
    log: Log, modes: Mapping[str, Mode] | None = None, **options: Any
) -> Callable[[ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Any]]], Awaitable[Any]]:
    """`guard(…).aio`, for `awrap_tool_call`."""
    return guard(log, modes, **options).aio


def middleware(
    log: Log, modes: Mapping[str, Mode] | None = None, **options: Any
) -> AgentMiddleware[Any, Any]:
    """`guard(…).middleware()`, for `create_agent`."""
    return guard(log, modes, **options).middleware()
