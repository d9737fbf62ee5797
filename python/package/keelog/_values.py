"""Converts values of an annotated type to JSON and back. pydantic is imported on first use."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, get_args

from . import _native
from ._annotations import is_union_annotation

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_SCALAR_TYPES = frozenset({str, int, bool, type(None)})
# The only key of an object that stands for bytes that are not UTF-8.
_BASE64_KEY = "$base64"
_UNSTORABLE_SCHEMA_TYPES = ("callable", "generator", "is-instance", "is-subclass")


class Codec:
    """Converts the values of one annotation. This base is for those that are JSON already."""

    def encode_exactly(self, value: Any) -> Any:
        """Raises `ValueError` unless `decode` restores `value` from the JSON that is returned."""
        return value

    def encode(self, value: Any) -> Any:
        """Returns the closest JSON, or `value` itself if there is none."""
        return encode_untyped(value)

    def decode(self, data: Any) -> Any:
        """Raises an exception if `data` does not fit the annotation."""
        return data

    def find_defect(self) -> str | None:
        """Returns the reason why values of this annotation cannot be restored, if there is one."""
        return None


JSON_CODEC = Codec()


class UnsupportedCodec(Codec):
    """For an annotation that is undefined or unknown to pydantic. Only JSON can be restored."""

    def __init__(self, defect: str) -> None:
        self._defect = defect

    def encode_exactly(self, value: Any) -> Any:
        with contextlib.suppress(TypeError):
            if type(_native.Encoded(value).decode()) is type(value):
                return value
        raise ValueError(self._defect)

    def find_defect(self) -> str | None:
        return self._defect


class _PydanticCodec(Codec):
    def __init__(self, adapter: TypeAdapter[Any], annotation: Any = Any) -> None:
        self._adapter, self._annotation = adapter, annotation

    def encode_exactly(self, value: Any) -> Any:
        # The messages omit the value, which may be a secret.
        reason = "it has no JSON form"
        for data in self._list_encodings(value):
            reason = "it would be restored as a different value"
            with contextlib.suppress(Exception):
                if _is_equal(self.decode(data), value):
                    return data
        raise ValueError(reason)

    def encode(self, value: Any) -> Any:
        with contextlib.suppress(ValueError):
            return self.encode_exactly(value)
        return next(self._list_encodings(value), value)

    def decode(self, data: Any) -> Any:
        text = json.dumps(data)
        if _BASE64_KEY not in text:
            return self._adapter.validate_json(text, by_alias=True, by_name=True)
        data = json.loads(text, object_hook=_decode_bytes)
        return self._adapter.validate_python(data, strict=False, by_alias=True, by_name=True)

    def find_defect(self) -> str | None:
        defects = _list_defects(self._adapter.core_schema), _list_ambiguities(self._annotation)
        return next(itertools.chain(*defects), None)

    def _list_encodings(self, value: Any) -> Iterator[Any]:
        """pydantic's JSON mode rejects binary data in a model and leaves sets unordered, so it is
        second. It is needed for types whose serializers apply only to JSON."""
        for mode in ("python", "json"):
            try:
                dumped = self._adapter.dump_python(
                    value, mode=mode, by_alias=False, round_trip=True, warnings=False
                )
                data = _convert_dumped(dumped)
                _native.Encoded(data)
            except _IteratorError:
                return
            except Exception:
                continue
            yield data


def build_codec(annotation: Any) -> Codec:
    """Returns the codec of an annotation that is not plain JSON."""
    from pydantic import TypeAdapter

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()
    except Exception as error:
        summary = str(error).split("\n")[0].split(". Set ")[0]
        return UnsupportedCodec(f"pydantic does not support its annotation ({summary})")
    return _PydanticCodec(adapter, annotation)


def encode_untyped(value: Any) -> Any:
    """Returns the JSON of a value with no annotation, or `value` itself if it has none."""
    if type(value) in _SCALAR_TYPES:
        return value
    try:
        _native.Encoded(value)
    except (TypeError, ValueError):
        with contextlib.suppress(RecursionError):
            return _convert_untyped(value)
    return value


def _convert_untyped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_untyped(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_untyped(member) for member in value]
    if type(value) in _SCALAR_TYPES or isinstance(value, float | set | frozenset):
        return value
    return next(_get_any_codec()._list_encodings(value), value)


@functools.cache
def _get_any_codec() -> _PydanticCodec:
    from pydantic import TypeAdapter

    return _PydanticCodec(TypeAdapter(Any))


def _convert_dumped(value: Any) -> Any:
    """Converts the output of `dump_python` to JSON."""
    if type(value) in _SCALAR_TYPES or type(value) is float:
        return value
    if isinstance(value, dict):
        return {_convert_key(key): _convert_dumped(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_dumped(member) for member in value]
    if isinstance(value, set | frozenset):
        # Iteration order differs between processes, and a key compares its calls' arguments.
        return sorted(map(_convert_dumped, value), key=repr)
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {_BASE64_KEY: base64.b64encode(value).decode()}
    from pydantic_core import to_jsonable_python

    if isinstance(value, Iterator):
        raise _IteratorError
    return to_jsonable_python(value)


class _IteratorError(Exception):
    """Encoding an iterator would consume it."""


def _convert_key(key: Any) -> str:
    data = _convert_dumped(key)
    return data if isinstance(data, str) else json.dumps(data)


def _decode_bytes(members: dict[str, Any]) -> Any:
    if len(members) == 1 and isinstance(text := members.get(_BASE64_KEY), str):
        return base64.b64decode(text, validate=True)
    return members


def _is_equal(restored: Any, value: Any) -> bool:
    if restored == value:
        return True
    if type(restored) is not type(value):
        return False
    # In the hour that a time zone repeats, a datetime is equal to none in another zone.
    if isinstance(value, datetime):
        return bool(restored.isoformat() == value.isoformat())
    if isinstance(value, list | tuple):
        return len(restored) == len(value) and all(map(_is_equal, restored, value))
    if isinstance(value, dict):
        return restored.keys() == value.keys() and all(
            _is_equal(restored[key], member) for key, member in value.items()
        )
    if hasattr(value, "__pydantic_private__"):
        names = ["__dict__", "__pydantic_extra__", "__pydantic_private__"]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return False
    return all(_is_equal(getattr(restored, name), getattr(value, name)) for name in names)


def _list_ambiguities(annotation: Any) -> Iterator[str]:
    """Searches for a union of classes with the same fields, of which JSON restores the first."""
    members = get_args(annotation)
    for first, second in (
        itertools.combinations(members, 2) if is_union_annotation(annotation) else ()
    ):
        if (fields := _get_field_types(first)) is not None and fields == _get_field_types(second):
            yield f"{first.__name__} and {second.__name__} have the same JSON; add a Literal field"
    for member in members:
        yield from _list_ambiguities(member)


def _get_field_types(cls: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls)}
    fields = getattr(cls, "model_fields", None) if isinstance(cls, type) else None
    return None if fields is None else {name: field.annotation for name, field in fields.items()}


def _list_defects(schema: Any, is_required: bool = True) -> Iterator[str]:
    """Searches a pydantic core schema for parts that JSON cannot restore.

    A part with no JSON form is accepted in a field with a default, since a value may not have it.
    A secret never is: it would be stored masked, with no error.
    """
    if isinstance(schema, list | tuple):
        for member in schema:
            yield from _list_defects(member, is_required)
    if not isinstance(schema, dict):
        return
    if not isinstance(schema_type := schema.get("type"), str):
        yield from _list_defects(list(schema.values()), is_required)
    elif schema.get("serialization_exclude"):
        if schema["schema"]["type"] != "default":
            yield "it has a required field with exclude=True"
    elif function := schema.get("serialization", {}).get("function"):
        if getattr(function, "__name__", "").startswith("_serialize_secret"):
            yield "it has a secret, which pydantic masks"
        elif "items_schema" in schema.get("json_schema", {}):
            yield from _list_defects(schema["json_schema"], is_required)
    elif schema_type in _UNSTORABLE_SCHEMA_TYPES:
        if is_required:
            yield f"{schema.get('cls', f'a {schema_type}')} has no JSON form"
    else:
        skipped = ("metadata", "default", "python_schema", "strict_schema", "computed_fields")
        parts = [part for name, part in schema.items() if name not in skipped]
        yield from _list_defects(
            parts, is_required and schema_type not in ("default", "definitions")
        )
        if schema_type == "definitions":
            yield from _list_defects(schema["schema"], is_required)
