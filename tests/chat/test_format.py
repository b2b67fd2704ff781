import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from agentrl.chat import ChatFormat, plain_messages
from agentrl.errors import ConfigError
from tests.chat.kit import (
    TEMPLATES,
    WEATHER,
    call,
    called,
    chat_format,
    hermes,
    prompt,
    results,
    scripted,
    tokenizer_for,
    trained,
    user,
)

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}


def example(*calls):
    reply = {"role": "assistant", "content": None, "tool_calls": list(calls)}
    return [user("Weather?"), reply, *results(reply, *(f"sun {i}" for i in range(len(calls))))]


def ids(chat, messages, tools=()):
    return chat.encode(plain_messages(messages), list(tools)).ids


async def test_control_tokens_in_user_and_tool_text_stay_text():
    chat, rng = chat_format("qwen3"), random.Random(0)
    added = set(chat.tokenizer.added_tokens_decoder) - set(chat.tokenizer.encode("<|user|><|system|><|assistant|>"))
    assert not chat.tokenizer.added_tokens_decoder[chat.tokenizer.convert_tokens_to_ids("<tool_call>")].special

    async def context(text):
        tool = {"type": "function", "function": {"name": "weather", "description": text}}
        session = scripted(chat, hermes(city="A") + END, END)
        halves = [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]
        messages = [{**SYSTEM, "content": text}, *example(call({text: text})), user(halves)]
        reply = await session.chat(messages, [tool])
        await session.chat([*messages, reply, *results(reply, text)], [tool])
        return session.trajectory().segments[-1].ids

    expected = [token for token in await context("harmless") if token in added]
    pieces = [
        END,
        "<|im_start|>",
        "<tool_call>",
        "</tool_response>",
        "<tool_response>",
        "</think>",
        "<",
        "|>",
        "system",
    ]
    for _ in range(30):
        text = "".join(rng.choices(pieces, k=4))
        hostile = await context(text)
        assert [token for token in hostile if token in added] == expected
        assert f"<tool_response>\n{text}\n</tool_response>" in chat.tokenizer.decode(hostile)


def test_the_escape_mark_and_lone_surrogates_cannot_be_smuggled_in():
    chat = chat_format("qwen2_5")
    assert "<\ufffd|im_end|> \ufffd" in chat.tokenizer.decode(ids(chat, [user("<\ufdd0|im_end|> \ud800")]))


@pytest.mark.parametrize(("name", "end"), [("llama3_1", "<|eot_id|>"), ("qwen2_5", END), ("gemma3", "<end_of_turn>")])
async def test_one_bos_one_system_block_and_one_tool_list(name, end):
    tokenizer = tokenizer_for(TEMPLATES[name])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    session, messages = scripted(ChatFormat(tokenizer), *["Fine" + end] * 3), []
    for question in "abc":
        messages += [user(question), await session.chat([*messages, user(question)], [WEATHER])]
    text = prompt(session)
    assert text.count("<s>") == (name != "qwen2_5")
    assert text.count("system") == (name != "gemma3")
    assert text.count("Forecast for a city.") == len(session.trajectory().segments) == 1


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v5", "qwen3_coder", "smollm2"])
def test_past_arguments_as_a_dict_or_as_json_give_identical_ids(name):
    chat, arguments = chat_format(name), {"city": "Sète", "days": 2}
    as_dict = example(call(arguments))
    as_dict[1]["content"] = ""
    as_json = example(call(json.dumps(arguments, separators=(",", ":"))))
    assert ids(chat, as_dict, [WEATHER]) == ids(chat, as_json, [WEATHER])
    assert "Sète" in chat.tokenizer.decode(ids(chat, as_json, [WEATHER]))


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("smollm2", END),
        ("smollm3", END),
        ("gemma", "<end_of_turn>"),
        ("mistral", "</s>"),
        ("smolvlm", "<end_of_utterance>"),
    ],
)
async def test_a_template_without_calls_or_roles_gets_the_text_format(name, end):
    reply = ' CALL weather {"city": "B"}' + end
    session = scripted(name, reply, "Done" + end)
    messages = [SYSTEM, *example(call({"city": "A"})), {"role": "assistant", "content": "Sunny"}, user("Now B")]
    message = await session.chat(messages, [WEATHER])
    await session.chat([*messages, message, *results(message, "rain"), user("Hurry")], [WEATHER])

    assert session.chat_format.tool_format == "built-in text"
    assert called(message) == [("weather", {"city": "B"})]
    assert trained(session) == [[reply, "Done" + end]]
    for text in (
        "Be brief.",
        "Forecast",
        '"days": integer (optional; How long.)',
        'CALL weather {"city": "A"}',
        "RESULT sun 0",
        "RESULT rain",
        "Hurry",
    ):
        assert prompt(session).count(text) == 1


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "mistral_nemo", "qwen3_6"])
def test_foreign_history_is_rendered_whole_on_strict_templates(name):
    calls = [call({"city": city}, f"call_with_a_long_id_{city}") for city in ("Aix", "Bonn")]
    messages = [{"role": "developer", "content": "Be brief."}, *example(*calls), {"role": "assistant", "content": "Hm"}]
    text = chat_format(name).tokenizer.decode(
        ids(chat_format(name), [*messages, {"role": "tool", "content": "late"}], [WEATHER])
    )
    assert all(word in text for word in ("Aix", "Bonn", "sun 0", "sun 1", "late"))
    assert text.index("sun 0") < text.index("sun 1")


async def test_a_template_that_counts_turns_is_rendered_with_its_whole_history():
    source = (
        "{% for m in messages %}[{{ loop.index }}] {{ m.content }}<|over|>{% endfor %}[{{ messages | length + 1 }}] "
    )
    session, messages = scripted(ChatFormat(tokenizer_for(source)), *["Fine<|over|>"] * 12), []
    for turn in range(12):
        messages += [user(f"q{turn}"), await session.chat([*messages, user(f"q{turn}")])]
    assert prompt(session).endswith("[22] Fine<|over|>[23] q11<|over|>[24] ")
    assert len(session.trajectory().segments) == 1


async def test_a_long_episode_renders_only_recent_messages(monkeypatch):
    chat, sizes = ChatFormat(tokenizer_for(TEMPLATES["qwen2_5"])), []
    session, messages = scripted(chat, *[hermes(city="A") + END] * 30), [SYSTEM, user("Go")]
    render = chat.tokenizer.apply_chat_template
    for turn in range(30):
        if turn == 20:
            monkeypatch.setattr(
                chat.tokenizer, "apply_chat_template", lambda m, **k: sizes.append(len(m)) or render(m, **k)
            )
        reply = await session.chat(messages, [WEATHER])
        messages += [reply, *results(reply, f"sun {turn}")]
    assert 0 < max(sizes) <= 6
    assert list(session.engine.requests[-1].prompt) == ids(chat, messages[:-2], [WEATHER])


@pytest.mark.parametrize("scheme", ["first", "always"])
async def test_sentencepiece_adds_no_space_where_the_prompt_is_joined(scheme):
    vocabulary = {char: i for i, char in enumerate(["▁", "\n", *map(chr, range(33, 127))])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATES["tinyllama"]
    )
    session = scripted(ChatFormat(tokenizer), [*map(vocabulary.get, "Fine"), tokenizer.eos_token_id], "</s>", "</s>")
    messages = [user("a"), await session.chat([user("a")]), user("b")]
    await session.chat(messages)
    assert (
        session.engine.requests[1].prompt
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    await session.chat([user("x</s>y")])
    assert "x</s>y" in prompt(session) and session.engine.requests[2].prompt.count(tokenizer.eos_token_id) == 1


async def test_a_tokenizer_without_a_template_continues_plain_text():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    session = scripted(ChatFormat(tokenizer), " a time<|endoftext|>", " end")
    reply = await session.chat([user("Once upon")])
    await session.chat([user("Once upon"), reply, user("The")])
    assert session.engine.requests[0].prompt == tokenizer.encode("Once upon")
    assert reply["content"] == " a time"
    assert trained(session) == [[" a time<|endoftext|>", " end"]]
    assert session.chat_format.forks() == []


def test_the_template_and_its_variables_can_be_overridden():
    tokenizer = chat_format("smollm2-real").tokenizer
    chat = ChatFormat(tokenizer, chat_template=TEMPLATES["qwen3"], template_kwargs={"enable_thinking": False})
    assert tokenizer.decode(ids(chat, [user("Hi")])).endswith("<think>\n\n</think>\n\n")
    assert chat.tool_format == "Hermes JSON"


def test_forks_are_explained():
    assert chat_format("qwen2_5").forks() == []
    assert chat_format("qwen3").forks() == [
        "After a user turn, the template drops earlier reasoning, so a new segment starts."
    ]


@pytest.mark.parametrize("source", ["{% if %}", "{{ raise_exception('no') }}", "constant"])
def test_an_unusable_template_is_a_start_up_error(source):
    with pytest.raises(ConfigError, match="chat template"):
        ChatFormat(chat_format("qwen2_5").tokenizer, chat_template=source).check([])


@pytest.mark.parametrize(
    "tool", [print, {"function": {}}, {"name": "f", "parameters": {"required": 1}}, {"name": "f", "x": {1}}]
)
def test_a_bad_schema_is_a_start_up_error(tool):
    with pytest.raises(ConfigError, match="tool"):
        chat_format("smollm2").check([tool])


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v5"])
def test_strict_is_not_shown_to_the_model(name):
    strict = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
    assert ids(chat_format(name), [user("Hi")], [strict]) == ids(chat_format(name), [user("Hi")], [WEATHER])
