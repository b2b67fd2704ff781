"""A model's sizes, read from its config. No weights are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
import transformers

from agentrl.models.layer_kinds import ATTENTION, RECURRENT, TOKENWISE, attention_windows, layer_kinds
from agentrl.models.policy import freeze_vision
from agentrl.models.pretrained import (
    context_length,
    decoder_layers,
    load_config,
    loading,
    model_skeleton,
)
from agentrl.planning.passes import PassSizes, measure_pass
from agentrl.planning.served import ServedSizes
from agentrl.private_apis.transformers import float32_modules
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.layers import freeze_lower_layers
from agentrl.trainers.torch.lora import Lora
from agentrl.trainers.torch.splits import Splits, decoder_parameters

WITHOUT_KEYS = RECURRENT - ATTENTION | TOKENWISE
KEPT_PER_OUTPUT = 3
"""Where a pass cannot be measured: what it keeps for each number that a matrix gives. Most models keep less."""
DISPATCHED = 1.5
"""Experts on other ranks take this much more memory: tokens are copied on their way, and are not spread evenly."""


@dataclass(frozen=True, kw_only=True)
class Spread:
    """How some parameters lie on ranks."""

    whole: int
    """Every rank has these, such as a vision tower's."""
    sharded: int
    """With the copies that `train_tensor_parallel` makes of what it does not split."""

    @classmethod
    def of(cls, skeleton: Any, config: TorchConfig, *, only_trained: bool) -> Self:
        splits = Splits.of(skeleton, config)
        inside = decoder_parameters(skeleton)
        exact = float32_modules(skeleton)
        whole = 0
        sharded = 0
        for name, parameter in skeleton.named_parameters():
            if only_trained and not parameter.requires_grad:
                continue
            if parameter not in inside or any(part in name for part in exact):
                whole += parameter.numel()
            else:
                sharded += parameter.numel() * (1 if splits.parts(name) else config.train_tensor_parallel)
        return cls(whole=whole, sharded=sharded)

    def on_one_of(self, ranks: int) -> float:
        return self.whole + self.sharded / ranks


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Each is a count of numbers, whatever their type."""

    parameters: int
    trained: int
    """With LoRA, those of the adapters, which `parameters` leaves out."""
    spread: Spread
    trained_spread: Spread
    embeddings: int
    """Those of the input embeddings and the output projection that one rank computes with."""
    largest_layer: int
    """Likewise, after the matrices and experts are split."""
    width: int
    vocabulary: int
    context: int | None
    heads: int
    served: ServedSizes
    cache_parts: int
    """How many ranks split the keys and values among themselves in training."""
    kept_share: float
    """The share of a pass's activations that one rank holds, after the matrices and experts are split."""
    caps_logits: bool
    one_pass: Callable[[torch.dtype, str], PassSizes]
    """In a compute type, on a kind of device."""

    @classmethod
    def of(cls, model: str, config: TorchConfig) -> Self:
        skeleton = model_skeleton(model)
        text = skeleton.config.get_text_config()
        layers = decoder_layers(skeleton)
        splits = Splits.of(skeleton, config)
        names = {parameter: name for name, parameter in skeleton.named_parameters()}
        gathered = {parameter: parameter.numel() // (splits.parts(name) or 1) for parameter, name in names.items()}
        chosen = getattr(text, "num_experts_per_tok", 1)
        outputs = [_outputs(layer, chosen) for layer in layers]
        whole = [sum(each.values()) for each in outputs]
        on_a_rank = sum(count * _share(names[weight], splits) for each in outputs for weight, count in each.items())
        key_layers = [name for name in splits.matrix_styles if name.endswith((".k_proj", ".kv_b_proj"))]
        splits_cache = any(splits.matrix_styles[name] == "colwise" for name in key_layers)
        head = skeleton.get_output_embeddings().weight
        heads = getattr(text, "num_attention_heads", 1)
        return cls(
            parameters=skeleton.num_parameters(),
            spread=Spread.of(skeleton, config, only_trained=False),
            embeddings=sum(gathered[each] for each in {head, skeleton.get_input_embeddings().weight}),
            largest_layer=max(sum(gathered[each] for each in layer.parameters()) for layer in layers),
            width=head.shape[1],
            vocabulary=head.shape[0],
            context=context_length(skeleton.config),
            heads=heads,
            served=ServedSizes.of(load_config(model)),
            cache_parts=config.train_tensor_parallel if splits_cache else 1,
            kept_share=on_a_rank / max(sum(whole), 1),
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            one_pass=cache(partial(_pass_sizes, skeleton, whole)),
            trained=_trained(skeleton, config),  # after all the above, since it adds the adapters
            trained_spread=Spread.of(skeleton, config, only_trained=True),
        )


def parameter_count(model: str) -> int:
    """Of a teacher or a reward model."""
    with loading(model), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        return transformers.AutoModel.from_config(config).num_parameters()


def _outputs(layer: torch.nn.Module, experts_per_token: int) -> dict[torch.Tensor, int]:
    """How many numbers each of a layer's matrices gives for one token."""
    found: dict[torch.Tensor, int] = {}
    for module in layer.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Conv1d) or "bias" in name or weight.ndim < 2:
                continue
            inputs_first = isinstance(module, transformers.Conv1D) or getattr(module, "is_transposed", False)
            found[weight] = weight.shape[-1 if inputs_first else -2] * (experts_per_token if weight.ndim == 3 else 1)
    return found


def _share(weight: str, splits: Splits) -> float:
    """Of a matrix's outputs, on one rank."""
    if weight in splits.experts:  # the ranks that read one batch share out its tokens
        return DISPATCHED / splits.config.train_tensor_parallel
    return 1 / splits.config.train_tensor_parallel if splits.matrix_styles.get(weight) == "colwise" else 1


def _pass_sizes(skeleton: Any, outputs: list[int], dtype: torch.dtype, device: str) -> PassSizes:
    """Measured, or else guessed from what each layer's matrices give."""
    text = skeleton.config.get_text_config()
    return measure_pass(skeleton, dtype, device) or PassSizes(
        kept=[KEPT_PER_OUTPUT * dtype.itemsize * count for count in outputs],
        cache=[dtype.itemsize * _layer_cache(text) for kind in layer_kinds(text) if kind not in WITHOUT_KEYS],
        states=0,
        takes_pieces=attention_windows(skeleton) is not None,
    )


def _layer_cache(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    if getattr(config, "kv_lora_rank", None):  # latent attention is expanded before it is cached
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    given = vars(config)  # some configs refuse to give a size that differs between layers
    size = given.get("head_dim") or config.hidden_size // max(heads, 1)
    return 2 * (given.get("num_key_value_heads") or heads) * size


def _trained(skeleton: Any, config: TorchConfig) -> int:
    """Freeze the skeleton as the backend would, and count what is left."""
    if not config.train_vision:
        freeze_vision(skeleton)
    if config.freeze_layers:
        freeze_lower_layers(skeleton, config.freeze_layers)
    if config.lora_rank:
        with torch.device("meta"):
            Lora(skeleton, config.lora_rank, config.lora_alpha, config.seed)
    return skeleton.num_parameters(only_trainable=True)
