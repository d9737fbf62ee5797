"""keelog's exceptions as the SDK's own, since it wraps any other that a tool raises."""

from __future__ import annotations

import functools
from typing import Any

from agents import AgentsException, UserError

from .. import _errors


class OutcomeUnknown(_errors.OutcomeUnknown, AgentsException):
    """A call may have taken effect, and has no result. The message says how to settle it."""


class Refused(_errors.Refused, UserError):
    """The guard cannot make that safe. The message has the remedy."""


@functools.cache
def _derive_class(base: Any) -> type[_errors.Error]:
    return type(base.__name__, (base, UserError), {"__module__": __name__})


def convert_error(error: _errors.Error) -> _errors.Error:
    if isinstance(error, AgentsException):
        return error
    base: Any = type(error)
    converted = _derive_class(base)(*error.args)
    vars(converted).update(vars(error))
    return converted.with_traceback(error.__traceback__)
