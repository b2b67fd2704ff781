"""Training low-rank adapters, and writing them as peft and vLLM read them. The frozen base doubles as the reference."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import Conv1D

from agentrl.errors import ConfigError
from agentrl.models.adapters import (
    adapted,
    add_adapter,
    factor_names,
    factor_shapes,
    read_by_parent,
    weight_adapted_by,
)


class Lora:
    def __init__(self, model: Any, rank: int, alpha: float, seed: int, *, for_peft: bool = False) -> None:
        """Adapts, in place, each matrix and stack of experts that would have been trained, and freezes the rest.

        `for_peft` leaves out those projections of state-space layers (which have a `D`) that peft refuses or ignores.
        """
        self._model = model
        self._rank = rank
        self._alpha = alpha
        self._scale = alpha / rank
        mixers = [each for each in model.modules() if for_peft and hasattr(each, "D")]
        refused = {getattr(mixer, name, None) for mixer in mixers for name in ("out_proj", "dt_proj")}
        self._targets = {name: module for name, module in lora_targets(model).items() if module not in refused}
        if not self._targets:
            raise ConfigError(f"lora_rank is set, but {type(model).__name__} has no linear layer to adapt")
        model.requires_grad_(False)
        generator = torch.Generator().manual_seed(seed)
        for name, module in self._targets.items():
            weight = model.get_parameter(name)
            a_shape, b_shape = factor_shapes(module, weight.shape, rank)
            bound = a_shape[-1] ** -0.5  # as a new linear layer starts
            a = torch.empty(a_shape).uniform_(-bound, bound, generator=generator)
            add_adapter(model, name, a.to(weight.device), torch.zeros(b_shape, device=weight.device), self._scale)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._set_scale(0.0)
        try:
            yield
        finally:
            self._set_scale(self._scale)

    def scaled(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The factors as an engine takes them: the change is plainly `B @ A`."""
        return {name: tensor * self._scale if ".lora_B." in name else tensor for name, tensor in factors.items()}

    def merged(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add the adapters among `tensors` to their weights. Each sum has the type of its factors."""
        plain = {name: tensor for name, tensor in tensors.items() if not weight_adapted_by(name)}
        for name in plain.keys() & self._targets.keys():
            a, b = (tensors[factor] for factor in factor_names(name))
            plain[name] = adapted(self._targets[name], plain[name], a, b.float() * self._scale).merged(a.dtype)
        return plain

    def save_adapter(self, folder: Path, factors: Mapping[str, Tensor]) -> None:
        """Write peft's layout. It wraps a module once for each weight, the first innermost."""
        bare = [name for name, module in self._targets.items() if not _is_projection(module)]
        if unreadable := [name for name in bare if read_by_parent(self._model, name)]:
            raise ConfigError(
                f"peft and vLLM cannot apply an adapter to {unreadable[0]}: use export='merged', weight_transfer='disk'"
            )
        state = {}
        wrappers: dict[str, int] = {}
        for name in reversed(self._targets):
            path = name.rpartition(".")[0]
            depth = wrappers[path] = wrappers.get(path, -1) + 1
            prefix = f"base_model.model.{path}{'.base_layer' * depth}"
            a, b = (factors[factor] for factor in factor_names(name))
            state[f"{prefix}.lora_A.weight"] = a.flatten(0, -2).contiguous()
            state[f"{prefix}.lora_B.weight"] = (b.permute(1, 2, 0).flatten(1) if b.ndim == 3 else b).contiguous()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(self._peft_config(), indent=2))

    def _peft_config(self) -> dict[str, Any]:
        kind = type(self._model)
        layers = [name for name, module in self._targets.items() if _is_plain(module)]
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": self._model.name_or_path or None,
            "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
            "inference_mode": True,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "target_modules": [name.removesuffix(".weight") for name in layers],
            "target_parameters": sorted(self._targets.keys() - set(layers)) or None,
            "fan_in_fan_out": any(isinstance(module, Conv1D) for module in self._targets.values()),
        }

    def _set_scale(self, scale: float) -> None:
        for name in self._targets:
            self._model.get_submodule(factor_names(name)[1].removesuffix(".weight")).scale = scale


def lora_targets(model: Any) -> dict[str, torch.nn.Module]:
    """The names of the weights that get an adapter, each with its module. The output projection gets none."""
    head = model.get_output_embeddings()
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad and weight.ndim > 1 and module is not head and "bias" not in name
        if _is_projection(module) or _holds_experts(module)
    }


def _is_projection(module: torch.nn.Module) -> bool:
    """The name rules out routers of experts, which subclass `Linear` and return more than its product."""
    return isinstance(module, torch.nn.Linear | Conv1D) and type(module).__name__.endswith(("Linear", "Conv1D"))


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether a module multiplies its whole input by one matrix."""
    return _is_projection(module) and "Grouped" not in type(module).__name__


def _holds_experts(module: torch.nn.Module) -> bool:
    name = type(module).__name__
    return "Expert" in name and not any(word in name for word in ("Router", "Gate", "Gating", "Norm"))
