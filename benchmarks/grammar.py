"""Decoding under JSON schemas beside free decoding, on the embedded engine: 32 replies at once, at temperature 1.

Each free reply gets the length of a constrained one, so both sides run batches of the same sizes. Drafting is off,
since it speeds up JSON more than free text, and would hide the cost. Every prompt is new. The constrained side's time
includes making the replies' matchers and recording the allowed tokens.
"""

import argparse
import asyncio
import json
import random
import statistics
import time

import jsonschema
import torch

from agentrl.chat import ChatFormat
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.embedded.tree_decoder import WORTH_COMPILING
from agentrl.engines.protocol import Request
from agentrl.models.pretrained import load_processor
from agentrl.models.process import tune_actor
from agentrl.rollouts.constraints import grammar_for
from agentrl.sampling import Sampling
from benchmarks.workloads import MODEL

PROMPT_TOKENS = 4
"""Few, so that the time is decoding's."""


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def text(most: int) -> dict:
    return {"type": "string", "maxLength": most}


def listed(items: dict, least: int, most: int) -> dict:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


NODE = {"$ref": "#/$defs/node"}
SCHEMAS = [
    record(name=text(40), age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(steps=listed(record(why=text(60), done={"type": "boolean"}), 1, 3)),
    record(kind={"enum": ["a", "é", 3, None]}, share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    record(when={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": r"^[A-Z]{3}-\d{2,4}$"}, note={"anyOf": [text(80), {"type": "null"}]}),
    {"$defs": {"node": record(value=text(10), children=listed(NODE, 0, 1))}, **record(root=NODE)},
    {"oneOf": [record(op={"const": "add"}, by={"enum": [1, 10]}), record(op={"const": "say"}, text=text(50))]},
    {"type": "array", "prefixItems": [text(20), {"type": "boolean"}], "items": False, "minItems": 2},
    record(a=text(30), b=listed({"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}, 0, 4))
    | {"required": ["b"]},
    {"type": "string", "minLength": 20, "maxLength": 200},
]


async def timed(engine: EmbeddedEngine, requests: list[Request]) -> tuple[list, float]:
    engine.decoder.clear()  # or one side would pay for the new memory of both
    start = time.perf_counter()
    replies = await asyncio.gather(*map(engine.generate, requests))
    return replies, time.perf_counter() - start


async def compare(model: str, replies: int, rounds: int) -> None:
    tune_actor(torch.device("cpu"))  # as a run does
    engine = EmbeddedEngine.load(model)
    engine._end_ids = frozenset()
    engine._compute.call(lambda: engine.decoder.expect(WORTH_COMPILING))
    engine.decoder.drafter = None
    chat = ChatFormat(load_processor(model))
    rng = random.Random(0)

    def prompt() -> list[int]:
        return [rng.randrange(100, len(chat.tokenizer) // 2) for _ in range(PROMPT_TOKENS)]

    rates = []
    for _ in range(rounds + 1):
        held = []
        for number in range(replies):
            sampling = Sampling(
                max_new_tokens=400, seed=rng.getrandbits(32), json_schema=SCHEMAS[number % len(SCHEMAS)]
            )
            grammar = await grammar_for(chat, sampling, [], "auto", "")
            held.append(Request(prompt=prompt(), sampling=sampling, stop_ids=chat.stop_ids, grammar=grammar))
        found, held_seconds = await timed(engine, held)
        for request, reply in zip(held, found, strict=True):
            if reply.finish == "stop":
                answer = chat.codec.decode([token.id for token in reply.tokens[:-1]])
                jsonschema.validate(json.loads(answer), request.sampling.json_schema)
        lengths = [len(reply.tokens) for reply in found]
        free = [Request(prompt=prompt(), sampling=Sampling(max_new_tokens=length)) for length in lengths]
        _, free_seconds = await timed(engine, free)
        rates.append((sum(lengths) / held_seconds, sum(lengths) / free_seconds))
    rates = rates[1:]  # the first warms up
    own, peer = map(statistics.median, zip(*rates, strict=True))
    lost = statistics.median(1 - held / free for held, free in rates)
    print(f"grammar: {own:.0f} tokens/s, free {peer:.0f}: {lost:.1%} lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--replies", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(compare(**vars(parser.parse_args())))
