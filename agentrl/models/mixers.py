"""Finding a model's recurrent and convolution modules, and making them follow a pass's plan."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from agentrl.models.attention import current_plan
from agentrl.models.recurrent import Mix, State
from agentrl.models.step_limits import limited_steps
from agentrl.private_apis.torch import tree_leaves
from agentrl.private_apis.transformers import recurrent_cache_layer

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
MOST_STATES = 8
"""Of one kind, in one layer."""


def cache_argument(module: torch.nn.Module) -> str | None:
    """The name under which the module takes a cache."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)


def find_mixers(model: Any, run: Callable[..., Any]) -> list[torch.nn.Module]:
    """The modules that write a recurrent or convolution state, when `run` passes its keywords to the model."""
    running: list[torch.nn.Module] = []
    found: dict[torch.nn.Module, None] = {}

    class WatchedCache(DynamicCache):
        def update_conv_state(self, *args: Any, **kwargs: Any) -> Tensor:
            found[running[-1]] = None
            return super().update_conv_state(*args, **kwargs)

        def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor:
            found[running[-1]] = None
            return super().update_recurrent_state(*args, **kwargs)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks, suppress(ValueError, TypeError, KeyError):  # a model may insist on a cache of its own
        for module in filter(cache_argument, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: running.append(module)))
            hooks.enter_context(module.register_forward_hook(leave))
        run(use_cache=True, **{cache_argument(model) or "cache": WatchedCache(config=model.config)})
    return list(found)


class TreeMixer:
    """Stands in for a mixer's `forward`. Outside a planned pass, it is the stock one."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._names = list(inspect.signature(module.forward).parameters)
        self._cache_name = cache_argument(module) or "cache"

    @torch.compiler.disable  # a plan is plain Python, and differs in every pass
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = type(self._module).forward
        plan = current_plan()
        if plan is None or plan.mixers is None:
            return stock(self._module, *args, **kwargs)
        given = dict(zip(self._names, args, strict=False)) | kwargs
        row = (1, len(plan.slots))
        inputs = {name: each for name, each in given.items() if isinstance(each, Tensor) and each.shape[:2] == row}
        options = {name: each for name, each in given.items() if name not in ("tree", *CACHE_ARGUMENTS)}
        learns = torch.is_grad_enabled() and any(
            x.requires_grad for x in (*inputs.values(), *self._module.parameters())
        )

        def mix(tokens: dict[str, Tensor], state: State) -> tuple[Any, State]:
            if not learns:  # the backward pass must not reach into frozen layers
                state = {name: each.detach() if each.requires_grad else each for name, each in state.items()}
            layer = _StateLayer(state)
            cache = Cache(layers=[layer] * (getattr(self._module, "layer_idx", 0) + 1))
            decodes = next(iter(tokens.values())).shape[1] == 1
            with limited_steps(self._module) if decodes else nullcontext():
                return stock(self._module, **options | tokens | {self._cache_name: cache}), layer.state()

        return plan.mixers.through(plan.next_call("mixer"), mix, inputs)


class StateCheck:
    """Finds out whether mixers go on from a state that they are given. Some do so only for a single token."""

    def __init__(self) -> None:
        self.passed = True

    def through(self, call: int, mix: Mix, inputs: dict[str, Tensor]) -> Any:
        output, state = mix(inputs, {})
        for name, tensor in state.items():
            if tensor.is_floating_point():
                spoiled, _ = mix(inputs, state | {name: torch.full_like(tensor, torch.nan)})
                self.passed &= any(each.isnan().any() for each in tree_leaves(spoiled))
        return output


class _StateLayer(recurrent_cache_layer()):  # type: ignore[misc]
    """A cache layer that begins from a given state. It never writes in place, so autograd can follow it."""

    def __init__(self, state: State) -> None:
        super().__init__(number_of_states=MOST_STATES)
        for index in range(MOST_STATES):
            self.has_previous_state[index] = bool(state)
            self.conv_states[index] = state.get(f"conv {index}")
            self.recurrent_states[index] = state.get(f"recurrent {index}")

    def state(self) -> State:
        kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        return {f"{kind} {index}": x for kind, held in kinds.items() for index, x in held.items() if x is not None}

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        past = self.conv_states[state_idx]
        if past is None:
            size = conv_kernel_size or conv_states.shape[-1]
            joined = torch.nn.functional.pad(conv_states, (max(0, size - conv_states.shape[-1]), 0))
        else:
            size = past.shape[-1]
            joined = torch.cat([past, conv_states], -1)
        self.conv_states[state_idx] = joined[..., -size:].clone()
        return joined

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states
