"""Every template that trl ships, against its own rendering. The reference here uses none of agentrl's probing."""

import json
import re
from os.path import commonprefix

import pytest

from agentrl.chat import plain_messages
from agentrl.sampling import Sampling
from tests.chat.kit import (
    SWEEP,
    TEMPLATES,
    WEATHER,
    assert_exact,
    call,
    called,
    chat_format,
    prompt,
    results,
    runs,
    scripted,
    user,
)

END = re.compile(
    r"<\|(?:im_end|eot_id|eot|END_OF_TURN_TOKEN|call|return|content_model_end_sampling)\|>|<\|tool_response>|<turn\|>"
    r"|<end_of_(?:turn|utterance)>|<\uff5cend▁of▁sentence\uff5c>|</assistant>|</s>|<\|end\|>(?!<\|start\|>)"
)
LONG = Sampling(max_new_tokens=2000)
PARIS = {"city": "Paris é", "days": 3, "metric": True, "tags": ["rain", "wind"]}
ROME = {"city": "1984"}


class Reference:
    """The template, called directly."""

    def __init__(self, name):
        self.tokenizer = chat_format(name).tokenizer
        self.parts = self.json_arguments = False
        self.parts = "Hello" not in self.attempt([user("Hello")])
        reply = assistant(calls=[PARIS])
        exchange = [user("Hello"), reply, *results(reply, "Sunny")]
        self.json_arguments = "Paris" not in self.attempt(exchange)
        self.has_tools = all(text in self.attempt(exchange) for text in ("Paris", "Sunny"))
        self.parallel = "1984" in self.attempt([user("Hello"), assistant(calls=[PARIS, ROME])], False)
        self.tools = [WEATHER] if self.has_tools else None
        # A template that shows no schemas is given them in its system prompt.
        unlisted = self.has_tools and "Forecast" not in self.attempt([user("Hello")])
        self.listing = [{"role": "system", "content": f"Tools:\n{json.dumps(WEATHER['function'])}"}] * unlisted

    def attempt(self, messages, for_reply=True):
        messages = json.loads(json.dumps([*getattr(self, "listing", ()), *messages]))
        for message in messages:
            if self.parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            for function in (each["function"] for each in message.get("tool_calls", ())):
                value = function["arguments"]
                value = json.loads(value) if isinstance(value, str) else value
                function["arguments"] = json.dumps(value, ensure_ascii=False) if self.json_arguments else value
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=getattr(self, "tools", [WEATHER]), add_generation_prompt=for_reply, tokenize=False
            )
        except Exception:
            return ""

    def spell(self, history, reply):
        """What the model would write for `reply`, and its stop token."""
        before = self.attempt(history)
        if before.rstrip().endswith(("</think>", "<channel|>")):  # The prompt has closed the thought.
            reply = {key: value for key, value in reply.items() if key != "reasoning_content"}
        whole = self.attempt([*history, reply], False)
        shared = commonprefix([before, whole])  # noqa: RUF071
        if len(before) - len(shared) > 40:  # This reply makes the template rewrite earlier ones.
            return self.spell(history[:1], reply)
        text = whole[len(shared if shared == before else re.sub(r"<[^<>]*$", "", shared)) :]
        if before.rstrip().endswith("<think>") and "</think>" not in text:
            text = reply.get("reasoning_content", "") + "</think>" + text
        if end := END.search(text):
            return text[: end.start()], end[0]
        if "<|observation|>" in self.tokenizer.chat_template:
            return text, "<|observation|>" if "tool_calls" in reply else "<|user|>"
        return text, "<|tool_response>"


def assistant(content="", calls=(), reasoning=None):
    message = {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
    return message | ({"tool_calls": [call(a, f"call0000{i}") for i, a in enumerate(calls)]} if calls else {})


def episode(reference, thinking):
    """Long enough that only recent messages are rendered."""
    several = [PARIS, ROME] if reference.parallel else [ROME]
    plan = [[PARIS], several, [], [], [ROME], [PARIS], [], []] if reference.has_tools else [[]] * 6
    return [
        assistant("" if calls else f"Answer {i}.", calls, f"Thought {i}." if thinking else None)
        for i, calls in enumerate(plan)
    ]


async def play(name, reference, replies, padding=""):
    """Returns the session, and the template's own rendering of each prompt."""
    session, messages, rendered = scripted(name), [user("Question?")], []
    for i, expected in enumerate(replies):
        text, stop = reference.spell(messages, expected)
        session.engine.replies.append(reference.tokenizer.encode(text + padding + stop))
        rendered.append(reference.attempt(messages))
        reply = await session.complete(messages, reference.tools, sampling=LONG, on_delta=(deltas := Deltas()))
        message = reply.message
        assert session.chat_format.tokenizer.convert_tokens_to_ids(stop) in session.engine.requests[-1].stop_ids
        assert (message["content"], reply.malformed) == (expected["content"], [])
        assert called(message) == [("weather", c["function"]["arguments"]) for c in expected.get("tool_calls", ())]
        assert message.get("reasoning_content") == (expected["reasoning_content"] if "Thought" in text else None)
        assert deltas == {"content": message["content"], "reasoning": message.get("reasoning_content", "")}
        outputs = [f"Result {i}.{j}" for j in range(len(called(message)))]
        messages += [message, *(results(message, *outputs) if outputs else [user(f"Question {i}?")])]
    assert_exact(session)
    return session, rendered


class Deltas(dict):
    def __init__(self):
        super().__init__(content="", reasoning="")

    def __call__(self, kind, text):
        self[kind] += text


def comparable(text):
    """Without the two things that a model spells its own way: an empty thought, and which stop token it uses."""
    text = re.sub(r"<think>\s*</think>\s*(?=\S)", "", text)
    return re.sub(r"<\|(?:return|end|im_end)\|>|</s>", "<END>", text)


@pytest.mark.parametrize("name", SWEEP)
async def test_template(name):
    reference = Reference(name)
    assert reference.has_tools == (chat_format(name).tool_format != "built-in text")
    forked = False
    for thinking in (False, True):
        replies = episode(reference, thinking)
        session, rendered = await play(name, reference, replies)
        for turn, expected in enumerate(rendered):
            assert comparable(prompt(session, turn)) == comparable(expected)

        turns = session.trajectory().turns
        for turn in range(1, len(turns)):
            if turns[turn].segment != turns[turn - 1].segment:
                forked = True
                thought = f"Thought {turn - 1}."
                had_thought = thought in reference.tokenizer.decode(session.engine.replies[turn - 1])
                assert (had_thought and thought not in rendered[turn]) or not rendered[turn].startswith(
                    rendered[turn - 1]
                ), "forked without a rewrite"

        # A reply that the template would spell otherwise changes nothing but the sampled text.
        padded, _ = await play(name, reference, replies, padding="  ")
        given = [[runs(segment, 0) for segment in each.trajectory().segments] for each in (session, padded)]
        assert given[0] == given[1]
    assert forked <= bool(chat_format(name).forks())


@pytest.mark.parametrize("name", SWEEP)
def test_a_supplied_reply_is_spelled_as_the_model_would(name):
    reference, chat = Reference(name), chat_format(name)
    for thinking in (False, True):
        history = [user("Question?")]
        # DeepSeek V3 leaves the opening tag out of every call but its first.
        for reply in episode(reference, thinking)[: 1 if name == "deepseekv3" else 5]:
            *past, plain = plain_messages([*history, reply])
            ids = chat.encode_reply(past, plain, reference.tools or [])
            assert chat.tokenizer.decode(ids) == "".join(reference.spell(history, reply))
            outputs = ["Result"] * len(reply.get("tool_calls", ()))
            history += [reply, *(results(reply, *outputs) if outputs else [user("And?")])]


def test_supplied_reasoning_survives_a_template_that_cuts_it_out():
    chat = chat_format("deepseek_r1_distill")
    ids = chat.encode_reply([user("Hi")], assistant("<think>Hmm</think>Yes"), [])
    assert chat.tokenizer.decode(ids[:-1]) == "Hmm</think>Yes"


def test_the_sweep_is_whole():
    assert len(TEMPLATES) == 118
