"""keelog's exceptions as `GraphBubbleUp`, which no error handler turns into a tool's result."""

from __future__ import annotations

from typing import TypeVar

from langgraph.errors import GraphBubbleUp

from .. import _errors
from .._io import Steps

T = TypeVar("T")


class OutcomeUnknown(_errors.OutcomeUnknown, GraphBubbleUp):
    pass


class Busy(_errors.Busy, GraphBubbleUp):
    pass


class Blocked(_errors.Blocked, GraphBubbleUp):
    pass


class Refused(_errors.Refused, GraphBubbleUp):
    pass


class StorageError(_errors.StorageError, GraphBubbleUp):
    pass


def convert_errors(steps: Steps[T]) -> Steps[T]:
    try:
        return (yield from steps)
    except _errors.Error as error:
        for converted in (Busy, Blocked, Refused, StorageError):
            if isinstance(error, converted.__bases__[0]) and not isinstance(error, GraphBubbleUp):
                raise _errors.with_code(error.code, converted(str(error))) from error
        raise
