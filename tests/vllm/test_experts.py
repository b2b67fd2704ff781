"""Router replay on vLLM. Its CPU build cannot report experts, so a stand-in does, as vLLM's source has it."""

import asyncio
import base64
import io
import json
import subprocess
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest

import agentrl
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.server import Launch
from agentrl.engines.vllm.token_api import GENERATE
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.trajectory import Segment
from tests.chat.kit import chat_format, user
from tests.commands import toy
from tests.distributed.kit import until
from tests.engines.contract import request
from tests.models.test_router_replay import mixture
from tests.vllm.kit import PYTHON

MODEL = ModelFacts(
    name="m",
    vocabulary=99,
    context=None,
    end_ids=frozenset(),
    banned_ids=(),
    image_id=None,
    spelling=([], ""),
    reports_experts=True,
)
PROMPT = [5, 6, 7, 8]


def routes(start, end, version):
    """Two layers with two experts each, which tell the position and the weights."""
    return np.array([[[100 + version, at], [at, 200]] for at in range(start, end)], np.uint8).reshape(-1, 2, 2)


def event(ids, finish=None, table=None):
    encoded = io.BytesIO()
    if table is not None:
        np.save(encoded, table)
    content = [{"token_id": each, "logprob": -1.0, "rank": 1, "top_logprobs": []} for each in ids]
    choice = {"index": 0, "token_ids": ids, "logprobs": {"content": content}, "finish_reason": finish}
    return {"choices": [choice | {"routed_experts": base64.b64encode(encoded.getvalue()).decode() or None}]}


class Server:
    """Reports experts only with a request's last event. Its first request stalls after three tokens."""

    url = "stand-in"
    pass_seconds = 60

    def __init__(self, can_abort=True):
        self.version = 0
        self.starts = []
        self._can_abort = can_abort
        self._aborted = asyncio.Event()

    async def post(self, path, body=None):
        if path == "/abort_requests" and not self._can_abort:
            raise agentrl.errors.EngineError("404")
        if path == "/abort_requests":
            self._aborted.set()
        if path.startswith("/sleep"):
            self.version += 1

    async def events(self, path, body):
        assert path == GENERATE
        params = body["sampling_params"]
        start = params["routed_experts_prompt_start"]
        self.starts.append(start)
        stalls = len(self.starts) == 1 and params["max_tokens"] > 3
        count = 3 if stalls else params["max_tokens"]
        table = routes(start, len(body["token_ids"]) + count - 1, self.version)
        for _ in range(count if stalls else count - 1):
            yield event([9])
        if stalls:
            await self._aborted.wait()
        yield event([], "abort", table) if stalls else event([9], "length", table)


def expected(*parts):
    return [row.tobytes() for part in parts for row in np.sort(routes(*part))] + [b""]


async def test_a_reply_brings_the_experts_that_are_not_yet_known():
    async with aclosing(VllmEngine(Server(), MODEL, "m", None)) as engine:
        reply = await engine.generate(replace(request(PROMPT, 3), routes_from=2))
    assert Segment().add_given(PROMPT).add_sampled(reply.tokens).experts == [b"", b"", *expected((2, 6, 0))]


@pytest.mark.parametrize("can_abort", [True, False])
async def test_an_interrupted_reply_keeps_the_experts_that_sampled_its_start(can_abort):
    server = Server(can_abort)
    seen = []
    async with aclosing(VllmEngine(server, MODEL, "m", None)) as engine:
        reply = asyncio.create_task(engine.generate(request(PROMPT, 8), seen.append))
        await until(lambda: len(seen) == 3)
        await engine.sleep()
        await engine.wake()
        await reply
    cut = 6 if can_abort else 0
    assert server.starts == [0, cut]
    assert Segment().add_given(PROMPT).add_sampled(seen).experts == expected((0, cut, 0), (cut, 11, 1))


async def test_replies_that_stop_strings_cut_have_their_experts_too():
    chat = chat_format("qwen2_5")
    model = replace(MODEL, vocabulary=len(chat.tokenizer))
    history = [{"role": "system", "content": "."}, user("a")]
    async with aclosing(VllmEngine(Server(), model, "m", None)) as engine:
        session = Session(engine, chat, sampling=Sampling(max_new_tokens=8))
        for kept in (2, 4, 3):  # the last turn forks
            history = [*history[:kept], user("c")]
            reply = await session.complete(history, stop=chat.tokenizer.decode([9, 9]))
            assert reply.stop_string
            history.append(reply.message)
    segments = session.trajectory().segments
    assert len(segments) == 2
    for segment in segments:
        assert segment.experts == expected((0, len(segment.ids) - 1, 0))


def test_a_started_server_is_told_to_report_them_where_it_can():
    flag = "--enable-return-routed-experts"
    assert flag in Launch(model="m", reports_experts=True).command("socket")
    assert flag not in Launch(model="m", reports_experts=True, threads=1).command("socket")
    assert flag not in Launch(model="m").command("socket")


THROUGH_VLLMS_CLASSES = """
import json, sys, numpy
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest, GenerateTokensStreamChoice
from vllm.utils.serial_utils import numpy2base64

given = json.load(sys.stdin)
assert GenerateRequest(**given["body"]).sampling_params.routed_experts_prompt_start == 2
experts = numpy2base64(numpy.array(given["table"], "uint8"))
print(GenerateTokensStreamChoice(**given["choice"] | {"routed_experts": experts}).model_dump_json())
"""


@pytest.mark.vllm
async def test_the_stand_in_speaks_as_vllms_own_classes_do():
    class Translated(Server):
        async def events(self, path, body):
            given = {"body": body, "table": routes(2, 4, 0).tolist(), "choice": event([9], "length")["choices"][0]}
            command = [PYTHON, "-c", THROUGH_VLLMS_CLASSES]
            printed = await asyncio.to_thread(subprocess.check_output, command, input=json.dumps(given), text=True)
            yield {"choices": [json.loads(printed.splitlines()[-1])]}

        async def text(self, path):
            return ""

    async with aclosing(VllmEngine(Translated(), MODEL, "m", None)) as engine:
        reply = await engine.generate(replace(request(PROMPT, 1), routes_from=2))
    assert Segment().add_given(PROMPT).add_sampled(reply.tokens).experts[2:] == expected((2, 4, 0))


@pytest.mark.vllm
def test_a_mixture_trains_on_the_real_vllm_with_matching_logprobs_after_each_update(tmp_path):
    folder = toy.save_model(tmp_path / "toy")
    sizes = {"hidden_size": 64, "head_dim": 64, "moe_intermediate_size": 64, "max_position_embeddings": 2048}
    sizes["shared_expert_intermediate_size"] = 0  # transformers ignores this key here, but vLLM would add the expert
    mixture(vocab_size=len(toy.WORDS), eos_token_id=0, **sizes).save_pretrained(folder)
    recipe = toy.toy_recipe(folder, steps=3, top_p=0.95, eval_tasks=None, eval_samples=1, cache_gb=0.5)
    recipe = recipe.override(reward=lambda trajectory, task: sum(trajectory.final_answer.encode()) % 2)
    run = agentrl.train(recipe, tmp_path / "run", engine="vllm", vllm_python=PYTHON)
    steps = [row for row in run.metrics if "grad_norm" in row]
    assert len(steps) == 3 and all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in steps)
