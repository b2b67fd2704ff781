"""The engine on replies that a real vLLM gave, with faults put between them."""

import asyncio
import base64
import io
import json
import math
import shutil
import time
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
import torch

from agentrl.cluster.placement import Places
from agentrl.engines.pool import LocalReplica
from agentrl.engines.protocol import EngineUnavailable
from agentrl.engines.provider import EngineSpec
from agentrl.engines.vllm import engine as engine_module
from agentrl.engines.vllm import hangs, health, ipc, nccl, pool
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.provider import VllmProvider
from agentrl.engines.vllm.weight_updates import Adapter, Checkpoint
from agentrl.engines.waiting import listening
from agentrl.errors import ConfigError, EngineError
from agentrl.images import plain_data_url
from agentrl.models.hardware import ComputeThread
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights
from agentrl.settings import Settings
from agentrl.trainers.learner import LocalLearner
from agentrl.trajectory import Image, PlacedImage
from tests.distributed.kit import until
from tests.engines.contract import assert_exact, ids_of, save_model, under_way, variant
from tests.vllm.recording import ASKED, Playback

pytestmark = pytest.mark.timeout(60)

UPDATE = ["/pause?mode=keep", "/update_weight_version", "/collective_rpc"]
UPDATE += ["/reset_prefix_cache?reset_running_requests=true", "/reset_encoder_cache", "/resume"]
OK = {"status": 200, "reply": {}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelFacts.load(save_model(tmp_path_factory.mktemp("recorded") / "contract"))


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(engine_module, "RETRY_SECONDS", (0, 0, 0))
    async with Playback.start() as playback:
        yield playback


@pytest.fixture
async def engine(server, model):
    engine = await VllmEngine.connect(Client(server.url), model, "disk")
    await engine.generate(ASKED)
    server.calls.clear()
    return engine


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model.safetensors").touch()
    return Checkpoint(tmp_path)


async def test_it_asks_what_was_recorded_and_reads_the_models_logprobs(server, model):
    engine = await VllmEngine.connect(Client(server.url), model)
    assert_exact(ASKED, await engine.generate(ASKED), {0: variant(0)})
    for name in ("probe 1.0", "probe 2.0", "reply"):
        assert server.bodies(name) == [server.exchanges[name]["asked"]]


async def test_the_models_own_end_token_stops_a_reply(server, model, engine):
    first = ids_of(await engine.generate(ASKED))[0]
    ending = await VllmEngine.connect(Client(server.url), replace(model, end_ids=frozenset([first])))
    generation = await ending.generate(ASKED)
    assert (ids_of(generation), generation.finish) == ([first], "stop")
    assert server.bodies("reply")[-1]["sampling_params"]["stop_token_ids"] == [first]


def report_raw_logprobs(exchanges):
    """As in vLLM's default mode, which ignores the temperature and top-k."""
    for name in ("probe 1.0", "probe 2.0"):
        raw = variant(0)(torch.tensor([exchanges[name]["asked"]["token_ids"]])).logits[0, -1].log_softmax(-1)
        for each in exchanges[name]["reply"]["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
            each["logprob"] = raw[each["token_id"]].item()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (report_raw_logprobs, "--logprobs-mode processed_logprobs"),
        (lambda e: e["/detokenize"]["reply"].update(prompt="other words"), "another tokenizer"),
        (lambda e: e["/v1/models"]["reply"]["data"][0].update(id="big", root="big"), r"serves \['big'\]"),
        (lambda e: e["/v1/models"]["reply"]["data"][0].update(max_model_len=512), "--max-tokens 512"),
        (lambda e: e["/v1/models"].update(status=401), "AGENTRL_VLLM_KEY"),
        (lambda e: e["/v1/models"].update(reply=[]), "not a vLLM server"),
        (lambda e: e.pop("probe 1.0"), "--enable-scale-out"),
        (lambda e: e.pop("/weight_info"), "VLLM_SERVER_DEV_MODE=1"),
    ],
)
async def test_a_server_that_would_spoil_training_is_refused(server, model, spoil, cause):
    spoil(server.exchanges)
    with pytest.raises(ConfigError, match=cause):
        await VllmEngine.connect(Client(server.url), model, "disk")


async def test_rollouts_need_no_control_routes_but_the_original_weights(server, model):
    server.label = "agentrl-weights-1234-7"
    with pytest.raises(ConfigError, match="weights of a training run"):
        await VllmEngine.connect(Client(server.url), model)
    del server.exchanges["/weight_info"]
    assert len((await (await VllmEngine.connect(Client(server.url), model)).generate(ASKED)).tokens) == 8


async def test_transient_errors_are_retried_from_the_tokens_that_arrived(server, engine):
    whole, error = await engine.generate(ASKED), {"error": {"message": "engine core died", "code": 500}}
    server.calls.clear()
    server.faults["reply"] += [503, 429, (3, "drop"), 500, 500, (2, error)]
    assert await engine.generate(ASKED) == whole
    asked = [body["sampling_params"] for body in server.bodies("reply")]
    assert [each["max_tokens"] for each in asked] == [8, 8, 8, 5, 5, 5, 3]
    assert len({each["seed"] for each in asked}) == 3


async def test_a_refusal_is_not_retried_and_a_request_that_always_fails_does_not_condemn_the_server(server, engine):
    server.faults["reply"] += [400, *[500] * 4]
    for attempts in (1, 5):
        with pytest.raises(EngineError, match="top_p must be") as caught:
            await engine.generate(ASKED)
        assert not isinstance(caught.value, EngineUnavailable) and len(server.bodies("reply")) == attempts
    assert len((await engine.generate(ASKED)).tokens) == 8


async def test_logits_that_are_not_finite_are_an_error(server, engine):
    server.exchanges["reply"]["reply"][1]["choices"][0]["logprobs"]["content"][0]["logprob"] = -9999.0
    with pytest.raises(EngineError, match="not finite"):
        await engine.generate(ASKED)


async def test_cancelling_closes_the_connection(server, engine):
    server.faults["reply"].append((2, "hang"))
    reply, _ = await under_way(engine, ASKED, 2)
    assert server.open_replies == 1
    reply.cancel()
    await until(lambda: not server.open_replies)


async def test_an_update_splits_a_reply_and_each_token_keeps_its_version(server, engine, weights):
    server.faults["reply"].append((3, "hang"))
    reply, _ = await under_way(engine, ASKED, 3)
    await engine.update_weights(weights, 4)
    assert [token.version for token in (await reply).tokens] == [0] * 3 + [4] * 5
    assert [name for name, _ in server.calls if name != "/weight_info"] == ["reply", *UPDATE, "reply"]


async def test_a_cache_that_was_not_cleared_or_a_folder_that_is_not_there_stops_the_run(server, engine, weights):
    with pytest.raises(ConfigError, match="finds no weights"):
        await engine.update_weights(Checkpoint(weights.folder / "missing"), 1)
    assert not server.bodies("/collective_rpc")
    server.exchanges[UPDATE[3]]["reply"]["success"] = False
    with pytest.raises(ConfigError, match="could not clear its prefix cache"):
        await engine.update_weights(weights, 2)
    with pytest.raises(EngineError, match="could not clear its prefix cache"):
        await engine.generate(ASKED)
    assert not server.bodies("reply")


async def test_without_a_run_folder_weights_go_through_the_working_directory(
    server, model, engine, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = Settings(engine="vllm", vllm_urls=server.url)
    facts = {"processor": None, "processor_kwargs": {}, "max_tokens": None, "lora_rank": 0, "adapter_suffices": False}
    provider = VllmProvider(EngineSpec(model=model.name, config=config, trains=True, **facts))
    backend = SimpleNamespace(weights=lambda: dict(variant(0).named_parameters()))
    with closing(ComputeThread()) as compute:
        async with provider.pool(LocalReplica(engine), compute, LocalLearner(backend, compute, model.name), None):
            assert Path(server.bodies("/collective_rpc")[0]["kwargs"]["weights_path"]).is_relative_to(tmp_path)
    assert not any(tmp_path.iterdir())


async def test_each_adapter_has_a_name_of_its_own_and_is_unloaded(server, engine, weights):
    server.exchanges |= {"/v1/load_lora_adapter": OK, "/v1/unload_lora_adapter": OK}
    for version in (1, 2):
        await engine.update_weights(Adapter(weights.folder), version)
        await engine.generate(ASKED)
    await engine.aclose()
    names = [body["model"] for body in server.bodies("reply")]
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert [body["lora_name"] for body in server.bodies(route)] == names and len(set(names)) == 2


async def test_a_server_that_was_down_gets_the_newest_weights_before_it_serves(server, engine, weights, monkeypatch):
    lost = []
    engine.on_lost = lost.append
    await engine.update_weights(weights, 1)
    server.down = True
    with pytest.raises(EngineUnavailable, match="did not answer"):
        await engine.generate(ASKED)
    server.down = False
    with pytest.raises(EngineUnavailable):  # at once, so that the work can move
        await engine.generate(ASKED)
    monkeypatch.setattr(health, "OUTAGE_SECONDS", 0)
    server.down = True
    await engine.update_weights(weights, 2)
    server.down, server.label = False, "default"
    assert {token.version for token in (await engine.generate(ASKED)).tokens} == {2}
    assert len(server.bodies("/collective_rpc")) == 2 and len(lost) == 1


async def test_a_restart_is_repaired_and_another_runs_weights_are_refused(server, engine, weights):
    await engine.update_weights(weights, 1)
    ours, server.label = server.label, "default"
    await engine.generate(ASKED)
    assert server.label == ours
    server.faults["reply"].append((2, "hang"))
    reply, _ = await under_way(engine, ASKED, 2)
    server.label = "theirs"
    with pytest.raises(ConfigError, match="something else changed the weights"):
        await engine.generate(ASKED)
    reply.cancel()


async def test_images_go_unexpanded_with_the_ban_and_another_expansion_is_refused(server, model):
    def url_of(picture):
        picture.save(buffer := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    url = url_of(PIL.Image.new("RGBA", (4, 4), (255, 0, 0, 255)))
    placed = PlacedImage(start=1, end=5, image=Image(digest="red", inputs={}, url=url))
    asked = replace(ASKED, prompt=[5, 8, 9, 9, 8, 4], images=[placed])
    engine = await VllmEngine.connect(Client(server.url), replace(model, banned_ids=(9,), image_id=9))
    server.exchanges["reply"]["reply"][0]["prompt_token_ids"] = asked.prompt
    await engine.generate(asked)
    [body] = server.bodies("reply")
    assert body["token_ids"] == [5, 9, 4] and math.exp(body["sampling_params"]["logit_bias"]["9"]) == 0
    sent = PIL.Image.open(io.BytesIO(base64.b64decode(body["content_parts"][0]["url"].partition(",")[2])))
    assert (sent.mode, sent.getpixel((0, 0))) == ("RGB", (255, 0, 0))
    assert plain_data_url(url_of(sent)) == url_of(sent)
    server.exchanges["reply"]["reply"][0]["prompt_token_ids"] = [5, 8, 9, 8, 4]
    with pytest.raises(ConfigError, match="expands an image to other tokens"):
        await engine.generate(asked)


class Replicas(list):
    async def on_each(self, job):
        return [await job(engine) for engine in self]

    async def update_weights(self, shipment, version):
        self.shipment = shipment
        for engine in self:
            await engine.update_weights(shipment, version)


async def test_nccl_ranks_follow_the_trainer_and_a_restarted_replica_waits_for_a_new_group(
    server, model, tmp_path, monkeypatch
):
    """There is no NCCL here. The broadcast is replaced, and what surrounds it is real."""
    sent = []
    monkeypatch.setattr(nccl, "broadcast", lambda group, tensors: sent.append((group, [name for name, _ in tensors])))
    monkeypatch.setattr(pytest.importorskip("ray").util, "get_node_ip_address", lambda: "127.0.0.1")
    server.exchanges["/get_world_size"]["reply"]["world_size"] = 4
    routes = ["init_weight_transfer_engine", "shutdown_weight_transfer_engine", "update_weights"]
    server.exchanges |= {f"/{route}": OK for route in [*routes, "start_weight_update", "finish_weight_update"]}

    replicas = Replicas([await VllmEngine.connect(Client(server.url), model, "nccl") for _ in range(2)])
    transfer = VllmPool(replicas, None, "nccl", model.name, tmp_path)
    weights = PlainWeights(dict(variant(0).named_parameters()), lambda: model_skeleton(model.name))
    for version in (0, 1):
        await transfer.update_weights(weights, version)
    replicas[1] = await VllmEngine.connect(Client(server.url), model, "nccl")
    await replicas[1].update_weights(replicas.shipment, 1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(replicas[1].generate(ASKED), 0.1)
    await transfer.update_weights(weights, 2)
    assert (await replicas[1].generate(ASKED)).tokens[0].version == 2

    joins = [body["init_info"] for body in server.bodies(f"/{routes[0]}")]
    assert [(each["rank_offset"], each["world_size"]) for each in joins] == [(1, 9), (5, 9)] * 2
    assert len(server.bodies(f"/{routes[1]}")) == 1 and sent[0][0] == sent[1][0] != sent[2][0]
    assert [body["update_info"]["names"] for body in server.bodies("/update_weights")] == [sent[0][1]] * 6
    assert set(sent[0][1]) == {*weights, "lm_head.weight"}


async def test_ipc_sends_while_replies_wait_and_a_restarted_server_gets_the_weights_from_disk(
    server, model, tmp_path, monkeypatch
):
    """There is no CUDA here. The handles are replaced, and what surrounds them is real."""
    monkeypatch.setattr(pool, "RESTART_POLL_SECONDS", 0.01)
    monkeypatch.setattr(ipc, "send", lambda client, tensors: server.calls.append(("sent", dict(tensors))))
    replicas = Replicas([await VllmEngine.connect(Client(server.url), model, "ipc")])
    weights = PlainWeights(dict(variant(0).named_parameters()), lambda: model_skeleton(model.name))
    with closing(ComputeThread(1)) as compute:
        transfer = VllmPool(replicas, compute, "ipc", model.name, tmp_path)
        server.calls.clear()
        await transfer.update_weights(weights, 3)
        called = [name for name, _ in server.calls]
        assert called[:2] == ["/pause?mode=keep", "sent"] and called[-3:] == UPDATE[-3:]
        assert (await replicas[0].generate(ASKED)).tokens[0].version == 3 and not server.bodies("/collective_rpc")

        replicas[0] = await VllmEngine.connect(Client(server.url), model, "ipc")
        await replicas[0].update_weights(replicas.shipment, 3)
        trainer = SimpleNamespace(weights=lambda: asyncio.sleep(0, weights))
        watch = asyncio.create_task(transfer.serve_restarted(trainer))
        assert (await replicas[0].generate(ASKED)).tokens[0].version == 3
        watch.cancel()
    assert len(server.bodies("/collective_rpc")) == 1


@pytest.mark.parametrize(
    ("settings", "on_gpus", "transfer"),
    [
        ({}, True, "nccl"),
        ({"colocate": True}, True, "ipc"),
        ({"colocate": True, "tensor_parallel": 2}, True, "disk"),
        ({"vllm_python": "sh"}, True, "disk"),
        ({"weight_transfer": "disk"}, True, "disk"),
        ({}, False, "disk"),
    ],
)
def test_weights_take_the_fastest_way_that_works(model, monkeypatch, settings, on_gpus, transfer):
    monkeypatch.setattr("agentrl.engines.vllm.server.find_spec", lambda name: True)
    monkeypatch.setattr(nccl, "own_address", lambda: "127.0.0.1")
    given = {"processor": None, "processor_kwargs": {}, "max_tokens": 64, "lora_rank": 0, "adapter_suffices": False}
    provider = VllmProvider(
        EngineSpec(model=model.name, config=Settings(engine="vllm", **settings), trains=True, **given)
    )
    [loader] = provider.loaders(Places(engines=[{}], engine_gpus=[None], on_gpus=on_gpus), 1, None)
    assert provider.transfer == loader.args[0].transfer == transfer


def test_training_a_quantized_checkpoint_is_refused_before_a_server_starts(model, tmp_path):
    folder = shutil.copytree(model.name, tmp_path / "packed")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    given = {"processor": None, "processor_kwargs": {}, "max_tokens": 64, "lora_rank": 0, "adapter_suffices": False}
    with pytest.raises(ConfigError, match="vLLM would expect packed weights"):
        VllmProvider(EngineSpec(model=str(folder), config=Settings(engine="vllm"), trains=True, **given))


async def test_a_busy_server_is_asked_for_several_tokens_in_each_event(server, engine):
    alone = await engine.generate(ASKED)
    assert "stream_interval" not in server.bodies("reply")[-1]["sampling_params"]
    together = await asyncio.gather(*(engine.generate(ASKED) for _ in range(16)))
    assert [body["sampling_params"].get("stream_interval") for body in server.bodies("reply")[-16:]] == [8] * 16
    assert all(each == alone for each in together)


@pytest.mark.parametrize("state", ["frozen", "silent", "reading a long prompt"])
async def test_a_server_that_hangs_is_given_up_and_a_busy_one_is_not(server, model, monkeypatch, state):
    monkeypatch.setattr(hangs, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(hangs, "HANG_SECONDS", 0.1)
    engine = await VllmEngine.connect(Client(server.url, pass_seconds=0), model)
    server.faults["reply"].append((2, "hang"))
    if state == "silent":
        server.faults["/metrics"].extend(["hang"] * 100)
    if state == "reading a long prompt":
        usage = count()
        server.metrics = lambda: f'vllm:kv_cache_usage_perc{{engine="0"}} {next(usage)}e-6'
        monkeypatch.setattr(hangs, "HANG_SECONDS", 0.3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.generate(ASKED), 0.8)
    else:
        with pytest.raises(EngineUnavailable, match="hangs"):
            await engine.generate(ASKED)


async def test_a_server_is_not_blamed_when_this_process_stands_still(monkeypatch):
    monkeypatch.setattr(hangs, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(hangs, "HANG_SECONDS", 0.1)
    polls = count()

    class Busy:
        pass_seconds = 0

        async def text(self, path):
            if (number := next(polls)) == 0:
                time.sleep(0.15)  # as after Ctrl-Z
                raise TimeoutError
            if number == 3:
                raise StopAsyncIteration
            return f"vllm:generation_tokens_total {number}"

    with pytest.raises(StopAsyncIteration):
        await hangs.until_hung(Busy(), lambda: True)


async def test_a_request_that_gets_no_token_while_others_do_is_waiting_for_its_turn(server, model, monkeypatch):
    monkeypatch.setattr(hangs, "POLL_SECONDS", 0.02)
    engine = await VllmEngine.connect(Client(server.url), model)
    server.faults["reply"].append((2, "hang"))
    reports = []
    heard = []
    with listening(lambda: reports.append(1)):
        stuck = asyncio.create_task(engine.generate(ASKED, heard.append))
    await until(lambda: heard)
    await asyncio.sleep(0.1)
    assert not reports
    await engine.generate(ASKED)
    await until(lambda: reports)
    stuck.cancel()
    await engine.aclose()
