"""A set of episodes that can be searched while it is read. Long work takes turns with requests on one event loop."""

import asyncio
import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from agentrl.messages import Message
from agentrl.store.catalog import Catalog, Entry
from agentrl.store.episode import prompt_of
from agentrl.viewer.held_out import HeldOut
from agentrl.viewer.query import Query, newest_first

TURN_SECONDS = 0.004
PATIENCE_SECONDS = 0.05
"""How long the first page waits for the whole index before it settles for a preview."""
EXCERPT, LEAD_IN = 200, 24


class Listing:
    def __init__(self, source: Catalog | HeldOut) -> None:
        self.source = source
        self._reading: asyncio.Task[None] | None = None
        self._indexed: dict[str, Entry] | None = None
        self._ordered: list[Entry] = []
        self._searched: tuple[str, dict[Entry, bool]] = "", {}

    def refresh(self) -> asyncio.Task[None]:
        """All requests share one reading, which goes on when they hang up."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            # Its error goes to whoever waits, and the next reading meets it again.
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _read(self) -> None:
        await _in_turns(self.source.update())
        if self._indexed is not self.source.entries:
            self._indexed, self._ordered = self.source.entries, newest_first(self.source.entries.values())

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
            await _in_turns(self._search([entry for entry in entries if entry not in known], needle, known))
            entries, self._searched = [entry for entry in entries if known[entry]], (needle, known)
        return query.sorted(entries)

    def _search(self, entries: list[Entry], needle: str, found: dict[Entry, bool]) -> Iterator[None]:
        # Most are ruled out before their JSON is parsed. completions.jsonl escapes all that is not ASCII.
        spelled = json.dumps(needle, ensure_ascii=False)[1:-1] if isinstance(self.source, Catalog) else ""
        for entry in entries:
            text = entry.text()
            found[entry] = spelled in text.lower() and any(
                needle in said.lower() for said in _all_text(self._outline(text))
            )
            yield

    def excerpts(self, entry: Entry, searched: str) -> tuple[str, str, str, str]:
        """What the episode was asked. Then how it ended, or the searched text with what comes before and after it."""
        outline = self._outline(entry.text())
        messages = [message | {"content": " ".join(_said(message))} for message in outline["messages"]]
        turns = entry.tags.get("turns")
        replies = [message["content"] for message in messages if message["role"] == "assistant" and turns != 0]
        prompt = prompt_of(messages, turns or 0)[:EXCERPT]
        for text in reversed(list(_all_text(outline))) if searched else ():
            if found := re.search(re.escape(searched), text, re.IGNORECASE):
                before, after = text[: found.start()], text[found.end() :]
                return prompt, "…" * (len(before) > LEAD_IN) + before[-LEAD_IN:], found[0], after[:EXCERPT]
        error = outline.get("error")
        return prompt, (error if error and isinstance(error, str) else "".join(replies[-1:]))[:EXCERPT], "", ""

    def _outline(self, text: str) -> dict[str, Any]:
        try:
            return self.source.outline(text)
        except (ValueError, KeyError):  # only opening an episode checks its checksum
            return {"messages": [], "error": "this episode's record is damaged"}


def _said(message: Message) -> list[str]:
    content = message.get("content")
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    for call in message.get("tool_calls") or ():
        texts += [call["function"]["name"], call["function"]["arguments"]]
    return [text for text in texts if text and isinstance(text, str)]


def _all_text(outline: dict[str, Any]) -> Iterator[str]:
    for message in outline["messages"]:
        yield from _said(message)
        if isinstance(reasoning := message.get("reasoning_content"), str):
            yield reasoning
    if isinstance(error := outline.get("error"), str):
        yield error


async def _in_turns(work: Iterable[None]) -> None:
    due = time.monotonic() + TURN_SECONDS
    for _ in work:
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + TURN_SECONDS
