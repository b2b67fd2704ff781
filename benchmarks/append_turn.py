"""The cost of adding one turn to a long episode, beside rendering and tokenizing the whole history again.

python -m benchmarks.append_turn
"""

import asyncio
import json
import random
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter

from transformers import AutoTokenizer

from agentrl.chat import ChatFormat
from agentrl.rollouts.session import Session
from agentrl.testing import ScriptedEngine

TURNS, WORDS_PER_RESULT, EPISODES = 128, 456, 5
REPORTED = (16, 64, 128)
WORDS = [
    "the",
    "report",
    "shows",
    "that",
    "sales",
    "in",
    "every",
    "region",
    "rose",
    "after",
    "winter",
    "prices",
    "fell",
]
PARAMETERS = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read a page.", "parameters": PARAMETERS}}]


async def episode(chat: ChatFormat, separators: tuple[str, str]) -> dict[int, tuple[int, float, float]]:
    """For each reported turn: the prompt's tokens, the seconds of a whole `Session.chat`, and the peer's seconds."""
    tokenizer, rng = chat.tokenizer, random.Random(0)
    calls = [json.dumps({"name": "read", "arguments": {"page": page}}, separators=separators) for page in range(TURNS)]
    engine = ScriptedEngine([tokenizer.encode(f"<tool_call>\n{call}\n</tool_call><|im_end|>") for call in calls])
    session, messages, rows = Session(engine, chat), [{"role": "user", "content": "Summarise the report."}], {}
    for turn in range(1, TURNS + 1):
        start = perf_counter()
        reply = await session.chat(messages, TOOLS)
        ours = perf_counter() - start
        if turn in REPORTED:
            start = perf_counter()
            tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False)
            rows[turn] = (len(engine.requests[-1].prompt), ours, perf_counter() - start)
        page = " ".join(rng.choices(WORDS, k=WORDS_PER_RESULT))
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": page}]
    assert len(session.trajectory().segments) == 1
    return rows


async def main() -> None:
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", model_max_length=10**6)
    tokenizer.chat_template = template
    chat = ChatFormat(tokenizer)
    print(f"{'reply spelled':<18}{'turn':>5}{'tokens':>8}{'Session.chat':>15}{'render + tokenize':>20}{'ratio':>8}")
    for spelling, separators in (("as the template", (", ", ": ")), ("its own way", (",", ":"))):
        runs = [await episode(chat, separators) for _ in range(EPISODES)]
        for turn in REPORTED:
            tokens, ours, peer = map(median, zip(*(run[turn] for run in runs), strict=True))
            print(f"{spelling:<18}{turn:>5}{tokens:>8}{ours * 1e3:>12.2f} ms{peer * 1e3:>17.1f} ms{peer / ours:>7.0f}x")


if __name__ == "__main__":
    asyncio.run(main())
