"""vLLM holds as parameters some of what transformers holds as buffers, so a weight update must bring those too."""

import pytest
import torch
from safetensors.torch import load_file

from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.weight_updates import Checkpoint
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights
from tests.models.test_router_replay import mixture
from tests.trainers.test_ranks import single


class Replicas:
    async def update_weights(self, update: Checkpoint, version):
        self.sent = load_file(update.folder / "model.safetensors")


@pytest.mark.parametrize("name", ["deepseek v3", "lfm2 moe"])
async def test_an_update_holds_every_tensor_of_the_checkpoint(name, tmp_path):
    folder = tmp_path / "model"
    model = mixture(name)
    biases = [buffer.normal_() for key, buffer in model.named_buffers() if key.endswith("bias")]
    assert biases
    model.save_pretrained(folder)
    published = load_file(folder / "model.safetensors")
    replicas = Replicas()
    pool = VllmPool(replicas, None, "disk", str(folder), tmp_path)
    plain = PlainWeights(dict(model.named_parameters()), lambda: model_skeleton(str(folder)))
    for weights in (single(folder).weights(), plain):
        await pool.update_weights(weights, pool.version + 1)
        torch.testing.assert_close({key: replicas.sent[key] for key in published}, published, rtol=0, atol=0)
