"""Converts a tool's arguments and result to their recorded JSON and back, by its annotations."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, Optional

from . import _native
from ._annotations import Namespace, is_context_annotation, is_json_annotation, unwrap_awaitable
from ._errors import with_code
from ._values import JSON_CODEC, Codec, UnsupportedCodec, build_codec


class Binder:
    """Gives each positional argument its parameter's name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.has_var_keyword = any(it.kind is it.VAR_KEYWORD for it in parameters)
        self._positional_names: dict[tuple[object, ...], tuple[str, ...]] = {}

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`Signature.bind` costs a tenth of a commit, so each call shape is checked only once."""
        shape = (len(args), *kwargs)
        if (names := self._positional_names.get(shape)) is None:
            self.signature.bind(*args, **kwargs)
            names = tuple(self.signature.parameters)[: len(args)]
            if not self.has_var_keyword:
                self._positional_names[shape] = names
        return dict(zip(names, args, strict=True), **kwargs)


class Codecs:
    """A tool's codecs. Each is built on first use, when its forward references are defined."""

    def __init__(self, tool: str, function: Callable[..., Any], signature: inspect.Signature):
        self._tool = tool
        self._signature = signature
        self._namespace = Namespace(function, signature)
        self._by_parameter: dict[str, Codec] = {}
        self._var_keyword = next(
            (it.name for it in signature.parameters.values() if it.kind is it.VAR_KEYWORD), None
        )
        self._is_result_checked = False

    def encode_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises `TypeError` if a retry would get other values. Plain JSON is not checked here."""
        recorded = arguments
        for name, value in arguments.items():
            codec = self._by_parameter.get(name) or self._get_codec(name)
            if codec is not JSON_CODEC:
                try:
                    recorded = {**recorded, name: codec.encode_exactly(value)}
                except ValueError as error:
                    raise self._build_argument_error(name, value, error) from None
        return recorded

    def check_json(self, recorded: dict[str, Any]) -> None:
        """Raises a `TypeError` that names the first argument that is not JSON, if there is one."""
        for name, value in recorded.items():
            try:
                _native.Encoded(value)
            except TypeError as error:
                raise self._build_argument_error(name, value, error) from None

    def decode_arguments(self, recorded: Any) -> dict[str, Any]:
        """A model may have sent `recorded` as a string of JSON."""
        members = json.loads(recorded or "{}") if isinstance(recorded, str) else recorded
        if not isinstance(members, dict):
            raise TypeError(f"expected an object, not {type(members).__name__}")
        return {name: self._get_codec(name).decode(data) for name, data in members.items()}

    @cached_property
    def result(self) -> Codec:
        return self._build_codec(self._signature.return_annotation, is_result=True)

    def check_result(self, *, is_replayed: bool) -> None:
        """Raises `TypeError` if the return annotation cannot be stored.

        Unless the result `is_replayed`, the annotation may be defined only for a type checker.
        """
        if self._is_result_checked:
            return
        is_exempt = isinstance(self.result, _UndefinedCodec) and not is_replayed
        if not is_exempt and (defect := self.result.find_defect()):
            del self.result  # A name may be defined by the next call.
            message = (
                f"the result of tool {self._tool} cannot be stored: {defect}. Annotate it as JSON, "
                "a Pydantic model, a dataclass or another type that pydantic can restore"
            )
            raise with_code("invalid_argument", TypeError(message))
        self._is_result_checked = True

    def resolve_annotation(self, name: str) -> Any:
        """`name` is a parameter or "return". Gives `Any` for a missing or undefined annotation."""
        try:
            if name == "return":
                return self._namespace.resolve_annotation(self._signature.return_annotation)
            return self._namespace.resolve_annotation(self._signature.parameters[name].annotation)
        except Exception:
            return Any

    def is_context(self, name: str) -> bool:
        return is_context_annotation(self.resolve_annotation(name))

    def _get_codec(self, name: str) -> Codec:
        if (parameter := self._signature.parameters.get(name)) is None:
            return self._get_codec(self._var_keyword) if self._var_keyword else JSON_CODEC
        if name not in self._by_parameter:
            is_optional = parameter.default is None
            self._by_parameter[name] = self._build_codec(parameter.annotation, is_optional)
        return self._by_parameter[name]

    def _build_codec(
        self, annotation: Any, is_optional: bool = False, is_result: bool = False
    ) -> Codec:
        try:
            annotation = self._namespace.resolve_annotation(annotation)
        except Exception as error:
            return _UndefinedCodec(f"its annotation is not defined at run time ({error})")
        if is_result:
            annotation = unwrap_awaitable(annotation)
        if is_json_annotation(annotation):
            return JSON_CODEC
        return build_codec(Optional[annotation] if is_optional else annotation)  # noqa: UP045

    def _build_argument_error(self, name: str, value: Any, reason: Exception) -> TypeError:
        message = (
            f"argument {name} of tool {self._tool}, a {type(value).__name__}, cannot be stored: "
            f"{reason}. Annotate {name} with its exact type, pass a value that JSON can restore, "
            f"or, in a keyed tool, exclude it with ignore=[{name!r}]"
        )
        return with_code("invalid_json", TypeError(message))


class _UndefinedCodec(UnsupportedCodec):
    """For a forward reference that cannot be evaluated."""
