"""Every conversation of one session, as a tree of messages in which the model's own replies are recognised."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agentrl.chat.normalise import arguments_of, image_urls, plain_message
from agentrl.messages import Message, text_of


@dataclass(kw_only=True, eq=False)
class Node:
    message: Message
    """The plain message. For one of the model's replies, as it was sampled, whatever the caller made of it."""
    seen: Any
    """A copy of the caller's last spelling, so that an unchanged message costs one comparison."""
    gist: tuple[Any, ...] = ()
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)
    handed_out: Message | None = None
    """For a reply, the very dict that the caller got."""
    used: bool = False
    """Whether a later conversation holds this message."""

    def path(self) -> list[Node]:
        """The conversation that ends here."""
        path = []
        node = self
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]


class History:
    def __init__(self) -> None:
        self.root = Node(message={}, seen=None)
        self._replies: defaultdict[tuple[Any, ...], list[Node]] = defaultdict(list)

    def known_prefix(self, messages: Sequence[Any]) -> list[Node]:
        """The nodes of the leading messages that are spelled as before, up to the last reply among them.

        What comes after a reply is always read afresh: the same path or PIL object may now hold another image.
        """
        path = []
        node = self.root
        replied = 0
        for message in messages:
            same = [child for child in node.children if child.seen == message]
            if not same:
                break
            node = same[0] if len(same) == 1 else _likeliest(same, message, same[0].message)
            path.append(node)
            if node.handed_out is not None:
                node.used = True
                replied = len(path)
        return path[:replied]

    def follow(self, path: list[Node], messages: Sequence[Any], plain: Sequence[Message]) -> list[Node]:
        """Extend `path` along the rest of `messages`, whose plain forms are `plain`, adding nodes where needed."""
        path = list(path)
        head = next((at for at in reversed(range(len(path))) if path[at].message["role"] != "tool"), 0)
        their_calls = plain_message(messages[head]).get("tool_calls", []) if path else []
        for given, message in zip(messages[len(path) :], plain, strict=True):
            if message["role"] != "tool":
                head = len(path)
                their_calls = message.get("tool_calls", [])
            elif their_calls:
                message = _answering(message, their_calls, path[head].message["tool_calls"], len(path) - head - 1)
            parent = path[-1] if path else self.root
            gist = _gist(message)
            same = [child for child in parent.children if child.gist == gist and _may_stand_for(child, message)]
            if same:
                node = _likeliest(same, given, message)
                node.seen = snapshot(given)
            else:
                node = Node(message=message, seen=snapshot(given), gist=gist, parent=parent)
                parent.children.append(node)
                if moved := self._replies.get(gist):  # The caller rewrote what came before this reply.
                    _likeliest(moved, given, message).used = True
            node.used = True
            path.append(node)
        return path

    def add_reply(self, parent: Node, message: Message) -> Node:
        node = Node(message=message, seen=snapshot(message), gist=_gist(message), parent=parent)
        node.handed_out = snapshot(message)
        parent.children.append(node)
        self._replies[node.gist].append(node)
        return node


def snapshot(value: Any) -> Any:
    """Copy dicts and lists, and share the rest: strings then compare by identity, and images are not copied."""
    if hasattr(value, "model_copy"):
        return value.model_copy(deep=True)
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    return [snapshot(item) for item in value] if isinstance(value, list) else value


def _gist(message: Message) -> tuple[Any, ...]:
    """What is left of a message when a client has re-serialised it, renamed its calls and dropped its reasoning."""
    if message["role"] != "assistant":
        content = message["content"]
        parts = content if isinstance(content, str) else tuple(p.get("text") or p["image_url"]["url"] for p in content)
        return message["role"], parts, message.get("tool_call_id"), message.get("name")
    calls = [(call["function"]["name"], _canonical(call)) for call in message.get("tool_calls", ())]
    return "assistant", text_of(message).strip(), *calls, *image_urls([message])


def _canonical(call: dict[str, Any]) -> str:
    try:  # JavaScript writes 2.0 as 2.
        return json.dumps(json.loads(json.dumps(arguments_of(call)), parse_float=_number), sort_keys=True)
    except RecursionError:
        return call["function"]["arguments"]


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _may_stand_for(node: Node, message: Message) -> bool:
    """Reasoning may be dropped, but other reasoning makes another message."""
    return message.get("reasoning_content", "").strip() in ("", node.message.get("reasoning_content", "").strip())


def _likeliest(nodes: list[Node], given: Any, message: Message) -> Node:
    """Of replies that say the same, the one that the caller most likely holds; the latest, if nothing tells."""

    def evidence(node: Node) -> tuple[bool, ...]:
        same_ids = node.message.get("tool_calls") and _ids(node.message) == _ids(message)
        return node.handed_out is given, bool(same_ids), node.handed_out is not None, node.used

    return max(reversed(nodes), key=evidence) if message["role"] == "assistant" else nodes[-1]


def _ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def _answering(result: Message, theirs: list[dict[str, Any]], ours: list[dict[str, Any]], position: int) -> Message:
    """A tool message that names its call as the model did. Without a telling id, results come in call order."""
    matches = [at for at, call in enumerate(theirs) if call["id"] == result.get("tool_call_id")]
    at = matches[0] if len(matches) == 1 else position
    if at >= len(ours):
        return result
    return {**result, "tool_call_id": ours[at]["id"], "name": ours[at]["function"]["name"]}
