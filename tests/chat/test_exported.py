"""The exported template writes, in plain transformers, the very prompts that training wrote."""

import random

import pytest
from transformers import AutoTokenizer

from agentrl.chat import ChatFormat
from agentrl.chat.capabilities import Capabilities
from agentrl.chat.exported import save_chat_files, standalone_template
from agentrl.chat.jinja_prelude import with_prelude, without_prelude
from agentrl.chat.normalise import plain_messages
from agentrl.errors import TaskError
from tests.chat.kit import TEMPLATES, WEATHER, call, chat_format, tokenizer_for, user

ODD_TOOL = {
    "type": "function",
    "function": {
        "name": "odd",
        "parameters": {
            "properties": {
                "items": {"anyOf": [{"$ref": "#/$defs/é"}, {"type": "null"}], "title": "Items", "default": None},
                'a "b"': {"type": ["string", "null"], "description": "<b>Ünï</b>\n{{ 1 }}", "enum": ["x", None]},
                "anything": True,
            },
            "$defs": {"é": {"type": "object"}},
        },
    },
}
BARE_TOOL = {"type": "function", "function": {"name": "bare", "description": "No parameters."}}
PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def conversation(rng, images=False):
    """As a user of transformers writes one: arguments are dicts."""

    def content():
        text = rng.choice(["Hi", "a\nb", "é {{ x }}", " padded "])
        if images and rng.random() < 0.3:
            return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": PIXEL}}]
        return text

    messages = [{"role": role, "content": "Be brief."} for role in rng.choice([[], ["system"], ["system"] * images])]
    messages += [user(content()) for _ in range(rng.choice([1, 1, 2]))]
    for turn in range(rng.randrange(4)):
        calls = [call({"city": "Zoë\n", "days": n}, f"call{turn}000{n}") for n in range(rng.randrange(3))]
        reply = {"role": "assistant", "content": rng.choice(["", "Well."]) if calls else "Done."}
        messages.append(reply | ({"tool_calls": calls} if calls else {}))
        results = [{"role": "tool", "tool_call_id": c["id"], "name": "weather", "content": content()} for c in calls]
        lone = [{"role": rng.choice(["tool", "developer"]), "content": "?"}] * images
        messages += rng.sample(results, len(results)) or rng.choice([[user(content())], lone])
    return messages


@pytest.mark.parametrize("seed", range(12))
def test_the_prelude_reshapes_as_training_does_whatever_a_template_accepts(seed):
    rng = random.Random(seed)
    flags = {name: rng.random() < 0.5 for name, value in vars(Capabilities()).items() if isinstance(value, bool)}
    can = Capabilities(
        **flags | {"any_call_id": True, "named_ids": False, "lists_tools": False},
        calls=["text", "dict", "json"][seed % 3],
    )
    shown = "{{ messages | tojson(sort_keys=True) }}"
    tokenizer = tokenizer_for(with_prelude(shown, can))
    assert without_prelude(tokenizer.chat_template) == shown
    for _ in range(20):
        messages = conversation(rng, images=True)
        tools = rng.sample([WEATHER, ODD_TOOL, BARE_TOOL], rng.randrange(4))
        shaped = [can.template_input(message) for message in can.reshape(plain_messages(messages), tools)]
        expected = tokenizer.apply_chat_template(shaped, chat_template=shown, tokenize=False)
        assert tokenizer.apply_chat_template(messages, tools=tools, tokenize=False) == expected


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("gemma", "llama3_1") else pytest.mark.slow) for name in TEMPLATES]
)
def test_real_templates_give_the_trained_ids(name):
    chat = chat_format(name)
    source = standalone_template(chat)
    rng = random.Random(0)
    compared = 0
    for _ in range(12):
        messages = conversation(rng)
        if source == TEMPLATES[name]:  # such a template is given results in the order of their calls
            messages = chat.template.capabilities.reshape(messages, [])
        try:
            expected = chat.encode(plain_messages(messages), [WEATHER]).ids
        except TaskError:
            continue
        options = {"tools": [WEATHER], "add_generation_prompt": True, "chat_template": source}
        assert chat.tokenizer.apply_chat_template(messages, **options)["input_ids"] == expected
        compared += 1
    assert compared


def test_the_saved_tokenizer_keeps_the_variables_and_reads_calls(tmp_path):
    source = "{{ style }} {{ flags.on }}" + CHATML
    original = tokenizer_for(source)
    chat = ChatFormat(original, template_kwargs={"style": "it's\n{% dry %}", "flags": {"on": False}})
    save_chat_files(original, chat, tmp_path)
    assert original.chat_template == source
    saved = AutoTokenizer.from_pretrained(tmp_path)
    prompt = saved.apply_chat_template([user("Hi")], tools=[WEATHER], add_generation_prompt=True)["input_ids"]
    assert prompt == chat.encode([user("Hi")], [WEATHER]).ids
    assert saved.apply_chat_template([user("Hi")], style="wet", tokenize=False).startswith("wet False")

    reply = saved.parse_response('So.\nCALL weather {"city": "}"}\nCALL weather {}<|im_end|>', prefix=prompt)
    assert [each["function"]["arguments"] for each in reply["tool_calls"]] == [{"city": "}"}, {}]
    assert reply["content"] == "So."
    assert saved.parse_response("42<|im_end|>", prefix=prompt)["content"] == "42"

    again = ChatFormat(saved)
    assert again.encode([user("Hi")], [WEATHER]).ids == prompt
    assert again.tool_format == chat.tool_format
    assert standalone_template(again) == saved.chat_template


def test_a_model_without_a_template_ships_the_plain_one(tmp_path):
    original = tokenizer_for(CHATML)
    original.chat_template = None
    chat = ChatFormat(original)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    save_chat_files(original, chat, tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.apply_chat_template([user("Hi")], [WEATHER])["input_ids"] == chat.encode([user("Hi")], [WEATHER]).ids
    assert f"7,\n    {saved.eos_token_id}\n" in (tmp_path / "generation_config.json").read_text()
