"""Two gloo ranks against the backend in one process. One pair of processes serves most tests, to save starting them."""

import asyncio
import ipaddress
import os
import signal
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import peft
import psutil
import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from agentrl.errors import AgentRLError, ConfigError
from agentrl.models.policy import Policy
from agentrl.rollouts.group import Group
from agentrl.settings import Settings
from agentrl.store import Episodes, ShardedStore
from agentrl.trainers.backend import Batch
from agentrl.trainers.losses import Objective
from agentrl.trainers.stored_batch import StoredBatch, episode_rows, segment_rows
from agentrl.trainers.torch.rank_group import RankGroup
from agentrl.trajectory import Image, StopReason, Trajectory
from tests.architectures import (
    ARCHITECTURES,
    assert_same_gradients,
    branching_segments,
    naive_sampled_logprobs,
    segment,
    stock_model,
)
from tests.models.test_vision import FAMILIES, lay_out
from tests.trainers.kit import RankBackend, torch_backend

BASE = Settings(device="cpu", dtype="float32", learning_rate=1e-2, max_grad_norm=1e9, token_budget=8)
LONG = segment(range(20, 80), [0] * 3 + [1] * 57)
UNEQUAL = [*branching_segments(0, count=5, longest=6), LONG]
"""One rank gets the long one alone, and the other has several trees."""


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def start(model, ranks=2, settings=BASE):
    group = RankBackend(RankGroup.start([{}] * ranks))
    group.load_model(model, settings)
    return closing(group)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    stock_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pair(ray_session, llama):
    with start(llama) as group:
        yield group


@pytest.fixture
def both(pair):
    """The two ranks and a single process, on the same model and settings."""

    def load(folder, **changes):
        settings = replace(BASE, **changes)
        pair.load_model(str(folder), settings)
        return pair, single(folder, settings)

    return load


def single(folder, settings=BASE):
    policy = Policy.load(str(folder), torch.device("cpu"), train_vision=settings.train_vision)
    return torch_backend(policy, settings)


def loss(logprobs, columns):
    """Only the long segment's tree reads the values, so one rank's loss never reaches a critic."""
    losses = -logprobs * columns["advantages"]
    if "values" in columns and len(logprobs) > 50:
        losses = losses + (columns["values"] - 1) ** 2
    return losses, {"entropy": columns["entropy"]}


def batch_of(segments):
    tokens = sum(sum(each.mask) for each in segments)
    columns = {"advantages": torch.linspace(-1, 2, tokens)}
    return Batch(segments=segments, columns=columns, weights=torch.linspace(1, 2, tokens) / max(tokens, 1))


def whole_gradients(backend):
    optimizer = backend.optimizer
    found = {name: total.grad for name, total in optimizer.sums.items() if total.grad is not None}
    return {name: backend.sharding.whole(optimizer.working[name], gradient) for name, gradient in found.items()}


def gradients(group):
    return group.run(whole_gradients)[-1]


def assert_same_step(group, alone, segments, tolerance=1e-4):
    found, expected = (backend.update(batch_of(segments), loss) for backend in (group, alone))
    assert_same_update(group, found, alone, expected, tolerance)
    return found


def assert_same_update(group, found, alone, expected, tolerance=1e-4):
    uneven = {"computed_tokens": 0, "router_mismatch": 0}  # ranks compute some tokens more than once
    assert found | uneven == pytest.approx(expected | uneven, rel=tolerance, abs=1e-6) and found["grad_norm"] > 0
    ours, theirs = gradients(group), whole_gradients(alone)
    scale = max(each.abs().max() for each in theirs.values())
    for name in ours.keys() | theirs.keys():
        torch.testing.assert_close(ours[name], theirs.get(name, 0 * ours[name]), rtol=0, atol=tolerance * scale)


def assert_same_logprobs(first, second, atol=2e-4, **options):
    found, expected = (backend.logprobs(UNEQUAL, **options) for backend in (first, second))
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("segments", [UNEQUAL, [LONG], [segment([1, 2], [0, 0]), LONG]], ids=["unequal", "one", "none"])
def test_two_ranks_give_the_plain_models_gradient_whatever_tokens_each_has(both, llama, segments):
    (group, _), model, batch = both(llama), stock_model(), batch_of(segments)
    expected = naive_sampled_logprobs(model, segments)
    torch.testing.assert_close(group.logprobs(segments), expected, rtol=0, atol=1e-4)
    group.update(batch, loss)
    (-expected * batch.columns["advantages"] * batch.weights).sum().backward()
    assert_same_gradients(gradients(group), model)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"train_tensor_parallel": 2}], ids=str)
def test_ranks_add_up_batches_with_reference_passes_between_them(both, llama, options):
    group, alone = both(llama, kl_coef=0.1, **options)
    parts = [batch_of(segments) for segments in ([LONG], UNEQUAL[:3], UNEQUAL[3:5])]
    for part in parts[:2]:
        group.accumulate(replace(part, weights=8 * part.weights), loss)
        group.logprobs(UNEQUAL, reference=True)
    group.scale_accumulated(1 / 8)
    found = group.update(parts[2], loss)
    whole = Batch(
        segments=[each for part in parts for each in part.segments],
        columns={"advantages": torch.cat([part.columns["advantages"] for part in parts])},
        weights=torch.cat([part.weights for part in parts]),
    )
    assert_same_update(group, found, alone, alone.update(whole, loss))


def test_split_experts_and_matrices_step_and_resume_as_in_one_process(both, tmp_path):
    """test_layouts.py has the sweep."""
    stock_model("qwen3.5 moe").save_pretrained(tmp_path)
    group, alone = both(tmp_path, expert_parallel=2, train_tensor_parallel=2)
    assert_same_step(group, alone, UNEQUAL[:3])
    group.save(tmp_path)
    alone.load(tmp_path)
    torch.testing.assert_close(group.weights().send(dict), alone.weights().send(dict), rtol=0, atol=0)


OPTIONS = {
    "a reference, and clipping": {"kl_coef": 0.1, "max_grad_norm": 0.01},
    "lora": {"lora_rank": 1, "kl_coef": 0.1, "activation_checkpointing": True},  # one rank has no row of lora_A
    "a shared critic": {"algorithm": "ppo", "activation_checkpointing": True},
    "a separate critic": {"algorithm": "ppo", "critic": "separate", "freeze_layers": 1, "kl_coef": 0.1},
}


@pytest.mark.parametrize("name", cases(OPTIONS, "lora"))
def test_every_option_steps_as_in_one_process(both, llama, name):
    group, alone = both(llama, **OPTIONS[name], learning_rate=1e-3, critic_learning_rate=1e-2)
    for _ in range(2):
        if alone.config.kl_coef:
            assert_same_logprobs(group, alone, reference=True)
        assert_same_step(group, alone, UNEQUAL, tolerance=1e-3)
    assert_same_logprobs(group, alone, atol=1e-3)
    if alone.value_head:
        found, expected = (backend.logprobs_and_values(UNEQUAL)[1] for backend in (group, alone))
        assert expected.abs().max() > 0.01
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_steps_and_is_sent_as_its_checkpoint_has_it(both, name, tmp_path):
    stock_model(name).save_pretrained(tmp_path)
    group, alone = both(tmp_path)
    assert group.run(lambda backend: backend.policy.shares_prefixes) == [alone.policy.shares_prefixes] * 2
    torch.testing.assert_close(group.weights().send(dict), load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert_same_step(group, alone, UNEQUAL, tolerance=1e-3)


def test_a_head_that_is_called_in_chunks_on_one_rank_only(both, llama):
    def limit(elements, backend):
        from agentrl.models import tree_logprobs

        before, tree_logprobs.LOGITS_AT_ONCE = tree_logprobs.LOGITS_AT_ONCE, elements
        return before

    group, alone = both(llama, algorithm="ppo", critic="separate")
    usual = group.run(partial(limit, 96 * 25))[0]
    try:
        assert_same_step(group, alone, UNEQUAL)
    finally:
        group.run(partial(limit, usual))


TOWERS = {
    "frozen": {"kl_coef": 0.1},
    "trained": {"train_vision": True, "freeze_layers": 1, "algorithm": "ppo", "critic": "separate"},
    "adapted": {"train_vision": True, "lora_rank": 2, "kl_coef": 0.1},
}


@pytest.mark.parametrize("tower", cases(TOWERS, "frozen", "trained"))
@pytest.mark.parametrize("family", cases(FAMILIES, "qwen3-vl"))
def test_only_one_rank_has_pictures(both, family, tower, tmp_path):
    config, draw = FAMILIES[family]
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config())
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    inputs, tokens = draw(4, 8)
    ids, images = lay_out(5, (Image(digest="a", inputs=inputs), tokens), 6, 7, 8)
    segments = [segment(ids, [0] * (len(ids) - 2) + [1, 1], images=images), LONG]
    group, alone = both(tmp_path, **TOWERS[tower])
    assert_same_step(group, alone, segments, tolerance=1e-3)
    outside = [name for name, gradient in gradients(group).items() if "language" not in name and gradient.any()]
    assert any("vis" in name for name in outside) == (tower != "frozen")


def test_ranks_hold_half_of_float32_masters_and_compute_in_bfloat16(both, tmp_path):
    model = stock_model().bfloat16()
    model.save_pretrained(tmp_path / "start")
    group, alone = both(tmp_path / "start", dtype="bfloat16", learning_rate=1e-6, kl_coef=0.1)
    held = group.run(lambda backend: sum(master.nbytes for master in backend.masters.values()))
    assert held == [2 * model.num_parameters()] * 2
    assert_same_step(group, alone, UNEQUAL, tolerance=0.05)
    assert {tensor.dtype for tensor in group.weights().values()} == {torch.bfloat16}
    group.export(tmp_path / "end")
    exported = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "end", dtype=torch.float32)
    assert (exported.model.norm.weight - 1).abs().median().item() == pytest.approx(1e-6, rel=0.1)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.config.architectures == ["LlamaForCausalLM"]


def test_nothing_to_learn_or_an_infinite_loss_on_one_rank_changes_no_rank(both, llama):
    group, alone = both(llama)
    assert group.update(batch_of([]), loss)["computed_tokens"] == 0 == len(group.logprobs([]))
    batch = batch_of(UNEQUAL)
    batch.columns["advantages"][-1] = torch.inf
    assert group.update(batch, loss)["skipped_updates"] == 1
    assert_same_logprobs(group, alone)


@pytest.mark.parametrize("name", cases(OPTIONS, "a reference, and clipping"))
def test_a_checkpoint_goes_from_two_ranks_to_one_process_and_back(both, llama, name, tmp_path):
    group, alone = both(llama, **OPTIONS[name])
    group.update(batch_of(UNEQUAL), loss)
    for writer, reader, folder in ((group, alone, tmp_path / "two"), (alone, group, tmp_path / "one")):
        folder.mkdir()
        writer.save(folder)
        reader.logprobs(UNEQUAL)
        reader.load(folder)
        assert_same_logprobs(group, alone)
        assert_same_step(group, alone, UNEQUAL[2:])
        assert_same_logprobs(group, alone, atol=1e-3)  # without Adam's moments, the step would be another
        alone.update(batch_of([LONG]), loss)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_checkpoint_resumes_on_another_number_of_ranks(both, llama, ranks, tmp_path):
    group, _ = both(llama)
    group.update(batch_of(UNEQUAL), loss)
    group.save(tmp_path)
    with start(llama, ranks) as other:
        other.load(tmp_path)
        for backend in (group, other):
            backend.update(batch_of(UNEQUAL[2:]), loss)
        assert_same_logprobs(group, other, atol=1e-3)
        torch.testing.assert_close(dict(other.weights()), dict(group.weights()), rtol=0, atol=1e-3)


def test_a_checkpoint_that_is_partial_newer_or_of_another_model_is_refused(both, llama, tmp_path):
    group, alone = both(llama)
    group.save(tmp_path)
    with pytest.raises(ConfigError, match="does not train"):
        single(llama, replace(BASE, freeze_layers=1)).load(tmp_path)
    first, second = tmp_path / "backend.safetensors", tmp_path / "backend-1.safetensors"
    with safe_open(second, "pt") as stored:
        metadata = stored.metadata()
    save_file({k: t.clone() for k, t in load_file(second).items() if "model.norm" not in k}, second, metadata)
    with pytest.raises(ConfigError, match=r"part of weight/model\.norm"):
        alone.load(tmp_path)
    second.unlink()
    with pytest.raises(ConfigError, match="backend-1"):
        alone.load(tmp_path)
    save_file({}, first, {"version": "2"})
    with pytest.raises(ConfigError, match="has format 2"):
        alone.load(tmp_path)


def test_files_that_the_driver_cannot_see_are_an_error(tmp_path):
    ranks = RankGroup([None])
    ranks.run = lambda job: []
    elsewhere = RankBackend(ranks)
    for write in (elsewhere.save, elsewhere.export):
        with pytest.raises(AgentRLError, match="every node must share the run folder"):
            write(tmp_path)


def held_bytes(backend):
    state = [value for each in backend.optimizer.adamw.state.values() for value in each.values()]
    parts = [backend.sharding.part(p) for trunk in backend._trunks() for p in trunk.model.parameters()]
    storages = [tensor.untyped_storage() for tensor in (*parts, *backend.masters.values(), *state)]
    return sum(storage.nbytes() for storage in storages if storage.resizable())


@pytest.mark.parametrize("where", cases(["ranks", "one process"], "one process"))
@pytest.mark.parametrize("options", [{"dtype": "bfloat16", "algorithm": "ppo"}, {"lora_rank": 2}], ids=str)
def test_an_offloaded_backend_holds_nothing_yet_saves_sends_and_goes_on(both, llama, where, options, tmp_path):
    group, alone = both(llama, kl_coef=0.1, **options)
    backend, run = (group, group.run) if where == "ranks" else (alone, lambda job: [job(alone)])
    backend.update(batch_of(UNEQUAL), loss)
    before, weights = backend.logprobs(UNEQUAL), backend.weights().send(lambda ts: {n: t.clone() for n, t in ts})
    assert min(run(held_bytes)) > 0
    backend.offload()
    backend.offload()
    backend.save(tmp_path)
    backend.export(tmp_path / "model")
    torch.testing.assert_close(backend.weights().send(dict), weights, rtol=0, atol=0)
    assert not any(run(held_bytes))
    assert torch.equal(backend.logprobs(UNEQUAL), before)
    backend.update(batch_of(UNEQUAL), loss)
    after = backend.logprobs(UNEQUAL)
    backend.load(tmp_path)
    backend.update(batch_of(UNEQUAL), loss)
    assert torch.equal(backend.logprobs(UNEQUAL), after) and not torch.equal(after, before)


def test_weights_leave_from_the_first_rank_whole_or_as_an_adapter(both, llama, tmp_path):
    group, _ = both(llama, lora_rank=3, engine="vllm")
    group.update(batch_of(UNEQUAL), loss)
    weights, merged = group.weights(), stock_model()
    assert weights.send(lambda tensors: (next(tensors), os.getpid()))[1] == group.run(lambda _: os.getpid())[0]
    with pytest.raises(ZeroDivisionError):  # and the ranks live on
        weights.send(lambda tensors: (next(tensors), 1 / 0))
    weights.save_adapter(tmp_path)
    assert "_tensors" not in vars(weights) and "FSDP" not in (tmp_path / "adapter_config.json").read_text()
    assert merged.load_state_dict(weights.send(dict), strict=False).missing_keys == ["lm_head.weight"]
    for model in (merged, peft.PeftModel.from_pretrained(stock_model(), tmp_path).eval()):
        torch.testing.assert_close(naive_sampled_logprobs(model, UNEQUAL), group.logprobs(UNEQUAL), rtol=0, atol=1e-4)


async def test_ranks_read_their_own_rows_and_share_groups_by_distinct_tokens(both, llama, monkeypatch):
    alike = [segment([*range(1, 21), last], [0] * 20 + [1]) for last in range(4)]
    apart = [segment(range(first, first + 12), [0] * 10 + [1, 1]) for first in range(30, 34)]
    contents = [alike, apart, [replace(each, ids=[90, *each.ids[1:]]) for each in alike]]
    group, alone = both(llama, token_budget=1000)
    async with await ShardedStore.open(shards=1) as store:
        episodes, groups = Episodes(store), []
        for number, segments in enumerate(contents):
            groups.append(Group(episodes={}))
            for index, each in enumerate(segments):
                key, tags = f"{number}/{index}", {"group": str(number), "reward": 0, "sampled_tokens": sum(each.mask)}
                trajectory = Trajectory(messages=[], segments=[each], turns=[], stop_reason=StopReason.DONE)
                await episodes.put(key, trajectory, {}, tags)
                await episodes.put_column([key], "advantages", [torch.full([sum(each.mask)], index - number + 0.5)])
                groups[-1].episodes[key] = tags
        stored = [replace(row, weight=0.1) for row in episode_rows(groups)]
        extra = segment_rows([segment([7, 8, 9], [0, 1, 1])], 0.2)
        rows = StoredBatch(rows=[*stored, *extra], episodes=episodes, columns=["advantages"])
        batch = await rows.read()
        monkeypatch.setattr(Episodes, "_rows", None)  # from here on the driver cannot read
        # In all tokens the groups weigh 84, 48 and 84; in distinct ones, 24, 48 and 24. The second shares nothing.
        shares = await asyncio.to_thread(group.learner.shares, rows)
        assert shares == [[0, 1, 2, 3, 4, 6, 12], [8, 9, 10, 11, 5, 7]]
        torch.testing.assert_close(
            await group.learner.logprobs(rows), alone.logprobs(batch.segments), rtol=0, atol=1e-4
        )
        assert await group.learner.update(rows, Objective()) == pytest.approx(
            alone.update(batch, Objective()), rel=1e-4
        )


def test_the_ranks_listen_on_loopback_only(pair):
    for process in map(psutil.Process, pair.run(lambda _: os.getpid())):
        hosts = [ipaddress.ip_address(each.laddr.ip) for each in process.net_connections() if each.status == "LISTEN"]
        assert len(hosts) >= 2 and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_others_wait(ray_session, llama):
    def fussy(logprobs, columns):
        if len(logprobs) > 50:
            raise ZeroDivisionError("too long")
        return loss(logprobs, columns)

    with start(llama) as group, pytest.raises(AgentRLError, match=r"(?s)rank 0 failed.*ZeroDivisionError: too long"):
        group.update(batch_of(UNEQUAL), fussy)
    with start(llama / "absent", 1) as group, pytest.raises(ConfigError, match="cannot load the model"):
        group.ready()
    with pytest.raises(ConfigError, match="loss function cannot be sent"):
        RankGroup.start([{}], loss=partial(print, threading.Lock()))


def test_a_dead_rank_is_named_and_every_later_call_fails(both, llama, tmp_path):
    """It ends the shared pair, so it comes last."""

    def fatal(logprobs, columns):
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss(logprobs, columns)

    group, _ = both(llama)
    survivor = psutil.Process(group.run(lambda _: os.getpid())[0])
    for call in (partial(group.update, batch_of(UNEQUAL), fatal), partial(group.save, tmp_path)):
        with pytest.raises(AgentRLError, match=r"(?s)rank 1 died.*same command resumes"):
            call()
    survivor.wait(30)
