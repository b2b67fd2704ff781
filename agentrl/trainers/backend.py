"""What the training loop needs from whatever holds the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.allowed import from_ids
from agentrl.trainers.config import CriticConfig
from agentrl.trajectory import Segment

Loss = Callable[[Tensor, Mapping[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]
"""From the current logprobs of some whole segments, and those tokens' columns, to each token's loss, and metrics.

The backend adds the column `entropy`, and `values` if it has a critic. It reports the mean of each metric's values.
"""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One optimizer step. Each tensor has one value for each token with mask 1 in the segments, laid end to end."""

    segments: Sequence[Segment]
    columns: Mapping[str, Tensor]
    weights: Tensor
    """The step minimises the sum of weight times loss, however it is split into micro-batches."""
    schedule: float = 1.0
    """This step's learning rate, as a share of `learning_rate`."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an algorithm needs a backend to hold, besides the policy."""

    reference: bool = False
    critic: CriticConfig | None = None


class Backend(Protocol):
    """Methods block. The loop calls them one at a time, off the event loop."""

    def logprobs(self, segments: Sequence[Segment], reference: bool = False) -> Tensor:
        """One for each token with mask 1, at that token's temperature and over its allowed tokens.

        The reference is the starting model.
        """
        ...

    def update(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """Take one optimizer step, unless there is no token or the gradient is not finite. Returns metrics."""
        ...

    def weights(self) -> Mapping[str, Tensor]:
        """For the engine, under the model's own parameter names. Valid until the next update."""
        ...

    def save(self, folder: Path) -> None:
        """Write all that `load` needs to go on exactly."""
        ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Write a model that `from_pretrained` loads."""
        ...


class CriticBackend(Backend, Protocol):
    """What an algorithm with a critic needs besides."""

    def logprobs_and_values(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        """A token's value is that of the state before it."""
        ...


class OffloadingBackend(Backend, Protocol):
    """What `colocate` needs besides."""

    def offload(self) -> None:
        """Free the device for an engine. The next call that computes takes it back."""
        ...


class AccumulatingBackend(Backend, Protocol):
    """What `overlap` needs besides. It is asked only of the built-in backend."""

    def accumulate(self, batch: Batch, loss: Loss) -> None:
        """Add a batch's gradient and metrics to those of the next `update`, and change no weight."""
        ...

    def scale_accumulated(self, factor: float) -> None:
        """As if the weights of the batches since the last `update` had been multiplied by this."""
        ...


def check_backend(backend: object, needs: Needs, algorithm: str, *, colocate: bool) -> None:
    """Refuse a user's backend that lacks a method which the run will call."""
    protocol = CriticBackend if needs.critic else Backend
    if missing := [name for name in dir(protocol) if not name.startswith("_") and not hasattr(backend, name)]:
        raise ConfigError(f"the backend has no {', '.join(missing)}, which {algorithm} needs")
    if colocate and not hasattr(backend, "offload"):
        raise ConfigError("the backend has no offload, which colocate needs")


def check_reads_allowed(backend: Backend) -> None:
    """Refuse a backend that normalises over the whole vocabulary, before it trains on a truncated sample."""
    forced = Segment(ids=[1, 2], mask=[0, 1], allowed=[b"", from_ids(np.array([2]))]).fill()
    if not abs(backend.logprobs([forced]).item()) < 1e-4:
        raise ConfigError(
            "the backend ignores `Segment.allowed`, so top_p, top_k, schemas and forced calls would bias its gradient. "
            "Take its logprobs with agentrl.models.logprobs.log_distribution, or sample without them"
        )
