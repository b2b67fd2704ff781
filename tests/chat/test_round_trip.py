"""Random calls and thoughts, written by each of trl's templates, are read back; cut or damaged ones never pass."""

import json
import random
import re

import pytest

from agentrl.chat.parsing import ReplyReader
from agentrl.chat.reply import ReplyBuilder
from tests.chat.kit import SWEEP, call, chat_format, user
from tests.chat.test_sweep import Reference

WORDS = ["Paris", "é", "😀", "2024", "true", "null", "1,000", "[1]", '{"a": 1}', "a < b", "<b>", "</b>", "&amp;", "x=1"]
WORDS += ['"hi"', "it's", "C:\\new", "\n", "\n\n  ", "\t", ", ", "}", ")", "]", "```", "%s"]
KINDS = {"text": "string", "note": "string", "title": "string", "n": "integer", "x": "number", "on": "boolean"}
PROPERTIES = {key: {"type": kind, "description": "Any."} for key, kind in KINDS.items()} | {
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Any."},
    "deep": {
        "type": "object",
        "properties": {"ids": {"type": "array", "items": {"type": "integer"}}, "k": {"type": "string"}},
        "description": "Any.",
    },
}
NAMES = ["weather", "files.read", "mcp__git__show-log"]
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": n, "description": "Any.", "parameters": PARAMETERS}} for n in NAMES]
MARKUP = re.compile(r"<[^<>\n]+>|\[[A-Z_]{4,}\]|[\"'{}\[\]()]")


def text(rng):
    return " ".join(rng.choices(WORDS, k=rng.randrange(5))).strip()


def random_calls(rng, most):
    calls = []
    for _ in range(rng.randint(1, most)):
        values = {
            "text": text(rng),
            "note": text(rng),
            "n": rng.randrange(-99, 10**12),
            "x": rng.choice([0.5, -1e-7, 3.0]),
            "on": rng.random() < 0.5,
            "tags": [text(rng) for _ in range(rng.randrange(3))],
            "deep": {"ids": [1, 2][: rng.randrange(3)], "k": text(rng)},
        }
        calls.append((rng.choice(NAMES), dict(rng.sample(list(values.items()), rng.randrange(5)))))
    return calls


def reply_with(calls, content="", thought=""):
    tool_calls = [call(arguments, f"call0000{at}", name) for at, (name, arguments) in enumerate(calls)]
    reply = {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if calls else {})
    return reply | ({"reasoning_content": thought} if thought else {})


def calls_of(parsed):
    return [(each["name"], json.loads(each["arguments"])) for each in parsed.calls]


def assert_streams_alike(parser, sampled, rng):
    """In pieces of any size, a reply gives the same message, and events that add up to it."""
    texts, events = {"content": "", "reasoning": ""}, []

    def on_delta(kind, piece):
        texts[kind] += piece

    reader = ReplyReader(parser, TOOLS, ReplyBuilder(strip=True, on_delta=on_delta, on_call=events.append))
    size = rng.choice([1, 3, 7])
    for at in range(0, len(sampled), size):
        reader.feed(sampled[at : at + size])
    parsed = reader.finish("", was_cut=False)
    assert parsed == parser.parse(sampled, TOOLS), sampled
    assert texts == {"content": parsed.content, "reasoning": parsed.reasoning}
    done = []
    for last in (event for event in events if event.state != "open"):
        arguments = "".join(event.arguments for event in events if event.index == last.index)
        if last.state == "done":
            done.append({"id": last.id, "name": last.name, "arguments": arguments})
        else:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    assert done == parsed.calls


def assert_round_trips(chat, spell, rng, rounds):
    """`spell` gives what a model would write for a reply, after the part that the prompt has."""
    parser = chat.parser(with_calls=True)
    opening = parser.opened_by(chat.encode([user("Hi")], TOOLS).ending)
    for _ in range(rounds):
        calls = random_calls(rng, 3 if chat.template.capabilities.parallel_calls else 1) if rng.random() < 0.8 else []
        content = f"Said {text(rng)} so." if not calls or rng.random() < 0.3 else ""
        thought = f"Mulled {text(rng)} so." if rng.random() < 0.5 and not (calls and content) else ""
        sampled = opening + spell(reply_with(calls, content, thought))
        parsed = parser.parse(sampled, TOOLS)
        assert (calls_of(parsed), parsed.malformed) == (calls, []), sampled
        said = [words for words in (thought, content) if words[:4] in sampled and words]
        assert [words for words in (parsed.reasoning, parsed.content) if words] == said, sampled
        assert not parsed.content.startswith("Mulled")
        assert_streams_alike(parser, sampled, rng)


def assert_damage_shows(chat, spell, rng, rounds):
    """Whatever is read from a damaged reply is a call that it had."""
    parser = chat.parser(with_calls=True)
    opening = parser.opened_by(chat.encode([user("Hi")], TOOLS).ending)
    for _ in range(rounds):
        calls = random_calls(rng, 2 if chat.template.capabilities.parallel_calls else 1)
        whole = spell(reply_with(calls))
        for damaged in [whole[:end] for end in range(len(whole))]:
            found = calls_of(parser.parse(opening + damaged, TOOLS, was_cut=True))
            assert found == calls[: len(found)], damaged
        assert_streams_alike(parser, opening + whole[: rng.randrange(len(whole))], rng)

        # Without a mark of the format. Values are plain here, since one that loses a bracket is only another value.
        calls = [(name, {"note": "so so", "on": True, "text": "Paris", "title": "Rome"}) for name, _ in calls]
        whole = spell(reply_with(calls))
        for mark in MARKUP.finditer(whole):
            damaged = opening + whole[: mark.start()] + whole[mark.end() :]
            assert all(each in calls for each in calls_of(parser.parse(damaged, TOOLS))), damaged
        assert_streams_alike(parser, damaged, rng)


@pytest.mark.parametrize("name", SWEEP)
def test_random_replies_are_read_back_and_damaged_ones_are_not(name):
    chat, reference, rng = chat_format(name), Reference(name), random.Random(name)
    reference.tools = TOOLS if reference.has_tools else None

    def spell(reply):
        if not reference.has_tools:
            calls = [each["function"] for each in reply.pop("tool_calls", ())]
            lines = [f"CALL {each['name']} {json.dumps(each['arguments'])}" for each in calls]
            reply["content"] = "\n".join([reply["content"], *lines]).strip()
        return reference.spell([user("Hi")], reply)[0]

    assert_round_trips(chat, spell, rng, rounds=20)
    assert_damage_shows(chat, spell, rng, rounds=1)
