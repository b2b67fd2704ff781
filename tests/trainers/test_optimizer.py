"""The optimizer on the host, offloading, and checkpoints that are written while training goes on."""

import threading

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl.trainers import loop
from agentrl.trainers.torch import optimizer
from agentrl.trainers.torch.offload import Offload
from tests.architectures import stock_model
from tests.commands.toy import toy_recipe
from tests.engines.contract import save_model
from tests.trainers.test_torch_backend import backend_of, branching_segments, on_policy_batch, snapshot, weighted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_the_host_it_reaches_the_same_weights_and_either_resumes_the_other(dtype, tmp_path):
    backends = [backend_of(stock_model(), dtype, learning_rate=0.01, offload_optimizer=each) for each in (False, True)]
    for step in range(3):
        for backend in backends:
            backend.update(on_policy_batch(backend, branching_segments(step)), weighted)
        assert torch.equal(*map(snapshot, backends))
        assert torch.equal(*(backend.logprobs(branching_segments(9)) for backend in backends))
        backends[step % 2].save(tmp_path)
        backends[1 - step % 2].load(tmp_path)
    assert all(master.grad is None for master in backends[1].masters.values())


def test_offloading_reuses_its_host_memory_and_copies_frozen_weights_once():
    offload, trained, frozen = Offload(), torch.zeros(4), torch.ones(4)
    addresses = []
    for step in range(2):
        trained += 1
        frozen += step  # a change that a second copy would pick up
        offload.store([trained], [frozen])
        addresses.append([offload.readable(each).data_ptr() for each in (trained, frozen)])
        offload.restore()
    assert addresses[0] == addresses[1]
    assert (trained.tolist(), frozen.tolist()) == ([2] * 4, [1] * 4)


def test_the_next_step_samples_while_a_checkpoint_is_written_and_does_not_change_it(tmp_path, monkeypatch):
    recipe = toy_recipe(save_model(tmp_path / "model"), eval_tasks=None, checkpoint_every=1)
    agentrl.train(recipe, tmp_path / "one", steps=1)
    updates, second_update, write, update = [], threading.Event(), optimizer.write_state, loop.update

    def slow_write(*arguments):
        assert second_update.wait(30)
        threading.Event().wait(0.3)  # enough for a step that did not wait to change the weights
        write(*arguments)

    async def counted(*arguments):
        updates.append(1)
        if len(updates) == 2:
            second_update.set()
        await update(*arguments)

    monkeypatch.setattr(optimizer, "write_state", slow_write)
    monkeypatch.setattr(loop, "update", counted)
    agentrl.train(recipe, tmp_path / "two", steps=2)
    files = [load_file(tmp_path / run / "checkpoints/step-1/backend.safetensors") for run in ("one", "two")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
