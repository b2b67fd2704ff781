import json
import os
import subprocess
import sys

import pytest
import torch

from agentrl.cluster.placement import GpuLayout, plan_layout
from agentrl.errors import ConfigError
from agentrl.settings import Settings
from agentrl.trainers.torch.backend import load_policy
from tests.architectures import branching_segments, naive_sampled_logprobs, stock_model
from tests.distributed.demand import demand
from tests.trainers.kit import algorithm_of, torch_backend

VLLM = {"engine": "vllm", "workers": 1}
DISTILL = {"algorithm": "distill", "teacher": "large"}


def layout_of(nodes, train=True, **settings):
    return plan_layout(demand(train, **settings), nodes, driver_has_gpu=nodes[0] > 0)


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([0], VLLM | {"engines": 2, "ranks": 2}, {}),
        ([8], VLLM | {"device": "cpu"}, {}),
        ([1], {"workers": 1}, {"replicas": 1, "per_replica": 1}),
        ([2], {"workers": 1}, {"driver": 1, "replicas": 1, "per_replica": 1}),
        ([1], VLLM | {"colocate": True}, {"replicas": 1, "per_replica": 1}),
        ([1], VLLM | {"train": False}, {"replicas": 1, "per_replica": 1}),
        ([2], VLLM | DISTILL, {"driver": 1, "replicas": 1, "per_replica": 1}),
        ([3], VLLM | DISTILL, {"driver": 1, "replicas": 1, "per_replica": 1, "frozen": 1}),
        (
            [0, 8, 8],
            VLLM | {"ranks": 8, "engines": 2, "tensor_parallel": 4},
            {"ranks": 8, "replicas": 2, "per_replica": 4},
        ),
        (
            [8],
            VLLM | {"ranks": 8, "engines": 4, "tensor_parallel": 2, "colocate": True},
            {"ranks": 8, "replicas": 4, "per_replica": 2},
        ),
        ([2], VLLM | {"ranks": 2, "vllm_urls": "http://a,http://b"}, {"ranks": 2}),
    ],
)
def test_layouts_that_fit(nodes, settings, expected):
    assert layout_of(nodes, **settings) == GpuLayout(**expected)


@pytest.mark.parametrize(
    ("nodes", "settings", "arithmetic"),
    [
        ([1], VLLM, r"needs 2 GPUs: 1 for training \+ 1 x 1 for generation .* has 1\. With --colocate"),
        ([1], {"workers": 1, "engines": 2}, r"needs 2 GPUs: 2 x 1 for generation .* has 1$"),
        ([8], VLLM | DISTILL | {"ranks": 4, "tensor_parallel": 4}, r"9 GPUs: 4 .* \+ 1 x 4 .* \+ 1 for the teacher"),
        ([4], VLLM | {"ranks": 8, "colocate": True}, r"8 GPUs: the larger of 8 for training and 1 x 1 .* has 4$"),
        ([4, 4, 2], VLLM | {"engines": 2, "tensor_parallel": 4}, "Nodes with 3, 4, 2 free GPUs hold 1 such servers"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_the_arithmetic(nodes, settings, arithmetic):
    with pytest.raises(ConfigError, match=arithmetic):
        layout_of(nodes, **settings)


@pytest.mark.parametrize(("critic", "loaded_as"), [("shared", torch.bfloat16), ("separate", torch.float32)])
def test_a_base_under_adapters_loads_in_the_compute_type_and_masters_stay_float32(critic, loaded_as, tmp_path):
    model, segments = stock_model().bfloat16(), branching_segments(0)
    model.save_pretrained(tmp_path)
    settings = Settings(engine="vllm", device="cpu", dtype="bfloat16", lora_rank=2, algorithm="ppo", critic=critic)
    policy = load_policy(str(tmp_path), settings, algorithm_of(settings).needs())
    assert {parameter.dtype for parameter in policy.model.parameters()} == {loaded_as}
    backend = torch_backend(policy, settings)
    assert {master.dtype for master in backend.masters.values()} == {torch.float32}
    assert (backend.logprobs(segments) - naive_sampled_logprobs(model.float(), segments)).abs().mean() < 0.05


RESERVING = """
import json, ray
from agentrl.cluster import ray_cluster
from agentrl.errors import ConfigError
from agentrl.cluster.placement import GpuLayout
from agentrl.cluster.reservation import cluster_layout, reserve
from tests.distributed.demand import demand

class Actor:
    def gpus(self):
        return [str(each) for each in ray.get_gpu_ids()]

found = []
with ray_cluster():
    try:
        with reserve(demand(), GpuLayout(driver=1)), reserve(demand(), GpuLayout(driver=1)):
            found.append("two drivers have one GPU")
    except ConfigError as error:
        found.append(str(error))
    for options in ({"ranks": 1}, {"ranks": 5, "colocate": True}):
        wanted = demand(engine="vllm", workers=1, engines=2, tensor_parallel=2, **options)
        with reserve(wanted, cluster_layout(wanted)) as places:
            actors = [ray.remote(num_cpus=0, **place)(Actor).remote() for place in places.ranks + places.engines]
            found.append([ray.get([actor.gpus.remote() for actor in actors]), places.engine_gpus])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_ray_gives_separate_parts_other_gpus_and_colocated_parts_the_same():
    """The GPUs are only labels, for Ray to hand out."""
    variables = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 5}'}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    output = subprocess.check_output([sys.executable, "-c", RESERVING], env=variables, text=True)
    refusal, (separate, nothing), (colocated, borrowed) = json.loads(output.splitlines()[-1])
    assert "computes on GPU 0, but the first that Ray has free here is 1" in refusal
    assert [len(ids) for ids in separate] == [1, 2, 2] and nothing == [None, None]
    assert len({each for ids in separate for each in ids}) == len({ids[0] for ids in colocated[:5]}) == 5
    assert [set(ids.split(",")) for ids in borrowed] == [{*colocated[n], *colocated[n + 1]} for n in (0, 2)]
    assert colocated[5:] == [[], []]
