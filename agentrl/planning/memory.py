"""The bytes that training and generation take on one device. Tests hold these against counts of real steps."""

from dataclasses import dataclass

import torch

from agentrl.models.logprobs import chunk_elements
from agentrl.models.tree_logprobs import LOGITS_AT_ONCE
from agentrl.planning.passes import PassSizes
from agentrl.planning.sizes import ModelSizes
from agentrl.settings import Settings
from agentrl.trainers.backend import Needs

FLOAT32 = 4
MASTER_BYTES = 3 * FLOAT32
"""A master weight and AdamW's two moments."""
BACKWARD_WORK = 0.4
"""While the backward pass is in a layer, its gradients take about this share of what the layer kept."""
HEAP_GAPS = 0.35
"""On a CPU, freed tensors leave holes between the activations, of about this share of them."""
DISTRIBUTIONS = 4
"""The float32 copies of a chunk of logits that exist at once."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    model: ModelSizes
    settings: Settings
    """With nothing left for the plan to choose."""
    needs: Needs
    dtype: torch.dtype
    device: str
    """Its kind."""

    @property
    def compute_bytes(self) -> int:
        return self.dtype.itemsize

    def trainer(self) -> dict[str, float]:
        """The parts of one trainer process at its peak, in an episode of `max_tokens`."""
        parts = {"weights": self._weights(), "gradients": FLOAT32 * self._trained()}
        if not self.settings.offload_optimizer:
            parts["optimizer"] = MASTER_BYTES * self._trained()
        if self.settings.ranks:
            parts["gathered layers"] = self._gathered()
        parts |= {"activations": self._activations(), "episode's cache": self._path_cache()}
        if self.device == "cpu":
            parts["gaps in the heap"] = HEAP_GAPS * parts["activations"]
        return parts | {"more while loading": max(0, self._loading() - sum(parts.values()))}

    def trainer_on_host(self) -> float:
        """Over all ranks. An optimizer that lives on the device passes through the host whole, to be saved."""
        optimizer = self._ranks() * MASTER_BYTES * self._trained()
        if self.settings.colocate:
            return optimizer + self._ranks() * self._weights()
        return optimizer if self.settings.offload_optimizer or self.device != "cpu" else 0

    def engine_weights(self) -> float:
        return self.compute_bytes * self.model.parameters

    def cache_of_one_episode(self) -> float:
        return sum(self._pass().cache) * self._max_tokens()

    def _pass(self) -> PassSizes:
        return self.model.one_pass(self.dtype, self.device)

    def _max_tokens(self) -> int:
        return self.settings.max_tokens or 0

    def _trunks(self) -> int:
        """How many models the update goes back through."""
        return 2 if self.needs.critic and self.needs.critic.critic == "separate" else 1

    def _ranks(self) -> int:
        return self.settings.ranks or 1

    def _trained(self) -> float:
        """The parameters that one rank trains."""
        critic = (self._trunks() - 1) * self.model.spread.on_one_of(self._ranks())
        return self.model.trained_spread.on_one_of(self._ranks()) + critic

    def _weights(self) -> float:
        """All but the masters. A float32 weight, or a rank's part, is its own master if both are on the device."""
        held = self.model.spread.on_one_of(self._ranks())
        trained = self.model.trained_spread.on_one_of(self._ranks())
        frozen = held if self.settings.lora_rank or self.needs.reference else held - trained
        each_trained = FLOAT32 if self.settings.ranks else self.compute_bytes
        if each_trained == FLOAT32 and not self.settings.offload_optimizer:
            each_trained = 0
        return self.compute_bytes * frozen + each_trained * self._trained()

    def _gathered(self) -> float:
        """FSDP holds the embeddings and two layers whole, and reduces a unit's gradient in float32."""
        whole = self.model.embeddings + 2 * self.model.largest_layer
        gradients = 0 if self.settings.lora_rank else (self.compute_bytes + FLOAT32) * whole
        return self._trunks() * self.compute_bytes * whole + gradients

    def _loading(self) -> float:
        """The proofs at loading run in float32: a layer at a time with ranks or adapters, else on the whole model."""
        if self.settings.ranks or (self.settings.lora_rank and self._trunks() == 1):
            return FLOAT32 * (self.model.spread.whole + self.model.embeddings + self.model.largest_layer)
        reference = self.model.trained if self.needs.reference and not self.settings.lora_rank else 0
        converted = self.model.vocabulary * self.model.width if self.dtype != torch.float32 else 0
        return FLOAT32 * self._trunks() * self.model.parameters + self.compute_bytes * (reference + converted)

    def _pass_tokens(self) -> int:
        """A pass is full even if episodes are short, since it takes many."""
        return (self.settings.token_budget or 0) if self._pass().takes_pieces else self._max_tokens()

    def _activations(self) -> float:
        """The peak is at the logits, or else in the first layer that the backward pass enters."""
        model = self.model
        tokens = self._pass_tokens()
        by_layer = [tokens * model.kept_share * each for each in self._pass().kept]
        # Attention makes one layer's gradient for the whole path.
        path_gradient = max(self._pass().cache, default=0) * self._max_tokens() if self.device != "cpu" else 0
        in_a_layer = BACKWARD_WORK * max(by_layer) + path_gradient / model.cache_parts
        kept = sum(by_layer)
        if self.settings.activation_checkpointing:
            kept = self.compute_bytes * tokens * model.width * sum(map(bool, by_layer))
            in_a_layer += max(by_layer)
        table_gradient = 0 if self.settings.lora_rank else self.compute_bytes * model.vocabulary * model.width
        head_gradient = table_gradient if self.settings.ranks else 0  # else it goes straight into its sum
        peak = self._trunks() * kept + head_gradient + max(self._logits(tokens, head_gradient), in_a_layer)
        return max(peak, table_gradient)  # embeddings with code of their own make theirs, at the very end

    def _logits(self, tokens: int, head_gradient: float) -> float:
        """They are made in parts. The projection's gradient from one part is added to that of the others."""
        count = tokens * self.model.vocabulary
        part = min(count, LOGITS_AT_ONCE * (1 if self.device == "cpu" else 8))
        copies = 3 if self.model.caps_logits else 1
        distributions = DISTRIBUTIONS * FLOAT32 * min(count, chunk_elements(self.device))
        return copies * self.compute_bytes * part + max(distributions, head_gradient if part < count else 0)

    def _path_cache(self) -> float:
        """The keys and values of the path to a piece of the tree, each stem's states, and the gradient of both."""
        if not self._pass().takes_pieces:
            return self._trunks() * self.cache_of_one_episode() / self.model.cache_parts
        states = self._pass().states * (self._max_tokens() // self._pass_tokens())
        return self._trunks() * 2 * (self.cache_of_one_episode() / self.model.cache_parts + states)
