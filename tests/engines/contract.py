"""What every engine must do. A subclass gives the fixture `subject`, whose engine holds `variant(0)`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pytest
import torch
import transformers

from agentrl.engines.protocol import Request
from agentrl.errors import EngineError
from agentrl.sampling import Sampling
from tests.architectures import naive_logprobs
from tests.commands import toy

VOCABULARY, CONTEXT = len(toy.WORDS), 2048
PROMPT = [3 + number % 11 for number in range(300)]
"""Long enough to fill whole blocks of a paged cache."""


@cache
def variant(seed):
    """Its embeddings are tied, and it has no end token, so a reply is as long as it is allowed to be."""
    torch.manual_seed(seed)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"])
    sizes = toy.SIZES | {"vocab_size": VOCABULARY, "head_dim": 64, "max_position_embeddings": CONTEXT}
    config = transformers.LlamaConfig(**sizes, **ends, initializer_range=0.2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def save_model(folder):
    toy.save_model(folder)
    variant(0).save_pretrained(folder)
    # An engine that consulted this would be greedy.
    transformers.GenerationConfig(do_sample=True, top_k=1, max_new_tokens=2).save_pretrained(folder)
    return str(folder)


def request(prompt=PROMPT, tokens=6, stop_ids=(), top_logprobs=0, **sampling):
    sampling = Sampling(max_new_tokens=tokens, **{"seed": 0} | sampling)
    return Request(prompt=list(prompt), sampling=sampling, stop_ids=frozenset(stop_ids), top_logprobs=top_logprobs)


def ids_of(generation):
    return [token.id for token in generation.tokens]


def assert_exact(asked, generation, models):
    """Each token's logprob is that of a plain pass of the model that `models` has for its version."""
    ids, temperature = [*asked.prompt, *ids_of(generation)], asked.sampling.logprob_temperature
    plain = {v: naive_logprobs(model, ids, temperature)[len(asked.prompt) - 1 :] for v, model in models.items()}
    assert {token.version for token in generation.tokens} == set(models)
    expected = [plain[token.version][at].item() for at, token in enumerate(generation.tokens)]
    assert [token.logprob for token in generation.tokens] == pytest.approx(expected, abs=2e-3)


async def under_way(engine, asked, count=5):
    seen = []
    reply = asyncio.create_task(engine.generate(asked, seen.append))
    while len(seen) < count and not reply.done():
        await asyncio.sleep(0.001)
    return reply, seen


@dataclass
class Subject:
    engine: Any
    update: Callable[[dict, int], Awaitable[None]]
    busy: Callable[[], Awaitable[bool]]
    """Whether it is still working on anything."""


class EngineContract:
    @pytest.mark.parametrize("temperature", [0, 0.5, 1.0])
    async def test_logprobs_are_the_models_at_the_temperature(self, subject, temperature):
        asked, seen = request(tokens=20, temperature=temperature), []
        generation = await subject.engine.generate(asked, seen.append)
        assert (generation.tokens, len(seen), generation.finish) == (seen, 20, "length")
        assert_exact(asked, generation, {0: variant(0)})

    async def test_a_seed_fixes_the_reply_in_any_batch(self, subject):
        alone = await subject.engine.generate(request(tokens=12, seed=3))
        crowd = await asyncio.gather(*(subject.engine.generate(request(tokens=12, seed=seed)) for seed in range(8)))
        assert ids_of(crowd[3]) == ids_of(alone)
        assert len({tuple(ids_of(each)) for each in crowd}) == 8

    @pytest.mark.parametrize("sampling", [{}, {"top_k": 2}, {"top_p": 0.5}, {"temperature": 0}], ids=str)
    async def test_samples_follow_the_settings_and_not_the_generation_config(self, subject, sampling):
        shares, order = variant(0)(torch.tensor([[5, 9]])).logits[0, -1].detach().softmax(-1).sort(descending=True)
        nucleus = int((shares.cumsum(0) - shares < sampling.get("top_p", 2)).sum())
        shares[1 if "temperature" in sampling else sampling.get("top_k", nucleus) :] = 0
        replies = await asyncio.gather(
            *(subject.engine.generate(request([5, 9], 1, seed=s, **sampling)) for s in range(400))
        )
        counts = Counter(ids_of(reply)[0] for reply in replies)
        assert set(counts) <= set(order[shares > 0].tolist())
        assert [counts[i] / 400 for i in order.tolist()] == pytest.approx((shares / shares.sum()).tolist(), abs=0.09)

    async def test_a_stop_token_is_kept_and_is_no_truncation_even_at_the_cap(self, subject):
        free = ids_of(await subject.engine.generate(request(tokens=10)))
        length = free.index(free[-1]) + 1
        for cap in (length, 50):
            stopped = await subject.engine.generate(request(tokens=cap, stop_ids=[free[-1]]))
            assert (ids_of(stopped), stopped.finish) == (free[:length], "stop")

    async def test_alternatives_are_the_likeliest_whatever_was_sampled(self, subject):
        generation = await subject.engine.generate(request(tokens=12, top_logprobs=3, temperature=2.0))
        logits = variant(0)(torch.tensor([PROMPT + ids_of(generation)])).logits[0, len(PROMPT) - 1 : -1]
        best = (logits / 2).log_softmax(-1).topk(3)
        found = torch.tensor([token.alternatives for token in generation.tokens])
        assert found[..., 0].tolist() == best.indices.tolist()
        torch.testing.assert_close(found[..., 1], best.values, atol=2e-3, rtol=0)
        assert any(token.id not in dict(token.alternatives) for token in generation.tokens)

    @pytest.mark.parametrize(
        ("prompt", "cause"), [([], "empty"), ([VOCABULARY], "vocabulary"), ([1] * 3000, f"takes {CONTEXT}")]
    )
    async def test_a_bad_request_fails_alone(self, subject, prompt, cause):
        asked = [request([1]), request(prompt)]
        good, bad = await asyncio.gather(*map(subject.engine.generate, asked), return_exceptions=True)
        assert len(good.tokens) == 6
        assert isinstance(bad, EngineError) and cause in str(bad)

    async def test_cancelling_and_a_callback_that_raises_stop_the_work_and_spare_the_others(self, subject):
        long, other = request(tokens=1700), request(tokens=30, seed=1)
        cancelled, seen = await under_way(subject.engine, long)
        spared = asyncio.create_task(subject.engine.generate(other))
        assert await subject.busy()
        cancelled.cancel()
        with pytest.raises(ZeroDivisionError):
            await subject.engine.generate(long, lambda token: 1 / 0)
        assert_exact(other, await spared, {0: variant(0)})
        await subject.engine.generate(request(tokens=20))
        assert not await subject.busy()
        assert len(seen) < 100

    async def test_new_weights_reach_a_reply_in_flight_and_the_cached_prompt(self, subject):
        asked = request(tokens=400)
        reply, seen = await under_way(subject.engine, asked)
        await subject.update(dict(variant(1).named_parameters()), 1)
        generation = await reply
        assert (generation.tokens, len(seen)) == (seen, 400)
        assert [token.version for token in seen] == sorted(token.version for token in seen)
        assert_exact(asked, generation, {0: variant(0), 1: variant(1)})
        again = replace(asked, sampling=Sampling(max_new_tokens=5))
        assert_exact(again, await subject.engine.generate(again), {1: variant(1)})

    async def test_a_missing_tensor_changes_nothing(self, subject):
        weights = dict(variant(1).named_parameters())
        del weights["model.norm.weight"]
        with pytest.raises(EngineError, match=r"model\.norm\.weight"):
            await subject.update(weights, 1)
        assert_exact(request(), await subject.engine.generate(request()), {0: variant(0)})
