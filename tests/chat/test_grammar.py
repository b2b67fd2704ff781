"""Constrained replies: whatever a model does within the grammar reads back as what was asked for."""

import asyncio
import json
import random
import sys
import time
from datetime import date
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from agentrl.chat import ChatFormat
from agentrl.chat.syntax import KeyedArguments
from agentrl.engines.protocol import Generation, Token
from agentrl.errors import ConfigError
from agentrl.models.allowed import ids_of
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling, SchemaError
from benchmarks.grammar import SCHEMAS
from tests.chat.kit import TEMPLATES, called, chat_format, hermes, scripted, tokenizer_for, user
from tests.chat.test_discovery import FAMILIES, JSON, NAME, each_call, template
from tests.engines.constrained import byte_model, engine_of

SOME = ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "gemma4", "smollm2"]
EVERY = [
    *SOME,
    *(pytest.param(name, marks=pytest.mark.slow) for name in [*TEMPLATES, "smollm2-real"] if name not in SOME),
]


class Place(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    name: str = pydantic.Field(max_length=6)
    inside: "Place | None" = None


class Trip(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    city: str
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}\d$")
    days: int = pydantic.Field(ge=1, le=30)
    day: date | None = None
    unit: Literal["c", "2024", 5] = "c"
    metric: bool = True
    tags: list[str] = pydantic.Field([], max_length=2)
    to: Place | None = None


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "Do.", "parameters": parameters, **more}}


EMPTY = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [tool("plan", Trip.model_json_schema(), strict=True), tool("plan_nothing", EMPTY, strict=True)]
ANSWER = Place.model_json_schema()


class Wanderer:
    """An engine that picks at random within the grammar. It favours markup, so that it gets everywhere, and ends."""

    def __init__(self, chat):
        words = np.array([chat.tokenizer.decode([i]) for i in range(len(chat.tokenizer))])
        self._weights = np.where(np.isin(words, list('"<>{}[],\n')), 20.0, 1.0)
        self._weights[list(chat.codec.control_ids.values())] = len(words) / 10
        self._weights[np.char.startswith(words, '"')] += len(words) / 3000
        arguments = chat.call_syntax.arguments
        closers = [form.after for form in arguments.forms] if isinstance(arguments, KeyedArguments) else []
        closers += [chat.reply_syntax.thought_close, chat.reply_syntax.answer_close, '"']
        self._closers = [chat.codec.encode(closer, "\n") for closer in closers]

    async def generate(self, request, on_token=None):
        rng = np.random.default_rng(request.sampling.seed)
        matcher = request.grammar.matcher()
        tokens = []
        planned = []
        while not (finish := request.finish(tokens, frozenset())):
            ids = ids_of(matcher.allowed())
            assert matcher.error is None
            if not planned and rng.random() < 0.3:
                planned = list(self._closers[rng.integers(len(self._closers))])
            if not planned or planned[0] not in ids:
                planned = [int(rng.choice(ids, p=self._weights[ids] / self._weights[ids].sum()))]
            tokens.append(Token(planned.pop(0), 0.0, 0))
            matcher.advance(tokens[-1].id)
        return Generation(tokens=tokens, finish=finish)


async def wander(chat, count, tools=None, tool_choice="auto", **sampling):
    """Those of `count` replies that come to an end."""
    sampling = Sampling(max_new_tokens=600, seed=0, **sampling)
    session = Session(Wanderer(chat), chat, sampling=sampling)
    replies = [await session.complete([user("Hi")], tools, tool_choice=tool_choice) for _ in range(count)]
    return [reply for reply in replies if reply.finish == "stop"]


async def accepts(chat, reply, tools=None, tool_choice="auto", **sampling):
    """Whether the grammar lets a model write this reply: a text with its stop token, or a message."""

    class Checker:
        async def generate(self, request, on_token=None):
            matcher = request.grammar.matcher()
            self.accepted = all(token in ids_of(matcher.allowed()) and matcher.advance(token) for token in ids)
            return Generation(tokens=[Token(token, 0.0, 0) for token in ids], finish="stop")

    ids = chat.codec.encode(reply) if isinstance(reply, str) else chat.encode_reply([user("Hi")], reply, tools or [])
    session = Session(Checker(), chat, sampling=Sampling(max_new_tokens=2000, **sampling))
    await session.complete([user("Hi")], tools, tool_choice=tool_choice)
    return session.engine.accepted


def assert_valid_calls(reply):
    assert not reply.malformed
    for name, arguments in called(reply.message):
        [schema] = [each["function"]["parameters"] for each in TOOLS if each["function"]["name"] == name]
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


def calling(*calls, **more):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"call0000{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


@pytest.mark.parametrize("name", EVERY)
async def test_forced_calls_read_back_valid(name):
    chat = chat_format(name)
    required = await wander(chat, 6, TOOLS, "required")
    named = await wander(chat, 4, TOOLS, {"type": "function", "function": {"name": "plan"}})
    assert required and named
    for reply in required + named:
        assert reply.message["tool_calls"] and not reply.message["content"]
        assert_valid_calls(reply)
    assert all([name for name, _ in called(reply.message)] == ["plan"] for reply in named)


@pytest.mark.parametrize("name", EVERY)
async def test_with_a_schema_and_tools_a_reply_is_one_valid_call_or_a_valid_answer(name):
    replies = await wander(chat_format(name), 8, TOOLS, json_schema=ANSWER, parallel_tool_calls=False)
    assert replies
    for reply in replies:
        assert_valid_calls(reply)
        if len(called(reply.message)) != 1:
            assert not called(reply.message)
            Place.model_validate_json(reply.message["content"])


@pytest.mark.parametrize("name", EVERY)
async def test_the_grammar_lets_through_what_the_template_writes_and_no_call_that_breaks_its_schema(name):
    chat = chat_format(name)
    trip = {"city": "Zürich <b>, 1 < 2", "code": "CH1", "days": 3, "metric": False}
    thinks = {"reasoning_content": "Let me see: {a <b>"} if chat.reply_syntax.thought_close else {}
    for more in ({}, thinks):
        assert await accepts(chat, {"role": "assistant", "content": "It is sunny.", **more}, TOOLS)
        assert await accepts(chat, {"role": "assistant", "content": '{"name": "a"}', **more}, json_schema=ANSWER)
        assert await accepts(chat, calling(("plan", trip), **more), TOOLS)
        assert await accepts(chat, calling(("plan_nothing", {}), **more), TOOLS, "required")
    for wrong in ({"days": 31}, {"code": "ch1"}, {"other": 1}):
        assert not await accepts(chat, calling(("plan", trip | wrong)), TOOLS)
    assert not await accepts(chat, calling(("other", trip)), TOOLS)
    assert not await accepts(chat, {"role": "assistant", "content": "It is sunny."}, TOOLS, "required")
    if chat.call_syntax.between is not None:
        twice = calling(("plan", trip), ("plan_nothing", {}))
        assert await accepts(chat, twice, TOOLS)
        assert not await accepts(chat, twice, TOOLS, parallel_tool_calls=False)


async def test_only_a_strict_or_forced_tool_is_held_to_its_schema():
    chat = chat_format("qwen3")
    weather = tool("weather", {"type": "object", "properties": {"days": {"type": "integer"}}})
    wrong = hermes(days="many") + "<|im_end|>"
    assert await accepts(chat, "Let me look.\n" + wrong, [weather, *TOOLS])
    assert not await accepts(chat, wrong, [weather], "required")
    weather["function"]["parameters"]["properties"]["tags"] = {"type": "array", "uniqueItems": True}
    assert await accepts(chat, wrong, [weather], "required")
    with pytest.raises(ConfigError, match="tool_choice asks for 'nothing'"):
        await accepts(chat, wrong, [weather], "nothing")


async def test_a_call_spelled_out_in_pieces_does_not_escape_its_schema():
    chat = chat_format("qwen3")
    assert not await accepts(chat, chat.codec.escape(hermes(days=1)) + "<|im_end|>", TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_5_nothink", "<function=plan>\n<parameter=days>\n99\n</parameter>\n</function>\n<|im_end|>"),
        ("llama3_1", '{"type": "function", "name": "plan", "parameters": {"days": 99}}<|eot_id|>'),
    ],
)
async def test_a_call_in_another_spelling_does_not_escape_its_schema(name, text):
    chat = chat_format(name)
    assert not await accepts(chat, text, TOOLS)


async def test_a_call_that_starts_with_its_bare_name_can_be_forced_and_may_follow_a_space():
    chat = ChatFormat(tokenizer_for(template(each_call(f"{NAME}\n{JSON}", between="<|next|>"))))
    text = "plan_nothing\n{}<|over|>"
    assert await accepts(chat, text, TOOLS, "required")
    reply = await scripted(chat, " " + text).complete([user("Hi")], TOOLS)
    assert called(reply.message) == [("plan_nothing", {})]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "at #/properties/bad: .*uniqueItems"),
        ({"type": "array", "items": {"pattern": "(?=a)b"}}, "at #/properties/bad/items: .*look-around"),
        ({"anyOf": [{"type": "null"}, {"type": "strin"}]}, "at #/properties/bad/anyOf/1: .*strin"),
        ({"$ref": "#/$defs/Negated"}, r"at #/\$defs/Negated: .*not"),
        ({"$ref": "#/$defs/missing"}, "at #/properties/bad: .*missing"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, "at #/properties/bad: .*minLength"),
        ({"enum": [str(number) for number in range(20_000)]}, "the limit is 120,000"),
        ({"properties": {f"k{n}": {} for n in range(3000)}}, "at #/properties/bad: .*more than 400"),
        ({"type": "string", "pattern": "a?" * 50_000}, "at #/properties/bad: .*too many"),
        ({"$ref": "#/properties/bad"}, "at #/properties/bad: "),
        (nested(100), "more than 64 levels"),
        ({"const": float("nan")}, "is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
async def test_a_bad_schema_is_refused_quickly_and_its_part_is_named(name, part, message):
    schema = {"type": "object", "properties": {"good": {"type": "string"}, "bad": part}, "required": ["bad"]}
    schema["$defs"] = {"Negated": {"not": {"type": "string"}}}
    chat = chat_format(name)
    await wander(chat, 1, TOOLS)
    start = time.process_time()
    with pytest.raises(SchemaError, match=f"the answer's schema.* {message}"):
        await wander(chat, 1, json_schema=schema)
    with pytest.raises(SchemaError, match=f"the tool 'plan'.* {message}"):
        await wander(chat, 1, [tool("plan", schema, strict=True)])
    assert time.process_time() - start < 2


async def test_references_that_branch_without_end_are_refused():
    levels = {f"a{n}": {"allOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(28)} | {"a28": {"type": "null"}}
    schema = {"type": "object", "properties": {"bad": {"$ref": "#/$defs/a0"}}, "$defs": levels}
    with pytest.raises(SchemaError, match=r"#/properties/bad: .*branch more than"):
        await wander(chat_format("qwen3_5_think"), 1, [tool("plan", schema, strict=True)])


async def test_a_chain_of_references_that_would_overflow_the_stack_is_refused():
    def chain(count):
        links = {f"a{n}": {"properties": {"a": {"$ref": f"#/$defs/a{n + 1}"}}} for n in range(count)}
        return {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {}}}

    await wander(chat_format("qwen2_5"), 1, json_schema=chain(300))
    with pytest.raises(SchemaError, match=r"#/\$defs/a333: .*1,000 levels"):
        await wander(chat_format("qwen2_5"), 1, json_schema=chain(1500))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize(
    "schema",
    [
        Home.model_json_schema(),
        closed(a={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
        closed(a={"type": "number", "maximum": 1.7e308}),
        closed(a={"allOf": [{"minimum": 3, "maximum": 5}, {"type": "integer"}]}),
        closed(a={"enum": ["</parameter>", "ok"]}),
        closed(**{"-A": {"type": "boolean"}, "--dry-run": {"type": "null"}}),
        pytest.param(
            closed(**{f"k{n}": {"type": "null"} for n in range(400)}) | {"required": []}, marks=pytest.mark.slow
        ),
    ],
    ids=["tagged union", "int64", "double", "allOf", "a tag in an enum", "flags", "the most properties"],
)
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink", "gemma4"])
async def test_less_usual_schemas_give_valid_calls(name, schema):
    replies = await wander(chat_format(name), 4, [tool("plan", schema, strict=True)], "plan")
    assert replies
    for reply in replies:
        [(_, arguments)] = called(reply.message)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [({"type": "array"}, "#: .*must be an object"), (closed(**{"a>b": {}}), "#/properties/a>b: .*cannot spell")],
)
async def test_a_strict_tool_that_no_call_could_fit_is_refused(schema, message):
    with pytest.raises(SchemaError, match=message):
        await wander(chat_format("qwen3_5_nothink"), 1, [tool("plan", schema, strict=True)])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink"])
async def test_a_strict_call_with_a_number_beyond_floats_is_still_valid(name):
    chat = chat_format(name)
    tools = [tool("plan", closed(a={"type": "array", "items": {"type": "number"}}), strict=True)]
    ids = chat.encode_reply([user("Hi")], calling(("plan", {"a": [7]})), tools)
    text = chat.codec.decode(ids).replace("7", "-7e99999999999")
    assert await accepts(chat, text, tools)
    reply = await scripted(chat, text).complete([user("Hi")], tools)
    assert called(reply.message) == [("plan", {"a": [-sys.float_info.max]})]


@pytest.mark.parametrize("most", [500, 10**9])
async def test_a_bare_string_with_a_length_limit_can_be_closed(most):
    tools = [tool("plan", closed(a={"type": "string", "maxLength": most}), strict=True)]
    assert await accepts(chat_format("qwen3_5_nothink"), calling(("plan", {"a": "1 < 2 </p>"})), tools)


async def test_one_call_at_a_time_leaves_a_tool_every_argument_that_it_declares():
    tools = [tool("grep", {"type": "object", "properties": {"-A": {}, "größe": {}, "path": {}}})]
    reply = calling(("grep", {"path": "a", "größe": 1, "other": True, "-A": 3}))
    assert await accepts(chat_format("qwen3_5_nothink"), reply, tools, parallel_tool_calls=False)


@pytest.mark.parametrize("strict", [False, True])
async def test_a_closing_tag_that_repeats_the_key_is_written_with_it(strict):
    chat = ChatFormat(tokenizer_for(FAMILIES["nested tags, as MiniMax M3"]))
    tools = [tool("plan", closed(city={"type": "string"}, days={"type": "integer"}), strict=strict)]
    assert await accepts(chat, calling(("plan", {"city": "Rome", "days": 2})), tools, parallel_tool_calls=False)


async def test_a_described_format_takes_tool_choice_and_says_that_strict_is_ignored(caplog):
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}@{{ call.function.name }};{{ call.function.arguments | tojson }}@@"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"@(?P<name>\w+);", "close": "@@", "content": "json", "transform": transform}
    chat = ChatFormat(tokenizer_for(source), response_format={"fields": {"tool_calls": calls}})
    assert await accepts(chat, "@plan_nothing;{}@@<|im_end|>", TOOLS, "required")
    assert not await accepts(chat, "@plan_nothing;{}@@<|im_end|>", TOOLS, "plan")
    assert not await accepts(chat, "No.<|im_end|>", TOOLS, "required")
    reply = await scripted(chat, "@plan;{}@@<|im_end|>").complete([user("Hi")], TOOLS)
    assert called(reply.message) == [("plan", {})]
    assert caplog.text.count("`strict` is not enforced") == 1
    with pytest.raises(ConfigError, match="cannot be held to one call"):
        await accepts(chat, "", TOOLS, parallel_tool_calls=False)


async def test_what_restricts_nothing_is_not_refused():
    notes = {"type": "string", "format": "path", "maxLength": 2}
    schema = {"type": "array", "uniqueItems": False, "items": notes, "x-guidance": {"whitespace_pattern": "x"}}
    for reply in await wander(chat_format("qwen2_5"), 3, json_schema=schema):
        jsonschema.validate(json.loads(reply.message["content"]), schema)


@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=pytest.mark.slow)])
async def test_a_random_model_gives_only_valid_replies(count):
    chat = chat_format("qwen2_5")
    engine = engine_of(byte_model(0, "qwen2_5"))

    async def one(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        cut = random.Random(seed).choice([{}, {"top_p": 0.9}, {"top_k": 20}])
        sampling = Sampling(max_new_tokens=1500, seed=seed, json_schema=schema, **cut)
        reply = await Session(engine, chat, sampling=sampling).complete([user("Hi")])
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(reply.message["content"]), schema, format_checker=jsonschema.FormatChecker())

    await asyncio.gather(*map(one, range(count)))


async def test_a_schema_for_one_call_keeps_the_sessions_other_settings():
    chat = chat_format("qwen2_5")
    session = scripted(chat, '{"name": "a"}', "b", sampling=Sampling(max_new_tokens=600, temperature=0.5))
    await session.complete([user("Hi")], json_schema=ANSWER)
    await session.complete([user("Hi")])
    first, second = session.engine.requests
    assert first.sampling == Sampling(max_new_tokens=600, temperature=0.5, json_schema=ANSWER) and first.grammar
    assert second.sampling == session.sampling and not second.grammar
