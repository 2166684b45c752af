"""Makes the async form of a blocking method, with the same arguments, types and docstring."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from bedkeeper.aio.threads import awaited_on_loop, run_blocking, started_on_loop
from bedkeeper.transport.cancellation import undo_if_cancelled

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec

    _Arguments = ParamSpec("_Arguments")

_Result = TypeVar("_Result")
_Form = TypeVar("_Form", bound="AsyncForm")
_END: Any = object()


class AsyncForm:
    """Stands for a blocking object, whose data it shares."""

    _blocking: Any

    def __init__(self, blocking: Any) -> None:
        vars(self)["_blocking"] = blocking

    def __repr__(self) -> str:
        return f"<async {repr(self._blocking)[1:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._blocking,)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name):
            # A method that got through here would block the loop.
            if name.startswith("_") or callable(value := getattr(self._blocking, name)):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return value

        def __setattr__(self, name, value):
            is_shared = not name.startswith("_") and hasattr(self._blocking, name) and not hasattr(type(self), name)
            if is_shared and name not in vars(self) and not isinstance(value, AsyncForm):
                setattr(self._blocking, name, value)
            else:
                vars(self)[name] = value


class Entering(Coroutine[Any, Any, _Form]):
    """A call that can be awaited, run as a task, or entered with `async with`."""

    def __init__(self, call: Coroutine[Any, Any, _Form]) -> None:
        self._call = call

    def send(self, value: Any) -> Any:
        return self._call.send(value)

    def throw(self, *failure: Any) -> Any:
        return self._call.throw(*failure)

    def close(self) -> None:
        self._call.close()

    def __await__(self) -> Generator[Any, None, _Form]:
        return self._call.__await__()

    async def __aenter__(self) -> _Form:
        self._entered: Any = await self._call
        return await cast("AbstractAsyncContextManager[_Form]", self._entered).__aenter__()

    async def __aexit__(self, *failure: object) -> None:
        await self._entered.__aexit__(*failure)


def awaitable(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Result]]:
    @wraps(method)
    async def call(self: AsyncForm, /, *arguments: Any, **options: Any) -> Any:
        return await run_blocking(_bind(self, method, arguments, options))

    return call


def awaitable_as(
    form: type[_Form], method: Callable[Concatenate[Any, _Arguments], object]
) -> Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Form]]:
    """For a method whose result has blocking calls of its own."""

    @wraps(method)
    async def call(self: AsyncForm, /, *arguments: Any, **options: Any) -> _Form:
        return form(await run_blocking(_bind(self, method, arguments, options)))

    return call


def enterable_as(
    form: type[_Form], method: Callable[Concatenate[Any, _Arguments], object]
) -> Callable[Concatenate[Any, _Arguments], Entering[_Form]]:
    """`awaitable_as`, for a result that is a context manager."""
    start = awaitable_as(form, method)

    @wraps(method)
    def call(self: AsyncForm, /, *arguments: Any, **options: Any) -> Entering[_Form]:
        return Entering(start(self, *arguments, **options))

    return call


def iterable(
    method: Callable[Concatenate[Any, _Arguments], Iterator[_Result]],
) -> Callable[Concatenate[Any, _Arguments], AsyncGenerator[_Result, None]]:
    @wraps(method)
    async def call(self: AsyncForm, /, *arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
        # One context for every step, since a span may stay open from one to the next.
        context = copy_context()
        items = await run_blocking(_bind(self, method, arguments, options), context)
        try:
            while (item := await run_blocking(partial(next, items, _END), context)) is not _END:
                yield item
        finally:
            # These two are raised if a cancelled step has outlasted its time limit. It closes itself as it ends.
            with suppress(RuntimeError, ValueError):
                if isinstance(items, Generator):
                    context.run(items.close)

    return call


def block(
    method: Callable[Concatenate[Any, _Arguments], AbstractContextManager[None]],
) -> Callable[Concatenate[Any, _Arguments], AbstractAsyncContextManager[None]]:
    """For a `@contextmanager` that holds a lock in this process, and so is left with no waiting."""

    @asynccontextmanager
    @wraps(method)
    async def call(self: AsyncForm, /, *arguments: Any, **options: Any) -> AsyncGenerator[None, None]:
        manager = _bind(self, method, arguments, options)()
        leave = partial(manager.__exit__, None, None, None)

        def enter() -> None:
            manager.__enter__()
            undo_if_cancelled(leave)

        await run_blocking(enter)
        try:
            yield
        finally:
            leave()

    return call


def with_arguments_of(
    _: Callable[_Arguments, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Arguments], None]]:
    """Gives an `__init__` the argument types of a blocking class."""
    return lambda initialise: initialise


def _bind(
    form: AsyncForm, method: Callable[..., object], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any]:
    # By name, so that a subclass's override is the one that runs.
    return partial(
        getattr(form._blocking, method.__name__),
        *(_for_thread("", each) for each in arguments),
        **{name: _for_thread(name, value) for name, value in options.items()},
    )


def _for_thread(name: str, value: object) -> object:
    if isinstance(value, AsyncForm):
        return value._blocking
    if not callable(value):
        return value
    # `on_lost` outlives the call that it is given to, and a heartbeat must never wait for the loop.
    return started_on_loop(value) if name == "on_lost" else awaited_on_loop(value)
