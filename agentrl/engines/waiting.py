"""How an engine says that a request only waits for its turn, which is neither a hang nor the policy's doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None]] = ContextVar("listener", default=lambda: None)


@contextmanager
def listening(on_waiting: Callable[[], None]) -> Iterator[None]:
    """While a request that is made in this block waits for its turn, its engine calls `on_waiting` now and then."""
    token = _listener.set(on_waiting)
    try:
        yield
    finally:
        _listener.reset(token)


def report_waiting() -> None:
    """Say so of the request that this task is making."""
    _listener.get()()


class OpenRequests:
    """Those of one engine."""

    def __init__(self) -> None:
        self._listeners: dict[object, Callable[[], None]] = {}
        self._served: set[object] = set()

    def count(self) -> int:
        return len(self._listeners)

    @contextmanager
    def add(self) -> Iterator[Callable[[], None]]:
        """The block makes a request. Call what this gives for each token."""
        request = object()
        self._listeners[request] = _listener.get()
        try:
            yield lambda: self._served.add(request)
        finally:
            del self._listeners[request]
            self._served.discard(request)

    def report_unserved(self) -> None:
        """The engine works. So the requests that have had no token since the last call are waiting for their turn."""
        for request in self._listeners.keys() - self._served:
            self._listeners[request]()
        self._served.clear()
