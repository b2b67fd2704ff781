import json
import random

import pytest

from agentrl.chat import ChatFormat
from agentrl.errors import ConfigError
from agentrl.sampling import Sampling
from tests.chat.kit import TEMPLATES, WEATHER, call, called, chat_format, hermes, results, scripted, tokenizer_for, user

END = "<|im_end|>"


async def reply_to(chat, text, tools=(WEATHER,), **options):
    session = scripted(chat, text, sampling=Sampling(max_new_tokens=100_000))
    return await session.complete([user("Hi")], tools, **options)


def written(name, *arguments):
    """The calls as the template writes them."""
    render = chat_format(name).template.render
    reply = {
        "role": "assistant",
        "content": "",
        "tool_calls": [call(json.dumps(a), f"call0000{i}") for i, a in enumerate(arguments)],
    }
    text = render([user("Hi"), reply], [WEATHER], for_reply=False).removeprefix(render([user("Hi")], [WEATHER]))
    return text.replace("\ufdd0", "").rstrip("\n")


@pytest.mark.parametrize(
    ("name", "closer"),
    [
        ("qwen2_5", '"}}\n</tool_call>\n<tool_call>'),
        ("qwen3_coder", "</function>\n</tool_call> </parameter> x"),
        ("glm4_7", "</tool_call> </arg_value> x"),
        ("mistral_large_4", "}[TOOL_CALLS]f[ARGS]{"),
        ("deepseekv3_v5", "}<\uff5ctool▁call▁end\uff5c>"),
        ("gemma4", '"}<tool_call|>'),
        ("lfm2_2_5", ")]<|tool_call_end|>"),
        ("olmo3_instruct", ")</function_calls>"),
        ("minicpm5", "</param></function>"),
        ("smollm2", '"}\nCALL weather {'),
    ],
)
async def test_a_closing_tag_inside_a_string_does_not_end_the_call(name, closer):
    arguments = [{"city": f"a {closer} b"}, {"city": "Rome", "days": 2}]
    reply = await reply_to(name, written(name, *arguments))
    assert (called(reply.message), reply.malformed) == ([("weather", each) for each in arguments], [])
    assert reply.message["content"] == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {}}'),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen2_5", "<tool_call>[1]</tool_call>"),
        ("qwen2_5", "<tool_call></tool_call>"),
        ("qwen2_5", "<tool_call>" + "[" * 20_000 + "</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</function>\n</tool_call>"),
        ("qwen3_coder", hermes(city="Rome")),
        ("glm4moe", "<tool_call>weather\n<arg_key>city</arg_key>Rome</tool_call>"),
        ("lfm2_v2", "<|tool_call_start|>[weather(city=open('x'))]<|tool_call_end|>"),
        ("lfm2_v2", "<|tool_call_start|>[weather('Rome')]<|tool_call_end|>"),
        ("lfm2_v2", "<|tool_call_start|><|tool_call_end|>"),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Rome"}'),
        ("smollm2", 'CALL weather {"city": "Rome"'),
        ("smollm2", "CALL weather Rome"),
    ],
    ids=lambda value: value[:40],
)
async def test_an_unreadable_call_is_reported_and_stays_text(name, text):
    reply = await reply_to(name, text + "</s>")
    assert reply.message == {"role": "assistant", "content": text}
    assert len(reply.malformed) == 1 and len(reply.malformed[0]) < 500


async def test_a_broken_call_does_not_cost_the_good_ones():
    reply = await reply_to("qwen2_5", hermes(city="A") + "<tool_call>{oops}</tool_call>" + hermes(city="B") + END)
    assert [arguments["city"] for _, arguments in called(reply.message)] == ["A", "B"]
    assert len(reply.malformed) == 1
    assert len({each["id"] for each in reply.message["tool_calls"]}) == 2


@pytest.mark.parametrize("arguments", ["text", [1], None])
@pytest.mark.parametrize("name", ["qwen2_5", "mistral_large_4", "smollm2"])
async def test_arguments_that_are_no_object_reach_the_tool_layer(name, arguments):
    text = {
        "qwen2_5": f"<tool_call>{json.dumps({'name': 'weather', 'arguments': arguments})}</tool_call>",
        "mistral_large_4": f"[TOOL_CALLS]weather[ARGS]{json.dumps(arguments)}",
        "smollm2": f"CALL weather {json.dumps(arguments)}",
    }[name]
    session = scripted(name, text + "</s>", "</s>")
    reply = await session.chat([user("Hi")], [WEATHER])
    assert called(reply) == [("weather", arguments)]
    await session.chat([user("Hi"), reply, *results(reply, "Error")], [WEATHER])
    assert len(session.trajectory().segments) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.weather <|constrain|>json<|message|>{"city":"A"}<|call|>',
        ),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "A"}}<|eom_id|>'),
        ("smollm2", 'CALL weather {\n  "city": "A"\n}</s>'),
        ("smollm2", 'CALL weather{"city":"A"}</s>'),
    ],
)
async def test_spellings_that_models_use_and_templates_do_not(name, text):
    reply = await reply_to(name, text)
    assert (reply.message["content"], called(reply.message)) == ("", [("weather", {"city": "A"})])


async def test_two_text_calls_on_one_line():
    reply = await reply_to("smollm2", 'CALL weather {"city": "A"} and CALL weather {"city": "B"}' + END)
    assert (reply.message["content"], len(called(reply.message))) == ("and", 2)


@pytest.mark.parametrize(
    ("name", "text", "tools"),
    [
        ("qwen2_5", hermes(city="A"), []),
        ("llama3_1", '{"name": "Bob", "age": 3}', [WEATHER]),
        ("smollm2", "In SQL, CALL proc() runs it. <think>No.</think>", [WEATHER]),
    ],
)
async def test_text_that_is_no_call_stays_content(name, text, tools):
    reply = await reply_to(name, text + "</s>", tools)
    assert (reply.message, reply.malformed) == ({"role": "assistant", "content": text}, [])


async def test_pythonic_calls_take_json_words_and_hyphens():
    text = "<|tool_call_start|>[get-the-sky(a=true, b={'c': None},), a.b()]<|tool_call_end|></s>"
    assert called((await reply_to("lfm2_v2", text)).message) == [
        ("get-the-sky", {"a": True, "b": {"c": None}}),
        ("a.b", {}),
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "smollm2", "gptoss", "glm4_7", "mistral_large_4"])
async def test_deltas_add_up_to_the_message_and_streaming_changes_no_id(name):
    rng = random.Random(0)
    good = written(name, {"city": "é"}).removesuffix(END).removesuffix("</s>").removesuffix("<|call|>")
    pieces = [good, good[:-9], good[:12], "<think>", "</think>", "<|channel|>final<|message|>", "<|im_start|>"]
    pieces += [" ", "\n", "😀", "word", "<", "STO", "STOP", "CALL", '"', "{"]
    for _ in range(60):
        text, deltas = "".join(rng.choices(pieces, k=rng.randrange(8))) + "</s>", []
        stop = rng.choice([[], ["STOP"]])
        whole = await reply_to(name, text, stop=stop)
        streamed = await reply_to(name, text, stop=stop, on_delta=lambda *delta, to=deltas: to.append(delta))
        assert streamed == whole
        for kind, key in (("content", "content"), ("reasoning", "reasoning_content")):
            assert "".join(piece for k, piece in deltas if k == kind) == whole.message.get(key, ""), text


def with_calls_as(spelling):
    return tokenizer_for(
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for m in messages %}<|from|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}" + spelling + "{% endfor %}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant\n{% endif %}"
    )


async def test_a_new_template_with_its_own_tags_is_understood():
    chat = ChatFormat(with_calls_as("<|act|>{{ c.function | tojson }}<|done|>"))
    reply = await reply_to(
        chat, '<muse>Hm</muse>So<|act|>{"name": "weather", "arguments": {"city": "A"}}<|done|><|over|>'
    )
    assert chat.tool_format == "JSON after <|act|>"
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hm", "So")
    assert called(reply.message) == [("weather", {"city": "A"})]


async def test_an_unknown_format_is_refused_at_start_up_until_it_is_described():
    value = "{{ v | string | replace('&', '%26') }}"  # An escape of its own.
    tokenizer = with_calls_as(
        "@{{ c.function.name }};{% for k, v in c.function.arguments.items() %}{{ k }}=" + value + ";{% endfor %}@@"
    )
    ChatFormat(tokenizer).check([])
    with pytest.raises(ConfigError, match=r"unknown format: '@zq7tool;count=3.*`response_format`"):
        ChatFormat(tokenizer).check([WEATHER])

    calls = {
        "open_pattern": r"@(?P<name>\w+);",
        "close": "@@",
        "content": "kv-lines",
        "content_args": {"line_sep": ";", "kv_sep": "="},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    chat = ChatFormat(tokenizer, response_format={"fields": {"tool_calls": calls}})
    reply = await reply_to(chat, "@weather;city=7;days=7;@@<|over|>")
    assert called(reply.message) == [("weather", {"city": "7", "days": 7})]

    for bad in ({}, {"fields": {"tool_calls": {"opens": "@"}}}, {"fields": {"tool_calls": calls | {"close": "!"}}}):
        with pytest.raises(ConfigError, match="response_format"):
            ChatFormat(tokenizer, response_format=bad).check([WEATHER])
    with pytest.raises(ConfigError, match="shows none"):
        ChatFormat(tokenizer_for(TEMPLATES["smollm2"]), response_format={"fields": {"tool_calls": calls}}).check(
            [WEATHER]
        )
