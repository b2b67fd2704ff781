"""What needs a real vLLM of its own: replicas that a run starts, and a model that takes images."""

import asyncio
import subprocess
from contextlib import aclosing, closing, suppress

import PIL.Image
import psutil
import pytest
import torch

import agentrl
from agentrl.engines.pool import LocalReplica
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.server import VllmServer
from agentrl.errors import ConfigError
from agentrl.models.policy import Policy
from agentrl.models.pretrained import load_processor
from agentrl.settings import Settings
from agentrl.trainers.stored_batch import sampler_logprobs
from tests.commands.toy import toy_recipe
from tests.distributed.kit import until
from tests.engines.contract import save_model
from tests.trainers.kit import torch_backend
from tests.vllm.kit import PYTHON, family, launch

pytestmark = pytest.mark.vllm

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def servers_of(model):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[:1] == [PYTHON] and model in process.cmdline():
                found.append(process)
    return found


@pytest.mark.parametrize(
    "layout", [{"colocate": True, "ranks": 2}, {"workers": 1, "engines": 2, "lora_rank": 4}], ids=str
)
async def test_a_run_starts_vllm_and_loses_nothing_when_it_is_killed(ray_session, tmp_path, layout):
    model, seen = save_model(tmp_path / "model"), set()

    def kill_a_server_once(row):
        servers = servers_of(model)
        seen.update(server.pid for server in servers)
        if row["step"] == 4:
            servers[0].kill()

    options = {"engine": "vllm", "vllm_python": PYTHON, "device": "cpu", "cache_gb": 0.5, **layout}
    recipe = toy_recipe(model, on_metrics=kill_a_server_once, **options)
    first, *rows = (await agentrl.atrain(recipe, tmp_path / "run")).metrics
    assert len(seen) == recipe.engines + 1
    assert all(row["failed_episodes"] == 0 and row["lag"] == 0 and row["logprob_gap"] < 1e-3 for row in rows)
    assert rows[-1]["eval_reward"] > first["eval_reward"] + 0.3
    await asyncio.wait_for(until(lambda: not any(map(family, seen))), 30)


async def test_images_and_the_ban_on_their_placeholder_agree_with_the_trainer(tmp_path):
    if subprocess.call([PYTHON, "-c", "import torchvision"], stderr=subprocess.DEVNULL):
        pytest.skip("this vLLM has no torchvision; tests/vllm/install.sh adds it if it finds micromamba")
    options = {"do_image_splitting": False}
    processor = load_processor(SMOLVLM, options)
    model = ModelFacts.load(SMOLVLM, processor, 2048)
    policy = Policy.load(SMOLVLM, torch.device("cpu"))
    backend = torch_backend(policy, Settings(dtype="float32"))

    def logprob_gap(backend, segments):
        return (backend.logprobs(segments) - sampler_logprobs(segments)).abs().mean()

    def question(picture):
        return {"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "Colour?"}]}

    async def episode(engine, processor, turns=2):
        sampling = agentrl.Sampling(max_new_tokens=8, seed=0, temperature=0.7)
        session, messages = agentrl.Session(engine, agentrl.ChatFormat(processor), sampling=sampling), []
        for picture in [PIL.Image.new("RGB", (60, 40), "red"), PIL.Image.new("RGBA", (30, 90), (0, 0, 255, 0))][:turns]:
            messages.append(question(picture))
            messages.append(await session.chat(messages))
        return session.trajectory()

    async with (
        VllmServer.start(launch(SMOLVLM, processor_kwargs=options)) as server,
        aclosing(await VllmEngine.connect(server.address, model, "disk")) as engine,
    ):
        with pytest.raises(ConfigError, match="expands an image to other tokens"):
            await episode(engine, load_processor(SMOLVLM, {"size": {"longest_edge": 1024}}), turns=1)
        trajectory = await episode(engine, processor)
        assert [len(segment.images) for segment in trajectory.segments] == [2]
        assert logprob_gap(backend, trajectory.segments) < 0.02

        # The placeholder becomes likelier than the first token that was sampled.
        [segment], head = trajectory.segments, policy.model.get_output_embeddings().weight.data
        head[model.image_id] = 2 * head[segment.ids[segment.mask.index(1)]]
        with closing(VllmPool(LocalReplica(engine), None, "disk", SMOLVLM, tmp_path)) as transfer:
            await transfer.update_weights(backend.weights(), 1)
        [segment] = (await episode(engine, processor, turns=1)).segments
        assert logprob_gap(backend, [segment]) < 0.02
        policy.banned_ids = []
        assert logprob_gap(backend, [segment]) > 0.5
