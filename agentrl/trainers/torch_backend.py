"""The backend on plain PyTorch: float32 master weights, and a working copy in the compute type."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentrl.models.policy import Policy
from agentrl.models.scoring import score
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch, Loss
from agentrl.trajectory import Segment

STATE_FILE = "backend.safetensors"


class TorchBackend:
    def __init__(
        self, policy: Policy, masters: dict[str, Tensor], reference: Policy | None, settings: Settings
    ) -> None:
        self.policy, self.masters, self.reference, self.settings = policy, masters, reference, settings
        self.token_budget = settings.token_budget or (8192 if policy.device.type == "cuda" else 1024)
        self.optimizer = torch.optim.AdamW(
            masters.values(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    @classmethod
    def of(cls, policy: Policy, dtype: torch.dtype, settings: Settings) -> Self:
        """Takes over a float32 policy. In float32, the masters are the working weights and cost nothing more."""
        masters = {name: parameter.detach() for name, parameter in policy.trained_parameters().items()}
        policy.cast(dtype)
        reference = policy.copy() if settings.kl_coef else None
        for name, parameter in policy.trained_parameters().items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, masters[name]))
        return cls(policy, masters, reference, settings)

    @torch.no_grad()
    def logprobs(self, segments: Sequence[Segment], reference: bool = False) -> Tensor:
        policy = self.reference if reference else self.policy
        if policy is None:
            raise ValueError("no reference model is kept when kl_coef is 0")
        logprobs = torch.empty(sum(sum(segment.mask) for segment in segments), device=policy.device)
        for scores in score(policy, segments, self.token_budget):
            logprobs[scores.places] = scores.logprobs
        return logprobs.cpu()

    def update(self, batch: Batch, loss: Loss) -> dict[str, float]:
        columns = {name: column.to(self.policy.device) for name, column in batch.columns.items()}
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.policy.device))
        tokens = computed = 0
        self.optimizer.zero_grad()
        for scores in score(self.policy, batch.segments, self.token_budget):
            losses, metrics = loss(scores.logprobs, {name: column[scores.places] for name, column in columns.items()})
            (losses.sum() / batch.denominator).backward()
            for name, values in {**metrics, "loss": losses, "entropy": scores.entropy}.items():
                sums[name] += values.detach().sum()
            tokens, computed = tokens + len(losses), computed + scores.computed_tokens
        if not tokens:
            return {"loss": 0.0, "grad_norm": 0.0, "computed_tokens": 0}
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), self.settings.max_grad_norm).item()
        means = {name: total.item() / (batch.denominator if name == "loss" else tokens) for name, total in sums.items()}
        finite = math.isfinite(norm) and math.isfinite(means["loss"])
        if finite:
            self.optimizer.step()
            self._refresh_working_copy()
        return means | {"grad_norm": norm, "computed_tokens": computed, "skipped_updates": int(not finite)}

    def weights(self) -> Mapping[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.policy.trained_parameters().items()}

    def save(self, folder: Path) -> None:
        tensors = {f"weight/{name}": master for name, master in self.masters.items()}
        for name, master in self.masters.items():
            tensors |= {f"{part}/{name}": value for part, value in self.optimizer.state.get(master, {}).items()}
        save_file(tensors, folder / STATE_FILE)

    def load(self, folder: Path) -> None:
        with safe_open(folder / STATE_FILE, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is not iterable)
                part, name = key.split("/", 1)
                master = self.masters[name]
                if part == "weight":
                    master.copy_(stored.get_tensor(key))
                else:
                    self.optimizer.state[master][part] = stored.get_tensor(key).to(master.device, copy=True)
        self._refresh_working_copy()

    def export(self, folder: Path) -> None:
        """In float32: rounding to the compute type would erase most of what small updates have added."""
        masters = {parameter: self.masters[name] for name, parameter in self.policy.trained_parameters().items()}
        tensors = self.policy.model.state_dict(keep_vars=True)
        state = {name: masters.get(tensor, tensor).detach() for name, tensor in tensors.items()}
        self.policy.model.save_pretrained(folder, state_dict=state)
        config = copy.deepcopy(self.policy.model.config)
        config.dtype = torch.float32
        config.save_pretrained(folder)

    @torch.no_grad()
    def _refresh_working_copy(self) -> None:
        for name, parameter in self.policy.trained_parameters().items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.masters[name])
        self.policy.weights_changed()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32, and each working gradient is freed as soon as it exists."""
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
