"""The backend on plain PyTorch: float32 master weights, and a working copy in the compute type."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from agentrl.models.policy import Policy
from agentrl.models.scoring import Scores, end_to_end, score
from agentrl.settings import Settings
from agentrl.trainers import layers
from agentrl.trainers.backend import Batch, Loss
from agentrl.trainers.lora import Lora
from agentrl.trajectory import Segment

STATE_FILE = "backend.safetensors"
CRITIC = "critic:"
"""Starts the name of each parameter that only the critic has."""


@dataclass(kw_only=True)
class TorchBackend:
    policy: Policy
    settings: Settings
    reference: Policy | None = None
    lora: Lora | None = None
    value_head: torch.nn.Linear | None = None
    critic: Policy | None = None
    """The value head's own trunk, unless it sits on the policy's."""
    masters: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: Policy, dtype: torch.dtype, settings: Settings) -> Self:
        """Takes over a float32 policy. In float32, the masters are the working weights and cost nothing more."""
        backend = cls(policy=policy, settings=settings)
        if settings.kl_coef and not settings.lora_rank:
            backend.reference = policy.copy(dtype)
        if settings.freeze_layers:
            layers.freeze_lower_layers(policy.model, settings.freeze_layers)
        if settings.algorithm == "ppo":
            backend.critic = policy.copy() if settings.critic == "separate" else None
            width = policy.model.get_output_embeddings().in_features
            backend.value_head = torch.nn.Linear(width, 1, device=policy.device)
            torch.nn.init.zeros_(backend.value_head.weight)
            torch.nn.init.zeros_(backend.value_head.bias)
        if settings.lora_rank:
            backend.lora = Lora.inject(policy.model, settings.lora_rank, settings.lora_alpha, settings.seed)
        for name, parameter in backend._working().items():
            backend.masters[name] = parameter.detach()
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, backend.masters[name]))
        for trunk in filter(None, (policy, backend.critic)):
            trunk.cast(dtype)
            if settings.activation_checkpointing:
                layers.checkpoint_activations(trunk.model)
            if settings.compile:
                layers.compile_layers(trunk.model)
        return backend

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        settings = self.settings
        groups = [
            {"params": [m for name, m in self.masters.items() if name.startswith(CRITIC) == is_critic], "peak": peak}
            for is_critic, peak in ((False, settings.learning_rate), (True, settings.critic_learning_rate))
        ]
        return torch.optim.AdamW([g for g in groups if g["params"]], weight_decay=settings.weight_decay, fused=True)

    @torch.no_grad()
    def logprobs(self, segments: Sequence[Segment], reference: bool = False) -> Tensor:
        if reference and not (self.reference or self.lora):
            raise ValueError("no reference model is kept when kl_coef is 0")
        policy = (self.reference if reference else None) or self.policy
        with self.lora.disabled() if reference and self.lora else nullcontext():
            if reference and self.lora:  # its encoded pictures may come from an adapted tower
                policy = copy.copy(policy)
                policy.weights_changed()
            return end_to_end(list(score(policy, segments, self.settings.token_budget)), "logprobs")

    @torch.no_grad()
    def logprobs_and_values(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        trees = list(self._score_with_values(segments))
        return end_to_end(trees, "logprobs"), end_to_end(trees, "values")

    def update(self, batch: Batch, loss: Loss) -> dict[str, float]:
        device = self.policy.device
        weights, columns = batch.weights.to(device), {name: c.to(device) for name, c in batch.columns.items()}
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        counts: Counter[str] = Counter(loss=1)
        computed = 0
        self.optimizer.zero_grad()
        for scores in self._score_with_values(batch.segments):
            known = {name: column[scores.places] for name, column in columns.items()} | {"entropy": scores.entropy}
            losses, metrics = loss(
                scores.logprobs, known | ({} if scores.values is None else {"values": scores.values})
            )
            total = (losses * weights[scores.places]).sum()
            total.backward()
            sums["loss"] += total.detach()
            for name, values in metrics.items():
                sums[name] += values.detach().sum()
                counts[name] += len(values)
            computed += scores.computed_tokens
        if not computed:
            return {"loss": 0.0, "grad_norm": 0.0, "computed_tokens": 0}
        means = {name: total.item() / counts[name] for name, total in sums.items() if counts[name]}
        # Clipped apart, so that a critic's large early gradients do not silence the policy's.
        clip = partial(torch.nn.utils.clip_grad_norm_, max_norm=self.settings.max_grad_norm)
        norms = [clip(group["params"]).item() for group in self.optimizer.param_groups]
        finite = all(map(math.isfinite, [*norms, means["loss"]]))
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * batch.schedule
            self.optimizer.step()
            self._refresh_working_copy()
        return means | {"grad_norm": norms[0], "computed_tokens": computed, "skipped_updates": int(not finite)}

    def weights(self) -> Mapping[str, Tensor]:
        tensors = {name: parameter.detach() for name, parameter in self.policy.model.named_parameters()}
        return self.lora.merged(tensors) if self.lora else tensors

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
        masters = {parameter: self.masters[name] for name, parameter in self._working().items()}
        tensors = self.policy.model.state_dict(keep_vars=True)
        state = {name: masters.get(tensor, tensor).detach() for name, tensor in tensors.items()}
        if self.lora and self.settings.export == "adapter":
            self.lora.save_adapter(folder, state)
            return
        # `save_pretrained` refuses generation configs that load well, such as a temperature without `do_sample`.
        model = copy.copy(self.policy.model)
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder, state_dict=self.lora.merged(state) if self.lora else state)
        self.policy.model.generation_config.to_json_file(folder / "generation_config.json")
        config = copy.deepcopy(self.policy.model.config)
        config.dtype = torch.float32
        config.save_pretrained(folder)

    def _score_with_values(self, segments: Sequence[Segment]) -> Iterator[Scores]:
        budget = self.settings.token_budget
        if self.critic is None:
            return score(self.policy, segments, budget, self.value_head)
        # Two copies of one model pack the same trees.
        trees = zip(
            score(self.policy, segments, budget), score(self.critic, segments, budget, self.value_head), strict=True
        )
        return (replace(own, values=critic.values) for own, critic in trees)

    def _working(self) -> dict[str, Tensor]:
        critic = self.critic.trained_parameters() if self.critic else {}
        critic |= dict(self.value_head.named_parameters("value_head")) if self.value_head else {}
        return {**self.policy.trained_parameters(), **{CRITIC + name: parameter for name, parameter in critic.items()}}

    @torch.no_grad()
    def _refresh_working_copy(self) -> None:
        for name, parameter in self._working().items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.masters[name])
        for trunk in filter(None, (self.policy, self.critic)):
            trunk.weights_changed()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32, and each working gradient is freed as soon as it exists."""
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
