"""What the guard remembers for one invocation of one graph or subgraph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ._fallbacks import has_discarding_fallback
from ._private_api import GraphRun


@dataclass
class RunState:
    keyed_names: set[str] | None = None
    """The keyed tools that run outside the guard. `None` until coverage is checked."""
    is_allowed: Callable[[str], bool] | None = None
    """Whether a tool may run outside the guard. `None` before the first `prepare_messages`."""
    seen_seqs: set[int] = field(default_factory=set)
    """The records whose results this graph is known to have received."""
    failed_namespaces: set[str] = field(default_factory=set)
    """Those of earlier subgraph runs that are known to have raised."""
    last_reply_key: object = None
    """Identifies the last reply in the input of the last model call. `None` before the first."""
    model_inputs: list[list[Any]] = field(default_factory=list)
    """The prepared messages of each model call that may have made the last reply."""
    attempt: tuple[int, int] | None = None
    """See `get_subgraph_attempt`."""
    failure_counts: Counter[str] = field(default_factory=Counter)
    """The number of subgraph runs that have failed, by their caller."""
    exit_counts: Counter[str] = field(default_factory=Counter)
    """The number that have ended in any way."""


_run_states: WeakKeyDictionary[object, RunState] = WeakKeyDictionary()


def get_run_state(run: GraphRun) -> RunState:
    return _run_states.get(run.key) or _run_states.setdefault(run.key, RunState())


def get_subgraph_attempt(run: GraphRun, parent: GraphRun, caller: str) -> tuple[int, int]:
    """Counts the failures of `caller` and its subgraphs, and its subgraphs that have ended."""
    state, parent_state = get_run_state(run), get_run_state(parent)
    if state.attempt is None:
        failure_count = run.caller.node_attempt + parent_state.failure_counts[caller]
        state.attempt = failure_count, parent_state.exit_counts[caller]
        node_name = run.caller.checkpoint_ns.rpartition("|")[2].partition(":")[0]
        # No hook reports a fallback, so only the messages can show that the output was kept.
        may_be_discarded = has_discarding_fallback(parent.get_node_runnable(node_name))

        def handle_exit(has_failed: bool) -> None:
            parent_state.failure_counts[caller] += has_failed
            parent_state.exit_counts[caller] += 1
            if has_failed or may_be_discarded:
                run.save_failure()

        run.add_exit_callback(handle_exit)
    return state.attempt
