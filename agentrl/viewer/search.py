"""The text of a listed episode: what a search looks through, and what the table quotes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

import pydantic_core

from agentrl.messages import Message, abridged
from agentrl.render.turns import arguments_by_name
from agentrl.store.episode_row import prompt_of

EXCERPT = 200
LEAD_IN = 24


class Phrase:
    """What was typed. Case does not matter, and any run of spaces and line breaks matches any other."""

    def __init__(self, text: str) -> None:
        # At either end one space is as good as many, and cannot make the search quadratic.
        source = r"\s+".join(map(re.escape, text.lower().split()))
        source = (r"\s" if text[0].isspace() else "") + source + (r"\s" if text[-1].isspace() else "")
        self.pattern = re.compile(f"({source})", re.IGNORECASE)
        self._in_lower_case = re.compile(source)  # several times faster
        self._plain_words = [word.encode() for word in re.findall("[a-z0-9]+", text.lower())]

    def may_be_in(self, record: bytes) -> bool:
        """Rules out most episodes before their JSON is parsed. No way of escaping changes these words."""
        return all(map(record.lower().__contains__, self._plain_words))

    def is_in(self, text: str) -> bool:
        return self._in_lower_case.search(text.lower()) is not None


class Excerpt(NamedTuple):
    prompt: str
    before: str
    """How the episode ended, or what comes before the searched text."""
    found: str = ""
    after: str = ""


@dataclass(slots=True)
class EpisodeText:
    """An entry's JSON. In the store's, data URLs are references, and so are no text."""

    fields: dict[str, Any]
    task: dict[str, Any]
    error: str

    @classmethod
    def of(cls, record: bytes, error: Any) -> Self:
        """`error` is from the tags, which also have that of a reward."""
        try:
            whole = _parsed(record)
            fields = whole.get("trajectory", whole)  # a held-out row is flat
            if "messages" in fields:
                return cls(fields, whole.get("task", {}), str(error or ""))
        except ValueError:
            pass
        return cls({"messages": []}, {}, "this episode's record is damaged")  # only opening it checks its checksum

    def texts(self) -> Iterator[str]:
        """All that the episode's page shows as messages, and its error."""
        turns = [exchange["messages"] for exchange in self.fields.get("transcript") or ()]
        conversations = [*(turns or [self._messages()]), *self.fields.get("untrained", {}).values()]
        for message in chain.from_iterable(conversations):
            yield from _said(message)
            if isinstance(reasoning := message.get("reasoning_content"), str):
                yield reasoning
            for call in message.get("tool_calls") or ():
                yield from arguments_by_name(call["function"]["arguments"]).values()
        yield self.error

    def excerpt(self, turns: int, phrase: Phrase | None) -> Excerpt:
        transcript = self.fields.get("transcript")
        opening = prompt_of(_flat(transcript[0]["messages"]), 1) if transcript else ""
        messages = _flat(self._messages())
        prompt = (opening or prompt_of(messages, turns))[:EXCERPT]
        for text in reversed(list(self.texts())) if phrase else ():
            if phrase and (found := phrase.pattern.search(text)):
                before = text[: found.start()]
                lead_in = f"…{before[-LEAD_IN:]}" if len(before) > LEAD_IN else before
                return Excerpt(prompt, lead_in, found[0], text[found.end() :][:EXCERPT])
        replies = [message["content"] for message in messages if message["role"] == "assistant" and turns]
        return Excerpt(prompt, (self.error or "".join(replies[-1:]))[:EXCERPT])

    def task_label(self, turns: int) -> str:
        """From the task itself where it can be: an agent may open many tasks with the same words."""
        if isinstance(prompt := self.task.get("prompt"), str):
            return prompt[:EXCERPT]
        if not self.task or prompt or "messages" in self.task:
            return self.excerpt(turns, None).prompt
        return "; ".join(f"{name}: {abridged(value)}" for name, value in self.task.items())[:EXCERPT]

    def _messages(self) -> list[Message]:
        """For an episode that failed before it had any, its task's prompt."""
        prompt = self.task.get("messages") or self.task.get("prompt") or ""
        return self.fields["messages"] or [{"role": "user", "content": str(prompt)}]


def _parsed(record: bytes) -> Any:
    try:
        return pydantic_core.from_json(record)
    except ValueError:  # it is faster than the standard library, but refuses a lone surrogate
        return json.loads(record)


def _flat(messages: list[Message]) -> list[Message]:
    return [message | {"content": " ".join(_said(message))} for message in messages]


def _said(message: Message) -> list[str]:
    content = message.get("content")
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    for call in message.get("tool_calls") or ():
        texts += [call["function"]["name"], call["function"]["arguments"]]
    return [text for text in texts if text and isinstance(text, str)]
