"""Real templates from the installed trl package, and small tokenizers that suit them."""

import json
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from agentrl.chat import ChatFormat
from agentrl.rollouts.session import Session
from agentrl.testing import ScriptedEngine

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem}
_QUICK = {"qwen3_6", "qwen3_5_nothink", "gptoss", "gemma4_v7", "lfm2_2_5", "lfm2_2_5_v4", "mistral_nemo", "smollm2"}
_QUICK |= {"deepseekv4_1_flash", "olmo3_think", "glm4_7"}
SWEEP = [name if name in _QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
"""Every template, as a test's parameters. The default tests take one of each kind."""
SPECIAL = (
    r"<\|[^<>\s]+>|<[\w]+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|</?s>|</?assistant>"
    r"|<(?:start|end)_of_\w+>|<image>"
)
NOT_SPECIAL = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How long."},
                "metric": {"type": "boolean", "description": "Units."},
                "tags": {"type": "array", "items": {"type": "string"}, "description": "Extras."},
            },
            "required": ["city"],
        },
    },
}


def tokenizer_for(source):
    """One token for each byte, and one for each control token that the template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*re.findall(SPECIAL, source), "<|user|>", "<|system|>", "<|assistant|>"}))
    backend.add_tokens([AddedToken(text, normalized=False) for text in sorted(set(re.findall(NOT_SPECIAL, source)))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


@cache
def chat_format(name, **options):
    if name == "smollm2-real":
        return ChatFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), **options)
    return ChatFormat(tokenizer_for(TEMPLATES[name]), **options)


def scripted(chat, *replies, **options):
    """A session whose model writes `replies`: texts, or lists of ids."""
    chat = chat_format(chat) if isinstance(chat, str) else chat
    ids = [chat.tokenizer.encode(r, add_special_tokens=False) if isinstance(r, str) else r for r in replies]
    return Session(ScriptedEngine(ids), chat, **options)


def prompt(session, turn=-1):
    return session.chat_format.tokenizer.decode(session.engine.requests[turn].prompt)


def runs(segment, mask):
    """The stretches of a segment's ids that have this mask."""
    groups = groupby(zip(segment.ids, segment.mask, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in group] for value, group in groups if value == mask]


def trained(session):
    decode = session.chat_format.tokenizer.decode
    return [[decode(run) for run in runs(segment, 1)] for segment in session.trajectory().segments]


def assert_exact(session):
    """Every trained token has the very context that it was sampled in, and is trained once."""
    trajectory = session.trajectory()
    prompts = [list(request.prompt) for request in session.engine.requests]
    for turn in trajectory.turns:
        segment = trajectory.segments[turn.segment]
        asked = [i for i, ids in enumerate(prompts) if ids == segment.ids[: turn.start]]
        sampled = segment.ids[turn.start : turn.end]
        assert any(list(session.engine.replies[i][: len(sampled)]) == sampled for i in asked)
        assert all(segment.mask[turn.start : turn.end])
    assert sum(sum(s.mask) for s in trajectory.segments) == sum(turn.end - turn.start for turn in trajectory.turns)
    for s in trajectory.segments:
        assert len(s.ids) == len(s.mask) == len(s.logprobs) == len(s.versions) == len(s.temperatures)


def user(content):
    return {"role": "user", "content": content}


def call(arguments, call_id="call00001", name="weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def results(message, *contents):
    calls = zip(message["tool_calls"], contents, strict=True)
    return [{"role": "tool", "tool_call_id": c["id"], "name": c["function"]["name"], "content": x} for c, x in calls]


def called(message):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", [])]


def hermes(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"
