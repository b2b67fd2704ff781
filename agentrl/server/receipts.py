"""Which sessions were finished lately, and how. A client whose `finish` got no answer can then send it again."""

import time

from agentrl.store import Episode, Episodes
from agentrl.store.cells import Tags


class Receipts:
    """A receipt takes the place of its session's journal."""

    def __init__(self, episodes: Episodes) -> None:
        self.by_session: dict[str, Tags] = {}
        self._episodes = episodes

    async def issue(self, name: str, request: str | None) -> None:
        """`request` is a hash of the one that finished the session. None stands for any, if a crash has lost that."""
        self.by_session[name] = {"request": request, "finished": time.time()}
        await self._episodes.journals.close(name, self.by_session[name])

    async def answer(self, name: str, request: str) -> Episode | None:
        """The episode, if this very request has finished the session."""
        is_repeated = name in self.by_session and self.by_session[name]["request"] in (None, request)
        return await self._episodes.find(name) if is_repeated else None

    async def expire(self, seconds: float) -> None:
        now = time.time()
        old = [name for name, receipt in self.by_session.items() if now - receipt["finished"] > seconds]
        await self._episodes.journals.delete(old)
        for name in old:
            self.by_session.pop(name, None)
