"""Making a reward function's failures visible: saying where it raised, and noticing one that it would hide."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentrl.calling import DeadlineExceeded

_PACKAGE = str(Path(__file__).parents[1]) + "/"
_WATCHED_EVENTS = 2000


class RemoteFailure(Exception):
    """Something failed in a worker process. The message is already a full description."""


def describe(error: BaseException) -> str:
    """The type, the message, and the first and last lines of the user's code that it passed through."""
    if isinstance(error, RemoteFailure):
        return str(error)
    text = f"{type(error).__name__}: {error!s:.1000}"
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, DeadlineExceeded) or not frames:
        return text
    frames_shown = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)] or frames[-1:]
    places = (f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in (frames_shown[-1], frames_shown[0]))
    return f"{text} (at {', from '.join(dict.fromkeys(places))})"


class SignalWatch:
    """Signal handlers cannot be set outside the main thread, and many scorers turn any exception into a score of 0.

    A profile hook sees the attempt even then. It slows the code that it watches, so once a call has finished (with
    its imports), only the start of each later call is watched: that is where a timeout is set.
    """

    def __init__(self) -> None:
        self._warm = False

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        events_left, refused = _WATCHED_EVENTS if self._warm else sys.maxsize, False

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
