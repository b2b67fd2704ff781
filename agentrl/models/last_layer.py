"""Leaving out the last layer's work at tokens that predict nothing, such as a prompt or a tool's output.

Later tokens need only their keys and values from that layer. So they skip its attention and its feed-forward modules.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.attention import ReadRows, TreePlan, agree, current_plan
from agentrl.models.pretrained import decoder_layers
from agentrl.models.routers import choosing, current_choice
from agentrl.models.routes import RouteReplay
from agentrl.private_apis.torch import tree_map


@dataclass(frozen=True)
class LastLayer:
    number: int
    feed_forward: tuple[str, ...]
    """The names of its modules that take each token on its own."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, plan: TreePlan, logits: Callable[[TreePlan], Tensor]) -> Self | None:
        """None if skipping changes `logits`, which are those of the last token of a pass with that plan."""
        try:
            layers = decoder_layers(model)
        except ConfigError:
            return None
        names = tuple(name for name, module in layers[-1].named_children() if _is_feed_forward(module))
        last = cls(len(layers) - 1, names)
        trial = _Trial(**vars(plan.from_here()))
        trial.read = ReadRows.of([len(trial.slots) - 1], len(trial.slots), last.number, trial.slots.device)
        expected = logits(plan)
        last.install(model)
        try:
            return last if agree(logits(trial), expected) else None
        except (TypeError, RuntimeError, ValueError, IndexError):  # as when another output has a row for each token
            return None
        finally:  # an engine's copy of the model has no use for it
            for module in last._modules(model):
                del module.forward

    def install(self, model: Any) -> None:
        """From now on, the feed-forward modules follow a plan's `read`."""
        for module in self._modules(model):
            if not isinstance(module.forward, _OnReadRows):
                module.forward = _OnReadRows(module.forward)

    def _modules(self, model: Any) -> list[Any]:
        return [decoder_layers(model)[self.number].get_submodule(name) for name in self.feed_forward]


def _is_feed_forward(module: torch.nn.Module) -> bool:
    """Whether it is made of several matrices, has its stock `forward`, and is given nothing but hidden states."""
    matrices = sum(parameter.ndim > 1 for parameter in module.parameters())
    arguments = [each.kind for each in inspect.signature(module.forward).parameters.values()]
    return matrices > 1 and "forward" not in vars(module) and arguments == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


class _Trial(TreePlan):
    """Gives zeros wherever a kernel may leave attention out."""

    def attend(self, layer: int, *args: Any, **extras: Any) -> Tensor:
        output = super().attend(layer, *args, **extras)
        if self.read is None or layer != self.read.layer:
            return output
        return torch.zeros_like(output).index_copy_(0, self.read.rows, output[self.read.rows])


@dataclass(frozen=True)
class _OnReadRows:
    """Stands in for a module's `forward`, and gives zeros at the rows that nobody reads."""

    whole: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = None if torch.compiler.is_compiling() else current_plan()
        if plan is None or plan.read is None or not args or args[0].shape[:2] != (1, len(plan.slots)):
            return self.whole(*args, **kwargs)
        rows = plan.read.rows
        choose = current_choice()
        with choosing(partial(choose, read=plan.read) if isinstance(choose, RouteReplay) else choose):
            output = self.whole(args[0].index_select(1, rows))

        def widened(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape[:2] != (1, len(rows)):
                return part
            return part.new_zeros(1, len(plan.slots), *part.shape[2:]).index_copy(1, rows, part)

        return tree_map(widened, output)
