"""A trainer backend of your own: here the plainest possible one, with SGD and one sequence at a time.

Run it with `agentrl train examples/custom_backend.py --out runs/sgd`.
"""

import copy

import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM

from agentrl import Recipe
from agentrl.models.logprobs import log_distribution


def score(model, segment):
    """The logprob and the entropy at each sampled token, over the tokens that the sampler could choose from."""
    ids, sampled = torch.tensor(segment.ids), torch.tensor(segment.mask).nonzero()[:, 0]
    logits = model(ids[None], use_cache=False).logits[0, sampled - 1]
    logprobs = log_distribution(logits, torch.tensor(segment.temperatures)[sampled], (), segment.sampled("allowed"))
    return logprobs[torch.arange(len(sampled)), ids[sampled]], -(logprobs.exp() * logprobs).nansum(1).detach()


class SGDBackend:
    def __init__(self, model, settings):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.reference = copy.deepcopy(self.model) if settings.kl_coef else None
        self.settings = settings

    @torch.no_grad()
    def logprobs(self, segments, reference=False):
        model = self.reference if reference else self.model
        return torch.cat([torch.empty(0), *(score(model, segment)[0] for segment in segments)])

    def update(self, batch, loss):
        self.model.zero_grad()
        end, total, seen = 0, 0.0, {}
        for segment in (each for each in batch.segments if any(each.mask)):
            logprobs, entropy = score(self.model, segment)
            own, end = slice(end, end + len(logprobs)), end + len(logprobs)
            losses, metrics = loss(logprobs, {k: v[own] for k, v in batch.columns.items()} | {"entropy": entropy})
            weighted = (losses * batch.weights[own]).sum()
            weighted.backward()
            total += weighted.item()
            for name, values in metrics.items():
                seen.setdefault(name, []).extend(values.tolist())
        if end and torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm).isfinite():
            torch.optim.SGD(self.model.parameters(), self.settings.learning_rate * batch.schedule).step()
        return {"loss": total} | {name: sum(values) / len(values) for name, values in seen.items() if values}

    def weights(self):
        return self.model.state_dict()

    def save(self, folder):
        save_model(self.model, folder / "model.safetensors")

    def load(self, folder):
        load_model(self.model, folder / "model.safetensors")

    def export(self, folder):
        self.model.save_pretrained(folder)


recipe = Recipe.load("calculator").override(backend=SGDBackend, learning_rate=0.05)
