"""The backend on plain PyTorch: float32 master weights, and a working copy in the compute type.

It is the same on one process and on each of several ranks. Its `Sharding` knows the difference.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from agentrl.models.hardware import pick_device, pick_dtype, upload
from agentrl.models.layerwise_loading import load_frozen
from agentrl.models.policy import Policy
from agentrl.models.routes import warn_of_no_replay, without_experts
from agentrl.models.tree_logprobs import TreeLogprobs, end_to_end, logprobs_by_tree
from agentrl.trainers.backend import Batch, Loss, Needs
from agentrl.trainers.torch import layers
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.export import TorchWeights, TrainedModel
from agentrl.trainers.torch.gradient_sums import sum_vocabulary_in_place
from agentrl.trainers.torch.lora import Lora
from agentrl.trainers.torch.offload import Offload
from agentrl.trainers.torch.optimizer import MasterOptimizer
from agentrl.trainers.torch.sharding import Sharding
from agentrl.trainers.torch.tally import Tally
from agentrl.trajectory import Segment

CRITIC = "critic:"
"""Starts the name of each parameter that only the critic has."""


@dataclass(kw_only=True)
class TorchBackend:
    policy: Policy
    config: TorchConfig
    needs: Needs
    dtype: torch.dtype
    sharding: Sharding
    reference: Policy | None = None
    lora: Lora | None = None
    value_head: torch.nn.Linear | None = None
    critic: Policy | None = None
    """The value head's own trunk, unless it sits on the policy's."""
    optimizer: MasterOptimizer = field(init=False)
    _offload: Offload = field(default_factory=Offload)
    _tally: Tally | None = None
    """Of the batches that were accumulated since the last update."""

    @classmethod
    def of(cls, policy: Policy, config: TorchConfig, needs: Needs, sharding: Sharding | None = None) -> Self:
        """Takes over a float32 policy. In float32, the masters are the working weights and cost nothing more."""
        sharding = sharding or Sharding(policy.device)
        dtype = pick_dtype(sharding.device, config.dtype)
        backend = cls(policy=policy, config=config, needs=needs, dtype=dtype, sharding=sharding)
        if needs.reference and not config.lora_rank:
            backend.reference = sharding.copy(policy, dtype)
        if config.freeze_layers:
            layers.freeze_lower_layers(policy.model, config.freeze_layers)
        if needs.critic:
            backend.critic = sharding.copy(policy) if needs.critic.critic == "separate" else None
            width = policy.model.get_output_embeddings().in_features
            backend.value_head = torch.nn.Linear(width, 1, device=sharding.device)
            torch.nn.init.zeros_(backend.value_head.weight)
            torch.nn.init.zeros_(backend.value_head.bias)
        if config.lora_rank:
            backend.lora = Lora(
                policy.model, config.lora_rank, config.lora_alpha, config.seed, for_peft=config.export == "adapter"
            )
        for trunk in backend._trunks():
            sharding.distribute(trunk, dtype)
        backend.optimizer = MasterOptimizer(backend._parameter_groups(), config, sharding, backend._offload)
        for trunk in backend._trunks():
            sharding.compute_in(trunk, dtype)
        for trunk in filter(None, (policy, backend.critic)):
            sum_vocabulary_in_place(trunk.model, backend.optimizer.unsharded_sums)
            if config.compile:
                layers.compile_layers(trunk.model)
            if config.activation_checkpointing:
                layers.checkpoint_activations(trunk.model)
        return backend

    @property
    def masters(self) -> dict[str, Tensor]:
        return self.optimizer.masters

    @torch.no_grad()
    def logprobs(self, segments: Sequence[Segment], reference: bool = False) -> Tensor:
        if reference and not (self.reference or self.lora):
            raise ValueError("no reference model is kept when kl_coef is 0")
        self.reload()
        policy = (self.reference if reference else None) or self.policy
        segments = without_experts(segments) if reference else segments
        with self.lora.disabled() if reference and self.lora else nullcontext():
            if reference and self.lora:  # its encoded images may come from an adapted tower
                policy = copy.copy(policy)
                policy.weights_changed()
            trees = logprobs_by_tree(policy, segments, self.config.token_budget, pace=self.sharding.pace)
            return end_to_end(list(trees), "logprobs")

    @torch.no_grad()
    def logprobs_and_values(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        self.reload()
        trees = list(self._trees_with_values(segments))
        return end_to_end(trees, "logprobs"), end_to_end(trees, "values")

    def accumulate(self, batch: Batch, loss: Loss) -> None:
        self._tally = self._backward(batch, loss)

    def scale_accumulated(self, factor: float) -> None:
        if self._tally:
            self._tally.scale_loss(factor)
            self.optimizer.scale_gradients(factor)

    def update(self, batch: Batch, loss: Loss) -> dict[str, float]:
        metrics = self._backward(batch, loss).totals()
        if not metrics["computed_tokens"]:
            return {"loss": 0.0, "grad_norm": 0.0, "computed_tokens": 0}
        norms = self.optimizer.clip()
        finite = all(map(math.isfinite, [*norms, metrics["loss"]]))
        if finite:
            self.optimizer.step(batch.schedule)
            self._weights_changed()
        return metrics | {"grad_norm": norms[0], "skipped_updates": int(not finite)}

    @property
    def trained_model(self) -> TrainedModel:
        masters = {parameter: self.masters[name] for name, parameter in self.optimizer.working.items()}
        return TrainedModel(self.policy.model, self.dtype, masters, self.lora, self.sharding, self._offload)

    def weights(self) -> TorchWeights:
        return TorchWeights(lambda job: job(self.trained_model))

    def save(self, folder: Path) -> None:
        self.optimizer.start_save(folder)
        self.optimizer.finish_save()

    def load(self, folder: Path) -> None:
        self.reload()
        self.optimizer.load(folder)
        self._weights_changed()

    def export(self, folder: Path) -> None:
        if self.lora and self.config.export == "adapter":
            self.trained_model.save_adapter(folder)
        else:
            self.trained_model.save_model(folder)

    def offload(self) -> None:
        """Free the device for an engine. Saving and exporting still work, and whatever computes reloads first."""
        self.optimizer.zero_grad()
        self.optimizer.wait_for_writer()
        parameters = [parameter for trunk in self._trunks() for parameter in trunk.model.parameters()]
        trained = set(self.optimizer.working.values())
        self._offload.store(
            changing=[*(self.sharding.part(p) for p in parameters if p in trained), *self.optimizer.on_device()],
            frozen=[self.sharding.part(p) for p in parameters if p not in trained],
        )

    def reload(self) -> None:
        self._offload.restore()

    def _backward(self, batch: Batch, loss: Loss) -> Tally:
        """The backward passes. They add to what has been accumulated, whose tally they take over."""
        self.reload()
        if not self._tally:
            self.optimizer.zero_grad()
        tally = self._tally or Tally(self.sharding)
        self._tally = None
        if not self.policy.routers and any(any(segment.sampled("experts")) for segment in batch.segments[:1]):
            warn_of_no_replay(self.policy.model.config)  # vLLM reports the experts of any mixture
        device = self.sharding.device
        weights = upload(batch.weights, device)
        columns = {name: upload(column, device) for name, column in batch.columns.items()}
        for tree in self._trees_with_values(batch.segments):
            known = {name: column[tree.places] for name, column in columns.items()} | {"entropy": tree.entropy}
            losses, metrics = loss(tree.logprobs, known | ({} if tree.values is None else {"values": tree.values}))
            total = (losses * weights[tree.places]).sum()
            total.backward()
            tally.add(total, metrics, tree.computed_tokens)
        tally.add_routes(*self.policy.take_route_counts())
        return tally

    def _trunks(self) -> list[Policy]:
        return [trunk for trunk in (self.policy, self.critic, self.reference) if trunk]

    def _trees_with_values(self, segments: Sequence[Segment]) -> Iterator[TreeLogprobs]:
        budget = self.config.token_budget
        pace = self.sharding.pace
        return logprobs_by_tree(self.policy, segments, budget, self.value_head, critic=self.critic, pace=pace)

    def _parameter_groups(self) -> list[tuple[dict[str, Tensor], float]]:
        """The critic is apart, so that its large early gradients do not silence the policy's when they are clipped."""
        groups: list[tuple[dict[str, Tensor], float]] = [
            ({**self.policy.trained_parameters()}, self.config.learning_rate)
        ]
        if self.needs.critic and self.value_head:
            critic = self.critic.trained_parameters() if self.critic else {}
            critic |= dict(self.value_head.named_parameters("value_head"))
            groups.append(({CRITIC + name: p for name, p in critic.items()}, self.needs.critic.critic_learning_rate))
        return groups

    def _weights_changed(self) -> None:
        for trunk in filter(None, (self.policy, self.critic)):
            trunk.weights_changed()


def load_policy(model: str, config: TorchConfig, needs: Needs) -> Policy:
    """The policy for a backend in this process: in float32, unless only adapters will learn."""
    device = pick_device(config.device)
    trains_a_copy = needs.critic and needs.critic.critic == "separate"
    if config.lora_rank and not trains_a_copy:
        return load_frozen(model, device, pick_dtype(device, config.dtype), train_vision=config.train_vision)
    return Policy.load(model, device, train_vision=config.train_vision)
