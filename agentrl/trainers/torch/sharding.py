"""Where a backend's parameters live. Here one process holds them all; `fsdp.py` spreads them over ranks."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from agentrl.models.policy import Policy
from agentrl.models.tree_logprobs import Work
from agentrl.runs.backend_state import Corner


class Sharding:
    """Keeps all parameters in this process. In a subclass, all ranks must make the same calls in the same order."""

    rank = 0
    size = 1
    in_actors = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, policy: Policy, frozen_as: torch.dtype | None = None) -> Policy:
        """Another trunk: a reference in the given type, or else one to train."""
        return policy.copy(frozen_as)

    def distribute(self, trunk: Policy, dtype: torch.dtype) -> None:
        """Afterwards the trained parameters are on the device, in float32."""

    def compute_in(self, trunk: Policy, dtype: torch.dtype) -> None:
        trunk.cast(dtype)

    def is_sharded(self, parameter: Tensor) -> bool:
        return False

    def owns(self, parameter: Tensor) -> bool:
        """Whether this rank answers for its part. A part that several ranks hold is the first one's."""
        return True

    def part(self, parameter: Tensor) -> Tensor:
        """The block that this rank holds, without a copy."""
        return parameter.detach()

    def corner(self, parameter: Tensor) -> Corner:
        """Where `part` begins."""
        return Corner()

    def whole(self, parameter: Tensor, part: Tensor) -> Tensor:
        """Joins every rank's `part` of something that is laid out like the parameter."""
        return part

    def pace(self, needed: Work) -> Work:
        """What every rank must do in its next pass, given what this one needs."""
        return needed

    def sum_gradients(self, parameters: Iterable[tuple[Tensor, Tensor]]) -> None:
        """For pairs of a parameter and its master: afterwards the master has the gradient of every rank's passes."""

    def total(self, numbers: Mapping[str, float]) -> dict[str, float]:
        """Sums over the ranks, which need not have the same names."""
        return dict(numbers)

    def total_over_batches(self, numbers: Mapping[str, float]) -> dict[str, float]:
        """Like `total`, but ranks that read the same batch count once."""
        return dict(numbers)
