"""Resolves a function's annotations, and recognizes plain JSON types and framework contexts."""

from __future__ import annotations

import functools
import inspect
import re
import types
import typing
from collections import abc
from typing import Annotated, Any, Literal, get_args, get_origin

_JSON_TYPES = (
    *(Any, object, None, type(None), str, int, float, bool),
    *(getattr(typing, name, Any) for name in ("NoReturn", "Never", "LiteralString")),
)
_ARRAY_TYPES = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_OBJECT_TYPES = (dict, abc.Mapping, abc.MutableMapping)
_UNION_TYPES = (typing.Union, types.UnionType)

# By top-level package and class name, so that no framework is imported.
_CONTEXT_CLASSES = {
    ("agents", "RunContextWrapper"),
    ("fastmcp", "Context"),
    ("langchain_core", "BaseCallbackManager"),
    ("langchain_core", "BaseRunManager"),
    ("langchain_core", "InjectedToolArg"),
    ("langchain_core", "RunnableConfig"),
    ("langchain_core", "_DirectlyInjectedToolArg"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}


class Namespace:
    """The names that a function's string annotations can refer to."""

    def __init__(self, function: Any, signature: inspect.Signature) -> None:
        function = inspect.unwrap(function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        if not inspect.isroutine(function):
            function = type(function).__call__
        self._globals: dict[str, Any] = getattr(function, "__globals__", {})
        self._locals: dict[str, Any] = {}
        if "." in getattr(function, "__qualname__", ""):
            self._capture_locals(signature)

    def _capture_locals(self, signature: inspect.Signature) -> None:
        """A class that is local to the defining function is reachable only while that runs."""
        annotations = [parameter.annotation for parameter in signature.parameters.values()]
        text = repr([*annotations, signature.return_annotation])
        names = set(re.findall(r"\w+", text))
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_globals is self._globals and frame.f_locals is not self._globals:
                for name in names.intersection(frame.f_locals):
                    value = frame.f_locals[name]
                    if isinstance(value, type | types.ModuleType) or get_origin(value):
                        self._locals.setdefault(name, value)
            frame = frame.f_back

    def resolve_annotation(self, annotation: Any) -> Any:
        """Evaluates forward references. Raises what the evaluation raises, usually `NameError`."""
        if annotation is inspect.Parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        hints = typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)
        return hints["value"]


def unwrap_awaitable(annotation: Any) -> Any:
    if get_origin(annotation) in (abc.Awaitable, abc.Coroutine) and get_args(annotation):
        return get_args(annotation)[-1]
    return annotation


def is_union_annotation(annotation: Any) -> bool:
    return get_origin(annotation) in _UNION_TYPES


def is_json_annotation(annotation: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether decoded JSON has this type with no conversion."""
    if annotation in _JSON_TYPES or annotation in enclosing:
        return True
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return all(type(member) in _JSON_TYPES for member in members)
    if origin is Annotated:
        members = members[:1]
    elif origin in _OBJECT_TYPES:
        if members and members[0] not in (str, Any):
            return False
    elif isinstance(origin, typing.TypeVar):
        members = origin.__constraints__ or (origin.__bound__,)
    elif hasattr(origin, "__supertype__"):  # NewType
        members = (origin.__supertype__,)
    elif hasattr(origin, "__required_keys__"):  # TypedDict
        try:
            members = (*members, *typing.get_type_hints(origin).values())
        except NameError:
            return False
    elif origin not in _ARRAY_TYPES and origin not in _UNION_TYPES:
        return False
    return all(is_json_annotation(member, (*enclosing, annotation)) for member in members)


def is_context_annotation(annotation: Any) -> bool:
    """Whether a framework, and not the model, supplies a parameter with this annotation."""
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated or origin in _UNION_TYPES:
        return any(map(is_context_annotation, members))
    if type(origin).__name__ == "TypeAliasType":
        return is_context_annotation(origin.__value__)
    return is_subclass_by_name(
        origin if isinstance(origin, type) else type(origin), _CONTEXT_CLASSES
    )


def is_subclass_by_name(cls: type, classes: abc.Set[tuple[str, str]]) -> bool:
    """`classes` are pairs of a top-level package and a class name."""
    return any(
        (base.__module__.partition(".")[0], base.__name__) in classes for base in cls.__mro__
    )
