"""Truncated and constrained samples: the sampler and the trainer normalise over the same tokens."""

import asyncio
import copy
import json
from dataclasses import replace
from unittest import SkipTest

import numpy as np
import pytest
import torch

import agentrl
from agentrl.engines.embedded import sampler
from agentrl.engines.grammar import Grammar, vocabulary_of
from agentrl.errors import ConfigError, EngineError
from agentrl.models import allowed
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.store import read_episodes
from agentrl.store.token_fields import from_buffer, to_array
from agentrl.testing.backend_contract import BackendContract
from agentrl.trainers.backend import check_reads_allowed
from agentrl.trajectory import BYTES, Segment
from examples.custom_backend import SGDBackend
from tests.architectures import assert_same_gradients, policy_of
from tests.commands.toy import save_model, toy_recipe
from tests.engines.constrained import byte_model, byte_tokenizer, engine_of, naive_logprobs_over_allowed
from tests.engines.contract import ids_of, request

PROMPT = [70, 71, 72]
LARGE_VOCABULARY = 250_003


def under(lark, tokens=14, **sampling):
    end = byte_tokenizer().eos_token_id
    grammar = Grammar(lark=f"start: {lark} <[{end}]>", vocabulary=vocabulary_of(byte_tokenizer()))
    return replace(request(PROMPT, tokens, [end], **sampling), grammar=grammar)


@pytest.mark.parametrize("count", [1, 256, 257, 20_000, LARGE_VOCABULARY - 2000])
def test_a_set_reads_back_and_takes_little_room(count):
    ids = np.random.default_rng(count).permutation(LARGE_VOCABULARY)[:count]
    packed = allowed.from_ids(ids)
    bitmap = allowed.bitmap_of(packed, LARGE_VOCABULARY)
    assert (
        allowed.ids_of(packed).tolist() == sorted(ids) == np.unpackbits(bitmap, bitorder="little").nonzero()[0].tolist()
    )
    assert allowed.from_bitmap(bitmap.tobytes()) == packed
    assert len(packed) <= min(5 * min(count, LARGE_VOCABULARY - count), LARGE_VOCABULARY // 8)


def test_a_long_episode_stores_each_distinct_set_once():
    rng = np.random.default_rng(0)
    nearly_all = allowed.from_ids(rng.permutation(LARGE_VOCABULARY)[2000:])
    values = [nearly_all] * 20_000 + [b""] * 5000 + [allowed.from_ids(rng.choice(99_999, 9)) for _ in range(5000)]
    stored = to_array(values, BYTES)
    assert stored.nbytes < 400_000
    assert from_buffer(memoryview(stored), BYTES, len(values)) == values
    assert to_array([b""] * 30_000, BYTES).nbytes == 0


@pytest.mark.parametrize("likeliest", [4, 256])
@pytest.mark.parametrize("sampling", [{"top_p": 0.8}, {"top_k": 7}, {"top_k": 20, "top_p": 0.5}, {"top_p": 0.9999}])
async def test_the_recorded_set_is_the_one_that_the_settings_keep(monkeypatch, likeliest, sampling):
    monkeypatch.setattr(sampler, "LIKELIEST", likeliest)
    reply = await engine_of(byte_model()).generate(request(PROMPT, 5, temperature=0.8, top_logprobs=9, **sampling))
    logits = byte_model()(torch.tensor([PROMPT + ids_of(reply)])).logits[0, len(PROMPT) - 1 : -1].detach()
    for row, token in zip(logits, reply.tokens, strict=True):
        best, ids = (row.double() / 0.8).topk(sampling.get("top_k", len(row)))
        shares = best.softmax(0)
        kept = ids[shares.cumsum(0) - shares < sampling.get("top_p", 1)].tolist()
        assert allowed.ids_of(token.allowed).tolist() == sorted(kept)
        assert [other for other, _ in token.alternatives] == kept[:9]


async def test_sampler_and_trainer_agree_and_the_gradient_is_the_naive_one():
    """The replies share a prompt, so one node predicts tokens from several sets."""
    schema = json.dumps({"type": "array", "items": {"enum": ["yes", "no", 12]}, "minItems": 1})
    kinds = [{}, {"top_p": 0.7}, {"top_k": 3, "temperature": 0.6}, {"top_p": 0.999, "temperature": 2.0}]
    requests = [request(PROMPT, 6, seed=seed, **kind) for seed, kind in enumerate(kinds)]
    requests += [under(f"%json {schema}", **kind) for kind in kinds] + [under('"a" /[^b]*/ "b"', temperature=0)]
    engine = engine_of(byte_model())
    replies = await asyncio.gather(*map(engine.generate, requests))
    pairs = [(reply.tokens, asked.sampling.logprob_temperature) for asked, reply in zip(requests, replies, strict=True)]
    segments = [Segment().add_given(PROMPT).add_sampled(*pair) for pair in pairs]

    naive_model = copy.deepcopy(byte_model())
    naive = torch.cat([naive_logprobs_over_allowed(naive_model, PROMPT, *pair) for pair in pairs])
    weights = torch.randn(len(naive), generator=torch.Generator().manual_seed(0))
    (naive * weights).sum().backward()
    policy = policy_of(copy.deepcopy(byte_model()))
    trees = []
    for tree in logprobs_by_tree(policy, segments, None):
        (tree.logprobs * weights[tree.places]).sum().backward()
        trees.append(tree)

    sampled = torch.tensor([token.logprob for tokens, _ in pairs for token in tokens])
    torch.testing.assert_close(end_to_end(trees, "logprobs"), sampled, atol=1e-4, rtol=0)
    torch.testing.assert_close(naive, sampled, atol=1e-4, rtol=0)
    assert_same_gradients({name: p.grad for name, p in policy.model.named_parameters()}, naive_model)


async def test_forced_tokens_carry_no_gradient():
    reply = await engine_of(byte_model()).generate(under('"forced"'))
    assert byte_tokenizer().decode(ids_of(reply)) == "forced</s>"
    policy = policy_of(copy.deepcopy(byte_model()))
    for tree in logprobs_by_tree(policy, [Segment().add_given(PROMPT).add_sampled(reply.tokens)], None):
        assert not tree.logprobs.any() and not tree.entropy.any()
        tree.logprobs.sum().backward()
    assert not any(parameter.grad.any() for parameter in policy.model.parameters())


async def test_an_interrupted_reply_goes_on_in_its_grammar():
    engine = engine_of(byte_model())
    asked = under('"ab" /[0-9]{3}/ "cd"')
    first = (await engine.generate(asked)).tokens[:3]
    rest = await engine.generate(asked.after(first))
    text = byte_tokenizer().decode([token.id for token in first + rest.tokens])
    assert text[:2] + text[5:] == "abcd</s>" and text[2:5].isdigit()


async def test_a_grammar_that_gives_up_fails_only_its_own_reply():
    engine = engine_of(byte_model())
    stuck = under('"a" endless\nendless: endless "b"\nunused: ')
    results = await asyncio.gather(engine.generate(stuck), engine.generate(request(PROMPT)), return_exceptions=True)
    assert isinstance(results[0], EngineError) and "could not be held" in str(results[0])
    assert len(results[1].tokens) == 6


def test_a_run_trains_under_top_p_and_top_k_with_a_reference_and_old_logprobs(tmp_path):
    settings = {"top_p": 0.8, "top_k": 12, "kl_coef": 0.01, "updates_per_step": 2, "steps": 3}
    settings["learning_rate"] = 1e-8  # so that any KL comes from how the reference is normalised
    settings["reward"] = lambda trajectory, task: sum(trajectory.final_answer.encode()) % 2
    run = agentrl.train(toy_recipe(save_model(tmp_path / "toy"), **settings), tmp_path / "run")
    steps = [row for row in run.metrics if "grad_norm" in row]
    assert len(steps) == 3 and all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in steps)
    assert steps[0]["kl"] < 1e-6
    [segment] = next(read_episodes(tmp_path / "run/store")).trajectory.segments
    assert all(0 < len(allowed.ids_of(each)) <= 12 for each in segment.sampled("allowed"))


class Ignoring(SGDBackend):
    def logprobs(self, segments, reference=False):
        return super().logprobs([replace(segment, allowed=[]) for segment in segments], reference)

    def update(self, batch, loss):
        raise AssertionError("it was given truncated samples")


def test_the_contract_skips_the_sets_only_for_a_backend_that_ignores_them(tmp_path):
    model = save_model(tmp_path)
    check_reads_allowed(SGDBackend(model, BackendContract.settings))
    contract = BackendContract()
    contract.backend = Ignoring(model, BackendContract.settings)
    with pytest.raises(SkipTest, match=r"ignores `Segment\.allowed`"):
        contract.test_logprobs_are_normalised_over_the_allowed_tokens()


def test_a_backend_that_ignores_the_sets_is_refused_before_it_trains(tmp_path):
    recipe = toy_recipe(save_model(tmp_path / "toy"), top_p=0.99, backend=Ignoring, eval_tasks=None, eval_samples=1)
    with pytest.raises(ConfigError, match=r"ignores `Segment\.allowed`"):
        agentrl.train(recipe, tmp_path / "run")
