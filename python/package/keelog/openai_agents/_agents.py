"""Guards a graph of agents, and refuses a run whose agents its session does not guard."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import agents
from agents import Agent, Handoff, RunContextWrapper, Tool

from .._actions import ToolSpec, current_attempt
from .._errors import with_code
from .._guard import Policy
from .._native import CallRecord
from . import _sdk
from ._errors import Refused
from ._items import get_call_item
from ._run import Run, SessionState, get_enclosing_call, get_runs
from ._tools import GuardedTool, get_guarded_tool, get_tool_name, get_wrapper_class

A = TypeVar("A", bound=Agent[Any])

# These run at the provider, and change nothing outside it.
_HOSTED_TOOLS = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


class AgentGuard:
    """One call of `Session.guard`."""

    def __init__(self, session: SessionState, policy: Policy, exempt: frozenset[str]) -> None:
        self.session = session
        self.policy = policy
        self.exempt = exempt
        # By `id`. Each original is kept, so that its `id` cannot pass to another agent.
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._classes: dict[type[Any], type[Any]] = {}
        self._tool_names: set[str] = set()
        self._has_unknown_tools = False

    def guard_root(self, agent: A) -> A:
        if not isinstance(agent, Agent):
            raise Refused(
                f"cannot guard a {type(agent).__name__}, which does not use keelog's history; put "
                "@log.tool(key=…) on its tools' functions"
            )
        guarded = self._guard_agent(agent)
        unknown_names = sorted((self.policy.list_tool_names() | self.exempt) - self._tool_names)
        if unknown_names and not self._has_unknown_tools:
            message = (
                f"the options name {unknown_names}, but the tools are {sorted(self._tool_names)}"
            )
            raise with_code("invalid_argument", ValueError(message))
        self.session.agents_by_name.update(_group_by_name(_list_reachable([guarded])))
        return guarded

    def _guard_agent(self, original: A) -> A:
        if _get_guard(original) is self:
            return original
        if id(original) not in self._copies:
            guarded = copy.copy(original)
            guarded.__class__ = self._derive_class(_get_base_class(original))
            self._copies[id(original)] = original, guarded
            self._guard_members(guarded)
        return self._copies[id(original)][1]  # type: ignore[return-value]

    def _guard_members(self, agent: Agent[Any]) -> None:
        if "get_all_tools" in vars(agent):
            raise Refused(
                f"cannot guard agent {agent.name!r}, whose get_all_tools attribute would bypass "
                "the guard; override that method in a subclass of Agent"
            )
        self._has_unknown_tools |= _has_dynamic_tools(agent)
        _sdk.map_tools(agent, lambda tool: self._guard_tool(tool, agent))
        agent.handoffs = [self._guard_handoff(handoff) for handoff in agent.handoffs]

    def _derive_class(self, base: type[Any]) -> type[Any]:
        """`clone` keeps only an agent's fields and its class, so the guard is in the class."""
        guard = self

        def __post_init__(agent: Agent[Any]) -> None:
            base.__post_init__(agent)
            guard._guard_members(agent)

        async def get_all_tools(agent: Agent[Any], context: RunContextWrapper[Any]) -> list[Tool]:
            if _sdk.get_run_scope() is not None:
                guard.session.get_run().raise_deferred_error()
            return [guard._guard_tool(it, agent) for it in await base.get_all_tools(agent, context)]

        if base not in self._classes:
            # A `RunState` tells agents of one name apart by their classes' names, among others.
            members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
            methods = {"__post_init__": __post_init__, "get_all_tools": get_all_tools}
            methods.update(_sdk.build_skill_methods(base))
            attributes = {"__keelog_guard__": self, **members, **methods}
            self._classes[base] = type(base.__name__, (base,), attributes)
        return self._classes[base]

    def _guard_handoff(self, handoff: Agent[Any] | Handoff[Any, Any]) -> Any:
        target = _sdk.get_handoff_target(handoff)
        if target is not None and _get_guard(target) is self:
            return handoff
        if isinstance(handoff, Agent):
            return self._guard_agent(handoff)

        async def invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            agent: Agent[Any] = await handoff.on_invoke_handoff(context, arguments)
            return self._guard_agent(agent)

        copied = copy.copy(handoff)
        copied.on_invoke_handoff = invoke_handoff
        # `RunState.from_json` looks up its current agent among these.
        copied.target_agents = list(map(self._guard_agent, handoff.target_agents))
        if target is None:
            self._has_unknown_tools = True
        else:
            _sdk.set_handoff_target(copied, self._guard_agent(target))
        return copied

    def _guard_tool(self, tool: Any, agent: Agent[Any]) -> Any:
        name = get_tool_name(tool)
        self._tool_names.add(name)
        if (guarded := get_guarded_tool(tool)) is not None:
            if guarded.policy is self.policy:
                return tool
            tool = guarded.restore_source(tool)
        if name in self.exempt or not _may_have_effect(tool):
            return tool
        if (wrapper_class := get_wrapper_class(tool)) is None:
            if self.policy.get_mode(name) == "replay_safe":
                return tool
            raise Refused(
                f"cannot guard {type(tool).__name__} {name!r}, which has no hook before each call; "
                f"to run it unguarded, pass exempt=[{name!r}] to session.guard"
            )
        source, nested = tool, _sdk.get_nested_agent(tool)
        if nested is not None:
            self._check_nested_session(name, nested, _sdk.get_nested_session(tool))
        if nested is not None and _get_guard(nested) is None:
            tool = _sdk.replace_nested_agent(tool, self._guard_agent(nested))
            if tool is None:
                raise Refused(
                    f"cannot guard the agent of tool {name!r}; make the tool with "
                    "session.guard(agent).as_tool(…)"
                )
        notes: dict[str, Any] = {"agent": agent.name}
        if agent.tool_use_behavior != "run_llm_again" and agent.output_guardrails:
            notes.update(is_checked=True, may_be_final=True)
        elif getattr(tool, "tool_output_guardrails", None):
            notes["is_checked"] = True
        guarded = wrapper_class(tool, self.session, self.policy, notes)
        guarded.source, guarded.initial_fields = source, dict(vars(guarded.tool))
        return guarded.tool

    def _check_nested_session(self, name: str, nested: Agent[Any], session: object) -> None:
        """A refusal inside the call would leave its outcome unknown."""
        state = getattr(session, "_state", None)
        if not isinstance(state, SessionState) or state.is_store_only:
            if session is not None:
                return
            state = self.session
        guard = _get_guard(nested) or self
        if guard.session.key != state.key and _has_local_tools(nested):
            raise Refused(
                f"the agent of tool {name!r} would be guarded by session {guard.session.name!r} "
                f"and run in session {state.name!r}; call as_tool on the copy that the guard of "
                f"session {state.name!r} returns"
            )


def _get_guard(agent: object) -> AgentGuard | None:
    return getattr(type(agent), "__keelog_guard__", None)


def _get_base_class(agent: Agent[Any]) -> type[Any]:
    return type(agent) if _get_guard(agent) is None else type(agent).__bases__[0]


def _may_have_effect(tool: object) -> bool:
    is_hosted_shell = isinstance(tool, agents.ShellTool) and tool.executor is None
    return not (is_hosted_shell or isinstance(tool, _HOSTED_TOOLS) or _sdk.is_skill_reader(tool))


def _has_dynamic_tools(agent: Agent[Any]) -> bool:
    """Whether it has tools that are known only when it runs."""
    base = _get_base_class(agent)
    is_overridden = any(
        getattr(base, name) is not getattr(Agent, name) or name in vars(agent)
        for name in ("get_all_tools", "get_mcp_tools")
    )
    return is_overridden or bool(agent.mcp_servers) or _sdk.has_deferred_tools(agent)


def _has_local_tools(agent: Agent[Any]) -> bool:
    return _has_dynamic_tools(agent) or any(map(_may_have_effect, _sdk.list_declared_tools(agent)))


def _list_reachable(
    roots: Iterable[Agent[Any]], *, includes_nested: bool = True
) -> list[Agent[Any]]:
    found = list({id(agent): agent for agent in roots}.values())
    seen_ids = set(map(id, found))
    for agent in found:
        targets = [_sdk.get_handoff_target(handoff) for handoff in agent.handoffs]
        targets += [it for link in agent.handoffs for it in getattr(link, "target_agents", ())]
        if includes_nested:
            targets += map(_sdk.get_nested_agent, _sdk.list_declared_tools(agent))
        for target in targets:
            if target is not None and id(target) not in seen_ids:
                seen_ids.add(id(target))
                found.append(target)
    return found


def _group_by_name(found: list[Agent[Any]]) -> dict[str, list[Agent[Any]]]:
    groups: dict[str, list[Agent[Any]]] = {}
    for agent in found:
        groups.setdefault(agent.name, []).append(agent)
    return groups


def has_guarded_tools(scope: _sdk.RunScope) -> bool:
    return any(map(_get_guard, scope.list_agents()))


def check_coverage(scope: _sdk.RunScope, session: SessionState) -> None:
    """Refuses a run that could make a call that `session` would store and not guard."""
    scope.get_attributes()["keelog_session"] = session.name
    for agent in _list_reachable(scope.list_agents(), includes_nested=False):
        guard = _get_guard(agent)
        if (guard is None or guard.session.key != session.key) and _has_local_tools(agent):
            raise _build_coverage_refusal(agent, session.name)


def _cover_resolved_tools(agent: Agent[Any], context: RunContextWrapper[Any], tools: Any) -> Any:
    """The same rule for each turn's actual tools, which every path to a tool resolves first."""
    if _get_guard(agent) is not None or (scope := _sdk.get_run_scope()) is None:
        return tools
    session = scope.get_attributes().get("keelog_session")
    # A tool may pass its own context to another run.
    if session is None and current_attempt.get() is None:
        session = _sdk.find_restored_session(context)
    if session is not None and any(map(_may_have_effect, tools)):
        raise _build_coverage_refusal(agent, session)
    if (guard := _find_enclosing_guard(scope)) is None:
        return tools
    scope.get_attributes()["keelog_guard"] = guard
    return [it if get_guarded_tool(it) else guard._guard_tool(it, agent) for it in tools]


def _find_enclosing_guard(scope: _sdk.RunScope) -> AgentGuard | None:
    """That of the tool whose function has started this run, unless the run needs no guard."""
    if (enclosing := get_enclosing_call()) is None:
        return None
    run, attempt = enclosing
    is_store_only = any(it.session.is_store_only for it in get_runs(scope).values())
    if run.scope is None or attempt.tool.mode == "replay_safe" or is_store_only:
        return None
    guards = filter(None, map(_get_guard, reversed(run.scope.list_agents())))
    return next(guards, None) or run.scope.get_attributes().get("keelog_guard")


def _prepare_approval(scope: _sdk.RunScope, unfiltered: list[Any]) -> None:
    for run in get_runs(scope).values():
        run.save_hidden_ids(scope.get_model_input() or [], unfiltered)


_sdk.install_hooks(_cover_resolved_tools, _prepare_approval)


def _build_coverage_refusal(agent: Agent[Any], session: str) -> Refused:
    guard = _get_guard(agent)
    state = "not guarded" if guard is None else f"guarded by session {guard.session.name!r}"
    return Refused(
        f"agent {agent.name!r} has tools and is {state}, but runs with session {session!r}; run "
        "session.guard(agent), or pass store_only=True to Session. RunState.from_json needs the "
        "guarded agent too"
    )


async def find_tool(run: Run, record: CallRecord) -> ToolSpec | None:
    """The tool that `record` is a call to, if exactly one has its name and its agent's."""
    agent_name = record.notes.get("agent", "")
    reachable = _list_reachable(run.scope.list_agents() if run.scope else ())
    candidates = _group_by_name(reachable).get(agent_name)
    context = run.context or RunContextWrapper(None)
    matches: list[GuardedTool] = []
    for agent in candidates or run.session.agents_by_name.get(agent_name, []):
        tools = [it for it in _sdk.list_declared_tools(agent) if get_tool_name(it) == record.tool]
        if not tools and _has_dynamic_tools(agent):
            tools = await agent.get_all_tools(context)
        matches += [it for it in map(get_guarded_tool, tools) if it and it.name == record.tool]
    if len(matches) != 1 or record.notes.get("is_name_shared"):
        return None
    return matches[0].build_spec(run, matches[0].build_request(get_call_item(record), context))
