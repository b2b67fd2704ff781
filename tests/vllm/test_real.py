"""The engine on a real vLLM. The tests share one server, and the last one kills it."""

import asyncio
import copy
import ipaddress
import json
import pickle
import signal
import subprocess
from contextlib import aclosing, closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import pytest_asyncio
import torch

import agentrl
from agentrl.commands.check import check
from agentrl.commands.serve import serving
from agentrl.engines.pool import LocalReplica
from agentrl.engines.protocol import EngineUnavailable
from agentrl.engines.vllm import ipc, nccl, packing, reading
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.server import VllmServer
from agentrl.engines.vllm.token_api import read_tokens
from agentrl.engines.vllm.weight_updates import Adapter, NcclGroup
from agentrl.errors import ConfigError
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights
from tests.commands.toy import toy_recipe
from tests.distributed.kit import until
from tests.engines.contract import (
    CONTEXT,
    EngineContract,
    Subject,
    assert_exact,
    request,
    save_model,
    under_way,
    variant,
)
from tests.vllm import recording
from tests.vllm.kit import PYTHON, family, launch, on_a_port, requests_held

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelFacts.load(save_model(tmp_path_factory.mktemp("contract", numbered=False)))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(model, tmp_path_factory):
    # With the checkpoint's generation config, as a server that a user starts has it.
    options = {"transfer": "lora", "lora_rank": 4, "args": "--generation-config auto"}
    async with VllmServer.start(launch(model.name, log=tmp_path_factory.mktemp("log") / "vllm", **options)) as server:
        yield server


@pytest_asyncio.fixture(loop_scope="module")
async def url(server):
    async with on_a_port(server.address) as url:
        yield url


@pytest_asyncio.fixture(loop_scope="module")
async def subject(server, model, tmp_path):
    async def busy():
        return await requests_held(server.address) > 0

    async with aclosing(await VllmEngine.connect(server.address, model, "disk")) as engine:
        with closing(VllmPool(LocalReplica(engine), None, "disk", model.name, tmp_path)) as pool:

            async def update_weights(tensors, version):
                await pool.update_weights(PlainWeights(tensors, lambda: model_skeleton(model.name)), version)

            await update_weights(dict(variant(0).named_parameters()), 0)
            yield Subject(engine, update_weights, busy)


async def test_the_recorded_replies_are_still_what_it_says(server, model, tmp_path):
    recording.assert_same(await recording.record(server.address, model, tmp_path), recording.load())


async def test_only_its_owner_can_reach_it(server):
    assert Path(server.address.socket).parent.stat().st_mode & 0o777 == 0o700
    assert not [each for each in psutil.Process(server.process.pid).net_connections("inet") if each.status == "LISTEN"]
    sockets = [each for process in family(server.process.pid) for each in process.net_connections("inet")]
    listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


@pytest.mark.parametrize("options", [{"lora_rank": 4}, {"max_lag": 1, "max_staleness": 1, "workers": 1}], ids=str)
async def test_a_run_trains_on_a_server_that_it_attaches_to(server, url, model, tmp_path, monkeypatch, options):
    monkeypatch.setenv("AGENTRL_VLLM_KEY", server.address.key)
    recipe = toy_recipe(model.name, engine="vllm", vllm_urls=f"{url}/v1", **options)
    metrics = (await agentrl.atrain(recipe, tmp_path)).metrics
    assert metrics[-1]["eval_reward"] > metrics[0]["eval_reward"] + 0.3
    assert all(row["logprob_gap"] < 1e-3 for row in metrics[1:] if not row["lag"])
    assert max(row["lag"] for row in metrics[1:]) == recipe.max_lag
    assert not list(tmp_path.glob("agentrl-weights-*"))
    assert len((await server.address.get("/v1/models"))["data"]) == 1
    if not recipe.lora_rank:
        with pytest.raises(ConfigError, match="holds the weights of a training run"):
            await agentrl.aevaluate(recipe)


async def test_check_and_serve_use_it_too(server, url, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGENTRL_VLLM_KEY", server.address.key)
    recipe = toy_recipe(model.name, engine="vllm", vllm_urls=url)
    await check(recipe)
    assert "logprob gap: 0.000" in capsys.readouterr().out
    async with serving(recipe, tmp_path, train=True, port=0) as served, httpx.AsyncClient(trust_env=False) as http:
        session = (await http.post(f"{served.url}/sessions", json={})).json()
        body = {"model": "any", "messages": [{"role": "user", "content": "a b"}]}
        reply = (await http.post(f"{session['base_url']}/chat/completions", json=body, timeout=60)).json()
    assert reply["usage"]["completion_tokens"] > 0


class TestVllm(EngineContract):
    pass


async def test_an_adapter_reaches_a_reply_in_flight_and_replaces_the_one_before(subject, server, tmp_path):
    peft, engine, asked = pytest.importorskip("peft"), subject.engine, request(tokens=400)
    models = {0: variant(0)}
    for version in (1, 2):
        torch.manual_seed(version)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
        models[version] = peft.get_peft_model(copy.deepcopy(variant(0)), config).eval()
        models[version].save_pretrained(tmp_path / str(version))
        reply, _ = await under_way(engine, asked)
        await engine.update_weights(Adapter(tmp_path / str(version)), version)
        assert_exact(asked, await reply, {v: models[v] for v in (version - 1, version)})
    assert len((await server.address.get("/v1/models"))["data"]) == 2


async def test_a_reply_waits_while_the_server_sleeps(subject, server):
    asked = request(tokens=200)
    reply, seen = await under_way(subject.engine, asked)
    await subject.engine.sleep()
    before = len(seen)
    assert (await server.address.get("/is_sleeping"))["is_sleeping"]
    await asyncio.sleep(0.3)
    assert len(seen) == before < 200
    await subject.engine.wake()
    assert_exact(asked, await reply, {0: variant(0)})


async def test_a_request_that_the_server_aborts_goes_on(subject, server):
    asked = request(tokens=200)
    reply, _ = await under_way(subject.engine, asked)
    assert (await server.address.post("/abort_requests", {}))["aborted"] == 1
    assert len((await reply).tokens) == 200
    assert_exact(asked, reply.result(), {0: variant(0)})


NCCL_READER = """
import inspect, json, sys
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.weight_transfer import nccl_common, nccl_engine

init, rendezvous, update = json.load(sys.stdin)
assert nccl_common.NCCLWeightTransferInitInfo(**init).packed
nccl_engine.NCCLWeightTransferUpdateInfo(**update)
inspect.signature(PyNcclCommunicator.broadcast).bind("self", "tensor", src=0, stream=None)
nccl_common.torch.accelerator.current_device_index = lambda: 0
nccl_common.stateless_init_process_group = print
nccl_common.trainer_init(rendezvous)
"""


async def test_vllm_can_read_what_nccl_would_be_told(subject, ray_session):
    host, port, update = nccl.describe(iter(variant(0).named_parameters()))
    engine, ranks = await subject.engine.membership()
    group = NcclGroup(host=host, port=port, size=1 + ranks, offsets={engine: 1})
    told = json.dumps([group.init_info(engine), group.rendezvous, update])
    assert f"127.0.0.1 {port} 0 2 0" in subprocess.check_output([PYTHON, "-c", NCCL_READER], input=told, text=True)


PACK_READER = """
import contextlib, os, pickle, sys, torch
from types import SimpleNamespace
from unittest.mock import Mock
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
from vllm.distributed.weight_transfer import ipc_engine, packed_tensor

buffers, contents, size, infos = pickle.load(open(sys.argv[1], "rb"))
by_nccl, by_ipc, left = [], [], list(buffers)
packed_tensor._get_streams = lambda *_: [Mock(), Mock()]
torch.accelerator.current_device_index = lambda: 0
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="the GPU")
dtypes = [getattr(torch, name) for name in contents["dtype_names"]]
group = SimpleNamespace(broadcast=lambda into, src: into.copy_(left.pop(0)))
expected = zip(contents["names"], zip(contents["shapes"], dtypes))
packed_tensor.packed_nccl_broadcast_consumer(expected, group, 0, by_nccl.extend, size, device="cpu")
for buffer, told in zip(buffers, infos):
    info = ipc_engine.IPCWeightTransferUpdateInfo(**told)
    mapped = SimpleNamespace(rebuild=lambda _: buffer)
    by_ipc += packed_tensor.packed_ipc_consumer(
        info.ipc_handles, info.names, info.shapes, info.dtype_names, info.tensor_sizes, 0, mapped
    )
pickle.dump([dict(by_nccl), dict(by_ipc)], open(sys.argv[1], "wb"))
"""


async def test_vllms_own_receivers_unpack_what_is_sent(monkeypatch, tmp_path):
    """There is no CUDA here, so a list carries the buffers."""
    monkeypatch.setattr(packing, "PACK_BYTES", 10_000)
    monkeypatch.setattr(ipc, "cuda_ipc_handle", lambda _: (None,) * 15)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="the GPU"))
    sent = {name: p.detach() if p.ndim == 1 else p.detach().bfloat16() for name, p in variant(0).named_parameters()}
    packs = list(packing.packs(sent.items()))
    assert 1 < len(packs) < len(sent)
    buffers = [packing.as_bytes(pack, "cpu") for pack in packs]
    infos = list(map(ipc.update_info, packs, buffers))
    (tmp_path / "told").write_bytes(pickle.dumps([buffers, packing.contents(sent.items()), 10_000, infos]))
    subprocess.check_call([PYTHON, "-c", PACK_READER, tmp_path / "told"])
    for received in pickle.loads((tmp_path / "told").read_bytes()):
        torch.testing.assert_close(received, sent, rtol=0, atol=0)


async def test_many_replies_at_once_come_in_few_events_and_are_exact(subject, monkeypatch):
    events = []
    monkeypatch.setattr(reading, "read_tokens", lambda *given: events.append(1) or read_tokens(*given))
    asked = [request([3 + number % 8, 3 + number // 8], tokens=70) for number in range(64)]
    replies = await asyncio.gather(*map(subject.engine.generate, asked))
    for each, reply in zip(asked, replies, strict=True):
        assert_exact(each, reply, {0: variant(0)})
    assert len(events) < 64 * 70 / 4


@pytest.mark.parametrize("stopped", ["EngineCore", ""], ids=["its engine", "all of it"])
async def test_a_hang_is_noticed_within_a_minute(subject, server, model, stopped):
    async with aclosing(await VllmEngine.connect(server.address, model, "disk")) as engine:
        reply, _ = await under_way(engine, request(tokens=1700))
        processes = [each for each in family(server.process.pid) if stopped in " ".join(each.cmdline())]
        try:
            for process in processes:
                process.send_signal(signal.SIGSTOP)
            with pytest.raises(EngineUnavailable, match="hangs"):
                await asyncio.wait_for(reply, 60)
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)


async def test_more_seeded_prompt_tokens_than_one_pass_takes(subject):
    prompts = [[3 + number, *[5] * (CONTEXT - 500)] for number in range(8)]
    replies = await asyncio.gather(*(subject.engine.generate(request(prompt, tokens=2)) for prompt in prompts))
    assert all(reply.tokens for reply in replies)


async def test_a_killed_server_is_an_error_within_a_bound_and_leaves_no_process(subject, server):
    reply, _ = await under_way(subject.engine, request(tokens=1700))
    server.process.kill()
    with pytest.raises(EngineUnavailable, match="did not answer"):
        await asyncio.wait_for(reply, 30)
    assert "status -9" in await server.ended()
    server.process.stdin.close()
    await asyncio.wait_for(until(lambda: not family(server.process.pid)), 30)
