"""Starting and stopping a server. A shell script stands in for its Python."""

import os
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from agentrl.engines.vllm import nccl, pool
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.server import Launch, VllmServer
from agentrl.engines.vllm.weight_updates import NcclGroup
from agentrl.errors import ConfigError
from agentrl.models.checkpoint import write_checkpoint
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights
from agentrl.settings import Settings
from tests.architectures import stock_model
from tests.distributed.driver import wait_until
from tests.vllm.kit import family

OWNER = """
import asyncio, sys
from agentrl.engines.vllm.server import Launch, VllmServer
assert "torch" not in sys.modules
asyncio.run(VllmServer.start(Launch(model="m", python=sys.argv[1])).__aenter__())
"""


def program(folder, script):
    (folder / "python").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "python").chmod(0o700)
    return str(folder / "python")


def test_no_process_outlives_an_owner_that_is_killed(tmp_path):
    """Not even a worker that ignores SIGTERM."""
    pid = tmp_path / "pid"
    python = program(tmp_path, f"(trap '' TERM; echo $$ > {pid}; sleep 60) & sleep 60")
    with subprocess.Popen([sys.executable, "-c", OWNER, python]) as owner:
        leader = int(wait_until(lambda: pid.exists() and pid.read_text()))
        assert len(family(leader)) > 2
        owner.kill()
    for _ in range(100):
        if family(leader):
            time.sleep(0.1)
    assert not family(leader)


async def test_a_server_that_cannot_start_shows_its_first_error(tmp_path):
    lines = "echo '(Worker) ValueError: No memory for the cache'; echo 'RuntimeError: Engine failed'; exit 3"
    (tmp_path / "log").write_text("OSError: of an earlier start\n")
    with pytest.raises(ConfigError, match=f"status 3: ValueError: No memory for the cache; .*{tmp_path}/log"):
        async with VllmServer.start(Launch(model="m", python=program(tmp_path, lines), log=tmp_path / "log")):
            pass


def test_a_server_is_private_whatever_flags_and_variables_are_given(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "10.0.0.1")
    launch = Launch(model="m", python="sh", args="--ho 10.0.0.1 --max-logprobs 5", transfer="lora", lora_rank=9)
    command, variables = launch.command("/private/api"), launch.environment("secret")
    assert command.index("--max-logprobs") < command.index("--ho") < command.index("--host")
    assert command[command.index("--host") + 1] == variables["VLLM_HOST_IP"] == "127.0.0.1"
    assert command[command.index("--uds") + 1] == "/private/api"
    assert command[command.index("--max-lora-rank") + 1] == "16"
    assert variables["VLLM_NO_USAGE_STATS"] == "1" and "secret" not in command


def test_a_server_finds_the_programs_of_its_own_environment(tmp_path):
    variables = Launch(model="m", python=program(tmp_path, "")).environment("secret")
    assert os.get_exec_path(variables) == [*os.get_exec_path(), str(tmp_path)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Launch(model="m", python="/no/python").check(), "not a program"),
        (lambda: Launch(model="m", python="sh", args="--host=10.0.0.1").check(), "cannot hold --host"),
        (lambda: Launch(model="m", python="sh", args="'").check(), "cannot split"),
        (lambda: Client("http://me:secret@127.0.0.1"), "^a vLLM URL takes no password"),
        (lambda: Client("http://127.0.0.1:port"), "not a URL"),
        (lambda: Client("http://"), "needs a host"),
        (lambda: Settings(engine="embedded", tensor_parallel=2), "no effect without engine='vllm'"),
        (lambda: Settings(engine="vllm", vllm_urls="127.0.0.1:1"), "http or https"),
        (lambda: Settings(engine="vllm", vllm_urls="http://a,http://a/v1", workers=1), "distinct"),
        (lambda: Settings(engine="vllm", vllm_urls="http://a,http://b"), "need workers"),
        (lambda: Settings(engine="vllm", vllm_urls="http://a", colocate=True), "already running"),
        (lambda: Settings(engine="vllm", colocate=True, max_lag=1), "max_lag must be 0"),
        (lambda: Settings(engine="vllm", colocate=True, weight_transfer="nccl"), "GPU that it sends from"),
        (lambda: Settings(engine="vllm", weight_transfer="lora"), "needs lora_rank"),
    ],
)
def test_what_cannot_work_is_refused(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


@pytest.mark.parametrize(("name", "sent"), [("llama", True), ("gemma2, soft caps", False)])
def test_a_tied_head_is_sent_by_name_only_where_vllm_has_one(name, sent, tmp_path):
    model = stock_model(name)
    model.save_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    sender = pool.VllmPool(None, None, "disk", str(tmp_path), tmp_path)
    assert (
        "lm_head.weight"
        in sender._pass_to(PlainWeights(dict(model.named_parameters()), lambda: model_skeleton(str(tmp_path))), dict)
    ) == sent


def test_shards_hold_every_tensor_once(tmp_path):
    whole = torch.arange(60.0).view(6, 10)
    tensors = {"large": whole, "row": whole[0], "column": whole[:, 0], "turned": whole[:2].T}
    write_checkpoint(tmp_path, iter(tensors.items()), shard_bytes=100)
    shards = [load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    assert [sorted(shard) for shard in shards] == [["large"], ["column", "row"], ["turned"]]
    torch.testing.assert_close({name: t for shard in shards for name, t in shard.items()}, tensors)


def test_nccl_sends_on_the_stream_that_the_optimizer_ran_on(monkeypatch):
    """There is no CUDA here. As vLLM's does, this communicator puts the thread on another stream when it starts."""
    trainers, communicator = Mock(), Mock(device="cpu", disabled=False)
    streams = [trainers]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams[-1])
    monkeypatch.setattr(torch.cuda, "set_stream", streams.append)
    monkeypatch.setattr(nccl, "nccl_communicator", lambda _: streams.append(Mock()) or communicator)
    monkeypatch.setattr(nccl, "_open", [])
    for _ in range(2):
        nccl.broadcast(NcclGroup(host="trainer", port=1, size=2, offsets={}), iter([("weight", torch.ones(2))]))
    assert [call.kwargs["stream"] for call in communicator.broadcast.call_args_list] == [trainers] * 2
    assert streams[-1] is trainers and trainers.synchronize.call_count == 2
