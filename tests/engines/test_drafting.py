"""Guessed tokens save passes, and change nothing that a caller sees."""

import asyncio
import random
from unittest.mock import patch

import pytest

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.drafting import Drafter
from tests.architectures import VOCABULARY, policy_of, stock_model
from tests.engines.test_embedded import assert_exact, engine_of, ids_of, request
from tests.engines.test_kernels import compiled_engine, wide_model


async def play(engine, seed):
    """Groups of episodes at a low temperature, so that they repeat each other in part. Returns each reply."""
    passes, step = [], engine.decoder.step
    engine.decoder.step = lambda sequences: passes.append(1) or step(sequences)

    async def episode(number, context):
        rng, turns = random.Random(f"{seed} {number}"), []
        for _ in range(2):
            options = rng.choice([{}, {}, {"top_p": 0.9}, {"stop_ids": rng.sample(range(VOCABULARY), 8)}])
            asked = request(context, rng.randint(1, 24), seed=number, temperature=rng.choice([0, 0.1]), **options)
            turns.append(await engine.generate(asked))
            context = [*context, *ids_of(turns[-1]), 3]
        return turns

    turns = []
    for group in range(2):
        for each in await asyncio.gather(*(episode(4 * group + member, [seed, 5, 7]) for member in range(4))):
            turns += each
    return turns, len(passes)


@pytest.mark.parametrize(("seed", "name"), [(0, "llama"), (1, "gpt-oss, sinks and experts")])
async def test_a_seed_gives_the_same_tokens_and_experts_in_fewer_passes(seed, name):
    model = stock_model(name)
    drafting = engine_of(model)
    drafting.decoder.drafter = Drafter(())
    expected, plain_passes = await play(engine_of(model), seed)
    first, _ = await play(drafting, seed)
    await drafting.update_weights(dict(model.named_parameters()), 0)
    again, passes = await play(drafting, seed)
    for reply, plain in zip(first + again, expected * 2, strict=True):
        assert (ids_of(reply), reply.finish) == (ids_of(plain), plain.finish)
        assert [token.routes for token in reply.tokens] == [token.routes for token in plain.tokens]
        assert [t.logprob for t in reply.tokens] == pytest.approx([t.logprob for t in plain.tokens], abs=1e-3)
    assert passes < 0.9 * plain_passes


async def test_a_wrong_guess_leaves_nothing_in_the_cache():
    model = stock_model()
    engine, asked = engine_of(model), request([1, 2, 3], 100)
    engine.decoder.drafter = Drafter(())
    engine.decoder.drafter.draft = lambda sequence, rows: [9, 9, 9]
    assert_exact(model, asked, await engine.generate(asked))
    assert engine.decoder.computed_tokens > 300
    assert engine.decoder.cache.highest_page == 2


async def test_the_compiled_engine_guesses_a_repeated_reply_under_the_weights_that_it_has_now():
    asked, engine = request(range(5), 40, temperature=0), compiled_engine(wide_model())
    for version, seed in enumerate([0, 0, 1]):
        model = wide_model(seed=seed)
        await engine.update_weights(dict(model.named_parameters()), version)
        with patch.object(engine.decoder, "step", wraps=engine.decoder.step) as step:
            assert_exact(model, asked, await engine.generate(asked))
        assert version != 1 or step.call_count < 20


def test_guesses_stop_where_they_keep_being_wrong_and_never_hold_a_placeholder():
    policy, rng, drafter = policy_of(stock_model()), random.Random(0), Drafter([50])
    repeating = Decoding.begin(request([1, 2, 3, 4, 50] * 3 + [1, 2], 500), policy)
    for token in [3, 4, 50, 1, 2] * 8:
        drafter.draft(repeating, 1)
        repeating.append(token)
    assert drafter.draft(repeating, 1) == [3, 4]

    noise, drafted = Decoding.begin(request([1], 500), policy), []
    for _ in range(400):
        drafted.append(len(drafter.draft(noise, 1)))
        noise.append(rng.randrange(40))
    assert sum(drafted[200:]) < 5
