"""Low-rank adapters, through peft. The frozen base model doubles as the reference."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Conv1D

from agentrl.errors import import_extra

ADAPTER = "default"


class Lora:
    def __init__(self, model: Any, rank: int, alpha: float, seed: int) -> None:
        """Adapts, in place, each linear layer that would have been trained, except the output projection."""
        peft = import_extra("peft", "lora")
        # A state-space layer (one with a `D`) hands its output projection's weight to a kernel, past any adapter.
        left_out = {
            model.get_output_embeddings(),
            *(getattr(m, "out_proj", None) for m in model.modules() if hasattr(m, "D")),
        }
        targets = {
            name: module
            for name, module in model.named_modules()
            if _is_projection(module) and module.weight.requires_grad and module not in left_out
        }
        transposed = any(isinstance(module, Conv1D) for module in targets.values())
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(targets), fan_in_fan_out=transposed)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self._wrapped = peft.get_peft_model(model, config).eval()
        self._layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}

    def disabled(self) -> AbstractContextManager[None]:
        return self._wrapped.disable_adapter()

    def merged(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add the adapters among `tensors` to their base weights, in float32. The model itself is untouched."""
        plain = {name.replace(".base_layer.", "."): t for name, t in tensors.items() if ".lora_" not in name}
        for name, layer in self._layers.items():
            if f"{name}.weight" not in plain:
                continue
            down, up = (tensors[f"{name}.lora_{part}.{ADAPTER}.weight"] for part in "AB")
            change = up.float() @ down.float() * layer.scaling[ADAPTER]
            change = change.T if layer.fan_in_fan_out else change
            plain[f"{name}.weight"] = (plain[f"{name}.weight"] + change).to(up.dtype)
        return plain

    def save_adapter(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        state = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
        self._wrapped.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


def _is_projection(module: torch.nn.Module) -> bool:
    """The name rules out routers of experts, which subclass `Linear` and return more than its product."""
    return isinstance(module, torch.nn.Linear | Conv1D) and type(module).__name__.endswith(("Linear", "Conv1D"))
