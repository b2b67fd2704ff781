"""A notebook output that redraws itself. It is plain HTML, so it needs no widget extension, and stays when saved."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any, Self

SECONDS_BETWEEN_DRAWS = 0.5


def in_notebook() -> bool:
    """IPython in a terminal has a shell, but no kernel."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class LiveOutput:
    def __init__(self, draw: Callable[[], dict[str, str]], handle: Any) -> None:
        self._draw, self._handle = draw, handle
        self._due: asyncio.TimerHandle | None = None

    @classmethod
    def show(cls, draw: Callable[[], dict[str, str]]) -> Self:
        """`draw` gives the content by MIME type."""
        from IPython.display import display

        return cls(draw, display(draw(), raw=True, display_id=True))

    def redraw_soon(self) -> None:
        """Changes in quick succession are drawn once, since Jupyter drops the output of a kernel that floods it."""
        self._due = self._due or asyncio.get_running_loop().call_later(SECONDS_BETWEEN_DRAWS, self.redraw)

    def redraw(self) -> None:
        if self._due:
            self._due.cancel()
        self._due = None
        self._handle.update(self._draw(), raw=True)
