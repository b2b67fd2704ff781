"""Truncated and constrained samples on a real vLLM: each token's logprob is the model's over its recorded set."""

import asyncio
import json
from contextlib import aclosing, closing
from dataclasses import replace

import jsonschema
import pytest
import pytest_asyncio
import torch

from agentrl.engines.grammar import Grammar, vocabulary_of
from agentrl.engines.pool import LocalReplica
from agentrl.engines.vllm import allowed_tokens
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.server import VllmServer
from agentrl.errors import ConfigError
from agentrl.models.allowed import ids_of as allowed_ids
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights
from tests.engines.constrained import byte_model, byte_tokenizer, naive_logprobs_over_allowed, save_byte_model
from tests.engines.contract import ids_of, request, under_way
from tests.vllm.kit import launch

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]

SCHEMA = {
    "type": "object",
    "properties": {"note": {"type": "string", "pattern": "^[a-z ]{150}$"}, "size": {"enum": [1, 20]}},
    "required": ["note", "size"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
PROMPT = [70, 71, 72, 73]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pool(tmp_path_factory):
    model = ModelFacts.load(save_byte_model(tmp_path_factory.mktemp("bytes")))
    folder = tmp_path_factory.mktemp("run")
    async with (
        VllmServer.start(launch(model.name, log=folder / "vllm", transfer="disk")) as server,
        aclosing(await VllmEngine.connect(server.address, model, "disk")) as engine,
    ):
        with closing(VllmPool(LocalReplica(engine), None, "disk", model.name, folder)) as pool:

            async def advance(tensors=None):
                tensors = tensors or dict(byte_model(pool.version + 1).named_parameters())
                await pool.update_weights(PlainWeights(tensors, lambda: model_skeleton(model.name)), pool.version + 1)

            pool.advance = advance
            yield pool


def under_schema(**sampling):
    tokenizer = byte_tokenizer()
    lark = f"start: %json {json.dumps(SCHEMA)} <[{tokenizer.eos_token_id}]>"
    grammar = Grammar(lark=lark, vocabulary=vocabulary_of(tokenizer))
    return replace(request(PROMPT, 300, [tokenizer.eos_token_id], **sampling), grammar=grammar)


def assert_exact(asked, reply):
    for version in {token.version for token in reply.tokens}:
        plain = naive_logprobs_over_allowed(byte_model(version), asked.prompt, reply.tokens, asked.sampling.temperature)
        own = [at for at, token in enumerate(reply.tokens) if token.version == version]
        assert [reply.tokens[at].logprob for at in own] == pytest.approx(plain[own].tolist(), abs=1e-4)


@pytest.mark.parametrize("sampling", [{"top_p": 0.6}, {"top_k": 5}, {"top_k": 64, "top_p": 0.9, "temperature": 0.7}])
async def test_the_kept_tokens_are_reported(pool, sampling):
    asked = request(PROMPT, 12, top_logprobs=2, **sampling)
    reply = await pool.engine.generate(asked)
    assert_exact(asked, reply)
    assert all(1 <= len(allowed_ids(token.allowed)) <= sampling.get("top_k", 64) for token in reply.tokens)
    assert all(len(token.alternatives) <= 2 for token in reply.tokens)


@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.9}])
async def test_a_reply_keeps_to_its_grammar_across_an_update(pool, sampling):
    requests = [under_schema(seed=seed, **sampling) for seed in range(3)]
    started = await asyncio.gather(*(under_way(pool.engine, asked, 10) for asked in requests))
    await pool.advance()
    replies = await asyncio.gather(*(reply for reply, _ in started))
    assert any(len({token.version for token in reply.tokens}) == 2 for reply in replies)
    for asked, reply in zip(requests, replies, strict=True):
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(byte_tokenizer().decode(ids_of(reply)[:-1])), SCHEMA)
        assert_exact(asked, reply)
        assert reply.tokens[0].logprob == pytest.approx(0, abs=1e-6)


async def test_the_server_allows_what_agentrl_records_in_free_text_and_open_json(pool):
    tokenizer = byte_tokenizer()
    closer = tokenizer.convert_tokens_to_ids("</think>")
    for body in [f"/(?s:.*)/ <[{closer}]>", '%json {"type": "array", "minItems": 9, "items": {"type": "string"}}']:
        grammar = Grammar(lark=f"start: {body} <[{tokenizer.eos_token_id}]>", vocabulary=vocabulary_of(tokenizer))
        asked = replace(request(PROMPT, 400, [tokenizer.eos_token_id], temperature=2.0), grammar=grammar)
        assert_exact(asked, await pool.engine.generate(asked))


async def test_a_server_that_cannot_list_the_kept_tokens_is_refused(pool, monkeypatch):
    monkeypatch.setattr(allowed_tokens, "SPARE_LOGPROBS", 20)
    with pytest.raises(ConfigError, match="--max-logprobs 70"):
        await pool.engine.generate(request(PROMPT, 1, top_p=0.9))


async def test_ties_beyond_the_list_leave_the_logprobs_exact(pool):
    weights = dict(byte_model(0).named_parameters())
    head = weights["lm_head.weight"].detach().clone()
    head[3:] = 0  # All but three tokens tie.
    tied = weights | {"lm_head.weight": head}
    await pool.advance(tied)
    asked = request(PROMPT, 12, top_k=8)
    reply = await pool.engine.generate(asked)
    logits = torch.func.functional_call(byte_model(0), tied, torch.tensor([PROMPT + ids_of(reply)])).logits
    for row, token in zip(logits[0, len(PROMPT) - 1 :], reply.tokens, strict=False):
        kept = allowed_ids(token.allowed).tolist()
        assert token.logprob == pytest.approx(row[kept].log_softmax(0)[kept.index(token.id)].item(), abs=1e-4)
        assert kept == [token.id] or kept == (row > 0).nonzero()[:, 0].tolist()
