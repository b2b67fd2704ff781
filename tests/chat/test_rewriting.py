"""A forking prompt is made from the one before it, and has just the tokens that encoding it whole would give."""

import random

import pytest

from agentrl import Session
from agentrl.chat import ChatFormat, plain_messages
from agentrl.chat.normalise import tool_schemas
from agentrl.errors import ConfigError, TaskError
from agentrl.testing import ScriptedEngine
from tests.chat.kit import TEMPLATES, WEATHER, call, chat_format, results, tokenizer_for, user

TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
OPENING = "{%- if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"


async def whole_encodings(chat, turns, tools=None, seed=0):
    """Play a conversation, check each prompt that forks, and count those that were encoded whole."""
    rng, encode, wholes = random.Random(seed), chat.encode, []
    chat.encode = lambda *given: wholes.append(1) or encode(*given)
    session, messages = Session(ScriptedEngine(lambda _: ids), chat), [user("Go.")]
    try:
        for turn in range(turns):
            reply = {"role": "assistant", "content": f"It is {turn}.", "reasoning_content": f"Hm {turn}."}
            if tools and rng.random() < 0.4:
                reply |= {"content": "", "tool_calls": [call({"city": f"C{turn}"})]}
            ids = chat.encode_reply([user("Go.")], *plain_messages([reply]), tools or [])
            answer = await session.complete(messages, tools)
            if answer.record.parent is None:
                assert session.engine.requests[-1].prompt == encode(plain_messages(messages), tool_schemas(tools)).ids
            messages.append(answer.message)
            calls = answer.message.get("tool_calls")
            messages += results(answer.message, "Sun.") if calls else [user(f"And <|im_end|> {turn}?")]
    finally:
        del chat.encode
    return len(wholes)


@pytest.mark.parametrize("tools", [None, [WEATHER]])
async def test_a_long_forking_episode_is_encoded_whole_only_at_its_start(tools):
    assert await whole_encodings(chat_format("qwen3"), 24, tools) <= 6


@pytest.mark.parametrize(
    "loop",
    [
        "{%- for m in messages %}" + TURN % "{{ loop.index }}. {{ m.content }}",
        "{%- for m in messages[-20:] %}" + TURN % "{{ m.content }}",
        "{%- for m in messages %}" + TURN % "{{ m.reasoning_content if loop.revindex < 7 }}{{ m.content }}",
    ],
)
async def test_a_template_that_looks_at_the_whole_history_still_gets_its_own_tokens(loop):
    await whole_encodings(ChatFormat(tokenizer_for(loop + "{%- endfor %}" + OPENING)), 14)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
async def test_every_template_forks_to_its_own_tokens(name):
    try:
        await whole_encodings(chat_format(name), 12, [WEATHER], seed=1)
    except (ConfigError, TaskError) as error:
        pytest.skip(f"it cannot play this conversation: {error}")
