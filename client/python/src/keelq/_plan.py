"""Lets each call be written once for both clients.

A call is a plan: a generator that yields what is to be sent or waited for, and is given the result. `Client` carries
a plan out at once, and `AsyncClient` when it is awaited.
"""

import functools
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import httpx

if TYPE_CHECKING:
    from ._calls import Calls
    from ._client import AsyncClient, Client

T = TypeVar("T")
P = ParamSpec("P")
C = TypeVar("C", bound="Calls[Any]")

#: A request, which is answered with a response or the error that it met, or a number of seconds to pause.
Step = httpx.Request | float
Plan = Generator[Step, Any, T]


class Handle(Generic[C]):
    """Whatever makes calls through a client."""

    _client: C


class operation(Generic[P, T]):
    """Turns a plan into a method, which gives its result or an awaitable of that."""

    def __init__(self, plan: Callable[Concatenate[Any, P], Plan[T]]) -> None:
        self.plan = plan
        self.__doc__ = plan.__doc__

    @overload
    def __get__(self, handle: None, owner: type) -> Self: ...
    @overload
    def __get__(self, handle: Handle["Client"], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, handle: Handle["AsyncClient"], owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, handle: Handle[Any] | None, owner: type) -> Any:
        if handle is None:
            return self

        @functools.wraps(self.plan.__get__(handle))
        def method(*args: P.args, **kwargs: P.kwargs) -> Any:
            return handle._client._run(self.plan(handle, *args, **kwargs))

        return method
