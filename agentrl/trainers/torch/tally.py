"""The metrics of the backward passes towards one optimizer step."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from agentrl.trainers.torch.sharding import Sharding


class Tally:
    """The sums stay on the device until `totals`, so that no pass waits for them."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=sharding.device))
        self._counts: dict[str, int] = defaultdict(int, computed_tokens=0)

    def add(self, loss: Tensor, metrics: Mapping[str, Tensor], computed_tokens: int) -> None:
        self._sums["loss"] += loss.detach()
        for name, values in metrics.items():
            self._sums[name] += values.detach().sum()
            self._counts[name] += len(values)
        self._counts["computed_tokens"] += computed_tokens

    def add_routes(self, overruled: int, replayed: int) -> None:
        self._sums["router_mismatch"] += overruled
        self._counts["router_mismatch"] += replayed

    def scale_loss(self, factor: float) -> None:
        self._sums["loss"] *= factor

    def totals(self) -> dict[str, float]:
        """Over all ranks. The loss is a sum, and the loss's own metrics are means."""
        own = dict(zip(self._sums, torch.stack(list(self._sums.values())).tolist(), strict=True))
        sums = self._sharding.total_over_batches(own)
        sizes = self._sharding.total_over_batches(self._counts) | {"loss": 1}
        means = {name: total / sizes[name] for name, total in sums.items() if sizes[name]}
        return means | {"computed_tokens": sizes["computed_tokens"]}
