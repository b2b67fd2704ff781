"""The stand-in GPU finds planted faults. On a real GPU, these tests check that its rules are CUDA's."""

import pytest
import torch

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.errors import EngineError
from agentrl.models.hardware import ComputeThread
from tests.architectures import branching_segments
from tests.engines.test_embedded import request
from tests.gpu_kit import cuda, gpu_backend, gpu_policy, host_model, host_syncs, imitate  # noqa: F401

WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(2).to(x.device),
    "from a list": lambda x: x.new_tensor([1, 2]),
    "a list as an index": lambda x: x[[0, 1]],
    "a mask as an index": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
}
MIXES = {
    "add": lambda x: x + torch.ones(3),
    "cat": lambda x: torch.cat([x, torch.ones(3)]),
    "index": lambda x: torch.ones(3)[x.long()],
    "numpy": lambda x: x.numpy(),
}


@pytest.mark.parametrize("name", WAITS)
def test_each_kind_of_wait_is_counted(name):
    ones = torch.ones(3, device="cuda")
    with host_syncs() as syncs:
        (ones * torch.tensor(2.0) + torch.ones(3).to("cuda", non_blocking=True)).softmax(0)
        assert not syncs
        WAITS[name](ones)
    assert syncs.total() == 1


@pytest.mark.parametrize("name", MIXES)
def test_each_kind_of_mix_is_refused_on_a_compute_thread(name):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|cuda:0 device type"):
        ComputeThread().call(lambda: MIXES[name](torch.ones(3, device="cuda")))


async def test_a_mix_planted_in_a_layer_fails_generation():
    engine = EmbeddedEngine(gpu_policy(host_model("dense")), cache_gb=1e-4)
    engine.policy.model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + torch.zeros(32))
    with pytest.raises(EngineError, match="same device"):
        await engine.generate(request([3, 4]))


def test_faults_planted_in_the_backward_pass_are_found():
    backend = gpu_backend(host_model("dense"))
    segments = branching_segments(0, count=1)
    weight = backend.policy.model.model.norm.weight
    imitate(backend, segments)
    with host_syncs() as usual:
        imitate(backend, segments)
    weight.register_hook(lambda gradient: gradient * bool(gradient.isfinite().all()))
    with host_syncs() as syncs:
        imitate(backend, segments)
    assert syncs.total() == usual.total() + 1
    weight.register_hook(lambda gradient: gradient + torch.zeros(32, dtype=gradient.dtype))
    with pytest.raises(RuntimeError, match="same device"):
        imitate(backend, segments)


def test_a_model_that_waits_in_a_layer_gets_no_graphs():
    policy = gpu_policy(host_model("dense"))
    policy.model.model.norm.register_forward_hook(lambda _, __, output: output * bool(output.isfinite().all()))
    assert EmbeddedEngine(policy, cache_gb=0.01).decoder.passes.graphs is None


def test_a_graph_runs_only_when_replayed_and_keeps_the_values_that_python_gave_it():
    total = torch.zeros(2, device="cuda")
    given = torch.ones(2, device="cuda")
    factor = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += given * factor
    assert total.tolist() == [0, 0]
    factor = 10
    given.fill_(3)
    graph.replay()
    assert total.tolist() == [6, 6]
