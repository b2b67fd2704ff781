"""Templates that no model ships, with and without tokens for their markup."""

import json

import pytest

from agentrl.chat import ChatFormat, plain_messages
from tests.chat.kit import (
    TEMPLATES,
    WEATHER,
    assert_exact,
    call,
    called,
    prompt,
    results,
    scripted,
    tokenizer_for,
    user,
)

CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[CALL]{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}[/CALL]{% endfor %}"
)


def template(opener="<|t|>{{ m.role }}:", closer="<|eot|>", messages="messages", last="<|t|>assistant:", end=""):
    turn = opener + "{{ m.content }}" + CALLS + closer + "{{ '\\n' }}"
    ending = "{% if add_generation_prompt %}" + last + "{% else %}" + end + "{% endif %}"
    return "{{ tools | tojson }}{% for m in " + messages + " %}" + turn + "{% endfor %}" + ending


# Each has its source, what the model ends a reply with, and how many segments 12 turns take.
UNUSUAL = {
    "ordinary": (template(), "<|eot|>", 1),
    "no closer": (template("### {{ m.role }}:", "", last="### assistant:"), "", 1),
    "XML": (template("<turn by='{{ m.role }}'>", "</turn>", last="<turn by='assistant'>"), "</turn>", 1),
    "two closers": (template(closer="<|eom|><|eot|>"), "<|eom|><|eot|>", 1),
    "end of text": (template(end="{{ eos_token }}"), "<|eot|>", 1),
    "counts messages": ("{{ messages | length }}" + template(), "<|eot|>", 12),
    "last twenty": (template(messages="messages[-20:]"), "<|eot|>", 3),
}


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", UNUSUAL)
async def test_the_context_is_the_templates_own(name, has_tokens):
    source, closer, segments = UNUSUAL[name]
    tokenizer = tokenizer_for(source if has_tokens else "")
    tokenizer.chat_template = source
    session, messages, shown = scripted(ChatFormat(tokenizer)), [user("Hi")], [user("Hi")]
    eos = "" if has_tokens and closer.endswith("<|eot|>") else "</s>"
    for i in range(12):
        calls = [] if i % 2 else [{"name": "weather", "arguments": {"city": f"City {i}"}}]
        text = f"[CALL]{json.dumps(calls[0])}[/CALL]" if calls else f"Answer {i}"
        session.engine.replies.append(tokenizer.encode(text + "\t" + closer + eos))
        deltas = []
        reply = await session.complete(messages, [WEATHER], on_delta=lambda _, piece, to=deltas: to.append(piece))
        message = reply.message
        expected = tokenizer.apply_chat_template(shown, tools=[WEATHER], add_generation_prompt=True, tokenize=False)
        assert prompt(session).replace("\t", "").replace("</s>", "") == expected
        assert message["content"] == "".join(deltas) == ("" if calls else text)
        assert called(message) == [tuple(each.values()) for each in calls]
        following = results(message, "Sun") if calls else [user("And?")]
        messages += [message, *following]
        shown += [message | {"tool_calls": [call(each["arguments"]) for each in calls]}, *following]
    assert len(session.trajectory().segments) == segments
    assert_exact(session)


async def test_a_closer_that_is_only_text_follows_the_models_own_end_token():
    session = scripted(ChatFormat(tokenizer_for(""), chat_template=template()), "Yes</s>", "No</s>")
    await session.chat([user("Hi"), await session.chat([user("Hi")]), user("And?")])
    assert prompt(session).endswith("assistant:Yes</s><|eot|>\n<|t|>user:And?<|eot|>\n<|t|>assistant:")


async def test_reasoning_under_another_tag_that_the_prompt_opens():
    chat = ChatFormat(tokenizer_for(TEMPLATES["qwen3_6"].replace("think>", "reflect>")))
    message = await scripted(chat, "Hmm\n</reflect>\n\nYes<|im_end|>").chat([user("Hi")])
    assert (message["reasoning_content"], message["content"]) == ("Hmm", "Yes")


@pytest.mark.parametrize(
    ("name", "old", "new", "text"),
    [
        ("llama3_1", '"parameters"', '"arguments"', '{"name": "weather", "arguments": {"city": "Rome"}}'),
        ("qwen2_5", '"arguments"', '"input"', '<tool_call>{"name": "weather", "input": {"city": "Rome"}}</tool_call>'),
    ],
)
async def test_arguments_under_another_key(name, old, new, text):
    session = scripted(ChatFormat(tokenizer_for(TEMPLATES[name].replace(old, new))), text + "</s>")
    assert called(await session.chat([user("Hi")], [WEATHER])) == [("weather", {"city": "Rome"})]


@pytest.mark.parametrize(
    "reminder",
    [
        "",
        "{{ tools | tojson }}",
        "{{ tools | length }} tools",
        "{% if 'finish' in tools | map(attribute='function.name') %}Remember to finish.{% endif %}",
    ],
    ids=["none", "all tools", "their number", "one that is not called"],
)
async def test_late_prompts_are_right_whatever_a_result_says_of_the_tools(reminder):
    source = template(opener="<|t|>{{ m.role }}:{% if m.role == 'tool' %}" + reminder + "{% endif %}")
    tools = [{**WEATHER, "function": WEATHER["function"] | {"name": name}} for name in ("other", "weather", "finish")]
    written = '[CALL]{"name": "weather", "arguments": {"city": "Rome"}}[/CALL]<|eot|>'
    session = scripted(chat := ChatFormat(tokenizer_for(source)), *[written] * 8)
    messages = [user("Hi")]
    for _ in range(8):
        reply = await session.chat(messages, tools)
        assert session.engine.requests[-1].prompt == chat.encode(plain_messages(messages), tools).ids
        messages += [reply, *results(reply, "Sun")]
    assert len(session.trajectory().segments) == 1
