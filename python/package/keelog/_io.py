"""One piece of logic, two ways to wait for it.

Whatever may wait is a generator that yields each thing that it waits for. `block` runs one on the
calling thread, and `drive` on the running event loop.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Coroutine, Generator
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

from . import _native
from ._loop import durable

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Steps: TypeAlias = Generator[Any, Any, T]

# Python handles a signal only between calls into the core.
SIGNAL_CHECK_SECONDS = 0.1


class Step:
    """A function to call when blocking, and one to await in its place when not."""

    __slots__ = ("arrive", "wait")

    def __init__(self, wait: Callable[[], Any], arrive: Callable[[], Any]) -> None:
        self.wait = wait
        self.arrive = arrive


def commit(pending: _native.Pending[T]) -> Steps[T]:
    """Waits until a queued batch is durable."""
    try:
        value: T = yield pending
        return value
    finally:
        pending.close()


def work(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
    """Calls something that blocks; from an event loop, on another thread."""
    call = functools.partial(function, *args, **kwargs)
    value: T = yield Step(call, lambda: asyncio.to_thread(call))
    return value


def sleep(seconds: float) -> Step:
    return Step(lambda: time.sleep(seconds), lambda: asyncio.sleep(seconds))


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Steps[Any]:
    """Calls the application's code, plain or async."""
    return call_steps(functools.partial(function, *args, **kwargs), is_async(function))


def call_steps(call: Callable[[], Any], is_coroutine: bool) -> Steps[Any]:
    def wait() -> Any:
        value = call()
        return asyncio.run(value) if inspect.iscoroutine(value) else value

    async def arrive() -> Any:
        value = await asyncio.to_thread(call)
        return await value if inspect.isawaitable(value) else value

    return (yield Step(wait, call if is_coroutine else arrive))


def block(steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            step = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, value = steps.send, step.wait()
        except BaseException as error:
            resume, value = steps.throw, error


async def drive(steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            step = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, value = (
                steps.send,
                await (step.arrive() if type(step) is Step else durable(step)),
            )
        except BaseException as error:
            resume, value = steps.throw, error


class Io(Generic[P, T]):
    """A method that blocks when it is called. In async code, await its `aio` instead."""

    def __init__(self, steps: Callable[P, Steps[T]]) -> None:
        self.__wrapped__ = steps

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return block(self.__wrapped__(*args, **kwargs))

    def aio(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return drive(self.__wrapped__(*args, **kwargs))

    def steps(self, *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
        return self.__wrapped__(*args, **kwargs)


class io(Generic[P, T]):
    """Makes an `Io` of a method that is written as steps."""

    def __init__(self, method: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        self.__wrapped__ = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Io[P, T]:
        if instance is None:
            return self.__wrapped__  # type: ignore[return-value]  # For `help`.
        return Io(MethodType(self.__wrapped__, instance))


S = TypeVar("S", bound="Closing")


class Closing:
    """`with` and `async with`, for a handle that is let go with no I/O."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self: S) -> S:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
