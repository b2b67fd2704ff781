"""The messages of every turn, for an episode whose last conversation does not hold them all."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from agentrl.chat.history import Node, snapshot
from agentrl.messages import Exchange, Message, is_result


def transcript_of(replies: Sequence[Node], final: list[Message]) -> list[Exchange]:
    """One exchange for each reply. Empty if the replies are simply the last assistant messages of `final`."""
    if not replies or _holds_all(final, replies):
        return []
    exchanges: list[Exchange] = []
    turn_by_node: dict[Node, int] = {}
    turn_by_gist: dict[Any, int] = {}  # A rewritten history holds copies of replies, which only their gist tells.
    seen: set[Node] = set()
    said: set[Any] = set()
    for turn, reply in enumerate(replies):
        prompt = reply.path()[:-1]
        start = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at].gist in turn_by_gist), 0)
        last = prompt[start - 1] if start else None
        after = turn_by_node.get(last, turn_by_gist[last.gist]) if last else None
        # What follows the last reply is news even if it was said before, as a second "continue" is.
        news = [node for node in prompt[start:] if node not in seen] if last else []
        changed = [node for node in prompt[: start or None] if node.gist not in said]
        results = list(takewhile(is_result, (node.message for node in news)))
        if after is not None and not is_result(exchanges[after]["messages"][-1]):
            exchanges[after]["messages"] += results
            news = news[len(results) :]
        messages = [node.message for node in (*changed, *news, reply)]
        rewritten = turn > 0 and last not in turn_by_node
        repeated = len(prompt) + 1 - len(messages)
        exchanges.append(Exchange(after=after, rewritten=rewritten, repeated=repeated, messages=messages))
        turn_by_node[reply] = turn_by_gist[reply.gist] = turn
        seen.update(prompt)
        said.update(node.gist for node in (*prompt, reply))
    _add_ending(exchanges, replies, final)
    return snapshot(exchanges)


def _holds_all(final: list[Message], replies: Sequence[Node]) -> bool:
    path = replies[-1].path()
    in_path = [node for node in path if node.message["role"] == "assistant"]
    is_continued = final[: len(path)] == [node.message for node in path]
    no_later_reply = all(message["role"] != "assistant" for message in final[len(path) :])
    return in_path[-len(replies) :] == list(replies) and is_continued and no_later_reply


def _add_ending(exchanges: list[Exchange], replies: Sequence[Node], final: list[Message]) -> None:
    """Add what followed the last reply of `final`, which no prompt held."""
    ending = list(takewhile(lambda message: message["role"] != "assistant", reversed(final)))[::-1]
    before = final[: len(final) - len(ending)][-1:]
    turn = next((turn for turn in reversed(range(len(replies))) if [replies[turn].message] == before), -1)
    if not is_result(exchanges[turn]["messages"][-1]):
        exchanges[turn]["messages"] += ending
