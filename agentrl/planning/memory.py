"""The bytes that training and generation take on one device. Tests hold these against counts of real steps."""

from dataclasses import dataclass

from agentrl.planning.sizes import ModelSizes
from agentrl.settings import Settings
from agentrl.trainers.backend import Needs

FLOAT32 = 4
MASTER_BYTES = 3 * FLOAT32
"""A master weight and AdamW's two moments."""
KEPT_PER_OUTPUT = 2.1
"""The backward pass keeps each matrix's output, and about as much again of norms and activation functions."""
KEPT_PER_RECURRENT_OUTPUT = 1.0
"""In addition, for convolutions, gates and the states between chunks."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    model: ModelSizes
    settings: Settings
    """With nothing left for the plan to choose."""
    needs: Needs
    compute_bytes: int
    logits_at_once: int

    def trainer(self) -> dict[str, float]:
        """The parts of one trainer process at its peak, in an episode of `max_tokens`."""
        parts = {"weights": self._weights(), "gradients": FLOAT32 * self._trained()}
        if not self.settings.offload_optimizer:
            parts["optimizer"] = MASTER_BYTES * self._trained()
        if self.settings.ranks:
            parts["gathered layers"] = self._gathered()
        return parts | {"activations": self._activations(), "episode's cache": self._path_cache()}

    def trainer_on_host(self) -> float:
        """Over all ranks."""
        optimizer = self._ranks() * MASTER_BYTES * self._trained()
        if self.settings.colocate:
            return optimizer + self._ranks() * self._weights()
        return optimizer if self.settings.offload_optimizer else 0

    def engine_weights(self) -> float:
        return self.compute_bytes * self.model.parameters

    def cache_of_one_episode(self) -> float:
        return self.compute_bytes * self.model.cache * self._max_tokens()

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

    def _activations(self) -> float:
        model = self.model
        tokens = self.settings.token_budget or 0
        kept = KEPT_PER_OUTPUT * model.outputs + KEPT_PER_RECURRENT_OUTPUT * model.recurrent_outputs
        if self.settings.activation_checkpointing:
            kept = model.layers * model.width + 1.5 * kept / model.layers
        logits = min(tokens * model.vocabulary, self.logits_at_once)
        head_gradient = 0 if self.settings.lora_rank else model.vocabulary * model.width
        return self.compute_bytes * (self._trunks() * tokens * kept + 1.5 * logits + head_gradient)

    def _path_cache(self) -> float:
        """The keys and values of the path to a piece of the tree, and their gradient."""
        return self._trunks() * 2 * self.cache_of_one_episode() / self.model.cache_parts
