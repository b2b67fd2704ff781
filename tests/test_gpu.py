"""The GPU's paths give what plain passes on the CPU give. The models are random, so nothing is downloaded."""

import asyncio
import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import agentrl
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.embedded.flex_attention import FlexStore
from agentrl.engines.vllm import ipc, packing
from agentrl.models.allowed import ids_of
from agentrl.models.layerwise_loading import load_large
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.planning.hardware import Hardware
from agentrl.planning.search import Planner
from agentrl.settings import Settings
from agentrl.trainers.backend import Needs
from agentrl.trainers.stored_batch import sampler_logprobs
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trainers.torch.fsdp import Fsdp
from agentrl.trajectory import Segment
from tests.architectures import assert_same_gradients, branching_segments, naive_sampled_logprobs
from tests.commands.toy import save_model, toy_recipe
from tests.engines.test_embedded import play_episodes, request
from tests.gpu_kit import KINDS, MODELS, cuda, gpu_backend, gpu_policy, host_model, imitate, letters_grammar  # noqa: F401
from tests.real_configs import config_folder

pytestmark = pytest.mark.filterwarnings("error:.*(without CUDA graphs|cannot use FlexAttention)")

SEGMENTS = branching_segments(0, count=5)
PIECE = 16
"""A budget that cuts their tree into several pieces."""


@pytest.mark.parametrize(("name", "budget"), [("dense", None), *((name, PIECE) for name in MODELS)])
def test_the_trainer_matches_a_plain_pass(name, budget):
    model = host_model(name)
    policy = gpu_policy(model)
    assert policy.shares_prefixes == (name != "no tree")
    expected = naive_sampled_logprobs(model, SEGMENTS)
    expected.sum().backward()
    for tree in logprobs_by_tree(policy, SEGMENTS, budget):
        torch.testing.assert_close(tree.logprobs.cpu(), expected[tree.places.cpu()], rtol=0, atol=2e-4)
        tree.logprobs.sum().backward()
    gradients = {key: p.grad.cpu() for key, p in policy.trained_parameters().items() if p.grad is not None}
    assert_same_gradients(gradients, model)


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_bfloat16_is_close_on_a_tree_of_several_blocks(name):
    """Only in this type do recurrent layers take flash-linear-attention."""
    model = host_model(name)
    policy = gpu_policy(model, torch.bfloat16)
    segments = branching_segments(0, count=5, longest=150)
    expected = naive_sampled_logprobs(model, segments)
    expected.sum().backward()
    for tree in logprobs_by_tree(policy, segments, 256):
        assert (tree.logprobs.cpu() - expected[tree.places.cpu()]).abs().mean() < 0.05
        tree.logprobs.sum().backward()
    found, plain = (each.get_input_embeddings().weight.grad.cpu() for each in (policy.model, model))
    assert (found - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize("name", ["mixture", "sinks", "no tree"])
async def test_the_engine_matches_a_plain_pass_where_it_may_have_no_graphs(name):
    """In float32, experts may read from the device."""
    model = host_model(name)
    engine = EmbeddedEngine(gpu_policy(model), cache_gb=0.01)
    await play_episodes(model, engine, seed=0, episodes=2)
    assert name == "no tree" or isinstance(engine.decoder.passes.store, FlexStore)


async def test_the_trainer_replays_the_experts_and_allowed_tokens_that_were_sampled():
    policy = gpu_policy(host_model("mixture"), torch.bfloat16)
    engine = EmbeddedEngine(policy.copy(), cache_gb=0.01)
    prompt = list(range(20, 26))
    asked = [replace(request(prompt), grammar=letters_grammar()), request(prompt, top_p=0.8), request(prompt, top_k=3)]
    replies = await asyncio.gather(*map(engine.generate, asked))
    assert engine.decoder.passes.graphs._graphs
    assert all(ids_of(token.allowed).tolist() == [1, 2, 3, 4, 5] for token in replies[0].tokens)
    segments = [Segment().add_given(prompt).add_sampled(reply.tokens) for reply in replies]
    trees = []
    for tree in logprobs_by_tree(policy, segments, None):
        tree.logprobs.sum().backward()
        trees.append(tree)
    assert (end_to_end(trees, "logprobs") - sampler_logprobs(segments)).abs().mean() < 0.05
    in_replies = len({tuple(s.ids[:n]) for s in segments for n in range(7, 12)})
    in_the_last_layer = 1 + in_replies
    assert policy.take_route_counts()[1] == len(prompt) + in_replies + in_the_last_layer


@pytest.mark.parametrize("name", KINDS)
async def test_an_engine_with_graphs_follows_the_adapters(name):
    model = host_model(name)
    engine = EmbeddedEngine(gpu_policy(model), cache_gb=0.01)
    backend = gpu_backend(model, dtype="float32", lora_rank=2)
    asked = request([3, 4, 5], temperature=0)
    before = await engine.generate(asked)
    for version in (1, 2):  # the first adds tensors, and the second changes them in place
        imitate(backend, SEGMENTS[:1])
        await engine.update_weights(backend.weights(), version)
        reply = await engine.generate(asked)
        segments = [Segment().add_given(asked.prompt).add_sampled(reply.tokens)]
        torch.testing.assert_close(backend.logprobs(segments), sampler_logprobs(segments), rtol=0, atol=2e-4)
        assert abs(reply.tokens[0].logprob - before.tokens[0].logprob) > 1e-3


def test_an_optimizer_on_the_host_takes_the_same_steps_and_resumes(tmp_path):
    model = host_model("dense")
    usual, offloaded = (gpu_backend(model, dtype="bfloat16", offload_optimizer=each) for each in (False, True))
    for backend in (usual, offloaded):
        imitate(backend, SEGMENTS)
    assert all(master.is_cpu for master in offloaded.masters.values())
    assert (offloaded.logprobs(SEGMENTS) - usual.logprobs(SEGMENTS)).abs().mean() < 0.01
    offloaded.save(tmp_path)
    usual.load(tmp_path)
    torch.testing.assert_close(usual.masters, offloaded.masters, check_device=False, rtol=0, atol=0)
    assert imitate(usual, SEGMENTS)["loss"] == pytest.approx(imitate(offloaded, SEGMENTS)["loss"], rel=1e-3)


def test_an_optimizer_on_the_host_gets_every_gradient_in_one_pinned_buffer():
    backend = gpu_backend(host_model("dense"), dtype="bfloat16", offload_optimizer=True)
    imitate(backend, SEGMENTS)
    gradients = []
    backend.optimizer.adamw.register_step_pre_hook(
        lambda *_: gradients.extend(each.grad for each in backend.masters.values() if each.grad is not None)
    )
    imitate(backend, SEGMENTS)
    assert len(gradients) == len(backend.masters) and all(each.is_pinned() for each in gradients)
    assert len({each.data_ptr() for each in gradients}) == 1


def test_offloading_frees_the_gpu_into_pinned_memory_and_loses_nothing(tmp_path):
    backend = gpu_backend(host_model("dense"), dtype="bfloat16")
    imitate(backend, SEGMENTS)
    before = backend.logprobs(SEGMENTS)
    held = torch.cuda.memory_allocated()
    backend.offload()
    count = sum(master.numel() for master in backend.masters.values())
    assert torch.cuda.memory_allocated() <= held - (2 + 4 + 4 + 8) * count  # weight, gradient, master and moments
    assert all(copy.is_pinned() for copy in backend._offload._copies.values())
    backend.save(tmp_path)
    backend.export(tmp_path / "model")
    torch.testing.assert_close(backend.logprobs(SEGMENTS), before)


def test_weights_are_handed_to_vllm_in_packs_on_the_gpu(monkeypatch):
    class Server:
        async def post(self, route, body=None):
            posted.append(body["update_info"] if route == "/update_weights" else route)

    posted = []
    buffers = []
    monkeypatch.setattr(packing, "PACK_BYTES", 10_000)
    monkeypatch.setattr(ipc, "cuda_ipc_handle", lambda buffer: buffers.append(buffer) or ())
    model = host_model("dense")
    backend = gpu_backend(model, dtype="bfloat16")
    backend.offload()  # as it is when the two take turns on a GPU
    backend.weights().send(lambda tensors: ipc.send(Server(), tensors))
    assert posted[-1] == "/finish_weight_update" and len(buffers) > 1 and all(each.is_cuda for each in buffers)
    received = {}
    for told, buffer in zip(posted[2:-1], buffers, strict=True):
        parts = zip(told["names"], told["shapes"], buffer.cpu().split(told["tensor_sizes"]), strict=True)
        received |= {name: part.view(torch.bfloat16).view(shape) for name, shape, part in parts}
    torch.testing.assert_close(received, copy.deepcopy(model).bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("version", "usable"), [("0.11.2", False), ("0.32.0+cu130", True), ("1.0rc1", True)])
def test_only_a_vllm_that_is_new_enough_generates_by_default(version, usable, monkeypatch, tmp_path):
    for name in ("vllm", "ray"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert Hardware.found(Settings()).has_vllm == usable


def test_the_plan_is_made_for_the_gpu_that_is_here(tmp_path):
    recipe = agentrl.Recipe(model=config_folder("Qwen3-0.6B", tmp_path), device="cuda:0", max_tokens=4096)
    hardware = Hardware.found(recipe)
    assert (hardware.gpus, hardware.gpu_bytes) == (1, torch.cuda.get_device_properties(0).total_memory)
    plan = Planner.of(recipe, Needs(), hardware).choose()
    assert plan.settings.engine == "embedded" and 0.5 < plan.usages[0].peak / hardware.gpu_bytes < 1


@pytest.fixture
def one_rank(cuda, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=cuda)
    yield cuda
    dist.destroy_process_group()


@pytest.mark.parametrize(("name", "settings"), [("hybrid", {}), ("dense", {"lora_rank": 2, "offload_optimizer": True})])
def test_fsdp_on_one_rank_trains_as_one_process_does(name, settings, one_rank, tmp_path):
    model = host_model(name)
    model.save_pretrained(tmp_path / "model")
    settings = settings | {"dtype": "float32", "token_budget": 2 * PIECE, "activation_checkpointing": True}
    config = Settings(learning_rate=1e-2, **settings)
    sharded = TorchBackend.of(load_large(str(tmp_path / "model"), one_rank), config, Needs(), Fsdp(one_rank))
    assert all(parameter.is_cuda for parameter in sharded.policy.model.parameters())
    plain = gpu_backend(model, **settings)
    assert imitate(sharded, SEGMENTS) == pytest.approx(imitate(plain, SEGMENTS), rel=1e-3)
    sharded.offload()
    sharded.save(tmp_path)
    plain.load(tmp_path)
    torch.testing.assert_close(sharded.logprobs(SEGMENTS), plain.logprobs(SEGMENTS), rtol=0, atol=2e-4)


@pytest.mark.parametrize("settings", [{"max_lag": 1}, {"algorithm": "ppo", "kl_coef": 0.01}], ids=["async", "ppo"])
def test_a_run_in_bfloat16_learns_and_resumes(settings, tmp_path):
    small = {"groups_per_step": 2, "group_size": 8, "eval_samples": 4, "learning_rate": 2e-2, "cache_gb": 0.01}
    recipe = toy_recipe(save_model(tmp_path / "toy"), device="cuda:0", dtype="bfloat16", **small, **settings)
    agentrl.train(recipe, tmp_path / "run", steps=2)
    rows = agentrl.train(recipe, tmp_path / "run", steps=8).metrics
    assert rows[1]["logprob_gap"] < 0.05 and rows[-1]["eval_reward"] > rows[0]["eval_reward"] + 0.5
