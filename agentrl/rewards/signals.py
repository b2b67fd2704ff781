"""Noticing that a reward function failed to set a signal handler, even if it hides the failure."""

import sys
from collections.abc import Callable
from typing import Any

_WATCHED_EVENTS = 2000


class SignalWatch:
    """Signal handlers cannot be set outside the main thread, and many scorers turn any exception into a score of 0.

    A profile hook sees the attempt even then. It slows the code that it watches, so once a call has finished (with
    its imports), only the start of each later call is watched: that is where a timeout is set.
    """

    def __init__(self) -> None:
        self._warm = False

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        events_left = _WATCHED_EVENTS if self._warm else sys.maxsize
        refused = False

        def watch(frame: Any, event: str, callee: Any) -> None:
            nonlocal events_left, refused
            events_left -= 1
            if event == "c_exception" and getattr(callee, "__module__", None) == "_signal":
                refused = True
            if refused or not events_left:
                sys.setprofile(previous)

        previous = sys.getprofile()
        sys.setprofile(watch)
        try:
            return fn(*args)
        finally:
            sys.setprofile(previous)
            self._warm = True
            if refused:
                raise RuntimeError("it uses signals, which need a main thread: write Reward(fn, process=True)")
