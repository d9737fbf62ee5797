"""Finds `with_fallbacks` around a subgraph, which no hook reports."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.retry import RunnableRetry
from langgraph.pregel import Pregel

_FUNCTION_FIELDS = ("func", "afunc")


def has_discarding_fallback(runnable: object) -> bool:
    """Whether a fallback can replace the output of a subgraph that has finished."""
    pending: list[tuple[Any, bool, bool]] = [(runnable, False, False)]
    visited = set()
    while pending:
        part, has_fallback, has_later_step = pending.pop()
        if (id(part), has_fallback, has_later_step) in visited:
            continue
        visited.add((id(part), has_fallback, has_later_step))
        if isinstance(part, Pregel):
            if has_later_step:
                return True
            continue
        if isinstance(part, RunnableWithFallbacks) or (
            inspect.isfunction(part) and "with_fallbacks" in part.__code__.co_names
        ):
            has_fallback = True
        if isinstance(part, RunnableSequence):
            pending += [(it, has_fallback, has_fallback) for it in part.steps[:-1]]
            pending.append((part.last, has_fallback, has_later_step))
            continue
        if not isinstance(part, RunnableBinding | RunnableRetry | RunnableWithFallbacks):
            has_later_step = has_fallback
        pending += [(it, has_fallback, has_later_step) for it in _list_members(part)]
    return False


def _list_members(part: Any) -> Iterator[Any]:
    """Yields the runnables that a function refers to, or the parts of a runnable."""
    if isinstance(part, partial):
        yield from (part.func, *part.args, *part.keywords.values())
    elif inspect.ismethod(part):
        yield from (part.__func__, *_list_members(part.__self__))
    elif inspect.isfunction(part):
        referents = [part.__globals__.get(name) for name in part.__code__.co_names]
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                referents.append(cell.cell_contents)
        yield from (it for it in referents if isinstance(it, Runnable))
    else:
        for name, field in getattr(part, "__dict__", {}).items():
            members = field if isinstance(field, list | tuple) else [field]
            yield from (
                it for it in members if isinstance(it, Runnable) or name in _FUNCTION_FIELDS
            )
