"""Finding the routers of a mixture of experts, and stepping in where they choose.

Every family scores and weighs its experts in its own way, but all choose them with `topk`. So that one call is caught,
and the router's own code does the rest. The weights then come from the router's scores, and so does their gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from agentrl.models.pretrained import decoder_layers

Choose = Callable[[int, Tensor], Tensor]
"""From a layer's number and its router's own choice, `[token, k]`, to the experts that are used."""

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = (torch.topk, Tensor.topk)
_choosing: ContextVar[Choose | None] = ContextVar("choosing", default=None)


def expert_count(config: Any) -> int:
    """How many experts a router chooses among. 0 for a dense model."""
    text = config.get_text_config()
    counts = (getattr(text, name, None) for name in _EXPERT_COUNTS)
    return next((int(np.max(count)) for count in counts if count), 0)


@contextmanager
def choosing(choose: Choose | None) -> Iterator[None]:
    """Within the block, routers hand their choices to `choose`."""
    token = _choosing.set(choose)
    try:
        yield
    finally:
        _choosing.reset(token)


def current_choice() -> Choose | None:
    return _choosing.get()


@dataclass(frozen=True)
class Routers:
    """The shape of a token's experts: `[layer, k]`, as vLLM reports them. A layer without a router has zeros."""

    layers: int
    k: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.k * self.dtype.itemsize

    @classmethod
    def install(cls, model: Any, run: Callable[[], object], tokens: int) -> Self | None:
        """Make the model's routers follow `choosing`. `run` passes it so many tokens.

        None if it has no routers, or if its choices do not fit one table of `[layer, k]`.
        """
        if expert_count(model.config) < 2:
            return None
        found = _find(model, run, tokens)
        if len({call.k for call in found}) != 1 or len({call.layer for call in found}) != len(found):
            return None
        for call in found:
            call.module.forward = _Router(call.module, call.layer, call.number)
        dtype = torch.uint8 if max(call.width for call in found) <= 256 else torch.int16
        return cls(len(decoder_layers(model)), found[0].k, dtype)


@dataclass(frozen=True)
class _Call:
    """A call of `topk` that may choose experts. `number` counts those of its module."""

    module: torch.nn.Module
    layer: int
    number: int
    width: int
    k: int


class _OnTopK(TorchFunctionMode):
    """Hands each call of `topk` to `handle`, with its number, its scores and its result."""

    def __init__(self, handle: Callable[[int, Tensor, Any], Any]) -> None:
        super().__init__()
        self._handle = handle
        self.calls = 0
        self._masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.masked_fill:
            self._masked = result, args[0]
        if func not in _TOP_K:
            return result
        # A router may first rule out some groups of experts. The sampler's may be in one, and need their true scores.
        scores = self._masked[1] if self._masked and self._masked[0] is args[0] else args[0]
        self.calls += 1
        return self._handle(self.calls - 1, scores, result)


def _find(model: Any, run: Callable[[], object], tokens: int) -> list[_Call]:
    """A router's last `topk` is over as many scores as there are experts, for each token."""
    experts = expert_count(model.config)
    running: list[tuple[torch.nn.Module, int, int]] = []
    """Each module that is running, its layer, and how many calls came before it."""
    found: dict[tuple[torch.nn.Module, int, int], _Call] = {}

    def note(number: int, scores: Tensor, result: Any) -> Any:
        width = scores.shape[-1]
        is_over_tokens = width == tokens != experts  # as in sparse attention
        if running and width >= experts and not is_over_tokens and scores.numel() == tokens * width:
            module, layer, before = running[-1]
            found[running[-1]] = _Call(module, layer, number - before, width, result.indices.shape[-1])
        return result

    def enter(layer: int, module: torch.nn.Module, _: Any) -> None:
        running.append((module, layer, watch.calls))

    def leave(*_: Any) -> None:
        running.pop()

    watch = _OnTopK(note)
    with ExitStack() as hooks, watch, torch.no_grad():
        for number, layer in enumerate(decoder_layers(model)):
            for module in layer.modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, number)))
                hooks.enter_context(module.register_forward_hook(leave))
        run()
    return list(found.values())


class _Router:
    """Stands in for a router's `forward`. Outside `choosing`, it is the stock one."""

    def __init__(self, module: torch.nn.Module, layer: int, call: int) -> None:
        self._module = module
        self._layer = layer
        self._call = call

    @torch.compiler.disable  # the choice is plain Python, and differs in every pass
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = type(self._module).forward
        choose = current_choice()
        if choose is None:
            return stock(self._module, *args, **kwargs)

        def replace(number: int, scores: Tensor, own: Any) -> Any:
            if number != self._call:
                return own
            flat = own.indices.flatten(0, -2)
            chosen = choose(self._layer, flat)
            if chosen is flat:
                return own
            indices = chosen.view_as(own.indices)
            return type(own)((scores.gather(-1, indices), indices))

        with _OnTopK(replace):
            return stock(self._module, *args, **kwargs)
