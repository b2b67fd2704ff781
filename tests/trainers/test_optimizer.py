"""The optimizer on the host, offloading, and checkpoints that are written while training goes on."""

import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

import agentrl
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trainers import loop
from agentrl.trainers.backend import Batch
from agentrl.trainers.torch import gradient_sums, optimizer
from agentrl.trainers.torch.offload import Offload
from tests.architectures import SIZES, assert_same_gradients, naive_sampled_logprobs, segment, stock_model
from tests.commands.toy import toy_recipe
from tests.engines.contract import save_model
from tests.peak_memory import PeakMemory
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


@pytest.mark.parametrize("tied", [True, False])
def test_the_vocabularys_matrices_get_the_plain_gradient_with_no_temporary_of_their_size(tied, monkeypatch):
    monkeypatch.setattr(gradient_sums, "TOKENS_AT_ONCE", 700)
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 10_000, "pad_token_id": 5, "tie_word_embeddings": tied}
    model = transformers.PhiForCausalLM(transformers.PhiConfig(**sizes)).eval()  # its projection has a bias
    model.model.embed_tokens.padding_idx = 5
    segments = [segment([3, 5, 3, 9000, 7, 5, last], [0, 1, 1, 1, 1, 1, 1]) for last in (8, 9999)]
    backend = backend_of(model, token_budget=2, max_grad_norm=1e9)
    backend.update(Batch(segments=segments, columns={}, weights=torch.ones(12)), lambda logprobs, _: (logprobs, {}))
    naive_sampled_logprobs(model, segments).sum().backward()
    assert_same_gradients({name: master.grad for name, master in backend.masters.items()}, model)
    with PeakMemory() as memory:
        for tree in logprobs_by_tree(backend.policy, segments, 2):
            tree.logprobs.sum().backward()
    assert memory.peak < model.lm_head.weight.nbytes / 2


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
