"""What the training loop needs from whatever holds the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from agentrl.trajectory import Segment

Loss = Callable[[Tensor, Mapping[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]
"""From some tokens' current logprobs and their columns, to a loss and metrics, all with one value per token."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The tokens of one optimizer step."""

    segments: Sequence[Segment]
    columns: Mapping[str, Tensor]
    """One value for each sampled token of the segments, laid end to end."""
    denominator: int
    """What the summed loss is divided by. It also counts tokens that were left out because their loss is zero."""


class Backend(Protocol):
    """Methods block. The loop calls them one at a time, off the event loop."""

    def logprobs(self, segments: Sequence[Segment], reference: bool = False) -> Tensor:
        """One for each sampled token, at the temperature it was sampled with. The reference is the starting model."""
        ...

    def update(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """Take one optimizer step, unless there is no token or the gradient is not finite. Returns metrics."""
        ...

    def weights(self) -> Mapping[str, Tensor]:
        """Every trained tensor by name, for the engine. Valid until the next update."""
        ...

    def save(self, folder: Path) -> None:
        """Write all that `load` needs to go on exactly."""
        ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Write a model that `from_pretrained` loads."""
        ...
