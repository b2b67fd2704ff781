"""A set of episodes that can be searched while it is read. Long work runs in slices, between the requests."""

import asyncio
import json
import re
import time
from collections.abc import Iterable, Iterator

from agentrl.messages import Message
from agentrl.store.catalog import Catalog, Entry
from agentrl.store.episode_row import prompt_of
from agentrl.viewer.held_out import HeldOut
from agentrl.viewer.query import Query, newest_first

SLICE_SECONDS = 0.004
PATIENCE_SECONDS = 0.05
"""How long the first page waits for the whole index before it settles for a preview."""
EXCERPT = 200
LEAD_IN = 24


class Listing:
    def __init__(self, source: Catalog | HeldOut) -> None:
        self.source = source
        self._reading: asyncio.Task[None] | None = None
        self._indexed: dict[str, Entry] | None = None
        self._ordered: list[Entry] = []
        self._searched: tuple[str, dict[Entry, bool]] = "", {}

    def refresh(self) -> asyncio.Task[None]:
        """Start to read what is new. All requests share one reading, which goes on when they hang up."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            # Its error goes to whoever waits, and the next reading meets it again.
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _read(self) -> None:
        await _in_slices(self.source.update())
        if self._indexed is not self.source.entries:
            self._indexed = self.source.entries
            self._ordered = newest_first(self._indexed.values())

    async def preview(self) -> list[Entry]:
        """The newest episodes if the first reading is taking long, else none."""
        if self._indexed is None and isinstance(self.source, Catalog):
            done, _ = await asyncio.wait([self.refresh()], timeout=PATIENCE_SECONDS)
            if not done:
                return newest_first(self.source.preview().values())
        return []

    async def select(self, query: Query) -> list[Entry]:
        await asyncio.shield(self.refresh())
        entries = query.filtered(self._ordered)
        if needle := query.text.lower():
            # Paging, sorting and a live run's new episodes then cost no second search.
            known = self._searched[1] if self._searched[0] == needle else {}
            known = {entry: known[entry] for entry in entries if entry in known}
            await _in_slices(self._search([entry for entry in entries if entry not in known], needle, known))
            self._searched = needle, known
            entries = [entry for entry in entries if known[entry]]
        return query.sorted(entries)

    def _search(self, entries: list[Entry], needle: str, found: dict[Entry, bool]) -> Iterator[None]:
        # Most are ruled out before their JSON is parsed. completions.jsonl escapes all that is not ASCII.
        spelled = json.dumps(needle, ensure_ascii=False)[1:-1] if isinstance(self.source, Catalog) else ""
        for entry in entries:
            text = entry.text()
            found[entry] = spelled in text.lower() and any(needle in said.lower() for said in _all_text(*_parsed(text)))
            yield

    def excerpts(self, entry: Entry, searched: str) -> tuple[str, str, str, str]:
        """What the episode was asked. Then how it ended, or the searched text with what comes before and after it."""
        messages, error = _parsed(entry.text())
        flat = [message | {"content": " ".join(_said(message))} for message in messages]
        turns = entry.tags.get("turns")
        prompt = prompt_of(flat, turns or 0)[:EXCERPT]
        for text in reversed(list(_all_text(messages, error))) if searched else ():
            if found := re.search(re.escape(searched), text, re.IGNORECASE):
                before = text[: found.start()]
                lead_in = f"…{before[-LEAD_IN:]}" if len(before) > LEAD_IN else before
                return prompt, lead_in, found[0], text[found.end() :][:EXCERPT]
        replies = [message["content"] for message in flat if message["role"] == "assistant" and turns != 0]
        return prompt, (error or "".join(replies[-1:]))[:EXCERPT], "", ""


def _parsed(text: str) -> tuple[list[Message], str]:
    """The messages and the error in an entry's text. In the store's, data URLs are references."""
    try:
        record = json.loads(text)
        episode = record.get("trajectory", record)  # a held-out row is flat
        error = episode.get("error")
        return episode["messages"], error if isinstance(error, str) else ""
    except (ValueError, KeyError):  # only opening an episode checks its checksum
        return [], "this episode's record is damaged"


def _said(message: Message) -> list[str]:
    content = message.get("content")
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    for call in message.get("tool_calls") or ():
        texts += [call["function"]["name"], call["function"]["arguments"]]
    return [text for text in texts if text and isinstance(text, str)]


def _all_text(messages: list[Message], error: str) -> Iterator[str]:
    for message in messages:
        yield from _said(message)
        if isinstance(reasoning := message.get("reasoning_content"), str):
            yield reasoning
    yield error


async def _in_slices(work: Iterable[None]) -> None:
    due = time.monotonic() + SLICE_SECONDS
    for _ in work:
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + SLICE_SECONDS
