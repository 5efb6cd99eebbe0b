"""Requests, their replies, and the one dispatcher. Nothing here does I/O.

A request is a class, declared with the type of its reply:

    class Take(Request[Taken]):
        lease: LeaseRecord

One side sends it with `link.call(Take(lease=lease))`. The other has `Take.served_by(handler)` in
its dispatcher. Either side may send. A request that is sent with `send` is answered only if it
fails. Fields are JSON, except that `data` is raw bytes, and `fds` are open descriptors.
"""

from __future__ import annotations

import time
from collections import deque

from . import errors, frames
from .errors import LaunchError, Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Generic, Iterable, Mapping, Sequence, TypeVar, Union
    from typing import TypedDict as TypedDict

    from typing_extensions import Self, dataclass_transform

    R = TypeVar("R")
    Q = TypeVar("Q")
    Reply = Callable[[Union[R, Exception]], object]  # answers a request, now or later
    Handler = Callable[[Q, Reply[R]], object]
    Route = tuple[type["Request[Any]"], Handler[Any, Any]]

    @dataclass_transform(kw_only_default=True)
    class _Fields(Generic[R]):
        def __init__(self, **fields: Any) -> None: ...

else:  # importing `typing` would slow every start on every node
    R = None

    class TypedDict(dict):
        def __init_subclass__(cls, total=True):
            pass

    class _Fields:
        def __init__(self, **fields):
            vars(self).update(fields)

        def __class_getitem__(cls, reply):
            return cls


class Done(TypedDict):
    """A reply that only confirms success."""


class Request(_Fields[R]):
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"<{self.op()}>"  # the fields may hold secrets

    def message(self) -> dict[str, Any]:
        return {"op": self.op(), **vars(self)}

    @classmethod
    def op(cls) -> str:
        """Return the name on the wire: the module, which is the feature, and the class."""
        return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"

    @classmethod
    def served_by(cls, handler: Handler[Self, R]) -> Route:
        """`handler` gets the request, and a function to call once with the reply or an error."""
        return cls, handler

    @classmethod
    def answered_by(cls, answer: Callable[[Self], R]) -> Route:
        """`answer` returns the reply at once."""
        return cls, lambda request, reply: reply(answer(request))

    @classmethod
    def heard_by(cls, hear: Callable[[Self], object]) -> Route:
        """For a request whose reply is `Done`."""

        def handler(request: Self, reply: Reply[Done]) -> None:
            hear(request)
            reply({})

        return cls, handler


class Busy(Request[Done]):
    """Shows that the sender is alive, and still works on a request."""


class Dispatcher:
    """Finds each request's handler. A feature's routes are loaded when it is first asked for."""

    def __init__(self, *routes: Route, **features: Callable[[], Iterable[Route]]) -> None:
        self.on_bug: Callable[[Exception], object] = lambda error: None  # the sender is told too
        self._routes: dict[str, Route] = {}
        self._features = features
        self.add(Busy.heard_by(bool), *routes)

    def add(self, *routes: Route) -> None:
        self._routes.update((route[0].op(), route) for route in routes)

    def dispatch(self, op: str, fields: Mapping[str, Any], reply: Reply[Any]) -> None:
        """Whatever is wrong with a request, its sender gets an error, and this process goes on."""
        try:
            feature = op.partition(".")[0]
            if op not in self._routes and feature in self._features:
                self.add(*self._features[feature]())
                del self._features[feature]
            if op not in self._routes:
                raise Refused(f"it does not know the request {op!r}")
            kind, handler = self._routes[op]
            request = kind(**fields)
            for name in getattr(kind, "__annotations__", ()):
                if not hasattr(request, name):
                    raise Refused(f"the request {op!r} has no {name}")
            handler(request, reply)
        except Exception as error:
            if not isinstance(error, LaunchError):
                self.on_bug(error)
            reply(error)


class Link:
    """One end of a connection. A subclass moves the bytes: it has `_write`, and calls `feed`."""

    def __init__(self) -> None:
        self.dispatcher = Dispatcher()
        self.on_output: Callable[[bytes], object] = lambda payload: None
        self.on_failure: Callable[[LaunchError], object] = lambda error: None  # after a `send`
        self.heard = time.monotonic()
        self.closed = False
        self.unanswered = 0  # how many of the other side's calls we still work on
        self._decoder = frames.Decoder()
        self._frames: deque[tuple[int, bytes]] = deque()
        self._fds: list[int] = []
        self._calls: dict[int, Reply[Any]] = {}
        self._count = 0

    @property
    def has_unread(self) -> bool:
        return bool(self._frames)

    def send(self, request: Request[Any]) -> None:
        self._send(request.message())

    def ask(self, request: Request[R], reply: Reply[R]) -> None:
        """Send a request. `reply` gets its answer in order with all else that the link carries."""
        self._count += 1
        self._calls[self._count] = reply
        self._send({**request.message(), "id": self._count})

    def feed(self, data: bytes, fds: Sequence[int] = ()) -> None:
        """Act on bytes from the other side. Raises ProtocolError if they are not frames."""
        self._store(data, fds)
        while self._frames and not self.closed:
            self._take_next()

    def take_unread(self) -> bytes:
        """In a handler: give up its request and all that follows, for another process to serve."""
        unread = [frames.frame(*one) for one in (self._current, *self._frames)]
        self._frames.clear()
        return b"".join([*unread, self._decoder.take_rest()])

    def fail_calls(self, error: LaunchError) -> None:
        calls, self._calls = self._calls, {}
        for reply in calls.values():
            reply(error)

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        raise NotImplementedError

    def _send(self, message: Mapping[str, Any]) -> None:
        if not self.closed:
            self._write(frames.encode(message), message.get("fds", ()))

    def _store(self, data: bytes, fds: Sequence[int]) -> None:
        self.heard = time.monotonic()
        self._fds += fds
        self._frames += self._decoder.feed(data)

    def _take_next(self) -> None:
        kind, payload = self._current = self._frames.popleft()
        if kind == frames.OUTPUT:
            self.on_output(payload)
            return
        fields = frames.decode(payload)
        op, number = str(fields.pop("op", None)), fields.pop("id", None)
        if "fds" in fields:  # the sender's numbers tell only how many there are
            count = len(fields["fds"])
            fields["fds"], self._fds = self._fds[:count], self._fds[count:]
        if op != "reply":
            self.unanswered += number is not None
            self.dispatcher.dispatch(op, fields, lambda outcome: self._reply(number, outcome))
        elif number in self._calls:
            failure = fields.get("failure")
            self._calls.pop(number)(errors.revive(failure) if failure else fields)
        elif number is None:
            self.on_failure(errors.revive(fields["failure"]))

    def _reply(self, number: int | None, outcome: Mapping[str, Any] | Exception) -> None:
        self.unanswered -= number is not None
        if isinstance(outcome, Exception):
            self._send({"op": "reply", "id": number, "failure": errors.describe(outcome)})
        elif number is not None:
            self._send({"op": "reply", "id": number, **outcome})
